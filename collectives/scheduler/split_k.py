"""Split-K: each tile of an order becomes `split_k` pieces of work."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Context, Cta, Order, Share, State, Work


def share(ctx: Context, cta: Cta, tile: Int32, first_slot: Int32, piece: Int32, count: ptx.Int) -> Share:
    """One CTA's part of a cluster's piece. The slots of its pieces are a cluster's CTAs apart."""
    down, across, _ = ctx.asked.cluster
    place = cta[0] + down * cta[1]
    return Share(tile * (down * across) + place, first_slot * (down * across) + place, piece, Int32(count))


@dataclass(frozen=True)
class SplitK:
    """The pieces go to the layers of a cluster, or get numbers of their own. One past K's end reads zeros."""

    ctx: Context
    order: Order

    @property
    def reads_device(self) -> bool:
        return self.order.reads_device

    def begin(self) -> State:
        return self.order.begin()

    def tile(self, index: Int32, cta: Cta, cursor: State) -> tuple[Work, State]:
        ctx, count = self.ctx, self.ctx.plan.split_k
        tile, piece = ptx.divide(index, count) if ctx.plan.reduction == "global" else (index, ctx.layer)
        work, cursor = self.order.tile(tile, cta, cursor)
        each, longer = ptx.divide(work.k_end, count)
        longer = ptx.select(each == 0, 0, longer)
        each = ptx.maximum(each, 1)
        begin, end = (i * each + ptx.minimum(i, longer) for i in (piece, piece + 1))
        mine = share(ctx, cta, tile, tile * count, piece, count)
        return work._replace(k_begin=begin, k_end=end, share=mine), cursor
