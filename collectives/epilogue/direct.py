"""The store from registers straight to global memory. It needs no shared memory and no alignment."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Arguments, Context
from cutebuild.collectives.epilogue.region import Region, Window
from cutebuild.collectives.epilogue.subtile import Subtile, pieces
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.plan import Plan


def store_subtile(lane: Int32, window: Window, format: Format, subtile: Subtile) -> None:
    bits, stride = format.bits, format.bits * window.step
    corner = (
        window.start + Int64(subtile.line + (lane >> 2)) * window.pitch + (Int64(subtile.place) * stride >> 3)
    )
    for line, place, pair in subtile:
        first, second = (subtile.holds(lane, line, place + i) for i in (0, 1))
        for piece in pieces(pair, format.element, lane):
            address = corner + Int64(piece.offset * window.step) + line * window.pitch + place * stride // 8
            if bits < 8:
                inside = first if piece.only_if is None else first & piece.only_if
                ptx.store("global", address, 1, piece.words, inside)
            elif window.paired:
                ptx.store("global", address, piece.size, piece.words, second)
                ptx.store("global", address, bits // 8, piece.words[:1], first ^ second)
            else:
                upper: Int32 = piece.words[1] if bits == 32 else piece.words[0] >> bits
                ptx.store("global", address, bits // 8, piece.words[:1], first)
                ptx.store("global", address + stride // 8, bits // 8, (upper,), second)


@dataclass(frozen=True)
class DirectWrite:
    ctx: Context

    @staticmethod
    def maps(plan: Plan, args: Arguments) -> dict[str, Any]:
        return {}

    @staticmethod
    def transposes(plan: Plan) -> bool:
        return False

    def begin(self) -> tuple[()]:
        return ()

    def write(self, region: Region, subtile: Subtile, state: tuple[()]) -> tuple[()]:
        window = region.window(region.aux_tensor("d"))
        store_subtile(region.ctx.lane, window, FORMATS[region.ctx.plan.d], subtile)
        return state

    def catch_up(self) -> None:
        pass

    def end(self, state: tuple[()]) -> None:
        pass
