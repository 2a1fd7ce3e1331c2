"""Splitting a stage of f32 or c64, in either layout, into the K-major planes of `spec.terms`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from cutlass import Float32, Int32

from cutebuild.collectives import convert, flow, ptx
from cutebuild.collectives.contracts import Context
from cutebuild.collectives.ptx import f32
from cutebuild.spec import geometry, terms

_RUN = 8  # of a row's elements, which a thread splits at a time


def _three_bf16(pair: Sequence[Float32]) -> list[Int32]:
    """Two values' words of each level. Their sum is exact, for subnormals too.

    Cutting towards zero gives all three the value's sign, so the terms of a product that overflows cannot
    cancel. Only the last level keeps an infinity, and that is multiplied only by the other's first, which is
    zero only if the other is below 2^-133.
    """
    words = []
    for _ in range(2):
        words.append(ptx.pure(Int32, "cvt.rz.satfinite.bf16x2.f32 #0, $1, $0;", *pair))
        taken = zip(pair, convert.decode_pair(words[-1], "bf16"), strict=True)
        pair = [f32("mul.rn", f32("sub.rn", x, y), 2.0**terms.LEVEL_BITS) for x, y in taken]
    return [*words, convert.encode_pair(pair[0], pair[1], "bf16")[0]]


@dataclass(frozen=True)
class StageSplitter:
    """Threads next to each other take rows next to each other, which the swizzles spread over the banks."""

    ctx: Context
    thread: Int32
    threads: int

    def pieces(self, stage: Int32, copy: Int32) -> list[Callable[[], None]]:
        """The thread's work. The MMAs may read the copy once all have done it, fenced and met."""
        found: list[Callable[[], None]] = []
        for operand in "ab":
            tile = geometry.operand_tile(self.ctx.plan, operand)
            runs = tile.rows * tile.k // _RUN
            for first in range(0, runs, self.threads):
                exists = first + self.threads <= runs or self.thread < runs - first
                found.append(partial(flow.when, exists, partial(self.split, operand, stage, copy, first)))
        return found

    def split(self, operand: str, stage: Int32, copy: Int32, first: int) -> None:
        plan, tile = self.ctx.plan, geometry.plane_tile(self.ctx.plan, operand)
        run, row = ptx.divide(first + self.thread, tile.rows)
        words, parts = self.read(operand, stage, row, run), terms.parts(plan)
        planes = [plane for part in range(parts) for plane in self.planes_of(words[part::parts])]
        for i, plane in enumerate(planes):
            start = self.ctx.start_of(terms.plane_buffer(plan, operand, i)) + copy * tile.bytes
            for at in range(0, len(plane), 4):
                ptx.store(
                    "shared", start + _place(tile, row, 4 * (run * len(plane) + at)), 16, plane[at : at + 4]
                )

    def planes_of(self, words: Sequence[Int32]) -> list[Sequence[Int32]]:
        if not self.ctx.plan.fast_fp32:
            return [[ptx.rounded_to_tf32(word) for word in words]]
        values = [convert.decode(word, "f32") for word in words]
        return [*zip(*(_three_bf16(values[i : i + 2]) for i in range(0, _RUN, 2)), strict=True)]

    def read(self, operand: str, stage: Int32, row: Int32, run: Int32) -> list[Int32]:
        tile = geometry.operand_tile(self.ctx.plan, operand)
        start, size = self.ctx.start_of(operand) + stage * tile.bytes, tile.bits // 8
        if tile.k_major:
            places = [_place(tile, row, run * _RUN * size + byte) for byte in range(0, _RUN * size, 16)]
        else:
            places = [_place(tile, run * _RUN + line, row * size) for line in range(_RUN)]
        return [
            word for place in places for word in ptx.load_shared(start + place, 16 if tile.k_major else size)
        ]


def _place(tile: geometry.OperandTile, line: Int32, byte: Int32) -> Int32:
    panel, within = ptx.divide(byte, tile.swizzle_bytes)
    return panel * tile.panel_bytes + ptx.swizzled(line, within, tile.swizzle_bytes)
