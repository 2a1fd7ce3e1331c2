"""f32 block scales as part of each stage, so that the warps that multiply never wait for global memory.

Where A's lie side by side down the rows, as our quantiser leaves them, a stage's are one bulk copy. Scales
may have any other strides too, and then a warp gathers them a word at a time, which on an H100 costs
7% for each 128 rows: every line of memory that a copy touches takes a turn of shared memory from the MMAs.
So the warp takes those of several stages at once, which then usually lie side by side.
"""

from __future__ import annotations

from cutlass import Boolean, Int32, cute

from cutebuild.collectives import flow, pipelines, ptx
from cutebuild.collectives.contracts import Context, Role, Work, row_of_a, row_of_b
from cutebuild.collectives.load.tma import TmaLoad
from cutebuild.collectives.mma.blockwise import scale_address, scale_skew, scale_slot
from cutebuild.collectives.pipelines import Pipeline, PipelineState
from cutebuild.spec import geometry
from cutebuild.spec.formats import FORMATS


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
        skew, is_one_run = scale_skew(ctx, work), _is_one_run(ctx, work)

        def gather(operand: str, count: int, place: Int32, k: Int32, barrier: Int32) -> None:
            def some(index: Int32) -> Int32:
                row = row_of_a(ctx, work, index) if operand == "a" else row_of_b(ctx, work, index * run)
                source = scale_address(ctx, work, operand, row, k)
                ptx.asm("cp.async.ca.shared.global [$0], [$1], 4;", place + 4 * index, source)
                return index + 32 // together

            flow.repeat_while(lambda index: (index < count) & (k < work.k_end), line, some)
            has_copied = line < count if count * together < 32 else None
            ptx.asm("cp.async.mbarrier.arrive.shared::cta.b64 [$0];", barrier, only_if=has_copied)

        def copy_run(place: Int32, k: Int32, barrier: Int32) -> None:
            ptx.fence_async_shared()
            ptx.asm(f"mbarrier.expect_tx.shared::cta.b64 [$0], {4 * rows};", barrier)
            ptx.asm(
                "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes "
                f"[$0], [$1], {4 * rows}, [$2];",
                *(place, scale_address(ctx, work, "a", work.m - skew, k), barrier),
            )

        def copy_ahead(k: Int32, pipe_state: PipelineState) -> None:
            """The slots ahead were last read a whole round of stages ago, so they are free."""
            slot = ptx.divide(scale_slot(ctx, pipe_state) + ahead, 2 * ctx.plan.stages)[1]
            place = ctx.start_of("f32_scales") + slot * (region.bytes // 2)
            k, barrier = k + ahead, self.pipeline.full(pipe_state)
            flow.when(
                is_one_run,
                lambda: flow.when((line == 0) & (k < work.k_end), lambda: copy_run(place, k, barrier)),
                lambda: gather("a", geometry.cta_tile(ctx.plan)[0], place + 4 * skew, k, barrier),
            )
            gather("b", columns, place + 4 * rows, k, barrier)

        def stage(k: Int32, pipe_state: PipelineState) -> PipelineState:
            self.pipeline.wait_empty(pipe_state)
            flow.when(k - work.k_begin & together - 1 == 0, lambda: copy_ahead(k, pipe_state))
            cute.arch.sync_warp()
            pipelines.arrive(self.pipeline.full(pipe_state), ctx.lane == 0)
            return self.pipeline.after(pipe_state)

        return flow.repeat(work.k_begin, work.k_end, pipe_state, stage)


def _is_one_run(ctx: Context, work: Work) -> Boolean | bool:
    """Whether a stage's scales of A are whole units of 16 bytes, side by side."""
    if FORMATS[ctx.plan.a].block_rows > 1 or geometry.in_halves(ctx.plan, "a"):
        return False
    args, first = ctx.args, work.m - scale_skew(ctx, work)
    offsets = scale_address(ctx, work, "a", first, Int32(0)) | args["a_scales_block_pitch"]
    is_inside = args["m"] - first >= geometry.staged_scales(ctx.plan)[0]
    return (args["a_scales_pitch"] == 4) & (offsets & 15 == 0) & is_inside
