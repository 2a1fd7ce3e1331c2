"""Warp MMA on narrow weights, which are converted in registers on their way from shared memory.

An MMA sums over K in any order that A and B agree on. So of each 32 elements of K, lane t of four takes the
eight from 8t on, of both operands, and gives them to two MMAs: weights need no order but their own.
"""

from __future__ import annotations

from math import gcd

from cutlass import Int32

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Work
from cutebuild.collectives.mma.conversion import Converter
from cutebuild.collectives.mma.warp_mma import Fragment, FragmentReader, WarpMma

STEP = 32


class NarrowReader(FragmentReader):
    """A lane's eight elements and their scales as they are stored, for each 8 rows."""

    def read(self, work: Work, k: Int32, stage: Int32, step: int, previous: Fragment | None) -> Fragment:
        source, lane = Converter(self.ctx, self.operand), self.ctx.lane
        format, row = source.format, self.first_row + (lane >> 2)
        k_offset, along = STEP * step, 8 * (lane & 3)
        rows, pitch = range(0, self.rows, 8), source.tile.swizzle_bytes
        if format.is_prepared:
            first = source.address(stage, row, k_offset)
            words = tuple(source.restored(ptx.load_shared(first + i * pitch, 16), lane & 3) for i in rows)
        else:
            first = source.address(stage, row, k_offset, along)
            words = tuple(x for i in rows for x in ptx.load_shared(first + i * pitch, format.bits))
        if not format.scale or (previous and source.grain % STEP == 0 and k_offset % source.grain):
            return Fragment(words, previous.scales if previous else ())
        places = [along + j for j in range(0, 8, gcd(source.grain, 8))] if source.grain % STEP else [0]
        scales = (source.scale(work, k, stage, row + i, k_offset, place) for i in rows for place in places)
        return Fragment(words, tuple(scales))


class MixedInputWarpMma(WarpMma):
    readers = NarrowReader, NarrowReader

    @property
    def steps(self) -> int:
        return self.ctx.plan.tile[2] // STEP

    def issue(self, step: int, a: Fragment, b: Fragment) -> None:
        rows, columns = self.converted("a", a), self.converted("b", b)
        for i in (0, 2):
            left = [rows[r + half][i + j] for r in range(0, len(rows), 2) for j in (0, 1) for half in (0, 1)]
            right = [column[i + j] for column in columns for j in (0, 1)]
            super().issue(step, Fragment(tuple(left), ()), Fragment(tuple(right), ()))

    def converted(self, operand: str, stored: Fragment) -> list[list[Int32]]:
        """Four pairs for each 8 rows."""
        source = Converter(self.ctx, operand)
        pairs = source.pairs(stored.registers, stored.scales)
        return [pairs[i : i + 4] for i in range(0, len(pairs), 4)]
