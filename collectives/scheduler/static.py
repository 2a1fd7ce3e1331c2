"""The static scheduler: cluster c takes tiles c, c + clusters, and so on.

With as many clusters as fit on the GPU it is persistent, and with one a tile it is data-parallel.
"""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32, cute

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.collectives.scheduler.order import TileOrder


@dataclass(frozen=True)
class StaticScheduler:
    ctx: Context
    order: TileOrder

    def first(self) -> tuple[Work, Int32]:
        index = ptx.divide(cute.arch.block_idx()[0], self.ctx.cluster_size)[0]
        return self.order.tile(self.ctx, index), index

    def next(self, position: Int32) -> tuple[Work, Int32]:
        index = position + self.ctx.args["clusters"]
        return self.order.tile(self.ctx, index), index
