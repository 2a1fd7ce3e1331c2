"""The tcgen05 mainloop for narrow weights: four more warps widen each stage between its load and its MMAs.

A widened copy is up to four times as large as what was loaded, so the copies have a shorter ring.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32, cute

from cutebuild.collectives import flow, pipelines, ptx
from cutebuild.collectives.contracts import Context, Role, Sink, Work
from cutebuild.collectives.load.widening import StageWidener
from cutebuild.collectives.mainloop.tmem import TmemMainloop
from cutebuild.collectives.math.umma import Umma
from cutebuild.collectives.pipelines import Ring
from cutebuild.spec import geometry
from cutebuild.spec.plan import Plan

WIDENING_WARPS = 4


class _WidenedSlot(NamedTuple):
    stage: Int32
    lap: Int32
    copy: Int32


@dataclass(frozen=True)
class _WidenedRing(Ring):
    """The stages as the MMAs see them: one is full once its copy is."""

    copies: int

    @staticmethod
    def start() -> Any:
        return _WidenedSlot(*Ring.start(), Int32(0))

    def after(self, slot: Any) -> Any:
        return _WidenedSlot(
            *Ring.after(self, slot), ptx.select(slot.copy == self.copies - 1, 0, slot.copy + 1)
        )


@dataclass(frozen=True)
class _WidenedUmma(Umma):
    def multiply_stage(self, work: Work, k: Int32, slot: Any, acc: Int32) -> None:
        of_a, of_b = (slot.copy if geometry.wide_tile(self.ctx.plan, x) else slot.stage for x in "ab")
        self.issue_stages(work, k, of_a, of_b, acc)


class WideningTmemMainloop(TmemMainloop):
    @staticmethod
    def warps(plan: Plan) -> int:
        return TmemMainloop.warps(plan) + WIDENING_WARPS

    def __init__(self, ctx: Context, epilogue: Sink) -> None:
        super().__init__(ctx, epilogue)
        plan, self.math = ctx.plan, _WidenedUmma
        widened = ctx.barriers.add(plan.stages, WIDENING_WARPS * plan.cta_group)
        self.ready = _WidenedRing(plan.stages, widened, self.ring.empty_barriers, geometry.wide_stages(plan))

    def roles(self) -> list[Role]:
        return [*super().roles(), Role(WIDENING_WARPS, self.ready.start, self.widen, lambda _: None)]

    def widen(self, work: Work, slot: Any) -> Any:
        """A CTA's copy is read by its own tensor core, so a pair's signal needs no more than the CTA's scope.

        A release to the cluster would put a fence for the whole GPU in every stage.
        """
        ctx, copies = self.ctx, geometry.wide_stages(self.ctx.plan)
        thread = 32 * (ctx.warp - TmemMainloop.warps(ctx.plan)) + ctx.lane
        widener = StageWidener(ctx, thread, 32 * WIDENING_WARPS)

        def stage(k: Int32, slot: Any) -> Any:
            self.ring.wait_full(slot)
            if copies < self.ring.stages:
                self.ring.wait_released(self.ring.before(slot, copies))
            widener.widen(work, k, slot.stage, slot.copy)
            cute.arch.sync_warp()
            pipelines.arrive(self.ready.full(slot), ctx.lane == 0, self.leader)
            return self.ready.after(slot)

        return flow.repeat(work.k_begin, work.k_end, slot, stage)
