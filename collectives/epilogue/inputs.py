"""The device tensors that an epilogue reads, as each lane needs them.

Scalars and vectors are fetched before the tile's MMAs, which hide the latency, and wait in a few
registers. They use no shared memory and need no more than their element's alignment.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Protocol

from cutlass import Int32, Int64

from cutebuild.collectives import convert, ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.spec.expression import Expr
from cutebuild.spec.formats import FORMATS

CACHE_LINE = 128


@dataclass(frozen=True)
class Region:
    """A warp's share of a tile, in D. A lane's values lie at fixed offsets from its own corner."""

    ctx: Context
    work: Work
    row: Int32
    column: Int32
    row_offsets: list[int]  # of its 8 x 8 squares
    width: int

    def start(self, node: Expr) -> Int64:
        return self.ctx.args[node.name] + Int64(self.work.batch) * self.ctx.args[f"{node.name}_batch_pitch"]

    def fetch(self, node: Expr, index: Int32, extent: Int32) -> Int32:
        """One element of a vector. Past the end it is the last one: those results are never stored."""
        offset = Int64(ptx.minimum(index, extent - 1)) * self.ctx.args[f"{node.name}_pitch"]
        return ptx.load_global(self.start(node) + offset, FORMATS[node.dtype].bits // 8)[0]


class Input(Protocol):
    def at(self, row: int, column: int) -> Any:
        """The lane's value at these offsets: a square's first row, and its first or second column."""


@dataclass
class AlongM:
    """One value a row, or a single one."""

    region: Region
    node: Expr

    def __post_init__(self) -> None:
        region, node = self.region, self.node
        first, rows = region.row + (region.ctx.lane >> 2), region.ctx.args["m"]
        if node.axes:
            self.words = {row: region.fetch(node, first + row, rows) for row in region.row_offsets}
        else:
            self.words = dict.fromkeys(region.row_offsets, region.fetch(node, Int32(0), rows))

    def at(self, row: int, column: int) -> Any:
        return convert.decode(self.words[row], self.node.dtype)


@dataclass
class AlongN:
    """One value a column. Each lane fetches every 32nd, and shuffles bring them where they are used."""

    region: Region
    node: Expr
    values: dict[int, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        region, ctx = self.region, self.region.ctx
        starts = range(0, region.width, 32)
        self.words = [region.fetch(self.node, region.column + ctx.lane + at, ctx.args["n"]) for at in starts]

    def at(self, row: int, column: int) -> Any:
        if column not in self.values:
            word = ptx.shuffle(self.words[column // 32], 2 * (self.region.ctx.lane & 3) + column % 32)
            self.values[column] = convert.decode(word, self.node.dtype)
        return self.values[column]


@dataclass
class Matrix:
    """A full tensor in C's layout. It is pulled into L2 early, and read as its values are needed."""

    region: Region
    node: Expr
    values: dict[tuple[int, int], Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        region, ctx = self.region, self.region.ctx
        self.size = FORMATS[self.node.dtype].bits // 8
        self.row_major = ctx.plan.layout_c == "row"
        self.rows = ptx.select(ctx.args[self.node.name] == 0, 0, ctx.args["m"])
        if self.row_major:
            for row in region.row_offsets:
                for byte in range(0, region.width * self.size, 4 * CACHE_LINE):
                    column = (byte + (ctx.lane & 3) * CACHE_LINE) // self.size
                    self.prefetch(region.row + (ctx.lane >> 2) + row, column)
        else:
            for row in region.row_offsets[::2]:
                for column in range(0, region.width, 32):
                    self.prefetch(region.row + row, ctx.lane + column)

    def offset(self, row: ptx.Int, column: ptx.Int) -> Int64:
        line, place = (row, column) if self.row_major else (column, row)
        return Int64(line) * self.region.ctx.args[f"{self.node.name}_pitch"] + Int64(place) * self.size

    def prefetch(self, row: Int32, offset: Int32) -> None:
        region = self.region
        column = region.column + offset
        inside = (row < self.rows) & (offset < region.width) & (column < region.ctx.args["n"])
        ptx.asm(
            "prefetch.global.L2 [$0];", region.start(self.node) + self.offset(row, column), only_if=inside
        )

    def at(self, row: int, column: int) -> Any:
        if (row, column) not in self.values:
            first = column & ~1
            for i, word in enumerate(self.load_pair(row, first)):
                self.values[row, first + i] = convert.decode(word, self.node.dtype)
        return self.values[row, column]

    def load_pair(self, row: int, column: int) -> list[Int32]:
        region, ctx, size = self.region, self.region.ctx, self.size
        my_row, my_column = region.row + (ctx.lane >> 2), region.column + 2 * (ctx.lane & 3)
        address = region.start(self.node) + self.offset(my_row, my_column) + self.offset(row, column)
        columns_left = ptx.select(self.rows - my_row > row, ctx.args["n"] - my_column, 0)
        if not (self.row_major and ctx.plan.align_c % 2 == 0):
            return [
                ptx.load_global(address + self.offset(0, i), size, columns_left > column + i)[0]
                for i in (0, 1)
            ]
        both = ptx.load_global(address, 2 * size, columns_left > column + 1)
        alone = ptx.load_global(address, size, columns_left == column + 1)[0]
        return [both[0] | alone, both[1] if size == 4 else both[0] >> 8 * size]


def open_input(region: Region, node: Expr) -> Input:
    if node.axes == "mn":
        return Matrix(region, node)
    return AlongN(region, node) if node.axes == "n" else AlongM(region, node)
