"""The store from registers straight to global memory. It needs no shared memory and no alignment."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Arguments, Context, Work
from cutebuild.collectives.epilogue.patch import Patch, pieces
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.plan import Plan


def store_patch(ctx: Context, name: str, format: Format, alignment: int, work: Work, patch: Patch) -> None:
    """Write a patch into the matrix that the launch arguments call `name`."""
    args, lane, bits = ctx.args, ctx.lane, format.bits
    pitch, first_line = args[f"{name}_pitch"], patch.line + (lane >> 2)
    corner = args[name] + Int64(work.batch) * args[f"{name}_batch_pitch"] + (Int64(patch.place) * bits >> 3)
    corner += Int64(first_line) * pitch
    lines_left, places_left = patch.lines - first_line, patch.places - patch.place - 2 * (lane & 3)
    for line, place, pair in patch:
        first, second = ((lines_left > line) & (places_left > place + i) for i in (0, 1))
        for piece in pieces(pair, format.element, lane):
            address = corner + Int64(piece.offset) + line * pitch + place * bits // 8
            if bits < 8:
                ptx.store(
                    "global",
                    address,
                    1,
                    piece.words,
                    first if piece.only_if is None else first & piece.only_if,
                )
            elif alignment % 2 == 0:
                ptx.store("global", address, piece.size, piece.words, second)
                ptx.store("global", address, bits // 8, piece.words[:1], first & (places_left == place + 1))
            else:
                upper: Int32 = piece.words[1] if bits == 32 else piece.words[0] >> bits
                ptx.store("global", address, bits // 8, piece.words[:1], first)
                ptx.store("global", address + bits // 8, bits // 8, (upper,), second)


@dataclass(frozen=True)
class DirectStore:
    ctx: Context

    @staticmethod
    def tensor_maps(plan: Plan, args: Arguments) -> dict[str, Any]:
        return {}

    def begin(self) -> tuple[()]:
        return ()

    def write(self, work: Work, patch: Patch, state: tuple[()]) -> tuple[()]:
        plan = self.ctx.plan
        store_patch(self.ctx, "d", FORMATS[plan.d], plan.align_d, work, patch)
        return state

    def end(self, state: tuple[()]) -> None:
        pass
