"""Where a narrow operand is converted for its MMA: in registers, in tensor memory or in shared memory."""

from __future__ import annotations

from cutebuild.spec import terms
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.geometry import (
    TMEM_LANES,
    OperandTile,
    cta_tile,
    epilogue_warps,
    int4_run,
    operand_tile,
    round_up,
    scales_int4_sums,
    tmem_capacity,
    warp_tile,
)
from cutebuild.spec.plan import Plan
from cutebuild.spec.register_budget import register_limits
from cutebuild.spec.swap import as_run

CONVERTED_STAGES = 3  # for tcgen05: one being converted, one being multiplied, and one between them
SCALE_RING_STAGES = CONVERTED_STAGES + 2  # int4's scales outlive their copy by up to two accumulators
_CONVERTING_REGISTERS = 40  # beside the accumulator and the fragments of A


def converted_steps(plan: Plan) -> int:
    """Where wgmma takes a narrow A from registers, the steps of K that are converted together; else 0.

    A stage has at least two such groups, as one's registers are filled while the other's MMAs read theirs.
    """
    if plan.mma != "wgmma" or not plan.widened or FORMATS[as_run(plan).b].bits != 16:
        return 0
    warp = warp_tile(plan)
    limit = register_limits(plan)[1] if epilogue_warps(plan) > 4 else 255
    longest = plan.tile[2] // (32 if warp.mma_rows == 1 else 64)
    fitting = (
        steps
        for steps in (8, 4, 2)
        if (steps == 2 or (steps <= longest and plan.tile[2] % (32 * steps) == 0))
        and warp.mma_rows * (warp.columns // 2 + 2 * 4 * steps) + _CONVERTING_REGISTERS <= limit
    )
    return next(fitting, 0)


def converted_columns(plan: Plan) -> int:
    """Where tcgen05 takes a narrow A from tensor memory, the columns of one converted stage; else 0.

    Each row needs a lane, N the steps that CUTLASS's atoms have for such an A, and two stages must fit.
    """
    if plan.mma != "tcgen05" or not plan.widened or as_run(plan).b != plan.widened:
        return 0
    (rows, columns), copy = cta_tile(plan), plan.tile[2] * FORMATS[plan.widened].bits // 32
    fits = (
        2 * (columns + copy) + scale_ring(plan) <= tmem_capacity(plan)
        and "MixedInputSmem" not in plan.schedule
    )
    return copy if rows == TMEM_LANES and columns % (16 * plan.cta_group) == 0 and fits else 0


def converted_tile(plan: Plan, operand: str) -> OperandTile | None:
    """A stage's second copy of a narrow operand, for an MMA that reads 16-bit ones from shared memory."""
    if (
        plan.mma == "warp"
        or plan.widened in (None, "e4m3")
        or converted_steps(plan)
        or converted_columns(plan)
    ):
        return None
    tile = operand_tile(plan, operand)
    return tile._replace(bits=16, smem_bits=16) if tile.bits < 16 else None


def converted_stages(plan: Plan) -> int:
    """tcgen05's converted copies have a short pipeline of their own, leaving the room to loads in flight."""
    return min(plan.stages, most_copies(plan))


def most_copies(plan: Plan) -> int:
    if plan.is_split:
        return terms.COPIES
    if columns := converted_columns(plan):
        return min(CONVERTED_STAGES, (tmem_capacity(plan) - 2 * plan.tile[1] - scale_ring(plan)) // columns)
    return CONVERTED_STAGES


def scale_ring(plan: Plan) -> int:
    """The columns of tensor memory in which int4's scales wait for their sums."""
    return round_up(SCALE_RING_STAGES * plan.tile[2] // int4_run(plan), 16) if scales_int4_sums(plan) else 0
