"""What a register mainloop keeps in each thread's registers, and how many it may have."""

from __future__ import annotations

from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.geometry import blockwise_weight, ceil_div, columns_per_scale, epilogue_warps, warp_tile
from cutebuild.spec.plan import Plan
from cutebuild.spec.swap import as_run

OTHER_REGISTERS = 26  # beside wgmma's accumulators: with fewer, ptxas spills those, which is 16 times as slow
_INT4_REGISTERS = 22


def register_limits(plan: Plan) -> tuple[int, int]:
    """Registers per thread in the loading and in the math warps of a register mainloop."""
    has_own_loader = any(part.kind in ("loader", "scheduler") for part in plan.own_parts)
    copies = has_own_loader or plan.gathers or plan.cp_async
    if (copies or (plan.mma == "warp" and plan.widened)) and epilogue_warps(plan) == 8:
        return 56, 224  # the loader has many boxes to a stage, or may do anything
    busy_loader = plan.group_by or plan.valid_rows or plan.reduction or plan.sparse or plan.all_reduce
    copies_scales = (plan.operands == "blockwise" and plan.metadata != "global") or blockwise_weight(plan)
    is_lean = plan.mma == "wgmma" and not (busy_loader or copies_scales)
    two_groups = (24, 240) if is_lean else (40, 232)
    return {4: (255, 255), 8: two_groups, 12: (32, 160), 16: (32, 112)}[epilogue_warps(plan)]


def moves_registers(plan: Plan) -> bool:
    """Whether the loading warps give registers to the math warps. Eight warps in all have as many as fit."""
    return epilogue_warps(plan) > 4 and CHIPS[plan.arch].has(Capability.SM90_INSTRUCTIONS)


def transposed_steps(plan: Plan) -> int:
    """Where wgmma takes an M-major TF32 A through registers, the steps of K that are read together; else 0.

    A stage has at least two such groups, as one's registers are filled while the other's MMAs read theirs.
    """
    if (plan.mma, plan.kind) != ("wgmma", "tf32") or plan.is_split or as_run(plan).layout_a == "row":
        return 0
    return 2 if plan.tile[2] % 32 == 0 and warp_tile(plan).mma_rows == 1 else 1


def transposing_registers(plan: Plan) -> int:
    """A thread's registers for two such groups."""
    return 2 * transposed_steps(plan) * 4 * warp_tile(plan).mma_rows


def promotes_warp_mma(plan: Plan) -> bool:
    """Whether a warp's FP8 sums reach f32 accuracy through a second accumulator."""
    is_fp8 = (plan.kind, plan.acc) == ("f8f6f4", "f32") and plan.operands in ("plain", "sparse")
    return is_fp8 and not plan.fast_accum and CHIPS[plan.arch].has(Capability.SHORT_FP8_SUMS)


def promotion_columns(plan: Plan) -> int:
    """The width of the second accumulator through which FP8 wgmma reaches f32 accuracy, or 0."""
    if (plan.mma, plan.kind, plan.acc) != ("wgmma", "f8f6f4", "f32") or (
        plan.fast_accum and not plan.widened
    ):
        return 0
    mma_rows, _, columns = warp_tile(plan)
    fits = columns + scale_registers(plan) + OTHER_REGISTERS <= register_limits(plan)[1]
    return columns if columns <= 128 or (mma_rows == 1 and columns <= 192 and fits) else columns // 2


def sums_by_stage(plan: Plan) -> bool:
    """Whether each stage is summed apart and then promoted, so that the tile's K decides how sums round."""
    return bool(promotion_columns(plan)) or promotes_warp_mma(plan) or plan.fast_fp32


def scale_registers(plan: Plan) -> int:
    """A thread's for f32 scales, those of this stage and of the next; or for int4 on its way to FP8."""
    if (plan.widened, plan.mma) == ("e4m3", "wgmma"):
        return _INT4_REGISTERS
    if plan.operands != "blockwise":
        return 0
    warp = warp_tile(plan)
    return 2 * (2 * warp.mma_rows + ceil_div(warp.columns, columns_per_scale(plan) or 32))
