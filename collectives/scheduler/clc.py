"""Cluster launch control: the grid has a cluster for each tile, and those that run cancel those that wait.

So the work stays balanced when other kernels hold some of the SMs.
"""

from __future__ import annotations

from cutlass import Boolean, Int32, cute

from cutebuild.collectives import flow, pipelines, ptx
from cutebuild.collectives.contracts import Context, Order, State, TileScheduler, Work, locate
from cutebuild.collectives.pipelines import Pipeline, PipelineState

_ANSWERS = 3  # the loader may be two tiles ahead of the epilogue when it asks for one more
_ANSWER_BYTES = 16
_DECODE = """{
.reg .b64 low, high;
.reg .b128 answer;
.reg .pred cancelled;
ld.shared.v2.b64 { low, high }, [$0];
mov.b128 answer, { low, high };
clusterlaunchcontrol.query_cancel.is_canceled.pred.b128 cancelled, answer;
mov.b32 #0, -1;
@cancelled clusterlaunchcontrol.query_cancel.get_first_ctaid::x.b32.b128 #0, answer;
}"""


class ClcScheduler(TileScheduler):
    """The first CTA asks, the answer goes to all, and every warp tells the first that it has read it."""

    def __init__(self, ctx: Context, order: Order) -> None:
        super().__init__(ctx, order)
        warps = sum(map(len, ctx.roles.values()))
        self.answers = ctx.barriers.reserve(_ANSWERS * _ANSWER_BYTES, _ANSWER_BYTES)
        self.pipeline = Pipeline.create(ctx.barriers, _ANSWERS, 1, warps * ctx.cluster_size)

    def first(self) -> tuple[Work, State]:
        work, cursor = self.order.tile(*locate(self.ctx, cute.arch.block_idx()[0]), self.order.begin())
        return work._replace(adopted=(Int32(-1),)), (Pipeline.start(), cursor)

    def look_ahead(self, position: State) -> None:
        ctx, pipe_state = self.ctx, position[0]
        flow.when(ctx.rank == 0, lambda: self.pipeline.wait_empty(pipe_state))
        with cute.arch.elect_one():
            pipelines.expect_bytes(self.pipeline.full(pipe_state), _ANSWER_BYTES)
            ptx.asm(
                "clusterlaunchcontrol.try_cancel.async.shared::cta.mbarrier::complete_tx::bytes"
                f"{'.multicast::cluster::all' if ctx.cluster_size > 1 else ''}.b128 [$0], [$1];",
                self.answers + pipe_state.stage * _ANSWER_BYTES,
                self.pipeline.full(pipe_state),
                only_if=ctx.rank == 0 if ctx.cluster_size > 1 else None,
            )

    def next(self, position: State) -> tuple[Work, State]:
        ctx, (pipe_state, cursor) = self.ctx, position
        self.pipeline.wait_full(pipe_state)
        block = ptx.asm(_DECODE, self.answers + pipe_state.stage * _ANSWER_BYTES, out=[Int32])[0]
        ptx.fence_async_shared()
        cute.arch.sync_warp()
        pipelines.arrive(
            self.pipeline.empty(pipe_state), ctx.lane == 0, Int32(0) if ctx.cluster_size > 1 else None
        )
        cancelled: Boolean = block >= 0
        work, cursor = self.order.tile(*locate(ctx, ptx.maximum(block, 0)), cursor)
        adopted = ptx.select(cancelled, block + ctx.rank, -1)
        work = work._replace(valid=work.valid & cancelled, adopted=(adopted,))
        return work, (self.pipeline.after(pipe_state), cursor)

    def end(self, position: State) -> None:
        pipe_state: PipelineState = position[0]
        if self.ctx.cluster_size > 1:
            flow.when(self.ctx.rank == 0, lambda: self.pipeline.wait_until_idle(pipe_state))
