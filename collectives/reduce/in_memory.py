"""The reduction through global memory. Of the warps that hold the same values, the last to finish sums them.

Nobody waits, so it cannot hang however few CTAs are resident. The sum runs in the order of K whoever is
last, so it repeats bit for bit. That warp also clears the counter for the next launch.
"""

from __future__ import annotations

from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Accumulator, Consume, Place, Share, Sink, State, Work
from cutebuild.collectives.reduce import partials
from cutebuild.spec import geometry


class GlobalReduction(Sink):
    def prepare(self, work: Work, place: Place) -> Consume:
        share, consume = Share(*work.share), self.after.prepare(work, place)

        def reduce(acc: Accumulator, state: State) -> State:
            counter = self.ctx.args["counters"] + 4 * self.of_this_warp(share.counter)
            peek = "ld.acquire.gpu.global.u32 #0, [$0];"
            # A warp that finds all the others done keeps its own values where they are.
            kept = self.is_last(share, counter, peek, share.pieces > 1)
            last = flow.either(kept, kept, lambda x: x, lambda _: self.hand_in(share, counter, acc.fork()))

            def finish(state: State) -> State:
                clears = (self.ctx.lane == 0) & (share.pieces > 1)
                ptx.asm("st.relaxed.gpu.global.u32 [$0], 0;", counter, only_if=clears)
                return consume(partials.Sum(acc.fork(), lambda *run: self.total(share, kept, *run)), state)

            return flow.either(last, state, finish, lambda state: state)

        return reduce

    def of_this_warp(self, slot: Int32) -> Int64:
        warps = geometry.consumer_group_warps(self.ctx.plan)
        return Int64(slot) * warps + Int64(ptx.divide(self.ctx.warp, warps)[1])

    def address(self, share: Share, piece: Int32) -> Int64:
        ctx, cluster = self.ctx, self.ctx.asked.cluster
        slot = self.of_this_warp(share.first_slot + piece * (cluster[0] * cluster[1]))
        lane = Int64(ctx.lane * partials.LANE_BYTES)
        return ctx.args["partials"] + slot * geometry.partial_bytes(ctx.plan) + lane

    def is_last(self, share: Share, counter: Int64, access: str, only_if: Boolean | bool = True) -> Boolean:
        """One lane reads the count of finished pieces, and the warp's barriers extend its ordering to all."""
        cute.arch.sync_warp()
        (done,) = ptx.load_words(access, counter, 1, (self.ctx.lane == 0) & only_if)
        cute.arch.sync_warp()
        return ptx.shuffle(done, 0) == share.pieces - 1

    def hand_in(self, share: Share, counter: Int64, acc: Accumulator) -> Boolean:
        address = self.address(share, share.piece)
        for offset, words in partials.blocks(self.ctx.plan, acc):
            ptx.store("global", address + offset, partials.LANE_BYTES, words)
        return self.is_last(share, counter, "atom.acq_rel.gpu.global.add.u32 #0, [$0], 1;")

    def total(
        self, share: Share, kept: Boolean, acc: Accumulator, mma_row: int, column: int, width: int
    ) -> list[Any]:
        plan = self.ctx.plan
        zeros = (partials.value(plan, Int32(0)),) * (width // 2)
        own = flow.either(kept, zeros, lambda _: tuple(acc.read(mma_row, column, width)), lambda x: x)

        def add(piece: Int32, total: tuple[Any, ...]) -> tuple[Any, ...]:
            def load(_: State) -> tuple[Any, ...]:
                address, offsets = self.address(share, piece), partials.offsets(plan, mma_row, column, width)
                loads = (ptx.load_global(address + offset, partials.LANE_BYTES) for offset in offsets)
                return tuple(partials.value(plan, word) for words in loads for word in words)

            terms = flow.either(kept & (piece == share.piece), own, lambda x: x, load)
            return tuple(x + y for x, y in zip(total, terms, strict=True))

        def add_all(_: State) -> tuple[Any, ...]:
            return flow.repeat(0, share.pieces, zeros, add)

        return list(flow.either(share.pieces == 1, own, lambda x: x, add_all))
