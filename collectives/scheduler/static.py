"""The static scheduler: cluster c takes tiles c, c + clusters, and so on.

With as many clusters as fit on the GPU it is persistent, and with one a tile it is data-parallel.
"""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import cute

from cutebuild.collectives.contracts import Context, Order, State, Work
from cutebuild.collectives.scheduler.order import locate


@dataclass(frozen=True)
class StaticScheduler:
    ctx: Context
    order: Order
    warps: int

    def first(self) -> tuple[Work, State]:
        return self.next((locate(self.ctx, cute.arch.block_idx()[0])[0], self.order.begin()))

    def next(self, position: State) -> tuple[Work, State]:
        index, cursor = position
        work, cursor = self.order.tile(index, locate(self.ctx, cute.arch.block_idx()[0])[1], cursor)
        return work, (index + self.ctx.args["clusters"], cursor)

    def look_ahead(self, position: State) -> None:
        pass

    def end(self, position: State) -> None:
        pass
