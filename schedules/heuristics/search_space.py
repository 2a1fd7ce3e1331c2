"""From the candidates to the tilings that agree with a request."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from cutebuild import rules
from cutebuild.rules.hardware import INSTRUCTION_K_BITS, sm100_dense_is_2sm, tcgen05_m, tcgen05_n
from cutebuild.schedules import mixed_input
from cutebuild.schedules.heuristics.candidates import CANDIDATES, Candidate
from cutebuild.schedules.heuristics.cost import clocks
from cutebuild.schedules.heuristics.inputs import CostInputs, Tiling
from cutebuild.schedules.operands import ULTRA_TILE_K, ULTRA_TILE_N
from cutebuild.schedules.request import Request
from cutebuild.schedules.traits import traits
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import gating
from cutebuild.spec.geometry import CONVERTED_STAGES, ULTRA_K
from cutebuild.spec.plan import Plan

Extents = tuple[int, int, int]
_ROOMY_STAGE = 56 << 10  # a larger one is halved, to leave room for four


class SearchSpace(NamedTuple):
    """What a request leaves open, and how deep its stages may be."""

    inputs: CostInputs
    kind: str
    tile_ks: tuple[int, ...]
    tile: Extents | None
    cluster: Extents | None
    counts: tuple[int, ...]  # of consumer warp groups or of CTAs to an MMA
    multicast: bool
    split: tuple[int, str | None] | None  # None leaves it open
    swaps: bool
    warps: bool  # whether wgmma may give way to warp MMA
    narrow_and_deep: bool  # whether a small tile may take stages of twice the tile_k
    reduces: bool  # across ranks, which takes registers
    step: int  # of a tile's columns


def _tile_ks(draft: Plan) -> tuple[int, ...]:
    """A stage's K: one 128-byte swizzle, or half of one where that would leave too few stages."""
    if draft.instruction_k == ULTRA_K:
        return (ULTRA_TILE_K,)
    if draft.widened:
        return (mixed_input.STAGE_UNIT,)
    full = draft.instruction_k * 1024 // INSTRUCTION_K_BITS
    return (full // 2,) if draft.mma == "warp" and draft.kind.startswith("mxf4") else (full, full // 2)


def _counts(request: Request, draft: Plan) -> tuple[int, ...]:
    """With a tile, CUTLASS's choice between one CTA and a pair comes first."""
    wanted, tile = traits(request.schedule), request.tile
    if draft.mma != "tcgen05":
        return (wanted.consumer_groups,) if wanted.consumer_groups else (1, 2)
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


def search_space(request: Request, draft: Plan) -> SearchSpace:
    space = bool(request.problem) and not (request.tile or request.batch_invariant)
    asks_for_split = request.split_k or request.reduction or request.fallback_cluster or request.cluster
    cannot_split = draft.scheduler == "stream_k" or draft.group_by or draft.all_reduce
    one_way = draft.group_by or draft.valid_rows or draft.sparse or gating(draft.epilogue)
    suits_warps = draft.widened or (one_way and draft.kind == "f16" and not draft.sparse)
    return SearchSpace(
        inputs=CostInputs.of(draft),
        kind=draft.kind,
        tile_ks=_tile_ks(draft),
        tile=request.tile,
        cluster=request.cluster,
        counts=_counts(request, draft),
        multicast=draft.mma != "warp" and CHIPS[draft.arch].max_cluster > 1,
        split=None if space and not (asks_for_split or cannot_split) else (draft.split_k, draft.reduction),
        swaps=space and request.swap_ab is None and not one_way,
        warps=space and not request.mma and bool(suits_warps),
        narrow_and_deep=space and not (draft.sparse or FORMATS[draft.a].scale or request.stages),
        reduces=bool(draft.all_reduce),
        step=max(FORMATS[draft.d].block, 8) * (2 if gating(draft.epilogue) else 1),
    )


def _deepening(inputs: CostInputs, rows: int, columns: int, mma: str) -> int:
    """Narrow weights want lines of 128 bytes, as far as that leaves four stages."""
    few, many = sorted((rows, columns))
    line = 2 * few + many * min(inputs.a_bytes, inputs.b_bytes)
    fitting = (x for x in (4, 2) if 5 * x * mixed_input.STAGE_UNIT * line < 1.1 * inputs.smem)
    return next(fitting, 1) if mma == "warp" else 1


def tiling_of(space: SearchSpace, candidate: Candidate, tile_k: int) -> Tiling:
    rows, columns, count, (down, across), split, swapped, mma = candidate
    inputs, ctas = space.inputs, count if space.inputs.mma == "tcgen05" else 1
    if inputs.split_stage_k and columns < ULTRA_TILE_N[0]:
        tile_k = inputs.split_stage_k  # so few columns take the MMA with K = 64
    elif any(inputs.converts):
        tile_k *= _deepening(inputs, rows, columns, mma or inputs.mma)
    elif space.narrow_and_deep and tile_k == space.tile_ks[0] and (rows + columns) * 256 * 5 <= inputs.smem:
        tile_k *= 2  # memory prefers lines of 256 bytes
    place = "cluster" if space.multicast or mma else "global"
    split, reduction = space.split or (split, place if split > 1 else None)
    tiling = Tiling(
        space.tile or (rows, columns, tile_k),
        space.cluster or ((down * ctas, across, 1) if space.multicast else (ctas, 1, 1)),
        ctas,
        count // ctas,
        (swapped and space.swaps) or None,
        mma,
        split,
        reduction,
    )
    if space.tile:
        return tiling
    is_uneven = inputs.a_bytes != inputs.b_bytes and (mma or inputs.mma) == "wgmma"
    if is_uneven and inputs.stage_bytes(tiling) > _ROOMY_STAGE:
        tiling = tiling._replace(tile=(rows, columns, space.tile_ks[-1]))
    stages = inputs.variant(tiling.swap_ab, mma).stages
    if any(inputs.converts) and inputs.mma == "tcgen05":
        deeper = tiling._replace(tile=(rows, columns, 2 * tile_k))  # fewer barriers, and longer lines
        tiling = deeper if stages(deeper) > CONVERTED_STAGES else tiling
    return tiling._replace(stages=stages(tiling))


@lru_cache(maxsize=256)
def all_tilings(space: SearchSpace, tile_k: int) -> tuple[Tiling, ...]:
    """Every tiling that agrees with the request, in the order that suits a large problem."""
    mma = space.inputs.mma
    if space.tile:
        clusters = ((2, 1), (1, 1), (1, 2)) if mma == "wgmma" else ((1, 1),)
        found = [Candidate(0, 0, count, cluster) for count in space.counts for cluster in clusters]
    else:
        found = [
            x
            for x in CANDIDATES["converting " * any(space.inputs.converts) + mma]
            if x.members in space.counts and is_possible(space, x)
        ]
    return tuple(dict.fromkeys(tiling_of(space, candidate, tile_k) for candidate in found))


def is_possible(space: SearchSpace, x: Candidate) -> bool:
    is_large = x.members * x.rows * x.columns > 128 * 128
    if is_large and space.inputs.mma == "warp" and space.kind.startswith("mx"):
        return False  # with the scales, four warps to such a tile spill
    if space.reduces and space.inputs.mma == "wgmma" and x.members * x.rows * x.columns > 128 * 256:
        return False  # so does the all-reduce of such a tile
    if x.rows == x.columns == 192 and (space.inputs.promotes or space.inputs.sparse):
        return False  # it is slow beside a second accumulator or metadata
    if space.inputs.mma != "tcgen05":
        return space.warps or not x.mma
    if space.inputs.split_stage_k and x.columns < ULTRA_TILE_N[0] and not (x.swap_ab and space.swaps):
        return False
    return x.rows in tcgen05_m(space.kind, x.members) and x.columns in tcgen05_n(space.kind, x.members)


def cost(space: SearchSpace, x: Tiling, m: int, n: int, k: int, batches: int) -> float:
    inputs = space.inputs.variant(x.swap_ab, x.mma) if x.swap_ab or x.mma else space.inputs
    return clocks(inputs, x, n, m, k, batches) if x.swap_ab else clocks(inputs, x, m, n, k, batches)


def by_cost(space: SearchSpace, tilings: Iterable[Tiling], *problem: int) -> list[Tiling]:
    return sorted(tilings, key=lambda x: cost(space, x, *problem))
