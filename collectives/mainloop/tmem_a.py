"""The tcgen05 mainloop for a narrow A, which is converted in registers and stored to tensor memory.

The MMA reads it from there, so shared memory holds and carries only what was loaded. A row is a lane, and
each column has 32 bits of its elements.
"""

from __future__ import annotations

from typing import Any

from cutlass import Boolean, Int32

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Context, Role, Work
from cutebuild.collectives.mainloop.mixed_input import MixedInputTmemLoop
from cutebuild.collectives.mainloop.tmem import Turn
from cutebuild.collectives.mma import tensor_memory
from cutebuild.collectives.mma.conversion import converter_of
from cutebuild.collectives.mma.umma import Umma
from cutebuild.spec import tmem_layout, widening

_PIECES_AT_ONCE = 4  # a thread loads these before it stores any


def _copy(ctx: Context, tmem: Int32, pipe_state: Any) -> Int32:
    return (
        tmem
        + tmem_layout.tmem_map(ctx.plan).a_converted
        + pipe_state.copy * widening.converted_columns(ctx.plan)
    )


def _columns(ctx: Context, elements: ptx.Int) -> ptx.Int:
    return elements >> (2 if ctx.plan.widened == "e4m3" else 1)


class TmemAUmma(Umma):
    def multiply_stage(self, work: Work, k: Int32, pipe_state: Any, acc: Int32) -> None:
        plan = self.ctx.plan
        self.multiply_run(
            work, pipe_state, acc, range(0, plan.tile[2], plan.instruction_k), k != work.k_begin
        )

    def multiply_run(self, work: Work, pipe_state: Any, acc: Int32, run: range, keep: Boolean | bool) -> None:
        """Some of a stage's steps of K. `keep` says whether they add to what the accumulator has."""
        first = _copy(self.ctx, self.tmem, pipe_state)
        for k_offset in run:
            operands = first + _columns(self.ctx, k_offset), self.b.at(pipe_state.stage, k_offset)
            self.issue(work, acc, operands, k_offset, keep if k_offset == run.start else True)


class TmemALoop(MixedInputTmemLoop):
    """A warp reaches only the 32 lanes that its number gives it. Two that share them each take half of K."""

    @property
    def users(self) -> int:
        return super().users + len(self.converters)

    def roles(self) -> dict[str, Role]:
        return super().roles() | {"convert": Role(lambda: self.attach(self.ready.start()), self.convert)}

    def convert(self, work: Work, turn: Turn) -> Turn:
        def stage(k: Int32, pipe_state: Any) -> None:
            self.store_copy(work, k, pipe_state, turn.tmem)
            self.finish_stores()

        return turn._replace(carried=self.convert_each(work, turn.carried, stage))

    def store_copy(self, work: Work, k: Int32, pipe_state: Any, tmem: Int32) -> None:
        ctx, source = self.ctx, converter_of(self.ctx, "a")
        first_lane, depth = 32 * (ctx.warp & 3), 4 * ctx.plan.tile[2] // len(self.converters)
        start = (ctx.warp - self.converters.start >> 2 & 1) * depth if depth < ctx.plan.tile[2] else 0
        offsets = range(0, depth, source.piece_length)
        into = _copy(ctx, tmem, pipe_state) + (first_lane << 16) + _columns(ctx, start)
        for i in range(0, len(offsets), _PIECES_AT_ONCE):
            some = offsets[i : i + _PIECES_AT_ONCE]
            pieces = [source.piece(work, k, pipe_state.stage, first_lane + ctx.lane, start + x) for x in some]
            if i == 0:
                self.wait_for_room(pipe_state)
                tensor_memory.fence_after_sync()
            for offset, piece in zip(some, pieces, strict=True):
                tensor_memory.store_rows(into + _columns(ctx, offset), source.converted(piece))

    def finish_stores(self) -> None:
        tensor_memory.wait_for_stores()
        ptx.fence_reads_before_async()
        tensor_memory.fence_before_sync()
