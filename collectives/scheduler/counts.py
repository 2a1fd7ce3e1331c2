"""`offs` and `valid_rows`. They may hold anything, so each warp checks them all first."""

from __future__ import annotations

from cutlass import Boolean, Int32, Int64

from cutebuild.collectives import faults, flow, ptx
from cutebuild.collectives.contracts import Context
from cutebuild.spec.faults import Fault

_AT_ONCE = 128  # entries whose loads are in flight together
_NONE = 2**31 - 1


def read(ctx: Context, group: Int32) -> Int32:
    """A group's entry, or 0 if there is no such group."""
    name, exists = ctx.plan.counts, (group >= 0) & (group < ctx.args["batches"])
    return ptx.load_global(ctx.args[str(name)] + Int64(group) * ctx.args[f"{name}_pitch"], 4, exists)[0]


def _first_bad(ctx: Context) -> Int32:
    """Of the entries that this lane reads."""
    limit = ctx.args["k" if ctx.plan.group_by == "k" else "mn"[ctx.plan.is_transposed]]
    count = ctx.args["batches"]

    def step(turn: Int32, state: tuple[Int32, Int32]) -> tuple[Int32, Int32]:
        (first, earlier), groups = state, [turn * _AT_ONCE + at + ctx.lane for at in range(0, _AT_ONCE, 32)]
        for group, entry in [(group, read(ctx, group)) for group in groups]:
            least: ptx.Int = 0
            if not ctx.plan.valid_rows:
                least = ptx.shuffle(ptx.select(ctx.lane == 31, earlier, entry), ctx.lane - 1 & 31)
            is_bad = (group < count) & ((entry < least) | (entry > limit))
            first, earlier = ptx.minimum(first, ptx.select(is_bad, group, _NONE)), entry
        return first, earlier

    return flow.repeat(0, ptx.ceil_divide(count, _AT_ONCE), (Int32(_NONE), Int32(0)), step)[0]


def are_bad(ctx: Context) -> Boolean:
    """Whether an entry is negative, is past the end of its axis, or in `offs` is below the one before."""
    return ptx.count_lanes(_first_bad(ctx) != _NONE) != 0


def report(ctx: Context) -> None:
    first = _first_bad(ctx)
    for distance in (1, 2, 4, 8, 16):
        first = ptx.minimum(first, ptx.shuffle(first, distance, "bfly"))
    fault = Fault.VALID_ROWS if ctx.plan.valid_rows else Fault.OFFS
    faults.report(ctx.args["fault_word"], fault, ctx.lane == 0, read(ctx, first), first)
