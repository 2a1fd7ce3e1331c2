"""wgmma on narrow weights: the team widens each stage while its MMAs on the stage before are in flight."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.collectives.load.widening import StageWidener
from cutebuild.collectives.math.wgmma import Wgmma
from cutebuild.collectives.pipelines import Ring, Slot
from cutebuild.spec import geometry

_FIRST_BARRIER = 1  # one for each team


@dataclass(frozen=True)
class WideningWgmma(Wgmma):
    widener: StageWidener

    @staticmethod
    def create(ctx: Context, warp: Int32) -> Wgmma:
        widener = StageWidener(ctx, 32 * warp + ctx.lane, 32 * geometry.team_warps(ctx.plan))
        return WideningWgmma(**vars(Wgmma.create(ctx, warp)), widener=widener)

    def await_stage(self, work: Work, k: Int32, ring: Ring, slot: Slot) -> None:
        ring.wait_full(slot)
        self.widener.widen(work, k, slot.stage, slot.stage)
        team = ptx.divide(self.ctx.warp, geometry.team_warps(self.ctx.plan))[0]
        ptx.asm(f"bar.sync $0, {self.widener.threads};", _FIRST_BARRIER + team)
