"""The static scheduler: cluster c takes tiles c, c + clusters, and so on.

With as many clusters as fit on the GPU it is persistent, and with one a tile it is data-parallel.
"""

from __future__ import annotations

from cutebuild.collectives.contracts import State, TileScheduler, Work


class StaticScheduler(TileScheduler):
    def first(self) -> tuple[Work, State]:
        return self.next((self.cluster, self.order.begin()))

    def next(self, position: State) -> tuple[Work, State]:
        index, cursor = position
        following = index + self.ctx.args["clusters"]
        work, cursor = self.tile(index, cursor)
        if not self.order.reads_device:
            work = work._replace(followed=(self.tile(following, cursor)[0].valid,))
        return work, (following, cursor)
