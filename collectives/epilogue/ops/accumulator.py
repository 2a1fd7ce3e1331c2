"""The op that reads the accumulator, or one side of a gated one, numbered as D's columns are."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32

from cutebuild.collectives import convert, ptx
from cutebuild.collectives.contracts import Accumulator, Context
from cutebuild.collectives.epilogue.ops.base import Fragment, Op, Position
from cutebuild.spec import geometry
from cutebuild.spec.fusion import Step, gating


@dataclass
class ReadAccumulator(Op):
    step: Step

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        ctx, number, reads = self.region.ctx, self.number, position.reads

        def value(line: int, place: int) -> Any:
            mma_row, half = divmod(2 * position.mma_row + line // 8, 2)
            if mma_row not in reads:  # the two sides share one read
                reads[mma_row] = _read_sides(ctx, position.acc, mma_row, position.column, ctx.plan.subtile[1])
            return number(reads[mma_row][self.step.side][4 * (place // 8) + 2 * half + place % 8])

        return Fragment(position, value)


def _read_sides(
    ctx: Context, acc: Accumulator, mma_row: int, column: int, width: int
) -> dict[Any, list[Any]]:
    """The values under each `Step.side`, in blocks of 16 x 8."""
    pairing = gating(ctx.plan.epilogue)
    if pairing is None:
        return {None: acc.read(mma_row, column, width)}
    if pairing == "halves":  # B's loader has put the halves next to each other, warp by warp
        return {
            side: acc.read(mma_row, column + side * geometry.output_columns(ctx.plan), width)
            for side in (0, 1)
        }
    values = acc.read(mma_row, 2 * column, 2 * width)
    return {
        side: [
            value
            for first in range(side, len(values), 8)
            for half in (0, 2)
            for value in _neighbours(ctx.lane, values[first + half], values[first + half + 4])
        ]
        for side in (0, 1)
    }


def _neighbours(lane: Int32, low: Any, high: Any) -> tuple[Any, Any]:
    """Lane t of four has columns t and 4 + t, and gets columns 2t and 2t + 1."""
    low, high = (convert.bits_of(Float32(x)) for x in (low, high))
    even, left = lane & 1 == 0, lane & 2 == 0
    source = lane & 28 | (lane & 1) << 1 | lane >> 1 & 1
    one = ptx.shuffle(ptx.select(even, low, high), source)
    other = ptx.shuffle(ptx.select(even, high, low), source ^ 1)
    return ptx.select(left, one, other).bitcast(Float32), ptx.select(left, other, one).bitcast(Float32)
