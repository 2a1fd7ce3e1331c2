"""The ops that read a device tensor, as each lane needs it.

Scalars and vectors are fetched before the tile's MMAs, which hide the latency, and wait in a few
registers. They use no shared memory and need no more than their element's alignment.
"""

from __future__ import annotations

import math
from typing import Any

from cutlass import Float32, Int32, Int64

from cutebuild.collectives import convert, faults, indices, ptx
from cutebuild.collectives.epilogue.ops.base import Fragment, NodeOp, Position
from cutebuild.collectives.epilogue.region import Region
from cutebuild.spec import indexing
from cutebuild.spec.faults import Fault
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import Step

CACHE_LINE = 128


class Load(NodeOp):
    def begin(self) -> None:
        self.window = self.region.window(self.aux, self.step.side)
        self.values: dict[Any, Any] = {}  # what `at` has traced

    def at(self, row: int, column: int) -> Any:
        """The lane's value at these offsets in the region: a square's first row, and column 0 or 1."""
        raise NotImplementedError

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        row, column, number = position.row, position.column, self.number
        return Fragment(position, lambda line, place: number(self.at(row + line, column + place)))

    @property
    def size(self) -> int:
        return FORMATS[self.aux.dtype].bits // 8

    def fetch(self, index: Int32, extent: Int32) -> Int32:
        """One element of a vector. Past the end it is the last one: those results are never stored."""
        ctx = self.region.ctx
        if indexing.scales_rows_of_a(ctx.plan, self.aux.name) and self.aux.axes == "mn"[ctx.plan.m_axis]:
            row = indices.checked(ctx, "gather_a", indices.read(ctx, "gather_a", index, index < extent))
            return ptx.load_global(self.window.start + Int64(row) * self.window.pitch, self.size, row >= 0)[0]
        offset = Int64(ptx.minimum(index, extent - 1)) * self.window.pitch
        return ptx.load_global(self.window.start + offset, self.size)[0]


class AlongM(Load):
    """One value a row, or a single one."""

    def begin(self) -> None:
        super().begin()
        region, first = self.region, self.region.row + (self.region.ctx.lane >> 2)
        if self.aux.axes:
            self.words = {row: self.fetch(first + row, region.rows) for row in region.row_offsets}
        else:
            self.words = dict.fromkeys(region.row_offsets, ptx.load_global(self.window.start, self.size)[0])

    def at(self, row: int, column: int) -> Any:
        return convert.decode(self.words[row], self.aux.dtype)


