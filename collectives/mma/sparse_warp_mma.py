"""Sparse warp-level MMA (mma.sp), plain and block-scaled. A step reads 32 bytes of A and 64 of B."""

from __future__ import annotations

from cutlass import Int32

from cutebuild.collectives.contracts import Work
from cutebuild.collectives.mma.metadata import metadata_word, steps_per_half
from cutebuild.collectives.mma.warp_mma import Fragment, FragmentReader, WarpMma


class CompressedReader(FragmentReader):
    def read(self, work: Work, k: Int32, stage: Int32, step: int, previous: Fragment | None) -> Fragment:
        fragment = super().read(work, k, stage, step, previous)
        if previous and step % steps_per_half(self.ctx.plan):
            return fragment._replace(metadata=previous.metadata)
        rows = (self.first_row + row for row in range(0, self.rows, 16))
        words = tuple(metadata_word(self.ctx, work, k, stage, row, step) for row in rows)
        return fragment._replace(metadata=words)


class DoubleDepthReader(FragmentReader):
    def matrices(self, stage: Int32, step: int, row: int) -> tuple[Int32, ...]:
        near, far = super().matrices(stage, 2 * step, row), super().matrices(stage, 2 * step + 1, row)
        return (*near[:2], *far[:2], *near[2:], *far[2:])


class SparseWarpMma(WarpMma):
    readers = CompressedReader, DoubleDepthReader

    @property
    def opcode(self) -> str:
        plan, rest = self.ctx.plan, super().opcode.removeprefix("mma.sync.aligned.")
        needs_kind = plan.kind == "f8f6f4" and plan.acc == "f16" and not rest.startswith("kind")
        return f"mma.sp::ordered_metadata.sync.aligned.{'kind::f8f6f4.' if needs_kind else ''}{rest}"
