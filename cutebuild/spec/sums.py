"""Where the parts of an epilogue's sums meet.

Each warp of each tile has a slot in the workspace: a record of its partial sums, and a counter. A sum has
three launch arguments for them. `_partials` and `_counters` are where its slots start, in bytes from the
workspace's two addresses, and `_slots` is how many a batch has.
"""

from __future__ import annotations

from cutebuild.spec import geometry
from cutebuild.spec.expression import Expr
from cutebuild.spec.fusion import AuxTensor, aux_tensors
from cutebuild.spec.geometry import ceil_div, round_up
from cutebuild.spec.plan import Plan

ARGUMENTS = {"_partials": "i64", "_counters": "i64", "_slots": "i32"}


def sums_of(plan: Plan) -> list[AuxTensor]:
    return [aux for aux in aux_tensors(plan).values() if aux.op == "sum"]


def sums_rows(epilogue: str | Expr | None) -> bool:
    """Whether a row's results depend on how tiles cut its columns."""
    return isinstance(epilogue, Expr) and any(node.axes == "m" for node in epilogue.find("sum"))


def is_stored(aux: AuxTensor) -> bool:
    """Whether the kernel overwrites. Other sums may have no tile, so the host zeroes them, and it adds."""
    return aux.overwrite and aux.axes == "m"


def record_length(plan: Plan, aux: AuxTensor) -> int:
    """A warp's partial sums: one for each of its rows or columns, on each side if it is wide; or one."""
    if not aux.axes:
        return 1
    by_row = aux.axes == "mn"[plan.m_axis]
    lines = 8 * len(geometry.output_row_offsets(plan)) if by_row else geometry.output_columns(plan)
    return lines * (1 + aux.wide)


def lay_out(
    plan: Plan, m: int, n: int, batches: int, partial_bytes: int, counters: int
) -> tuple[dict[str, int], int, int]:
    """The arguments of one problem whose slots follow that much of the workspace, and its size with them.

    Groups of rows share one matrix, and each has a spare row of tiles since it may start within another's.
    """
    height, width = geometry.cta_tile(plan)[:: -1 if plan.swap_ab else 1]
    rows, across = ceil_div(m, height), ceil_div(n, width) * geometry.consumer_group_warps(plan)
    slots = (rows + batches if plan.group_by == "m" else rows * batches) * across
    values: dict[str, int] = {}
    for aux in sums_of(plan):
        values |= {f"{aux.name}_partials": partial_bytes, f"{aux.name}_counters": 4 * counters}
        values[f"{aux.name}_slots"] = 0 if plan.group_by in ("m", "list") else rows * across
        partial_bytes += round_up(4 * slots * record_length(plan, aux), 16)
        counters += slots
    return values, partial_bytes, counters
