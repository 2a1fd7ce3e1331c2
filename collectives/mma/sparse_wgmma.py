"""Hopper's sparse warpgroup MMA: the values come from shared memory, and the metadata from registers."""

from __future__ import annotations

from cutlass import Int32

from cutebuild.collectives.contracts import Context, Work
from cutebuild.collectives.mma.metadata import metadata_word, steps_per_half
from cutebuild.collectives.mma.wgmma import Metadata, PromotingWgmma, Wgmma
from cutebuild.collectives.pipelines import Consumer, PipelineState


class SparseWgmma(Wgmma):
    """An MMA in flight still reads its metadata register. So a stage goes in two groups, each with its own
    registers, and one group runs while the other's are loaded."""

    @staticmethod
    def create(ctx: Context, warp: Int32) -> Wgmma:
        dense = Wgmma.create(ctx, warp)
        return (SparsePromotingWgmma if isinstance(dense, PromotingWgmma) else SparseWgmma)(**vars(dense))

    @property
    def groups(self) -> list[range]:
        steps = range(len(self.k_offsets))
        return [group for group in (steps[: len(steps) // 2], steps[len(steps) // 2 :]) if group]

    @property
    def groups_in_flight(self) -> int:
        return len(self.groups) - 1

    def metadata(
        self, work: Work, k: Int32, pipe_state: PipelineState, mma_row: int, steps: range
    ) -> dict[int, Metadata]:
        row, count = self.place.row + 64 * mma_row, steps_per_half(self.ctx.plan)
        halves = sorted({step // count for step in steps})
        words = {i: metadata_word(self.ctx, work, k, pipe_state.stage, row, i * count) for i in halves}
        return {step: (words[step // count], step % count) for step in steps}

    def multiply(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        return super().multiply(work, stages.after_reads(), pipe_state)  # of the metadata


class SparsePromotingWgmma(SparseWgmma, PromotingWgmma):
    """The promoting loop, with the sparse one's metadata and fence."""
