"""The epilogue's reads of `scatter_d`."""

from __future__ import annotations

from cutlass import Boolean, Int32

from cutebuild.collectives import indices, ptx
from cutebuild.collectives.contracts import Context
from cutebuild.collectives.epilogue.ops.base import Fragment, Op, Position
from cutebuild.collectives.epilogue.subtile import Subtile

_NAME = "scatter_d"


def destination(ctx: Context, subtile: Subtile, line: Int32, exists: Boolean | bool = True) -> Int32:
    """The row of D that a line of the subtile goes to, or a negative number."""
    place, inside = subtile.line + line, (subtile.lines - subtile.line > line) & exists
    if subtile.first_line is not None:
        inside &= place >= subtile.first_line
    return indices.checked(ctx, _NAME, indices.read(ctx, _NAME, place, inside))


class CheckDestinations(Op):
    """Reads the region's entries before the MMAs, which leaves them in L1, and reports bad ones after."""

    def begin(self) -> None:
        region, ctx = self.region, self.region.ctx
        if ctx.plan.m_axis:
            first, end = region.column, region.columns
            offsets = [ptx.minimum(at + ctx.lane, region.width - 1) for at in range(0, region.width, 32)]
        else:
            first, end, squares = region.row, region.rows, region.row_offsets
            offsets = [_in_squares(ctx.lane, squares[i : i + 4]) for i in range(0, len(squares), 4)]
        self.entries = [(first + x, indices.read(ctx, _NAME, first + x, x < end - first)) for x in offsets]

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        return args[0]

    def end(self) -> None:
        for place, entry in self.entries:
            indices.report(self.region.ctx, _NAME, place, entry)


def _in_squares(lane: Int32, squares: list[int]) -> Int32:
    """A row for each lane, of up to four squares."""
    first = Int32(squares[0])
    for i, square in enumerate(squares[1:], 1):
        first = ptx.select(lane >> 3 == i, square, first)
    return first + (lane & 7)
