"""The subtiles in which the epilogue stores a tile, and where they wait."""

from __future__ import annotations

from cutebuild.spec.formats import FORMATS
from cutebuild.spec.geometry import (
    adjacent_output_rows,
    epilogue_warps,
    halving,
    output_columns,
    output_row_offsets,
    partial_bytes,
    round_up,
)
from cutebuild.spec.plan import Plan
from cutebuild.spec.register_budget import promotion_columns, register_limits, transposing_registers
from cutebuild.spec.swap import as_run
from cutebuild.spec.widths import widths


def subtiles(plan: Plan) -> list[tuple[int, int]]:
    """The subtiles that the plan's store can work in, the best first. Empty if there is none."""
    plan = as_run(plan)
    format, tall, least = FORMATS[plan.d], adjacent_output_rows(plan), 16 >> halving(plan)[0]
    widths = [
        w for w in (*([128] if format.block == 128 else []), 64, 32, 16, 8) if output_columns(plan) % w == 0
    ]
    if plan.layout_d == "row":
        shapes = [((least, w), w) for w in widths]
    else:
        heights = [h for h in (32, 16, 64, 8) if tall % h == 0 and h >= least]
        shapes = [((h, w), h) for h in heights for w in widths if h * w <= 1024]
    line_bits = 128 if plan.is_staged else 8
    return [
        shape
        for shape, line in shapes
        if line % format.block == 0 and line * format.bits % line_bits == 0 and line * format.bits <= 1024
    ]


def subtile_bytes(plan: Plan) -> int:
    return round_up(plan.subtile[0] * plan.subtile[1] * FORMATS[plan.d].bits // 8, 128)


def subtile_count(plan: Plan) -> int:
    """A warp's, in one tile."""
    values = 8 * len(output_row_offsets(plan)) * output_columns(plan) << widths(plan.epilogue).joined
    return values // (plan.subtile[0] * plan.subtile[1])


def staging_bytes(plan: Plan) -> int:
    return epilogue_warps(plan) * plan.store_buffers * subtile_bytes(plan)


def may_hold_subtiles(mma: str, consumer_groups: int, splits_k: bool) -> bool:
    """Whether a mainloop can store one tile's subtiles under the next tile's MMAs."""
    return mma == "wgmma" and consumer_groups == 1 and not splits_k


def held_subtiles(plan: Plan) -> int:
    """The subtiles that wait for that in spare registers."""
    if not may_hold_subtiles(plan.mma, plan.consumer_groups, bool(plan.reduction)):
        return 0
    if (plan.store, FORMATS[plan.d].bits, plan.operands) != ("tma", 16, "plain"):
        return 0
    if plan.group_by == "list" or plan.scheduler == "data_parallel" or plan.scatter_d:
        return 0
    taken = partial_bytes(plan) // 128 + promotion_columns(plan) // 2 + transposing_registers(plan)
    spare = register_limits(plan)[1] - taken - (56 if plan.epilogue or plan.c else 36)  # for the arithmetic
    return max(0, min(subtile_count(plan), spare // (3 + subtile_bytes(plan) // 128)))