class AlongN(Load):
    """One value a column. Each lane fetches every 32nd, and shuffles bring them where they are used."""

    def begin(self) -> None:
        super().begin()
        region, first = self.region, self.region.column + self.region.ctx.lane
        self.words = [self.fetch(first + at, region.columns) for at in range(0, region.width, 32)]

    def at(self, row: int, column: int) -> Any:
        if column not in self.values:
            word = ptx.shuffle(self.words[column // 32], 2 * (self.region.ctx.lane & 3) + column % 32)
            self.values[column] = convert.decode(word, self.aux.dtype)
        return self.values[column]


class Matrix(Load):
    """A full tensor. It is pulled into L2 early, and read as its values are needed."""

    def begin(self) -> None:
        super().begin()
        region, ctx, stride = self.region, self.region.ctx, self.size * self.window.step
        self.row_major = self.aux.layout == "row"
        self.rows = ptx.select(ctx.args[self.aux.name] == 0, 0, region.rows)
        if self.row_major:
            for row in region.row_offsets:
                for byte in range(0, region.width * stride, 4 * CACHE_LINE):
                    column = (byte + (ctx.lane & 3) * CACHE_LINE) // stride
                    self.prefetch(region.row + (ctx.lane >> 2) + row, column)
        else:
            for row in region.row_offsets[::2]:
                for column in range(0, region.width, 32):
                    self.prefetch(region.row + row, ctx.lane + column)

    def offset(self, row: ptx.Int, column: ptx.Int) -> Int64:
        line, place = (row, column) if self.row_major else (column, row)
        return Int64(line) * self.window.pitch + Int64(place) * (self.size * self.window.step)

    def prefetch(self, row: Int32, offset: Int32) -> None:
        region = self.region
        column = region.column + offset
        inside = (row < self.rows) & (offset < region.width) & (column < region.columns)
        ptx.asm("prefetch.global.L2 [$0];", self.window.start + self.offset(row, column), only_if=inside)

    def at(self, row: int, column: int) -> Any:
        if (row, column) not in self.values:
            first = column & ~1
            for i, word in enumerate(self.load_pair(row, first)):
                self.values[row, first + i] = convert.decode(word, self.aux.dtype)
        return self.values[row, column]

    def load_pair(self, row: int, column: int) -> list[Int32]:
        region, lane, size = self.region, self.region.ctx.lane, self.size
        my_row, my_column = region.row + (lane >> 2), region.column + 2 * (lane & 3)
        address = self.window.start + self.offset(my_row, my_column) + self.offset(row, column)
        inside = self.rows - my_row > row
        if region.first_row is not None:  # C may be D, whose earlier rows another group is writing
            inside &= my_row + row >= region.first_row
        columns_left = ptx.select(inside, region.columns - my_column, 0)
        if not (self.row_major and self.window.paired):
            wanted = [columns_left > column + i for i in (0, 1)]
            if region.first_column is not None:
                wanted = [x & (my_column + column + i >= region.first_column) for i, x in enumerate(wanted)]
            return [ptx.load_global(address + self.offset(0, i), size, x)[0] for i, x in enumerate(wanted)]
        both = ptx.load_global(address, 2 * size, columns_left > column + 1)
        alone = ptx.load_global(address, size, columns_left == column + 1)[0]
        return [both[0] | alone, both[1] if size == 4 else both[0] >> 8 * size]


class RepeatedMatrix(Matrix):
    """A tensor with fewer columns than the epilogue, which repeat."""

    def offset(self, row: ptx.Int, column: ptx.Int) -> Int64:
        indices, axis = [row, column], 1 - self.region.ctx.plan.m_axis
        indices[axis] = ptx.divide(indices[axis], self.aux.columns[1])[1]
        return super().offset(*indices)

    def load_pair(self, row: int, column: int) -> list[Int32]:
        region, lane = self.region, self.region.ctx.lane
        my_row = ptx.minimum(region.row + (lane >> 2) + row, region.rows - 1)
        columns = (
            ptx.minimum(region.column + 2 * (lane & 3) + column + i, region.columns - 1) for i in (0, 1)
        )
        return [ptx.load_global(self.window.start + self.offset(my_row, x), self.size)[0] for x in columns]


class OutputScale(Load):
    """`out_global_scale`. One that is not positive and finite is reported, and reads as NaN."""

    def begin(self) -> None:
        self.vector, self.values = _LOADS[self.aux.axes](self.region, self.step), {}
        self.vector.begin()

    def at(self, row: int, column: int) -> Float32:
        if (line := row if self.aux.axes == "m" else column) not in self.values:
            scale = self.vector.at(row, column)
            is_usable = faults.is_usable_scale(scale)
            faults.report(self.region.ctx.args["fault_word"], Fault.OUT_GLOBAL_SCALE, ~is_usable, scale)
            self.values[line] = ptx.select(is_usable, scale, math.nan, Float32)
        return self.values[line]


_LOADS: dict[str, type[Load]] = {"mn": Matrix, "n": AlongN, "m": AlongM, "": AlongM}


def load(region: Region, step: Step) -> Load:
    aux = region.aux_tensor(step.node.name)
    if aux.columns:
        return RepeatedMatrix(region, step)
    return (OutputScale if aux.name == "out_global_scale" else _LOADS[aux.axes])(region, step)
