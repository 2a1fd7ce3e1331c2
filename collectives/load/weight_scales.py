"""A converted weight's f32 scales as part of each stage. TMA cannot follow their strides, so lanes copy."""

from __future__ import annotations

from cutlass import Int32, cute

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context, Role, Work, row_of_a
from cutebuild.collectives.load.feeds import OperandFeed, first_scale_atom
from cutebuild.collectives.load.tma import TmaLoad
from cutebuild.collectives.mma.blockwise import scale_address
from cutebuild.collectives.pipelines import PipelineState
from cutebuild.spec import geometry


def copy_weight_scales(ctx: Context, work: Work, k: Int32, stage: Int32) -> None:
    """Run by one warp. Each run of rows has those of the stage's blocks side by side."""
    operand, size = str(geometry.blockwise_weight(ctx.plan)), ctx.layout.regions["weight_scales"].bytes
    first = ctx.start_of("weight_scales") + stage * size

    def copy(index: Int32) -> Int32:
        run, block = ptx.divide(index, geometry.scale_atoms_along_k(ctx.plan, operand))
        length = geometry.rows_per_weight_scale(ctx.plan, operand)
        if operand == "a" and geometry.in_halves(ctx.plan, "a"):
            row = row_of_a(ctx, work, (run & -2) * length + (run & 1))
        else:
            row = OperandFeed(ctx.plan, operand).row(ctx, work, run * length)
        source = scale_address(ctx, work, operand, row, first_scale_atom(ctx.plan, operand, k) + block)
        ptx.asm("cp.async.ca.shared.global [$0], [$1], 4;", first + 4 * index, source)
        return index + 32

    if size <= 4 * 32:
        flow.when(ctx.lane < size // 4, lambda: copy(ctx.lane))
    else:
        flow.repeat_while(lambda index: index < size // 4, ctx.lane, copy)


class WeightScalesLoad(TmaLoad):
    def roles(self) -> dict[str, Role]:
        role = super().roles()["load"]

        def end(pipe_state: PipelineState) -> None:
            ptx.asm("cp.async.wait_all;")
            role.end(pipe_state)

        return {"load": Role(role.begin, role.step, end, role.warm_up)}

    def load_stage(self, work: Work, k: Int32, pipe_state: PipelineState) -> PipelineState:
        after = super().load_stage(work, k, pipe_state)
        copy_weight_scales(self.ctx, work, k, pipe_state.stage)
        cute.arch.sync_warp()
        ptx.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", self.pipeline.full(pipe_state))
        return after
