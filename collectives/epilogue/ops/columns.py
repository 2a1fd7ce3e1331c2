"""The ops that know which of the caller's columns a value is in. With `swap_ab`, those are rows here."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from cutlass import Float32, Int32

from cutebuild.collectives import convert, ptx
from cutebuild.collectives.epilogue.ops.accumulator import deal
from cutebuild.collectives.epilogue.ops.base import Fragment, NodeOp, Op, Position
from cutebuild.collectives.epilogue.subtile import Pair, Subtile
from cutebuild.spec.widths import widths


class OfPair(NodeOp):
    """The value in the even or the odd column of each pair. A lane has both, or the lane four on has one."""

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        ctx, odd = self.region.ctx, int(self.step.node.op == "odd")

        def value(line: int, place: int) -> Any:
            if not ctx.plan.m_axis:
                return args[0].at(line, place & ~1 | odd)
            word = convert.bits_of(Float32(args[0].at(line, place)))
            return ptx.shuffle(word, ctx.lane & ~4 | 4 * odd).bitcast(Float32)

        return Fragment(position, value)


class Interleave(NodeOp):
    def visit(self, position: Position, *args: Fragment) -> Fragment:
        ctx = self.region.ctx

        def value(line: int, place: int) -> Any:
            if not ctx.plan.m_axis:
                return args[place & 1].at(line, place)
            return ptx.select(ctx.lane & 4 == 0, args[0].at(line, place), args[1].at(line, place), Float32)

        return Fragment(position, value)


class InColumns(NodeOp):
    """Columns that the range's ends cannot part share one comparison."""

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        region, plan, lane = self.region, self.region.ctx.plan, self.region.ctx.lane
        start, stop = self.step.node.columns
        unit = math.gcd(start, stop, plan.subtile[1 - plan.m_axis])
        corner = region.row + position.row if plan.m_axis else region.column + position.column

        def value(line: int, place: int) -> Any:
            offset, own = (line, lane >> 2) if plan.m_axis else (place, 2 * (lane & 3))
            column = corner + (offset - offset % unit if unit % 8 == 0 else own + offset)
            inside = (column >= start) & (column < stop)
            return ptx.select(inside, args[0].at(line, place), args[1].at(line, place), Float32)

        return Fragment(position, value)


@dataclass
class Join(Op):
    """From a gate and an up, one of the two subtiles that they make of a wide D."""

    part: int

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        ctx, (gate, up) = self.region.ctx, (x.subtile for x in args)
        if widths(ctx.plan.epilogue).pairing == "halves":
            return Fragment.of(position, _as_second_half(up, ctx.plan.m_axis) if self.part else gate)
        if Join not in position.reads:
            position.reads[Join] = (_in_lines if ctx.plan.m_axis else _in_places)(ctx.lane, gate, up)
        return Fragment.of(position, position.reads[Join][self.part])


def _as_second_half(up: Subtile, is_swapped: int) -> Subtile:
    if is_swapped:
        return replace(up, line=up.line + up.lines, lines=2 * up.lines)
    return replace(up, place=up.place + up.places, places=2 * up.places)


def _in_places(lane: Int32, gate: Subtile, up: Subtile) -> list[Subtile]:
    """Lane t of four has columns 2t and 2t + 1 of each, and needs columns t and 4 + t."""
    route = lane & 2 == 0, lane & 1 == 0, lane & 28 | (lane & 1) << 1 | lane >> 1 & 1, 2

    def dealt(pair: Pair) -> Pair:
        return deal(pair[0], pair[1], *route)

    rows = [
        [pair for x, y in zip(*both, strict=True) for pair in zip(dealt(x), dealt(y), strict=True)]
        for both in zip(gate.squares, up.squares, strict=True)
    ]
    count, wide = len(gate.squares[0]), replace(gate, places=2 * gate.places)
    return [
        replace(wide, squares=[row[at : at + count] for row in rows], place=2 * gate.place + 8 * at)
        for at in (0, count)
    ]


def _in_lines(lane: Int32, gate: Subtile, up: Subtile) -> list[Subtile]:
    """Lane 4g + t has line g of both. It needs lines g / 2 and 4 + g / 2, of up if g is odd."""
    route = lane < 16, lane & 4 == 0, (lane & 4) << 2 | lane >> 1 & 12 | lane & 3, 16
    rows = []
    for both in zip(gate.squares, up.squares, strict=True):
        dealt = [[deal(x[i], y[i], *route) for i in (0, 1)] for x, y in zip(*both, strict=True)]
        rows += [[(first[half], second[half]) for first, second in dealt] for half in (0, 1)]
    count, wide = len(gate.squares), replace(gate, lines=2 * gate.lines)
    return [replace(wide, squares=rows[at : at + count], line=2 * gate.line + 8 * at) for at in (0, count)]
