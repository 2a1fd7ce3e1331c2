"""The mainloop of warp MMA and wgmma: the warps that multiply hold the accumulator and run the epilogue.

Cooperative has one consumer warp group. Pingpong has two that take tiles in turn, so that one group's
epilogue runs under the other's MMAs.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Boolean, Int32

from cutebuild.collectives import flow, pipelines, ptx
from cutebuild.collectives.contracts import Context, Role, Sink, State, Work
from cutebuild.collectives.load import tma
from cutebuild.collectives.pipelines import Consumer, Pipeline, PipelineState
from cutebuild.spec import geometry
from cutebuild.spec.indexing import sharers


class MathState(NamedTuple):
    pipe_state: PipelineState
    tiles: Int32  # how many this CTA has begun, in either consumer warp group
    epilogue: State


class RegisterLoop:
    def __init__(self, ctx: Context, epilogue: Sink) -> None:
        plan = ctx.plan
        self.ctx, self.epilogue = ctx, epilogue
        consumer_group_warps = geometry.consumer_group_warps(plan)
        self.consumer_group, member = ptx.divide(ctx.warp, consumer_group_warps)
        self.math = ctx.parts.mma.device_class().create(ctx, member)
        self.pipeline = Pipeline.create(
            ctx.barriers, plan.stages, ctx.parts.loader.arrivals, consumer_group_warps * tma.readers(ctx)
        )
        self.turns = ctx.barriers.add(2, consumer_group_warps) if plan.consumer_groups == 2 else None

    def roles(self) -> dict[str, Role]:
        step = self.take_turn if self.ctx.plan.consumer_groups == 2 else self.compute
        return {"epilogue": Role(self.begin, step, lambda state: self.epilogue.end(state.epilogue))}

    def finish(self) -> None:
        pass

    def begin(self) -> MathState:
        return MathState(Pipeline.start(), Int32(0), self.epilogue.begin())

    def compute(self, work: Work, state: MathState, issued: Callable[[], None] = lambda: None) -> MathState:
        consume = self.epilogue.prepare(work, self.math.place)
        stages = Consumer(self.pipeline, self.release, issued, self.ctx.plan.cp_async != "ab")
        pipe_state = self.math.multiply(work, stages, state.pipe_state)
        return MathState(pipe_state, state.tiles + 1, consume(self.math.acc, state.epilogue))

    def take_turn(self, work: Work, state: MathState) -> MathState:
        """The turn also keeps a group from waiting on a stage more than a phase before it is filled."""

        def mine(state: MathState) -> MathState:
            pipelines.wait(
                self.turns + self.consumer_group * geometry.BARRIER_BYTES, state.tiles - 1 >> 1 & 1
            )
            other = self.turns + (self.consumer_group ^ 1) * geometry.BARRIER_BYTES
            return self.compute(work, state, lambda: pipelines.arrive(other, self.ctx.lane == 0))

        def theirs(state: MathState) -> MathState:
            pipe_state = self.pipeline.skip(state.pipe_state, work.k_end - work.k_begin)
            return MathState(pipe_state, state.tiles + 1, state.epilogue)

        return flow.either(state.tiles & 1 == self.consumer_group, state, mine, theirs)

    def release(self, pipe_state: PipelineState, only_if: Boolean | None) -> None:
        """Lane i tells the i-th CTA that loads for this one: those of its column, then of its row."""
        ctx, (along_m, _, _) = self.ctx, self.ctx.plan.cluster
        rank, signals = None, ctx.lane < tma.readers(ctx)
        if tma.readers(ctx) > 1:
            column = sharers(ctx.plan, "b")
            other_n = ctx.lane - column + Int32(ctx.lane - column >= ctx.cta[1])
            other_m = ctx.lane if column == along_m else ctx.cta[0]
            rank = ptx.select(
                ctx.lane < column, other_m + along_m * ctx.cta[1], ctx.cta[0] + along_m * other_n
            )
            rank = ptx.select(signals, rank, 0) + ctx.layer * ctx.layer_size
        pipelines.arrive(
            self.pipeline.empty(pipe_state), signals if only_if is None else signals & only_if, rank
        )
        self.epilogue.catch_up()
