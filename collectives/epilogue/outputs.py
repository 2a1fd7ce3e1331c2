"""What an epilogue writes besides D: other matrices, straight from registers, and largest magnitudes."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import reduce
from typing import Protocol

from cutlass import Int32, Int64

from cutebuild.collectives import convert, ptx
from cutebuild.collectives.epilogue.direct import store_subtile
from cutebuild.collectives.epilogue.overflow import kept_visible
from cutebuild.collectives.epilogue.region import Region, Window
from cutebuild.collectives.epilogue.subtile import Subtile
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import AuxTensor


class Output(Protocol):
    def take(self, subtile: Subtile, row: int, column: int) -> None:
        """A subtile whose lines are rows, and its offsets in the region."""

    def close(self) -> None: ...


@dataclass(frozen=True)
class Stored:
    region: Region
    aux: AuxTensor
    window: Window

    def take(self, subtile: Subtile, row: int, column: int) -> None:
        subtile = kept_visible(self.region.ctx, subtile, FORMATS[self.aux.dtype])
        lined_up = subtile if self.aux.layout == "row" else subtile.transposed()
        store_subtile(self.region.ctx.lane, self.window, FORMATS[self.aux.dtype], lined_up)

    def close(self) -> None:
        pass


@dataclass(frozen=True)
class Largest:
    """Magnitudes compare as their bits do, which puts NaN on top, so an integer atomic merges the warps'."""

    region: Region
    aux: AuxTensor
    window: Window
    lines: dict[int, Int32] = field(default_factory=dict)

    def take(self, subtile: Subtile, row: int, column: int) -> None:
        lane, by_column = self.region.ctx.lane, self.aux.axes == "n"
        for line, place, pair in subtile:
            for i, value in enumerate(pair):
                size = ptx.select(
                    subtile.holds(lane, line, place + i), convert.bits_of(value) & 0x7FFFFFFF, 0
                )
                at = column + place + i if by_column else row + line
                self.lines[at] = ptx.maximum(self.lines[at], size) if at in self.lines else size

    def close(self) -> None:
        region, lane = self.region, self.region.ctx.lane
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
                self.window.start + Int64(first + offset) * self.window.pitch,
                size,
                only_if=(lane & sum(distances) == 0) & (size != 0),  # a line outside D has nothing but zeros
            )


def open_output(region: Region, name: str, side: int | None) -> Output:
    aux = region.aux_tensor(name)
    return (Stored if aux.op == "store" else Largest)(region, aux, region.window(aux, side))
