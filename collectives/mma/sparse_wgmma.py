"""Hopper's sparse warpgroup MMA: the values come from shared memory, and the metadata from registers."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Boolean, Int32, cute

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.collectives.mma.metadata import MetadataReader, steps_per_half
from cutebuild.collectives.mma.wgmma import Metadata, PromotingWgmma, Release, Wgmma
from cutebuild.collectives.pipelines import Pipeline, PipelineState


@dataclass(frozen=True)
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
        reader, count = MetadataReader(self.ctx, self.place.row), steps_per_half(self.ctx.plan)
        halves = sorted({step // count for step in steps})
        words = {half: reader.word(work, k, pipe_state.stage, 64 * mma_row, half * count) for half in halves}
        return {step: (words[step // count], step % count) for step in steps}

    def multiply(
        self,
        work: Work,
        pipeline: Pipeline,
        pipe_state: PipelineState,
        release: Release,
        issued: Callable[[], None],
    ) -> PipelineState:
        def fenced(pipe_state: PipelineState, only_if: Boolean | None) -> None:
            ptx.fence_async_shared()  # the metadata must have been read before TMA writes the stage again
            cute.arch.sync_warp()
            release(pipe_state, only_if)

        return super().multiply(work, pipeline, pipe_state, fenced, issued)


@dataclass(frozen=True)
class SparsePromotingWgmma(SparseWgmma, PromotingWgmma):
    """The promoting loop, with the sparse one's metadata and fence."""
