"""The tcgen05 mainloop for narrow weights: four more warps widen each stage between its load and its MMAs."""

from __future__ import annotations

from cutlass import Int32, cute

from cutebuild.collectives import flow, pipelines, ptx
from cutebuild.collectives.contracts import Context, Role, Sink, Work
from cutebuild.collectives.load.widening import StageWidener
from cutebuild.collectives.mainloop.tmem import TmemMainloop
from cutebuild.collectives.pipelines import Ring, Slot
from cutebuild.spec.plan import Plan

WIDENING_WARPS = 4


class _WidenedRing(Ring):
    def wait_full(self, slot: Slot) -> None:
        pipelines.wait(self.full(slot), slot.lap, from_cluster=True)


class WideningTmemMainloop(TmemMainloop):
    @staticmethod
    def warps(plan: Plan) -> int:
        return TmemMainloop.warps(plan) + WIDENING_WARPS

    def __init__(self, ctx: Context, epilogue: Sink) -> None:
        super().__init__(ctx, epilogue)
        widened = ctx.barriers.add(ctx.plan.stages, WIDENING_WARPS * ctx.plan.cta_group)
        self.ready = _WidenedRing(ctx.plan.stages, widened, self.ring.empty_barriers)

    def roles(self) -> list[Role]:
        return [*super().roles(), Role(WIDENING_WARPS, Ring.start, self.widen, lambda _: None)]

    def widen(self, work: Work, slot: Slot) -> Slot:
        ctx = self.ctx
        thread = 32 * (ctx.warp - TmemMainloop.warps(ctx.plan)) + ctx.lane
        widener, leader = StageWidener(ctx, thread, 32 * WIDENING_WARPS), ctx.rank & -ctx.plan.cta_group

        def stage(k: Int32, slot: Slot) -> Slot:
            self.ring.wait_full(slot)
            widener.widen(work, k, slot.stage)
            cute.arch.sync_warp()
            arrive = "mbarrier.arrive.release.cluster.shared::cluster.b64 _, [$0];"
            ptx.asm(arrive, ptx.in_cta(self.ready.full(slot), leader), only_if=ctx.lane == 0)
            return self.ring.after(slot)

        return flow.repeat(work.k_begin, work.k_end, slot, stage)
