"""For the MMAs that read shared memory: a stage's narrow operands are copied there again, converted."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from cutlass import Int32

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.collectives.mma.conversion import PIECE_BYTES, Converter
from cutebuild.spec import geometry, widening

_PIECES_AT_ONCE = 2  # a thread loads these before it stores any


@dataclass(frozen=True)
class StageConverter:
    """Threads next to each other take rows next to each other, which the swizzles spread over the banks."""

    ctx: Context
    thread: Int32
    threads: int

    def convert(self, work: Work, k: Int32, stage: Int32, copy: Int32) -> None:
        """The tensor cores may read the copy once every thread has run this and they have all met."""
        for operand in "ab":
            if widening.converted_tile(self.ctx.plan, operand):
                source = Converter(self.ctx, operand)
                self.convert_operand(partial(self.load, source, work, k, stage, copy), operand)
        ptx.fence_async_shared()

    def convert_operand(self, load: Callable[[int], Callable[[], None]], operand: str) -> None:
        pieces = geometry.operand_tile(self.ctx.plan, operand).bytes // PIECE_BYTES
        whole = range(0, pieces - self.threads + 1, self.threads)
        for i in range(0, len(whole), _PIECES_AT_ONCE):
            for store in [load(first) for first in whole[i : i + _PIECES_AT_ONCE]]:
                store()
        if rest := pieces % self.threads:
            flow.when(self.thread < rest, lambda: load(pieces - rest)())

    def load(
        self, source: Converter, work: Work, k: Int32, stage: Int32, copy: Int32, first: int
    ) -> Callable[[], None]:
        """Read the thread's piece of those from `first` on. The result converts it and stores it."""
        wide = widening.converted_tile(self.ctx.plan, source.operand)
        assert wide
        column, row = ptx.divide(first + self.thread, wide.rows)
        k_offset = column * source.piece_length
        piece = source.piece(work, k, stage, row, k_offset)

        def store() -> None:
            pairs = source.pairs(*piece)
            panel, byte = ptx.divide(2 * k_offset, wide.swizzle_bytes)
            start = self.ctx.start_of(f"{source.operand}_converted") + copy * wide.bytes
            first = start + panel * wide.panel_bytes
            for i in range(0, len(pairs), 4):
                place = ptx.swizzled(row, byte + 4 * i, wide.swizzle_bytes)
                ptx.store("shared", first + place, 16, pairs[i : i + 4])

        return store
