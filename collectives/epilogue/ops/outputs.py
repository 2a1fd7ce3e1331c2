"""The ops for outputs: D's layout, other matrices straight from registers, and largest magnitudes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce

from cutlass import Int32, Int64

from cutebuild.collectives import convert, ptx
from cutebuild.collectives.epilogue.direct import store_subtile
from cutebuild.collectives.epilogue.ops.base import Fragment, Op, Position
from cutebuild.collectives.epilogue.ops.overflow import CheckOverflow
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import Step


@dataclass
class Transpose(Op):
    """For a column-major D. See `Subtile.transposed`."""

    lazily: bool

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        return Fragment.of(position, args[0].subtile.transposed(self.lazily))


@dataclass
class AuxStore(Op):
    step: Step

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        region, aux = self.region, self.region.aux_tensor(self.step.node.name)
        subtile = CheckOverflow(region, FORMATS[aux.dtype]).visit(position, *args).subtile
        lined_up = subtile if aux.layout == "row" else subtile.transposed()
        store_subtile(region.ctx.lane, region.window(aux, self.step.side), FORMATS[aux.dtype], lined_up)
        return args[0]


@dataclass
class Amax(Op):
    """Magnitudes compare as their bits do, which puts NaN on top, so an integer atomic merges the warps'."""

    step: Step

    def begin(self) -> None:
        self.aux, self.lines = self.region.aux_tensor(self.step.node.name), dict[int, Int32]()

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
