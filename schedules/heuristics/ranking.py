"""The order in which the builder tries tilings. It only ranks: the first one that the rules accept wins.

A weight meets every M, and each new kernel takes a second to build. So the first choice is one of a dozen
that M has no part in: the best tiling for each of seven values of M, and five for large problems. That takes
no search. `shortlist` finds a better set, for callers that can spare the time.
"""

from __future__ import annotations

from collections.abc import Iterator
from functools import lru_cache

from cutebuild.schedules.heuristics.candidates import Candidate, Tiling
from cutebuild.schedules.heuristics.cost import Outline, outline
from cutebuild.schedules.heuristics.search_space import (
    SearchSpace,
    all_tilings,
    by_cost,
    search_space,
    tiling_of,
)
from cutebuild.schedules.request import Request
from cutebuild.spec.plan import Plan

_RUNGS = 7
_FINALISTS = 12


def _ladder(space: SearchSpace, other: int) -> list[int]:
    """Values of M up to where it gives each SM a large tile. `other` is the weight's extent."""
    top = space.inputs.board.sms * 128 * 128 / other
    rungs = [
        x for x in (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096) if x <= max(512, 1.5 * top)
    ]
    spare = [x for x in (768, 384, 192, 32, 64) if x in rungs]
    return [x for x in rungs if x not in spare[: max(0, len(rungs) - _RUNGS)]]


@lru_cache(maxsize=256)
def _outlines(space: SearchSpace) -> list[tuple[Outline, Tiling]]:
    usable = [x for x in all_tilings(space, space.tile_ks[0]) if x.tile[1] % space.step == 0]
    return [(outline(space.inputs.variant(x.swap_ab, x.mma), x), x) for x in usable]


@lru_cache(maxsize=4096)
def _best(space: SearchSpace, m: int, n: int, k: int, batches: int) -> list[Tiling]:
    """The cheapest tiling. The cost model takes microseconds, so it sees only a rough count's finalists."""
    rows = -(-m // batches) if space.inputs.group_by == "m" else m
    outlines = _outlines(space)
    rough = [
        (-(-batches * -(-rows // height) * -(-n // width) // resident) * pace, i)
        for i, ((height, width, resident, pace), _) in enumerate(outlines)
    ]
    return by_cost(space, [outlines[i][1] for _, i in sorted(rough)[:_FINALISTS]], m, n, k, batches)[:1]


@lru_cache(maxsize=4096)
def _large(space: SearchSpace, fixed_axis: int, extent: int, k: int) -> tuple[Tiling, ...]:
    """The tilings for a large M. CTAs pair up along the weight's axis, if that leaves few unpaired."""
    builder, found = space.inputs.builder, []
    swapped = space.inputs.variant(True, None)
    if swaps := space.swaps and builder.converts_in_smem and not swapped.builder.converts_in_smem:
        builder = swapped.builder
    for shape in builder.large_tiles(space.inputs):
        tiles, aligned = -(-extent // shape[fixed_axis]), k * space.inputs.pitches[1] % 128 == 0
        pairs = len(builder.clusters) > 1 and (tiles % 2 == 0 or tiles > (32 if aligned else 4))
        if space.inputs.group_by and tiles <= 8:
            pairs = False  # few pairs to a group fall into step, and out of balance
        candidate = Candidate(
            *shape, cluster=((2, 1), (1, 2))[fixed_axis] if pairs else (1, 1), swap_ab=swaps
        )
        if space.admits(candidate):
            found.append(tiling_of(space, candidate, space.tile_ks[0]))
    return tuple(found)


def _first_choices(
    space: SearchSpace, request: Request, draft: Plan, problem: tuple[int, ...]
) -> list[Tiling]:
    """The tilings among the weight's dozen that this M can use."""
    axis, size = int(bool(request.swap_ab)), list(problem)
    groups = problem[3] if draft.group_by == "m" else 1
    ladder = _ladder(space, problem[1 - axis] * problem[3])
    size[axis] = groups * next((x for x in ladder if x * groups >= problem[axis]), ladder[-1])
    return [*_best(space, *size), *_large(space, 1 - axis, problem[1 - axis], problem[2])]


def tilings(request: Request, draft: Plan) -> Iterator[Tiling]:
    """The tilings that agree with what the request fixes, the most promising first."""
    space, problem = search_space(request, draft), (*(request.problem or (0, 0, 0)), 1)[:4]
    # For a given tile, the choice between one CTA and a pair is CUTLASS's.
    ranks = all(problem) and not (request.tile and space.inputs.builder.pairs_ctas)
    first = []
    if ranks and not request.tile:
        first = by_cost(space, _first_choices(space, request, draft, problem), *problem)[:1]
    yield from first
    for tile_k in space.tile_ks[: 1 if request.tile else None]:
        found = all_tilings(space, tile_k)
        ordered = by_cost(space, found, *problem) if ranks and found[1:] else found
        yield from (x for x in ordered if x not in first)
    if space.swaps and any(space.inputs.converts):  # their candidates may all be swapped
        yield from all_tilings(space._replace(swaps=False), space.tile_ks[0])
