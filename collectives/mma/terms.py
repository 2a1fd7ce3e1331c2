"""FastFP32 and complex products in registers: warp MMA or wgmma on pairs of planes. See `spec.terms`."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Self

from cutlass import Int32

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context, Place, Work, joined
from cutebuild.collectives.load.splitter import StageSplitter
from cutebuild.collectives.mma.descriptors import OperandDescriptors
from cutebuild.collectives.mma.registers import RegisterTile
from cutebuild.collectives.mma.warp_mma import Fragment, FragmentReader, WarpMma
from cutebuild.collectives.mma.wgmma import Wgmma, warpgroup_place
from cutebuild.collectives.pipelines import Consumer, PipelineState
from cutebuild.spec import geometry, terms
from cutebuild.spec.terms import Term


class _Terms:
    """The consumers split the next stage while the MMAs on this one's planes are in flight."""

    place: Place

    def __init__(self, ctx: Context, warp: Int32) -> None:
        plan = ctx.plan

        def tiles(name: str) -> list[RegisterTile]:
            return [RegisterTile.of_warp(ctx, f"{name}_{part}_") for part in range(terms.parts(plan))]

        self.ctx, self.totals = ctx, tiles("acc")
        self.sums = tiles("partial") if plan.fast_fp32 else self.totals  # what the MMAs add to
        self.acc, self.planes = joined(self.totals), [*map(ctx.of_plane, range(terms.planes(plan)))]
        self.splitter = StageSplitter(ctx, 32 * warp + ctx.lane, 32 * geometry.consumer_group_warps(plan))

    @classmethod
    def create(cls, ctx: Context, warp: Int32) -> Self:
        return cls(ctx, warp)

    def sum_band(self, band: Sequence[Term], index: Int32, meanwhile: Callable[[], None]) -> None:
        """Add the terms to `sums`, from the planes of that stage or copy."""
        raise NotImplementedError

    def multiply(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        for tile in dict.fromkeys((*self.totals, *self.sums)):
            tile.clear()
        run = self.multiply_copies if self.ctx.plan.is_split else self.multiply_stages
        pipe_state = run(work, stages.after_reads(), pipe_state)
        stages.issued()  # only now, as the other consumer warp group would write to the same copies
        return pipe_state

    def multiply_stages(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        def stage(_: Int32, pipe_state: PipelineState) -> PipelineState:
            stages.pipeline.wait_full(pipe_state)
            self.sum_band(terms.bands(self.ctx.plan)[0], pipe_state.stage, lambda: None)
            stages.release(pipe_state, None)
            return stages.pipeline.after(pipe_state)

        return flow.repeat(work.k_begin, work.k_end, pipe_state, stage)

    def multiply_copies(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        bands = terms.bands(self.ctx.plan)

        def split(pipe_state: PipelineState, copy: Int32, share: int, shares: int) -> None:
            if share == 0:
                stages.pipeline.wait_full(pipe_state)
            for piece in self.splitter.pieces(pipe_state.stage, copy)[share::shares]:
                piece()
            if share == shares - 1:
                stages.release(pipe_state, None)  # whose fence serves the copy too

        def stage(k: Int32, pipe_state: PipelineState) -> PipelineState:
            """`pipe_state` is that of the stage after."""
            copy, has_next = k - work.k_begin & 1, k + 1 < work.k_end
            for i, band in enumerate(bands):
                ahead = partial(split, pipe_state, copy ^ 1, i, len(bands))
                self.sum_band(band, copy, partial(flow.when, has_next, ahead))
                if self.ctx.plan.fast_fp32:
                    self.carry(is_last=band is bands[-1])
            self.meet()
            return flow.either(has_next, pipe_state, stages.pipeline.after, lambda same: same)

        split(pipe_state, Int32(0), 0, 1)
        self.meet()
        return flow.repeat(work.k_begin, work.k_end, stages.pipeline.after(pipe_state), stage)

    def carry(self, is_last: bool) -> None:
        """To the next band's weight. A stage's sum is then added up with rounding, which the MMAs lack."""
        for total, partial_sum in zip(self.totals, self.sums, strict=True):
            if is_last:
                total.add(partial_sum)
                partial_sum.clear()
            else:
                partial_sum.scale(2.0**-terms.LEVEL_BITS)

    def meet(self) -> None:
        ctx = self.ctx
        consumer_group = ptx.divide(ctx.warp, geometry.consumer_group_warps(ctx.plan))[0]
        ptx.asm(f"bar.sync $0, {self.splitter.threads};", ctx.first_named_barrier + consumer_group)


class TermsWgmma(_Terms):
    def __init__(self, ctx: Context, warp: Int32) -> None:
        super().__init__(ctx, warp)
        row, column = warpgroup_place(ctx.plan, warp)
        self.place = Place(row + (warp & 3) * 16, column)
        self.a = [OperandDescriptors.create(plane, "a", row) for plane in self.planes]
        self.b = [OperandDescriptors.create(plane, "b", column) for plane in self.planes]

    def multiply(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        """wgmma reads the copies through the async proxy, whatever loaded the stage."""
        return super().multiply(work, stages._replace(by_tma=True), pipe_state)

    def sum_band(self, band: Sequence[Term], index: Int32, meanwhile: Callable[[], None]) -> None:
        ptx.asm("wgmma.fence.sync.aligned;")
        for term in band:
            mma = Wgmma(self.planes[0], self.sums[term.part], self.place, self.a[term.a], self.b[term.b])
            at, width, sign = PipelineState(index, Int32(0)), mma.acc.columns, -1 if term.negated else 1
            for k_offset in mma.k_offsets:
                for row in range(mma.acc.mma_rows):
                    mma.issue(mma.acc.operand(row, 0, width), at, k_offset, row, 0, width, True, None, sign)
        ptx.asm("wgmma.commit_group.sync.aligned;")
        meanwhile()
        ptx.asm("wgmma.wait_group.sync.aligned 0;")


class TermsWarpMma(_Terms):
    def __init__(self, ctx: Context, warp: Int32) -> None:
        super().__init__(ctx, warp)
        self.place = Place.of(ctx.plan, warp)

    def sum_band(self, band: Sequence[Term], index: Int32, meanwhile: Callable[[], None]) -> None:
        mma = WarpMma(self.planes[0], self.sums[0], self.place)
        signs = ~0x7FFF7FFF if self.ctx.plan.kind == "f16" else ~0x7FFFFFFF
        shares = {"a": (self.place.row, 16 * mma.acc.mma_rows), "b": (self.place.column, mma.acc.columns)}

        @cache
        def read(operand: str, plane: int, step: int) -> tuple[Int32, ...]:
            return FragmentReader(self.planes[plane], operand, *shares[operand]).registers(index, step)

        for step in range(mma.steps):
            for term in band:
                a, b = read("a", term.a, step), read("b", term.b, step)
                b = tuple(word ^ signs for word in b) if term.negated else b
                replace(mma, acc=self.sums[term.part]).issue(step, Fragment(a, ()), Fragment(b, ()))
        meanwhile()
