"""The tcgen05 mainloop for an int4 A in groups against e4m3, on the FP8 MMA. No weight is rounded.

The codes are converted into tensor memory. The two accumulators take turns run by run, a run being as much of
K as shares its scales, and the epilogue warps scale each one and add it up in their registers.

The converting warps pass the scales on in tensor memory too, a column a run, so a stage is free as soon as
its MMAs are complete. Those columns are a ring that needs no barrier: a warp writes a stage's scales when the
MMAs of the stage whose copy it replaces are complete, and the last of those waited for the epilogue to finish
all runs but the one before it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from cutlass import Float32, Int32, cute

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context, Role, Sink, Work
from cutebuild.collectives.mainloop.tmem import Turn
from cutebuild.collectives.mainloop.tmem_a import TmemALoop
from cutebuild.collectives.mma import tensor_memory
from cutebuild.collectives.mma.conversion import E4m3Converter, spread
from cutebuild.collectives.mma.registers import RegisterTile
from cutebuild.collectives.pipelines import PipelineState
from cutebuild.spec import geometry, widening

_COLUMNS_AT_ONCE = 64


class Int4Fp8TmemLoop(TmemALoop):
    """The converting and the epilogue warps each carry their place in the ring, before their other state."""

    def __init__(self, ctx: Context, epilogue: Sink) -> None:
        super().__init__(ctx, epilogue)
        length = geometry.int4_run(ctx.plan)
        self.acc = RegisterTile.of_warp(ctx, "acc")
        self.runs = [range(x, x + length, ctx.plan.instruction_k) for x in range(0, ctx.plan.tile[2], length)]

    def roles(self) -> dict[str, Role]:
        return super().roles() | {
            "convert": Role(lambda: self.attach((Int32(0), self.ready.start())), self.convert),
            "epilogue": Role(
                lambda: self.attach((Int32(0), self.epilogue.begin())),
                self.consume,
                lambda turn: self.epilogue.end(turn.carried[1]),
            ),
        }

    def in_ring(self, place: Int32, runs: ptx.Int) -> Int32:
        """The place so many runs on."""
        return ptx.divide(place + runs, widening.SCALE_RING_STAGES * len(self.runs))[1]

    def scale_column(self, turn: Turn, place: Int32) -> Int32:
        return turn.tmem + (32 * (self.ctx.warp & 3) << 16) + self.layout.a_scales + place

    def convert(self, work: Work, turn: Turn) -> Turn:
        ctx, (first, pipe_state) = self.ctx, turn.carried
        source, row = E4m3Converter(ctx, "a"), 32 * (ctx.warp & 3) + ctx.lane

        def place(k: Int32) -> Int32:
            return self.in_ring(first, (k - work.k_begin) * len(self.runs))

        def pass_scales(k: Int32, stage: Int32) -> None:
            into = self.scale_column(turn, place(k))
            for i, word in enumerate([source.scale_word(work, k, stage, row, x.start) for x in self.runs]):
                tensor_memory.store_rows(into + i, [word])

        def stage(k: Int32, pipe_state: Any) -> None:
            self.store_copy(work, k, pipe_state, turn.tmem)
            is_first = len(self.converters) == 4 or ctx.warp < self.converters.start + 4
            flow.when(is_first, lambda: pass_scales(k, pipe_state.stage))
            self.finish_stores()

        return turn._replace(carried=(place(work.k_end), self.convert_each(work, pipe_state, stage)))

    def multiply_tile(self, work: Work, turn: Turn) -> Turn:
        math, release = self.math.create(self.ctx, turn.tmem), self.releaser()

        def stage(k: Int32, turn: Turn) -> Turn:
            self.ready.wait_full(turn.carried)
            for run in self.runs:
                self.handovers.wait_empty(turn.handover)
                tensor_memory.fence_after_sync()
                with cute.arch.elect_one():
                    math.multiply_run(work, turn.carried, self.accumulator(turn), run, False)
                    self.hand_over(turn)
                    if run is self.runs[-1]:
                        release(turn.carried)
                turn = turn._replace(handover=self.handovers.after(turn.handover))
            return turn._replace(carried=self.ready.after(turn.carried))

        return flow.repeat(work.k_begin, work.k_end, turn, stage)

    def consume(self, work: Work, turn: Turn) -> Turn:
        def run(_: Int32, state: tuple[PipelineState, Int32]) -> tuple[PipelineState, Int32]:
            handover, place = state
            partial = self.take_over(Turn(turn.tmem, handover, ()))
            own = [tensor_memory.load_row(self.scale_column(turn, place))]
            for mma_row in range(self.acc.mma_rows):
                scales = [spread(own, 16 * mma_row + half, self.ctx.lane >> 2) for half in (0, 8)]
                for column in range(0, self.acc.columns, _COLUMNS_AT_ONCE):
                    values = partial.read(mma_row, column, min(_COLUMNS_AT_ONCE, self.acc.columns - column))
                    self.add_scaled(mma_row, column, values, scales)
            return self.handovers.after(handover), self.in_ring(place, 1)

        consume, (place, carried) = self.epilogue.prepare(work, self.place), turn.carried
        self.acc.clear()
        count = (work.k_end - work.k_begin) * len(self.runs)
        handover, place = flow.repeat(0, count, (turn.handover, place), run)
        return Turn(turn.tmem, handover, (place, consume(self.acc, carried)))

    def add_scaled(self, mma_row: int, column: int, values: Sequence[Any], scales: Sequence[Float32]) -> None:
        totals = self.acc.names(mma_row, column, 2 * len(values))
        lines = (f"fma.rn.f32 {total}, ${2 + i}, ${i >> 1 & 1}, {total};" for i, total in enumerate(totals))
        ptx.asm("\n".join(lines), *scales, *values)
