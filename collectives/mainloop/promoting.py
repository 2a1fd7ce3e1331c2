"""The tcgen05 mainloop for FP8 with f32 scales: the two accumulators take turns stage by stage.

While one is filled with a stage's sum, the draining warps scale the other and add it up in their registers.
"""

from __future__ import annotations

from cutlass import Int32

from cutebuild.collectives import flow
from cutebuild.collectives.contracts import Context, Sink, Work
from cutebuild.collectives.mainloop.tmem import TmemMainloop, Turn
from cutebuild.collectives.math.blockwise import Scales
from cutebuild.collectives.math.registers import RegisterTile
from cutebuild.collectives.pipelines import Slot
from cutebuild.spec import geometry

_COLUMNS_AT_ONCE = 64


class PromotingTmemMainloop(TmemMainloop):
    def __init__(self, ctx: Context, epilogue: Sink) -> None:
        super().__init__(ctx, epilogue)
        tile = geometry.warp_tile(ctx.plan)
        self.acc = RegisterTile(f"acc{ctx.cluster_size}_", tile.strips, tile.columns, "f32").declare()
        self.scales = Scales(ctx, self.place).declare()

    def multiply_tile(self, work: Work, turn: Turn) -> Turn:
        as_a_tile = super().multiply_tile
        return flow.repeat(
            work.k_begin,
            work.k_end,
            turn,
            lambda k, turn: as_a_tile(work._replace(k_begin=k, k_end=k + 1), turn),
        )

    def drain(self, work: Work, turn: Turn) -> Turn:
        def stage(k: Int32, handover: Slot) -> Slot:
            self.scales.advance(work, k)
            partial = self.take_over(Turn(turn.tmem, handover, ()))
            for strip in range(self.acc.strips):
                for column in range(0, self.acc.columns, _COLUMNS_AT_ONCE):
                    values = partial.read(strip, column, min(_COLUMNS_AT_ONCE, self.acc.columns - column))
                    self.scales.add(self.acc, strip, column, [f"${i}" for i in range(len(values))], *values)
            return self.handovers.after(handover)

        drain = self.epilogue.prepare(work, self.place)
        self.scales.fetch(work, work.k_begin)
        self.acc.clear()
        handover = flow.repeat(work.k_begin, work.k_end, turn.handover, stage)
        return Turn(turn.tmem, handover, drain(self.acc, turn.carried))
