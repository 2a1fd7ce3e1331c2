"""An accumulator in registers.

The registers are declared in PTX and named in the instructions. The compiler's front end never sees
them, so it cannot copy one while an asynchronous MMA owns it, and a tile costs no time to trace.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cutlass import Float32

from cutebuild.collectives import convert, ptx
from cutebuild.collectives.contracts import Accumulator, Context
from cutebuild.spec import geometry


@dataclass(frozen=True)
class RegisterTile(Accumulator):
    name: str
    mma_rows: int
    columns: int
    element: str

    @staticmethod
    def of_warp(ctx: Context, name: str, element: str = "f32") -> RegisterTile:
        """Declares one for a warp's whole share of the tile."""
        tile = geometry.warp_tile(ctx.plan)
        return RegisterTile(ctx.register_name(name), tile.mma_rows, tile.columns, element).declare()

    @property
    def per_block(self) -> int:
        return 2 if self.element == "f16" else 4

    def declare(self) -> RegisterTile:
        """Call once, outside every branch and loop."""
        ptx.asm(f".reg .b32 {self.name}<{self.mma_rows * self.columns // 8 * self.per_block}>;")
        return self

    def names(self, mma_row: int, column: int, width: int) -> list[str]:
        first = (mma_row * self.columns + column) // 8 * self.per_block
        return [f"{self.name}{first + i}" for i in range(width // 8 * self.per_block)]

    def operand(self, mma_row: int, column: int, width: int) -> str:
        return "{ " + ", ".join(self.names(mma_row, column, width)) + " }"

    @property
    def every_name(self) -> list[str]:
        return self.names(0, 0, self.mma_rows * self.columns)

    def clear(self) -> None:
        ptx.asm("\n".join(f"mov.b32 {name}, 0;" for name in self.every_name))

    def scale(self, factor: float) -> None:
        ptx.asm("\n".join(f"mul.rn.f32 {name}, {name}, $0;" for name in self.every_name), Float32(factor))

    def add(self, other: RegisterTile) -> None:
        pairs = zip(self.every_name, other.every_name, strict=True)
        ptx.asm("\n".join(f"add.f32 {total}, {total}, {part};" for total, part in pairs))

    def read(self, mma_row: int, column: int, width: int) -> list[Any]:
        words = ptx.read_registers(*self.names(mma_row, column, width))
        if self.element == "f16":
            return [convert.decode(half, "f16") for word in words for half in (word, word >> 16)]
        return [convert.decode(word, self.element) for word in words]
