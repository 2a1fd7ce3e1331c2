"""The loaders whose warps copy by cp.async: for chips without TMA, and operands that it cannot address."""

from __future__ import annotations

from collections.abc import Collection
from typing import Any

from cutlass import Int32

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Arguments, Context, Role, Work
from cutebuild.collectives.load.feeds import Feed, OperandFeed, feeds
from cutebuild.collectives.load.lanes import BoxCopy
from cutebuild.collectives.load.relay import Relay
from cutebuild.collectives.load.tma import TmaLoad
from cutebuild.collectives.load.weight_scales import copy_weight_scales
from cutebuild.collectives.pipelines import Pipeline, PipelineState
from cutebuild.spec import geometry
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.plan import Plan


def _unit(plan: Plan, feed: Feed) -> int:
    """The bytes of one lane's copy. Scales and metadata are always aligned to the most."""
    return geometry.alignment_bytes(plan, feed.operand) if isinstance(feed, OperandFeed) else 16


def _is_paced(plan: Plan) -> bool:
    """A burst of copies holds up warp MMA's `ldmatrix`, and a large tile's stage leaves time to spread them.

    How long a short sleep really lasts differs between chips, so this is only for one that was timed.
    """
    is_large = plan.tile[0] * plan.tile[1] >= 128 * 128 and not plan.gathers
    return plan.mma == "warp" and is_large and CHIPS[plan.arch].board.is_timed


class CpAsyncLoad:
    role = "load"
    skipped: Collection[str] = ()  # as in `TmaLoad`

    def __init__(self, ctx: Context, pipeline: Pipeline) -> None:
        self.ctx, self.pipeline, self.warps = ctx, pipeline, ctx.roles[self.role]
        self.relay = Relay(ctx, pipeline, self.warps)

    @staticmethod
    def maps(plan: Plan, args: Arguments) -> dict[str, Any]:
        return {}

    def roles(self) -> dict[str, Role]:
        def end(pipe_state: PipelineState) -> None:
            ptx.asm("cp.async.wait_all;")
            if self.ctx.layer_size > 1:
                self.pipeline.wait_until_idle(pipe_state)

        return {self.role: Role(Pipeline.start, self.load_tile, end)} | self.relay.roles()

    def load_tile(self, work: Work, pipe_state: PipelineState) -> PipelineState:
        plan, warp = self.ctx.plan, self.ctx.warp - self.warps.start
        ctx = self.ctx.within(work) if plan.group_by == "list" else self.ctx
        threads = 32 * warp + ctx.lane, 32 * len(self.warps)
        copies = {
            feed: BoxCopy(feed.tensor(ctx.args), _unit(plan, feed), *threads, _is_paced(plan))
            for feed in feeds(plan)
            if feed.operand in plan.cp_async and feed.name not in self.skipped
        }

        def stage(k: Int32, pipe_state: PipelineState) -> PipelineState:
            self.pipeline.wait_empty(pipe_state)
            for feed, copy in copies.items():
                start = ctx.start_of(feed.name) + pipe_state.stage * feed.stage_bytes
                for offset, at in feed.boxes(ctx, work, k, 0):
                    copy(start + offset, at)
            if geometry.blockwise_weight(plan):
                flow.when(warp == 0, lambda: copy_weight_scales(ctx, work, k, pipe_state.stage))
            self.relay.commit(pipe_state)
            return self.pipeline.after(pipe_state)

        return flow.repeat(work.k_begin, work.k_end, pipe_state, stage)


class _LoadOfA(TmaLoad):
    skipped = ("b", "b_scales")


class MixedLoad(CpAsyncLoad):
    role = "copy"
    maps = _LoadOfA.maps

    def roles(self) -> dict[str, Role]:
        return _LoadOfA(self.ctx, self.pipeline).roles() | super().roles()
