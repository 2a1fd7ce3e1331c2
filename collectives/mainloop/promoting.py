"""The tcgen05 mainloop for FP8 with f32 scales: the two accumulators take turns stage by stage.

While one is filled with a stage's sum, the epilogue warps scale the other and add it up in their registers.
"""

from __future__ import annotations

from cutlass import Int32

from cutebuild.collectives import flow
from cutebuild.collectives.contracts import Context, Sink, Work
from cutebuild.collectives.mainloop.tmem import TmemLoop, Turn
from cutebuild.collectives.mma.blockwise import Scales
from cutebuild.collectives.mma.registers import RegisterTile
from cutebuild.collectives.pipelines import PipelineState

_COLUMNS_AT_ONCE = 64


class PromotingTmemLoop(TmemLoop):
    def __init__(self, ctx: Context, epilogue: Sink) -> None:
        super().__init__(ctx, epilogue)
        self.acc = RegisterTile.of_warp(ctx, "acc")
        self.scales = Scales(ctx, self.place).declare()

    multiply_tile = TmemLoop.multiply_by_stage

    def consume(self, work: Work, turn: Turn) -> Turn:
        def stage(k: Int32, handover: PipelineState) -> PipelineState:
            self.scales.advance(work, k)
            partial = self.take_over(Turn(turn.tmem, handover, ()))
            for mma_row in range(self.acc.mma_rows):
                for column in range(0, self.acc.columns, _COLUMNS_AT_ONCE):
                    values = partial.read(mma_row, column, min(_COLUMNS_AT_ONCE, self.acc.columns - column))
                    self.scales.add(self.acc, mma_row, column, [f"${i}" for i in range(len(values))], *values)
            return self.handovers.after(handover)

        consume = self.epilogue.prepare(work, self.place)
        self.scales.fetch(work, work.k_begin)
        self.acc.clear()
        handover = flow.repeat(work.k_begin, work.k_end, turn.handover, stage)
        return Turn(turn.tmem, handover, consume(self.acc, turn.carried))
