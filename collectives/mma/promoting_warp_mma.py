"""FP8 warp MMA on Ada, which keeps fewer bits of its sum than f32 has."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32

from cutebuild.collectives.contracts import Context, Place, Work
from cutebuild.collectives.mma.registers import RegisterTile
from cutebuild.collectives.mma.sparse_warp_mma import SparseWarpMma
from cutebuild.collectives.mma.warp_mma import WarpMma
from cutebuild.collectives.pipelines import Consumer, PipelineState


@dataclass(frozen=True)
class PromotingWarpMma:
    """The plain MMAs sum one stage at a time, and that is added up in true f32."""

    plain: WarpMma
    acc: RegisterTile
    place: Place

    @staticmethod
    def create(ctx: Context, warp: Int32) -> PromotingWarpMma:
        plain = (SparseWarpMma if ctx.plan.sparse else WarpMma).create(ctx, warp)
        total = RegisterTile.of_warp(ctx, "total")
        return PromotingWarpMma(plain, total, plain.place)

    def multiply(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        def promote(_: Int32) -> None:
            self.acc.add(self.plain.acc)
            self.plain.acc.clear()

        self.acc.clear()
        return self.plain.multiply(work, stages, pipe_state, promote)
