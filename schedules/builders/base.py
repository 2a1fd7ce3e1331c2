"""What the selection asks of an MMA family: its rules, its names, its candidates and its costs."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from cutebuild.schedules.heuristics.candidates import Candidate, Tiling
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import Request
from cutebuild.spec.arch import Chip
from cutebuild.spec.formats import FORMATS, HALVED
from cutebuild.spec.plan import Plan

if TYPE_CHECKING:
    from cutebuild.schedules.heuristics.inputs import CostInputs
    from cutebuild.schedules.heuristics.search_space import SearchSpace


class Builder(ABC):
    """A tile's `members` are its consumer warp groups or, where `pairs_ctas`, the CTAs of one MMA."""

    name: str
    absence: str  # what to say of a chip that lacks this MMA
    pairs_ctas = False
    in_warpgroups = False  # whether four warps issue each MMA together
    multicasts = True

    conversion: str  # where a mixed-input mainloop converts, in words
    converts_in_smem = True
    converted_stages: int | None = None  # the stages of converted copies, if fewer than those of loads
    metadata_from_global = False  # whether it can read sparse metadata that has no room in shared memory

    # Each list of candidates is in the order that suits a large problem.
    candidates: Sequence[Candidate]
    mixed_input_candidates: Sequence[Candidate]
    terms_candidates: Sequence[Candidate]  # for FastFP32 and complex
    clusters: Sequence[tuple[int, int]] = ((1, 1),)  # of MMAs, to try with any tile
    staging_bytes = 16 << 10  # as much as helps an epilogue that no other consumer warp group hides

    # Rules.

    def check_request(self, request: Request, report: Report) -> None:  # noqa: B027 (most have no such rule)
        """Refuse the keywords that mean nothing to this MMA."""

    def family_for(self, request: Request, draft: Plan) -> str:
        """The family that takes the request: this one, unless the request's tile suits another."""
        return self.name

    def int4_as_fp8(self, request: Request, chip: Chip, operand: str) -> str | None:
        """The kind of FP8 MMA to try, if any, where that operand is int4 and the other e4m3."""
        return None

    def check_types(self, draft: Plan, report: Report) -> None:  # noqa: B027
        """Refuse the types that the chip has only in another MMA."""

    @abstractmethod
    def fixed_members(self, request: Request) -> int | None:
        """The number of members that the request's tags ask for."""

    def member_counts(self, request: Request, draft: Plan) -> tuple[int, ...]:
        """The numbers of members to try, in order."""
        return (fixed,) if (fixed := self.fixed_members(request)) else (1, 2)

    @abstractmethod
    def check_tile_mn(self, plan: Plan, report: Report) -> None: ...

    @abstractmethod
    def tile_grid(self, draft: Plan, members: int) -> tuple[Sequence[int], Sequence[int]]:
        """The values of tile M and of tile N that `explore` runs over."""

    @abstractmethod
    def place_accumulator(self, request: Request, plan: Plan, shape_is_legal: bool, report: Report) -> Plan:
        """The plan with its accumulator dealt out to warps, or to columns of tensor memory."""

    # Names.

    @abstractmethod
    def instruction(self, plan: Plan) -> str:
        """The MMA, as PTX spells it."""

    @abstractmethod
    def mainloop(self, plan: Plan) -> tuple[str, str]:
        """The start of the mainloop's name, and how it works."""

    @abstractmethod
    def schedule(self, plan: Plan) -> str:
        """The most specific CUTLASS tag for the plan's mainloop."""

    @abstractmethod
    def epilogue_suffix(self, plan: Plan, store: str) -> str: ...

    def epilogue_schedule(self, plan: Plan, store: str) -> str:
        """The CUTLASS tag for the plan's epilogue with this store."""
        if store == "staged":
            return f"Epilogue{'PtrArray' if plan.grouped else ''}SimtVectorized"
        stem = "TmaWarpSpecialized" if store == "tma" else "NoSmemWarpSpecialized"
        return f"{'PtrArray' if plan.grouped else ''}{stem}{self.epilogue_suffix(plan, store)}"

    @abstractmethod
    def note_accumulator(self, plan: Plan, report: Report) -> None: ...

    # Candidates.

    def for_operands(self, converts: tuple[float, float]) -> Builder:
        """The builder whose candidates and costs hold, given which of A and B are converted."""
        return self

    def candidates_for(self, space: SearchSpace) -> Sequence[Candidate]:
        return self.mixed_input_candidates if any(space.inputs.converts) else self.candidates

    @abstractmethod
    def admits(self, space: SearchSpace, candidate: Candidate) -> bool:
        """Whether a candidate is worth trying for this request."""

    def tile_ks(self, draft: Plan, swizzle_k: int) -> tuple[int, ...]:
        """The tile Ks to try: one 128-byte swizzle, or half of one where that leaves too few stages."""
        return swizzle_k, swizzle_k // 2

    def tile_k(self, space: SearchSpace, inputs: CostInputs, tiling: Tiling) -> int:
        """The tile K that suits a candidate's bytes. `inputs` has the operands in the tiling's order."""
        return tiling.tile[2]

    # Costs.

    def promotes(self, plan: Plan) -> bool:
        """Whether unscaled partial sums go through a second accumulator."""
        return False

    def mma_stretch(self, inputs: CostInputs, tiling: Tiling) -> float:
        """The MMAs' time, against that at the tensor cores' peak rate."""
        return 1

    @abstractmethod
    def smem_reads(self, a_bytes: float, b_bytes: float, rows: int) -> float:
        """The bytes that a CTA's MMAs read for each element of K, given those that the CTA holds."""

    def conversion_clocks(self, inputs: CostInputs, tiling: Tiling, once: float) -> float:
        """A CTA's clocks for each element of K, if converting every weight takes `once`."""
        return 1.3 * once

    def overlaps_epilogue(self, tiling: Tiling) -> bool:
        """Whether a tile's epilogue runs under the next tile's MMAs."""
        return tiling.consumer_groups == 2


def tag_stem(plan: Plan) -> str:
    return "KernelPtrArrayTmaWarpSpecialized" if plan.grouped else "KernelTmaWarpSpecialized"


def tag_scaling(plan: Plan) -> str:
    """The part of a tag's name that stands for a block-scaled MMA."""
    names = {"mxf4nvf4": "Nvf4", "mxf4": "Mxf4", "mxf8f6f4": "Mxf8f6f4"}
    return names[plan.kind] if plan.multiplied("a").mma_scale else ""


def ptx_scaling(plan: Plan) -> str:
    """The qualifiers of a block-scaled MMA."""
    if not plan.kind.startswith("mx"):
        return ""
    operand = FORMATS[HALVED.get(plan.a, plan.a)]
    return f".block_scale.block{operand.block if operand.mma_scale else 32}"
