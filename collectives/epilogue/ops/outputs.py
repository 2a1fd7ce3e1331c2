"""The ops for outputs: the check for overflow, other matrices straight from registers, and amax."""

from __future__ import annotations

from dataclasses import replace
from functools import reduce

from cutlass import Int32, Int64

from cutebuild.collectives import convert, faults, flow, ptx
from cutebuild.collectives.contracts import Context
from cutebuild.collectives.epilogue.direct import store_subtile
from cutebuild.collectives.epilogue.ops.base import Fragment, NodeOp, Position
from cutebuild.collectives.epilogue.subtile import Subtile
from cutebuild.spec.faults import Fault
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.fusion import is_integral


def checked(ctx: Context, format: Format, subtile: Subtile) -> Subtile:
    """Narrow types saturate, and what is not finite must not come out of one looking like a result.

    It precedes a store in a format with no block scales. One that has no NaN reports the value instead.
    """
    if format.has_nan and format.bits == 8:
        nan = faults.nan_if_infinite
        return replace(subtile, squares=[[(nan(x), nan(y)) for x, y in row] for row in subtile.squares])
    if not (format.has_nan or is_integral(ctx.asked)):
        subtile = subtile.zeroed_outside(ctx.lane)
        total = faults.nan_if_any_not_finite(value for _, _, pair in subtile for value in pair)
        faults.report(ctx.args["fault_word"], Fault.RESULT_NOT_FINITE, faults.is_nan(total), total)
    return subtile


class AuxStore(NodeOp):
    def visit(self, position: Position, *args: Fragment) -> Fragment:
        subtiles, plan = [x.subtile for x in args], self.region.ctx.plan
        if not self.aux.columns:
            self.write(*subtiles)
            return args[0]
        (start, stop), axis = self.aux.columns, 1 - plan.m_axis
        first = (subtiles[0].line, subtiles[0].place)[axis]
        meets = (first < stop) & (first > start - plan.subtile[axis])
        flow.when(meets, lambda: self.write(subtiles[0].between(axis, start, stop)))
        return args[0]

    def write(self, *subtiles: Subtile) -> None:
        region, aux = self.region, self.aux
        subtile = checked(region.ctx, FORMATS[aux.dtype], subtiles[0])
        lined_up = subtile if aux.layout == "row" else subtile.transposed()
        window = region.window(aux, self.step.side)
        if aux.columns and aux.columns[0] % 2:
            window = window._replace(paired=False)
        store_subtile(region.ctx.lane, window, FORMATS[aux.dtype], lined_up)


class Amax(NodeOp):
    """Magnitudes compare as their bits do, which puts NaN on top, so an integer atomic merges the warps'."""

    def begin(self) -> None:
        self.lines: dict[int, Int32] = {}

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        lane, subtile = self.region.ctx.lane, args[0].subtile
        for line, place, pair in subtile:
            for i, value in enumerate(pair):
                size = ptx.select(
                    subtile.holds(lane, line, place + i), convert.bits_of(value) & 0x7FFFFFFF, 0
                )
                at = position.column + place + i if self.aux.axes == "n" else position.row + line
                self.lines[at] = ptx.maximum(self.lines[at], size) if at in self.lines else size
        return args[0]

    def end(self) -> None:
        region, lane = self.region, self.region.ctx.lane
        window = region.window(self.aux, self.step.side)
        lines, first, distances = {
            "": ({0: reduce(ptx.maximum, self.lines.values())}, Int32(0), (1, 2, 4, 8, 16)),
            "m": (self.lines, region.row + (lane >> 2), (1, 2)),
            "n": (self.lines, region.column + 2 * (lane & 3), (4, 8, 16)),
        }[self.aux.axes]
        for offset, size in lines.items():
            for distance in distances:
                size = ptx.maximum(size, ptx.shuffle(size, distance, "bfly"))
            ptx.asm(
                "red.relaxed.gpu.global.max.u32 [$0], $1;",
                window.start + Int64(first + offset) * window.pitch,
                size,
                only_if=(lane & sum(distances) == 0) & (size != 0),  # a line outside D has nothing but zeros
            )
        self.lines = {}
