"""The op that reads the accumulator, or one side of a gated one, numbered as D is."""

from __future__ import annotations

from typing import Any

from cutlass import Boolean, Float32, Int32

from cutebuild.collectives import convert, ptx
from cutebuild.collectives.contracts import Accumulator, Context
from cutebuild.collectives.epilogue.ops.base import Fragment, NodeOp, Position
from cutebuild.spec import geometry
from cutebuild.spec.fusion import gating


class ReadAccumulator(NodeOp):
    def visit(self, position: Position, *args: Fragment) -> Fragment:
        ctx, number, reads = self.region.ctx, self.number, position.reads
        squares = 2 >> geometry.halving(ctx.plan)[0]  # down an MMA row

        def value(line: int, place: int) -> Any:
            mma_row, half = divmod(position.square + line // 8, squares)
            if mma_row not in reads:  # the two sides share one read
                reads[mma_row] = _read_sides(ctx, position.acc, mma_row, position.column, ctx.plan.subtile[1])
            return number(reads[mma_row][self.step.side][2 * (squares * (place // 8) + half) + place % 8])

        return Fragment(position, value)


def _read_sides(
    ctx: Context, acc: Accumulator, mma_row: int, column: int, width: int
) -> dict[Any, list[Any]]:
    """The values under each `Step.side`, in blocks of 16 x 8, or of 8 x 8 where rows are paired."""
    pairing = gating(ctx.plan.epilogue)
    if pairing is None:
        return {None: acc.read(mma_row, column, width)}
    if ctx.plan.m_axis:  # A's loader has made halves look interleaved
        values = acc.read(mma_row, column, width)
        pairs = [_paired_rows(ctx.lane, x, values[i + 2]) for i, x in enumerate(values) if i % 4 < 2]
        return {side: [pair[side] for pair in pairs] for side in (0, 1)}
    if pairing == "halves":  # B's loader has put the halves next to each other, warp by warp
        half = geometry.output_columns(ctx.plan)
        return {side: acc.read(mma_row, column + side * half, width) for side in (0, 1)}
    values = acc.read(mma_row, 2 * column, 2 * width)
    firsts = {side: [i + half for i in range(side, len(values), 8) for half in (0, 2)] for side in (0, 1)}
    return {
        side: [x for i in each for x in _neighbours(ctx.lane, values[i], values[i + 4])]
        for side, each in firsts.items()
    }


def _neighbours(lane: Int32, low: Any, high: Any) -> tuple[Any, Any]:
    """Lane t of four has columns t and 4 + t, and gets columns 2t and 2t + 1."""
    return deal(low, high, lane & 1 == 0, lane & 2 == 0, lane & 28 | (lane & 1) << 1 | lane >> 1 & 1, 1)


def _paired_rows(lane: Int32, low: Any, high: Any) -> tuple[Any, Any]:
    """Lane 4g + t has rows g and 8 + g, and gets rows 2g and 2g + 1."""
    return deal(low, high, lane & 4 == 0, lane < 16, (lane & 12) << 1 | lane >> 2 & 4 | lane & 3, 4)


def deal(
    low: Any, high: Any, is_even: Boolean, wants_low: Boolean, source: Int32, step: int
) -> tuple[Any, Any]:
    """Two shuffles, from lanes `step` apart. Even lanes offer their low value first, and odd their high."""
    low, high = (convert.bits_of(Float32(x)) for x in (low, high))
    one = ptx.shuffle(ptx.select(is_even, low, high), source)
    other = ptx.shuffle(ptx.select(is_even, high, low), source ^ step)
    first, second = ptx.select(wants_low, one, other), ptx.select(wants_low, other, one)
    return first.bitcast(Float32), second.bitcast(Float32)
