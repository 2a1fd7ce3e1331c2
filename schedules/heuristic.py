"""The order in which the builder tries tilings. It only ranks: the first one that the rules accept wins.

A weight meets every M, and each new kernel takes a second to build. So the first choice comes from a menu
that M has no part in: the best tiling for each of seven values of M, and five for large problems.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from cutebuild import rules
from cutebuild.rules.hardware import CHIPS, INSTRUCTION_K_BITS, sm100_dense_is_2sm, tcgen05_m, tcgen05_n
from cutebuild.schedules import widening
from cutebuild.schedules.candidates import CANDIDATES, LARGE, Candidate
from cutebuild.schedules.cost import Outline, Product, Tiling, clocks, outline
from cutebuild.schedules.operands import ULTRA_TILE_K
from cutebuild.schedules.request import Request
from cutebuild.schedules.traits import traits
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import gating
from cutebuild.spec.geometry import ULTRA_K
from cutebuild.spec.plan import Plan

Extents = tuple[int, int, int]
_RUNGS = 7
_FINALISTS = 12
_ROOMY_STAGE = 56 << 10  # a larger one is halved, to leave room for four


class Freedom(NamedTuple):
    """What a request leaves open, and how deep its stages may be."""

    product: Product
    kind: str
    depths: tuple[int, ...]
    tile: Extents | None
    cluster: Extents | None
    counts: tuple[int, ...]  # of teams or of CTAs to an MMA
    multicast: bool
    split: tuple[int, str | None] | None  # None leaves it open
    swaps: bool
    warps: bool  # whether wgmma may give way to warp MMA
    narrow_and_deep: bool
    step: int  # of a tile's columns


def _depths(draft: Plan) -> tuple[int, ...]:
    """A stage's K: one 128-byte swizzle, or half of one where that would leave too few stages."""
    if draft.instruction_k == ULTRA_K:
        return (ULTRA_TILE_K,)
    if draft.widened:
        return (widening.STAGE_UNIT,)
    full = draft.instruction_k * 1024 // INSTRUCTION_K_BITS
    return (full // 2,) if draft.mma == "warp" and draft.kind.startswith("mxf4") else (full, full // 2)


def _counts(request: Request, draft: Plan) -> tuple[int, ...]:
    """With a tile, CUTLASS's choice between one CTA and a pair comes first."""
    wanted, tile = traits(request.schedule), request.tile
    if draft.mma != "tcgen05":
        return (wanted.teams,) if wanted.teams else (1, 2)
    if fixed := wanted.ctas or traits(request.epilogue_schedule).ctas:
        return (fixed,)
    if not tile:
        return (1,) if request.cluster and request.cluster[0] % 2 else (2, 1)
    cluster = request.cluster or (2 if tile[0] > 128 else 1, 1, 1)
    if not draft.multiplied("a").mma_scale:
        pair = sm100_dense_is_2sm(tile, cluster)
    else:
        pair = tile[0] in (128, 256) and rules.is_2sm(tile, cluster, request.schedule)
    return (2, 1) if pair or tile[0] > 128 else (1, 2)


def _freedom(request: Request, draft: Plan) -> Freedom:
    free = bool(request.problem) and not (request.tile or request.batch_invariant)
    splits = free and not (
        request.split_k or request.reduction or request.fallback_cluster or request.cluster
    )
    splits &= draft.scheduler != "stream_k" and not (draft.group_by or draft.all_reduce)
    one_way = draft.group_by or draft.valid_rows or draft.sparse or gating(draft.epilogue)
    return Freedom(
        Product.of(draft),
        draft.kind,
        _depths(draft),
        request.tile,
        request.cluster,
        _counts(request, draft),
        draft.mma != "warp" and CHIPS[draft.arch].max_cluster > 1,
        None if splits else (draft.split_k, draft.reduction),
        free and request.swap_ab is None and not one_way,
        free
        and not request.mma
        and bool(draft.widened or (one_way and draft.kind == "f16" and not draft.sparse)),
        free and not (draft.sparse or FORMATS[draft.a].scale or request.stages),
        max(FORMATS[draft.d].block, 8) * (2 if gating(draft.epilogue) else 1),
    )


def _deepening(product: Product, rows: int, columns: int, mma: str) -> int:
    """Narrow weights want lines of 128 bytes, as far as that leaves four stages."""
    few, many = sorted((rows, columns))
    line = 2 * few + many * min(product.a_bytes, product.b_bytes)
    fitting = (x for x in (4, 2) if 5 * x * widening.STAGE_UNIT * line < 1.1 * product.smem)
    return next(fitting, 1) if mma == "warp" else 1


def _tiling(free: Freedom, candidate: Candidate, depth: int) -> Tiling:
    rows, columns, count, (down, across), split, swapped, mma = candidate
    product, ctas = free.product, count if free.product.mma == "tcgen05" else 1
    if any(product.widens):
        depth *= _deepening(product, rows, columns, mma or product.mma)
    elif free.narrow_and_deep and depth == free.depths[0] and (rows + columns) * 256 * 5 <= product.smem:
        depth *= 2  # memory prefers lines of 256 bytes
    place = "cluster" if free.multicast or mma else "global"
    split, reduction = free.split or (split, place if split > 1 else None)
    tiling = Tiling(
        free.tile or (rows, columns, depth),
        free.cluster or ((down * ctas, across, 1) if free.multicast else (ctas, 1, 1)),
        ctas,
        count // ctas,
        (swapped and free.swaps) or None,
        mma,
        split,
        reduction,
    )
    if free.tile:
        return tiling
    if (
        product.a_bytes != product.b_bytes
        and (mma or product.mma) == "wgmma"
        and product.stage_bytes(tiling) > _ROOMY_STAGE
    ):
        tiling = tiling._replace(tile=(rows, columns, free.depths[-1]))
    return tiling._replace(stages=product.variant(tiling.swap_ab, mma).stages(tiling))


@lru_cache(maxsize=256)
def _family(free: Freedom, depth: int) -> tuple[Tiling, ...]:
    """Every tiling that agrees with the request, in the order that suits a large problem."""
    mma = free.product.mma
    if free.tile:
        clusters = ((2, 1), (1, 1), (1, 2)) if mma == "wgmma" else ((1, 1),)
        found = [Candidate(0, 0, count, cluster) for count in free.counts for cluster in clusters]
    else:
        found = [
            x
            for x in CANDIDATES["widening " * any(free.product.widens) + mma]
            if x.count in free.counts and _is_possible(free, x)
        ]
    return tuple(dict.fromkeys(_tiling(free, candidate, depth) for candidate in found))


def _is_possible(free: Freedom, x: Candidate) -> bool:
    if free.product.mma != "tcgen05":
        return free.warps or not x.mma
    return x.rows in tcgen05_m(free.kind, x.count) and x.columns in tcgen05_n(free.kind, x.count)


def _ranked(free: Freedom, tilings: Sequence[Tiling], m: int, n: int, *rest: int) -> list[Tiling]:
    def cost(x: Tiling) -> float:
        product = free.product.variant(x.swap_ab, x.mma) if x.swap_ab or x.mma else free.product
        return clocks(product, x, n, m, *rest) if x.swap_ab else clocks(product, x, m, n, *rest)

    return sorted(tilings, key=cost)


def _ladder(free: Freedom, other: int) -> list[int]:
    """Values of M up to where it gives each SM a large tile. `other` is the weight's extent."""
    top = free.product.figures.sms * 128 * 128 / other
    rungs = [
        x for x in (16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 2048, 4096) if x <= max(512, 1.5 * top)
    ]
    spare = [x for x in (768, 384, 192, 32, 64) if x in rungs]
    return [x for x in rungs if x not in spare[: max(0, len(rungs) - _RUNGS)]]


@lru_cache(maxsize=256)
def _outlines(free: Freedom) -> list[tuple[Outline, Tiling]]:
    family = [x for x in _family(free, free.depths[0]) if x.tile[1] % free.step == 0]
    return [(outline(free.product.variant(x.swap_ab, x.mma), x), x) for x in family]


@lru_cache(maxsize=4096)
def _best(free: Freedom, m: int, n: int, k: int, batches: int) -> list[Tiling]:
    """The cost model takes ten microseconds, so it only sees those that a rougher count leaves in the race."""
    rows = -(-m // batches) if free.product.group_by == "m" else m
    rough = [
        (-(-batches * -(-rows // height) * -(-n // width) // resident) * pace, i)
        for i, ((height, width, resident, pace), _) in enumerate(_outlines(free))
    ]
    outlines = _outlines(free)
    return _ranked(free, [outlines[i][1] for _, i in sorted(rough)[:_FINALISTS]], m, n, k, batches)[:1]


@lru_cache(maxsize=4096)
def _large(free: Freedom, sparse: bool, fixed_axis: int, extent: int, k: int) -> tuple[Tiling, ...]:
    """Pairs of CTAs lie along the weight's axis, where it is known that they leave no tile unpaired."""
    mma = free.product.mma
    style = "" if mma != "wgmma" else "promoting " if free.product.promotes else "sparse " if sparse else ""
    style, found = "widening " if mma == "wgmma" and any(free.product.widens) else style, []
    for shape in LARGE[style + mma]:
        tiles, aligned = -(-extent // shape[fixed_axis]), k * free.product.b_bytes % 128 == 0
        pairs = mma == "wgmma" and (tiles % 2 == 0 or tiles > (32 if aligned else 4))
        pairs &= (
            tiles > 8 or not free.product.group_by
        )  # few pairs to a group fall into step, and out of balance
        candidate = Candidate(*shape, cluster=((2, 1), (1, 2))[fixed_axis] if pairs else (1, 1))
        if candidate.count in free.counts and _is_possible(free, candidate):
            found.append(_tiling(free, candidate, free.depths[0]))
    return tuple(found)


def _menu(free: Freedom, request: Request, draft: Plan, problem: tuple[int, ...]) -> list[Tiling]:
    """The part of the menu that this M can use."""
    axis, size = int(bool(request.swap_ab)), list(problem)
    groups = problem[3] if draft.group_by == "m" else 1
    ladder = _ladder(free, problem[1 - axis] * problem[3])
    size[axis] = groups * next((x for x in ladder if x * groups >= problem[axis]), ladder[-1])
    return [*_best(free, *size), *_large(free, draft.sparse, 1 - axis, problem[1 - axis], problem[2])]


def tilings(request: Request, draft: Plan) -> Iterator[Tiling]:
    """The tilings that agree with what the request fixes, the most promising first."""
    free, problem = _freedom(request, draft), (*(request.problem or (0, 0, 0)), 1)[:4]
    ranks = all(problem) and not (draft.mma == "tcgen05" and request.tile)
    menu = _ranked(free, _menu(free, request, draft, problem), *problem) if ranks and not request.tile else []
    yield from menu[:1]
    for depth in free.depths[: 1 if request.tile else None]:
        family = _family(free, depth)
        yield from (x for x in (_ranked(free, family, *problem) if ranks else family) if x not in menu[:1])
