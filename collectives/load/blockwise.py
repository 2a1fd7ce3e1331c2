"""f32 block scales as part of each stage, so that the warps that multiply never wait for global memory.

The scales may have any strides, which TMA cannot follow, so a warp copies them a word at a time. It takes
those of several stages at once: a row's usually lie side by side, and every line of memory that a copy
touches takes a turn of shared memory from the MMAs.
"""

from __future__ import annotations

from cutlass import Int32, cute

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Role, Work, row_of_b
from cutebuild.collectives.load.tma import TmaLoad
from cutebuild.collectives.mma.blockwise import scale_address, scale_slot
from cutebuild.collectives.pipelines import Pipeline, PipelineState
from cutebuild.spec import geometry


class BlockwiseLoad(TmaLoad):
    def roles(self) -> dict[str, Role]:
        def end(_: PipelineState) -> None:
            ptx.asm("cp.async.wait_all;")

        return super().roles() | {"scales": Role(Pipeline.start, self.copy_tile, end)}

    def copy_tile(self, work: Work, pipe_state: PipelineState) -> PipelineState:
        ctx = self.within(work).ctx
        (rows, columns), region = geometry.staged_scales(ctx.plan), ctx.layout.regions["f32_scales"]
        run, together = geometry.columns_per_scale(ctx.plan) or 1, 4 if ctx.plan.stages >= 3 else 2
        line, ahead = ptx.divide(ctx.lane, together)

        def copy(operand: str, count: int, place: Int32, k: Int32) -> None:
            def some(index: Int32) -> Int32:
                row = work.m + index if operand == "a" else row_of_b(ctx, work, index * run)
                source = scale_address(ctx, work, operand, row, k)
                ptx.asm("cp.async.ca.shared.global [$0], [$1], 4;", place + 4 * index, source)
                return index + 32 // together

            flow.repeat_while(lambda index: (index < count) & (k < work.k_end), line, some)

        def copy_ahead(k: Int32, pipe_state: PipelineState) -> None:
            """The slots ahead were last read a whole round of stages ago, so they are free."""
            slot = ptx.divide(scale_slot(ctx, pipe_state) + ahead, 2 * ctx.plan.stages)[1]
            place = ctx.start_of("f32_scales") + slot * (region.bytes // 2)
            copy("a", rows, place, k + ahead)
            copy("b", columns, place + 4 * rows, k + ahead)

        def stage(k: Int32, pipe_state: PipelineState) -> PipelineState:
            self.pipeline.wait_empty(pipe_state)
            flow.when(k - work.k_begin & together - 1 == 0, lambda: copy_ahead(k, pipe_state))
            cute.arch.sync_warp()
            ptx.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", self.pipeline.full(pipe_state))
            return self.pipeline.after(pipe_state)

        return flow.repeat(work.k_begin, work.k_end, pipe_state, stage)
