"""The reduction through a cluster's shared memory. The layers deal out the warps' shares of a tile.

A warp either owns its share, and sums it with what its twins in the other layers send, or sends its own. So
it needs one barrier: for the bytes to arrive, or for word that the owner has read the last ones.
"""

from __future__ import annotations

from functools import reduce
from operator import add
from typing import Any

from cutlass import Int32, cute

from cutebuild.collectives import flow, pipelines, ptx
from cutebuild.collectives.contracts import Accumulator, Consume, Context, Place, Sink, State, Work
from cutebuild.collectives.reduce import partials
from cutebuild.spec import geometry


class ClusterReduction(Sink):
    def __init__(self, ctx: Context, after: Sink) -> None:
        super().__init__(ctx, after)
        plan, self.bytes = ctx.plan, geometry.partial_bytes(ctx.plan)
        self.barrier = ctx.barriers.add(geometry.epilogue_warps(plan), 1) + ctx.warp * geometry.BARRIER_BYTES
        box, self.owner = ptx.divide(ctx.warp, plan.split_k)
        inbox = ctx.start_of("inbox") + box * ((plan.split_k - 1) * self.bytes)
        self.inbox = inbox + ctx.lane * partials.LANE_BYTES

    def begin(self) -> State:
        return Int32(0), self.after.begin()

    def end(self, state: State) -> None:
        phase, state = state
        flow.when(self.owner != self.ctx.layer, lambda: pipelines.wait(self.barrier, phase ^ 1))
        self.after.end(state)

    def prepare(self, work: Work, place: Place) -> Consume:
        ctx, consume = self.ctx, self.after.prepare(work, place)

        def combine(acc: Accumulator, carried: State) -> State:
            phase, state = carried

            def receive(state: State) -> State:
                pipelines.expect_bytes(self.barrier, (ctx.plan.split_k - 1) * self.bytes, ctx.lane == 0)
                pipelines.wait(self.barrier, phase, from_cluster=True)
                state = consume(partials.Sum(acc.fork(), self.total), state)
                cute.arch.sync_warp()
                sends = (ctx.lane < ctx.plan.split_k) & (ctx.lane != ctx.layer)
                pipelines.arrive(self.barrier, sends, self.twin(ptx.select(sends, ctx.lane, 0)))
                return state

            def send(state: State) -> State:
                pipelines.wait(self.barrier, phase ^ 1)
                self.send(acc.fork())
                return state

            return phase ^ 1, flow.either(self.owner == ctx.layer, state, receive, send)

        return combine

    def twin(self, layer: Int32) -> Int32:
        return self.ctx.rank + (layer - self.ctx.layer) * self.ctx.layer_size

    def send(self, acc: Accumulator) -> None:
        layer, rank = self.ctx.layer, self.twin(self.owner)
        box = ptx.in_cta(self.inbox + (layer - Int32(layer > self.owner)) * self.bytes, rank)
        for offset, words in partials.blocks(self.ctx.plan, acc):
            ptx.asm(
                "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
                f"[$0+{offset}], {ptx.vector('$', 4, 2)}, [$1];",
                box,
                ptx.in_cta(self.barrier, rank),
                *words,
            )

    def total(self, acc: Accumulator, mma_row: int, column: int, width: int) -> list[Any]:
        plan, offsets = self.ctx.plan, partials.offsets(self.ctx.plan, mma_row, column, width)

        def received(sender: int) -> list[Any]:
            loads = (ptx.load_shared(self.inbox + (sender * self.bytes + at), 16) for at in offsets)
            return [partials.value(plan, word) for words in loads for word in words]

        # The own values go in at their layer's place, so that a row's sum is the same in any warp.
        def in_order(own: Any, *others: Any) -> Any:
            if len(others) == 1:
                return own + others[0]
            terms, waiting = [], own
            for i, other in enumerate(others):
                earlier = self.ctx.layer > i
                terms.append(ptx.select(earlier, other, waiting, type(own)))
                waiting = ptx.select(earlier, waiting, other, type(own))
            return reduce(add, [*terms, waiting])

        columns = [acc.read(mma_row, column, width), *map(received, range(plan.split_k - 1))]
        return [in_order(*values) for values in zip(*columns, strict=True)]
