"""Mixed-input wgmma: the consumers convert each stage while their MMAs on the stage before are in flight."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.collectives.load.converter import StageConverter
from cutebuild.collectives.mma.wgmma import Wgmma
from cutebuild.collectives.pipelines import Consumer, PipelineState
from cutebuild.spec import geometry


@dataclass(frozen=True)
class MixedInputWgmma(Wgmma):
    converter: StageConverter

    @staticmethod
    def create(ctx: Context, warp: Int32) -> Wgmma:
        converter = StageConverter(ctx, 32 * warp + ctx.lane, 32 * geometry.consumer_group_warps(ctx.plan))
        return MixedInputWgmma(**vars(Wgmma.create(ctx, warp)), converter=converter)

    def await_stage(self, work: Work, k: Int32, stages: Consumer, pipe_state: PipelineState) -> None:
        stages.pipeline.wait_full(pipe_state)
        self.converter.convert(work, k, pipe_state.stage, pipe_state.stage)
        consumer_group = ptx.divide(self.ctx.warp, geometry.consumer_group_warps(self.ctx.plan))[0]
        ptx.asm(f"bar.sync $0, {self.converter.threads};", self.ctx.first_named_barrier + consumer_group)
