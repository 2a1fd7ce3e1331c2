"""The tcgen05 mainloops for FastFP32 and complex products, which sum MMAs on planes. See `spec.terms`."""

from __future__ import annotations

from dataclasses import replace
from itertools import count
from typing import Any

from cutlass import Int32

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context, Sink, Work, joined
from cutebuild.collectives.load.splitter import StageSplitter
from cutebuild.collectives.mainloop.mixed_input import MixedInputTmemLoop
from cutebuild.collectives.mainloop.tmem import TmemLoop, Turn
from cutebuild.collectives.mma.registers import RegisterTile
from cutebuild.collectives.mma.tensor_memory import TmemTile
from cutebuild.collectives.mma.umma import Umma
from cutebuild.collectives.pipelines import PipelineState
from cutebuild.spec import terms, tmem_layout

_NEGATED_A = 1 << 13  # in the instruction descriptor
_COLUMNS_AT_ONCE = 32


def _part_columns(ctx: Context) -> int:
    return tmem_layout.tmem_map(ctx.plan).width // terms.tmem_sums(ctx.plan)


class TermsUmma(Umma):
    def multiply_stage(self, work: Work, k: Int32, pipe_state: Any, acc: Int32) -> None:
        """A band's first MMA on a part brings the lighter bands' sum to its weight, or starts a new one."""
        plan, index = self.ctx.plan, pipe_state.copy if self.ctx.plan.is_split else pipe_state.stage
        planes = [Umma.create(self.ctx.of_plane(i), self.tmem) for i in range(terms.planes(plan))]
        for place, band in enumerate(terms.bands(plan)):
            begun = set()
            for term in band:
                number = place * terms.parts(plan) + term.part
                starts, flags = number < terms.tmem_sums(plan), _NEGATED_A if term.negated else 0
                into = acc + number % terms.tmem_sums(plan) * _part_columns(self.ctx)
                for k_offset in range(0, plan.tile[2], plan.instruction_k):
                    operands = planes[term.a].a.at(index, k_offset), planes[term.b].b.at(index, k_offset)
                    is_first = term.part not in begun
                    keep = k != work.k_begin if is_first and starts else True
                    shift = terms.LEVEL_BITS if is_first and not starts else 0
                    planes[0].issue(work, into, operands, k_offset, keep, flags, shift=shift)
                    begun.add(term.part)


class TermsTmemLoop(TmemLoop):
    def take_parts(self, turn: Turn) -> list[TmemTile]:
        """The accumulator goes back once all its parts have been read."""
        whole, parts, read = self.take_over(turn), terms.tmem_sums(self.ctx.plan), count(1)

        def release() -> None:
            if next(read) == parts:
                whole.release()

        addresses = (whole.address + part * _part_columns(self.ctx) for part in range(parts))
        return [replace(whole, address=address, release=release, blocks={}) for address in addresses]

    def consume(self, work: Work, turn: Turn) -> Turn:
        consume = self.epilogue.prepare(work, self.place)
        carried = consume(joined(self.take_parts(turn)), turn.carried)
        return Turn(turn.tmem, self.handovers.after(turn.handover), carried)


class SplittingTmemLoop(TermsTmemLoop, MixedInputTmemLoop):
    def convert(self, work: Work, pipe_state: Any) -> Any:
        thread = 32 * (self.ctx.warp - self.converters.start) + self.ctx.lane
        splitter = StageSplitter(self.ctx, thread, 32 * len(self.converters))

        def stage(_: Int32, pipe_state: Any) -> None:
            self.wait_for_room(pipe_state)
            for piece in splitter.pieces(pipe_state.stage, pipe_state.copy):
                piece()
            ptx.fence_async_shared()

        return self.convert_each(work, pipe_state, stage)


def _weighted(bands: list[TmemTile], at: tuple[int, int, int]) -> list[Any]:
    """Some columns of the sum of these bands, of which the lightest is the first."""
    values = bands[0].read(*at)
    for band in bands[1:]:
        values = [x * 2.0**-terms.LEVEL_BITS + y for x, y in zip(values, band.read(*at), strict=True)]
    return values


class FastFp32TmemLoop(SplittingTmemLoop):
    """The two accumulators take turns stage by stage, and are added up with rounding, which the MMAs lack."""

    def __init__(self, ctx: Context, epilogue: Sink) -> None:
        super().__init__(ctx, epilogue)
        self.totals = [RegisterTile.of_warp(ctx, f"acc_{part}_") for part in range(terms.parts(ctx.plan))]

    multiply_tile = TmemLoop.multiply_by_stage

    def consume(self, work: Work, turn: Turn) -> Turn:
        def stage(_: Int32, handover: PipelineState) -> PipelineState:
            sums = self.take_parts(Turn(turn.tmem, handover, ()))
            for part, total in enumerate(self.totals):
                for mma_row in range(total.mma_rows):
                    for column in range(0, total.columns, _COLUMNS_AT_ONCE):
                        at = mma_row, column, min(_COLUMNS_AT_ONCE, total.columns - column)
                        lines = (f"add.f32 {name}, {name}, ${i};" for i, name in enumerate(total.names(*at)))
                        ptx.asm("\n".join(lines), *_weighted(sums[part :: len(self.totals)], at))
            return self.handovers.after(handover)

        consume = self.epilogue.prepare(work, self.place)
        for total in self.totals:
            total.clear()
        handover = flow.repeat(work.k_begin, work.k_end, turn.handover, stage)
        return Turn(turn.tmem, handover, consume(joined(self.totals), turn.carried))
