"""From the candidates to the tilings that agree with a request."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from cutebuild.rules.hardware import INSTRUCTION_K_BITS
from cutebuild.schedules import mixed_input
from cutebuild.schedules.builders import BUILDERS
from cutebuild.schedules.epilogues import swapped_halves_misfit
from cutebuild.schedules.heuristics.candidates import Candidate, Tiling
from cutebuild.schedules.heuristics.inputs import CostInputs
from cutebuild.schedules.operands import ULTRA_TILE_K, ULTRA_TILE_N
from cutebuild.schedules.request import Request
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import gating
from cutebuild.spec.geometry import ULTRA_K
from cutebuild.spec.indexing import gathered
from cutebuild.spec.plan import Plan, amend
from cutebuild.spec.register_budget import transposed_steps
from cutebuild.spec.swap import as_run

Extents = tuple[int, int, int]


class SearchSpace(NamedTuple):
    """What a request leaves open, and the tile Ks to try."""

    inputs: CostInputs
    kind: str
    tile_ks: tuple[int, ...]
    tile: Extents | None
    cluster: Extents | None
    counts: tuple[int, ...]  # of consumer warp groups or of CTAs to an MMA
    multicast: bool
    knows_size: bool  # so that many candidates can be ranked
    split: tuple[int, str | None] | None  # None leaves it open
    swaps: bool
    other_mma: bool  # whether the chip's fastest MMA may give way to its second
    doubles_k: bool  # whether a small tile may take stages of twice the K
    deepens: bool  # whether a stage may take the place of the epilogue's buffers
    all_reduces: bool
    gates_a_bias: bool
    gathered: str  # or otherwise copied by lanes: of "ab", as the draft's kernel sees them

    def shares_gathered(self, candidate: Candidate) -> bool:
        """Whether its cluster is there to multicast an operand that each CTA has to copy for itself."""
        sharers = candidate.cluster[:: 1 if candidate.swap_ab and self.swaps else -1]
        return any(count > 1 and x in self.gathered for x, count in zip("ab", sharers, strict=True))

    def admits(self, candidate: Candidate) -> bool:
        return candidate.members in self.counts and self.inputs.builder.admits(self, candidate)


def _tile_ks(draft: Plan) -> tuple[int, ...]:
    """The tile Ks to try, the best first."""
    if draft.instruction_k == ULTRA_K:
        return (ULTRA_TILE_K,)
    if draft.is_split:
        line = 1024 // FORMATS[draft.a].bits
        return tuple(k for k in (line, line // 2) if k >= draft.instruction_k)
    if draft.planar:
        return 32, 16
    if draft.widened:
        return (mixed_input.stage_unit(draft),)
    return BUILDERS[draft.mma].tile_ks(draft, draft.instruction_k * 1024 // INSTRUCTION_K_BITS)


def search_space(request: Request, draft: Plan) -> SearchSpace:
    is_open = bool(request.problem) and not (request.tile or request.batch_invariant)
    asks_for_split = request.split_k or request.reduction or request.fallback_cluster or request.cluster
    cannot_split = draft.scheduler == "stream_k" or draft.group_by or draft.all_reduce or draft.is_complex
    swapped = as_run(amend(draft, swap_ab=True))
    one_way = (
        draft.group_by in ("k", "list")
        or draft.sparse
        or draft.operands == "terms"
        or swapped_halves_misfit(swapped)
    )
    is_ragged_or_gated = draft.group_by or draft.valid_rows or gating(draft.epilogue)
    suits_warps = draft.widened not in (None, "e4m3") or (
        is_ragged_or_gated and draft.kind == "f16" and draft.operands == "plain"
    )
    is_prepared = FORMATS[draft.a].is_prepared or FORMATS[draft.b].is_prepared  # for wgmma
    may_swap = is_open or bool(draft.widened and not (request.tile or request.cluster))  # weights suit A
    inputs = CostInputs.of(draft)
    has_open_stages = is_open and draft.operands == "plain" and not request.stages
    # Deep tilings were timed only on 16-bit products whose epilogue does little but store them.
    is_like_timed = inputs.pitches == (2, 2) and FORMATS[draft.d].bits == 16 and not inputs.has_tensors
    is_unusual = draft.group_by or draft.valid_rows or draft.all_reduce or draft.c or draft.scatter_d
    copied = "".join(gathered(draft)) + draft.cp_async
    return SearchSpace(
        inputs=inputs,
        kind=draft.kind,
        tile_ks=_tile_ks(draft),
        tile=request.tile,
        cluster=request.cluster,
        counts=BUILDERS[draft.mma].member_counts(request, draft),
        multicast=BUILDERS[draft.mma].multicasts and CHIPS[draft.arch].max_cluster > 1,
        knows_size=bool(request.problem) and all(request.problem or ()),
        split=None if is_open and not (asks_for_split or cannot_split) else (draft.split_k, draft.reduction),
        swaps=may_swap and request.swap_ab is None and not (one_way or transposed_steps(draft)),
        other_mma=is_open and not (request.mma or is_prepared) and bool(suits_warps),
        doubles_k=has_open_stages and not FORMATS[draft.a].scale,
        deepens=has_open_stages and is_like_timed and not (is_unusual or copied),
        all_reduces=bool(draft.all_reduce),
        gates_a_bias=bool(draft.bias and gating(draft.epilogue)),
        gathered=copied,
    )


def tiling_of(space: SearchSpace, candidate: Candidate, tile_k: int) -> Tiling:
    rows, columns, count, (down, across), split, swapped, mma, is_deep = candidate
    inputs, ctas = space.inputs, count if space.inputs.builder.pairs_ctas else 1
    if inputs.split_stage_k and columns < ULTRA_TILE_N[0]:
        tile_k = inputs.split_stage_k  # so few columns take the MMA with K = 64
    elif space.doubles_k and tile_k == space.tile_ks[0] and (rows + columns) * 256 * 5 <= inputs.smem:
        # Memory prefers lines of 256 bytes, and longer ones still where the terms alone choose a tile.
        # FP8's sums are promoted once a stage, so there a longer one would lose accuracy.
        is_longer = columns == 8 and inputs.has_tensors and inputs.board.is_timed and not inputs.promotes
        tile_k *= 4 if is_longer else 2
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
    return tiling._replace(stages=own.stages(tiling) + is_deep, is_deep=is_deep)


@lru_cache(maxsize=256)
def all_tilings(space: SearchSpace, tile_k: int) -> tuple[Tiling, ...]:
    """Every tiling that agrees with the request, in the order that suits a large problem."""
    builder = space.inputs.builder
    if space.tile:
        found = [Candidate(0, 0, count, cluster) for count in space.counts for cluster in builder.clusters]
    else:
        listed = builder.terms_candidates if space.inputs.terms > 1 else builder.candidates_for(space)
        found = [x for x in listed if space.admits(x)]
    found = [x for x in found if space.cluster or not space.shares_gathered(x)]
    return tuple(dict.fromkeys(tiling_of(space, candidate, tile_k) for candidate in found))
