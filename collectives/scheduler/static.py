"""The static scheduler: cluster c takes tiles c, c + clusters, and so on.

With as many clusters as fit on the GPU it is persistent, and with one a tile it is data-parallel.
"""

from __future__ import annotations

from cutlass import cute

from cutebuild.collectives.contracts import State, TileScheduler, Work, locate


class StaticScheduler(TileScheduler):
    def first(self) -> tuple[Work, State]:
        return self.next((locate(self.ctx, cute.arch.block_idx()[0])[0], self.order.begin()))

    def next(self, position: State) -> tuple[Work, State]:
        index, cursor = position
        cta, following = locate(self.ctx, cute.arch.block_idx()[0])[1], index + self.ctx.args["clusters"]
        work, cursor = self.order.tile(index, cta, cursor)
        if not self.order.reads_device:
            work = work._replace(followed=(self.order.tile(following, cta, cursor)[0].valid,))
        return work, (following, cursor)
