"""From the candidates to the tilings that agree with a request."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from cutebuild.rules.hardware import INSTRUCTION_K_BITS
from cutebuild.schedules import mixed_input
from cutebuild.schedules.builders import BUILDERS
from cutebuild.schedules.heuristics.candidates import Candidate, Tiling
from cutebuild.schedules.heuristics.cost import clocks
from cutebuild.schedules.heuristics.inputs import CostInputs
from cutebuild.schedules.operands import ULTRA_TILE_K, ULTRA_TILE_N
from cutebuild.schedules.request import Request
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import gating
from cutebuild.spec.geometry import ULTRA_K
from cutebuild.spec.plan import Plan

Extents = tuple[int, int, int]
# The speed-up that a split through global memory must promise, for its f32 copies of D.
_WORTH_A_WORKSPACE = 1.1


class SearchSpace(NamedTuple):
    """What a request leaves open, and the tile Ks to try."""

    inputs: CostInputs
    kind: str
    tile_ks: tuple[int, ...]
    tile: Extents | None
    cluster: Extents | None
    counts: tuple[int, ...]  # of consumer warp groups or of CTAs to an MMA
    multicast: bool
    split: tuple[int, str | None] | None  # None leaves it open
    swaps: bool
    other_mma: bool  # whether the chip's fastest MMA may give way to its second
    doubles_k: bool  # whether a small tile may take stages of twice the K
    all_reduces: bool
    step: int  # of a tile's columns

    def admits(self, candidate: Candidate) -> bool:
        return candidate.members in self.counts and self.inputs.builder.admits(self, candidate)


def _tile_ks(draft: Plan) -> tuple[int, ...]:
    """The tile Ks to try, the best first."""
    if draft.instruction_k == ULTRA_K:
        return (ULTRA_TILE_K,)
    if draft.widened:
        return (mixed_input.STAGE_UNIT,)
    return BUILDERS[draft.mma].tile_ks(draft, draft.instruction_k * 1024 // INSTRUCTION_K_BITS)


def search_space(request: Request, draft: Plan) -> SearchSpace:
    is_open = bool(request.problem) and not (request.tile or request.batch_invariant)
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
        counts=BUILDERS[draft.mma].member_counts(request, draft),
        multicast=BUILDERS[draft.mma].multicasts and CHIPS[draft.arch].max_cluster > 1,
        split=None if is_open and not (asks_for_split or cannot_split) else (draft.split_k, draft.reduction),
        swaps=is_open and request.swap_ab is None and not one_way,
        other_mma=is_open and not request.mma and bool(suits_warps),
        doubles_k=is_open and not (draft.sparse or draft.widened or FORMATS[draft.a].scale or request.stages),
        all_reduces=bool(draft.all_reduce),
        step=max(FORMATS[draft.d].block, 8) * (2 if gating(draft.epilogue) else 1),
    )


def tiling_of(space: SearchSpace, candidate: Candidate, tile_k: int) -> Tiling:
    rows, columns, count, (down, across), split, swapped, mma = candidate
    inputs, ctas = space.inputs, count if space.inputs.builder.pairs_ctas else 1
    if inputs.split_stage_k and columns < ULTRA_TILE_N[0]:
        tile_k = inputs.split_stage_k  # so few columns take the MMA with K = 64
    elif space.doubles_k and tile_k == space.tile_ks[0] and (rows + columns) * 256 * 5 <= inputs.smem:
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
    own = inputs.variant(tiling.swap_ab, mma)
    tiling = tiling._replace(tile=(rows, columns, own.builder.tile_k(space, own, tiling)))
    return tiling._replace(stages=own.stages(tiling))


@lru_cache(maxsize=256)
def all_tilings(space: SearchSpace, tile_k: int) -> tuple[Tiling, ...]:
    """Every tiling that agrees with the request, in the order that suits a large problem."""
    builder = space.inputs.builder
    if space.tile:
        found = [Candidate(0, 0, count, cluster) for count in space.counts for cluster in builder.clusters]
    else:
        found = [x for x in builder.candidates_for(space) if space.admits(x)]
    return tuple(dict.fromkeys(tiling_of(space, candidate, tile_k) for candidate in found))


def cost(space: SearchSpace, x: Tiling, m: int, n: int, k: int, batches: int) -> float:
    """The clocks by which a tiling is ranked."""
    inputs = space.inputs.variant(x.swap_ab, x.mma) if x.swap_ab or x.mma else space.inputs
    total = clocks(inputs, x, n, m, k, batches) if x.swap_ab else clocks(inputs, x, m, n, k, batches)
    return total * _WORTH_A_WORKSPACE if x.reduction == "global" else total


def by_cost(space: SearchSpace, tilings: Iterable[Tiling], *problem: int) -> list[Tiling]:
    return sorted(tilings, key=lambda x: cost(space, x, *problem))
