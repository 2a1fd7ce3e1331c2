"""Stream-K: whole waves of tiles are dealt as they are, and the last wave's K tiles in equal runs."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Int32, cute

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import TileScheduler, Work, locate
from cutebuild.collectives.scheduler.order import Batches
from cutebuild.collectives.scheduler.split_k import share
from cutebuild.spec.geometry import STREAM_K_PIECES

_DEEPEST = 1 << 22  # K tiles; past this, a wave of them would not count in 32 bits


class Position(NamedTuple):
    tile: Int32
    whole_tiles: Int32
    run: Int32  # the length of each cluster's
    at: Int32
    end: Int32


@dataclass(frozen=True)
class StreamKScheduler(TileScheduler):
    order: Batches

    def first(self) -> tuple[Work, Position]:
        args, grid = self.ctx.args, self.order.grid
        cluster, tiles = self.cluster, self.order.count
        left = ptx.select(grid.k_tiles < _DEEPEST, ptx.divide(tiles, args["clusters"])[1], 0)
        fair = ptx.ceil_divide(left * grid.k_tiles, args["clusters"])
        run = ptx.maximum(fair, ptx.ceil_divide(ptx.minimum(grid.k_tiles, _DEEPEST), STREAM_K_PIECES))
        end = ptx.minimum((cluster + 1) * run, left * grid.k_tiles)
        return self.next(Position(cluster, tiles - left, run, cluster * run, end))

    def next(self, position: Position) -> tuple[Work, Position]:
        ctx, k_tiles, (index, whole_tiles, run, at, end) = self.ctx, self.order.grid.k_tiles, position
        cluster, cta = locate(ctx, cute.arch.block_idx()[0])
        whole = index < whole_tiles
        tile, begin = ptx.divide(at, k_tiles)
        length = ptx.minimum(k_tiles - begin, end - at)
        first, last = (ptx.divide(tile * k_tiles + k, run)[0] for k in (0, k_tiles - 1))
        work = self.order.tile(ptx.select(whole, index, whole_tiles + tile), cta, ())[0]._replace(
            k_begin=ptx.select(whole, 0, begin),
            k_end=ptx.select(whole, k_tiles, begin + length),
            valid=whole | (at < end),
            # Tiles and clusters both rise from one piece to the next, so their sum numbers the pieces.
            share=share(
                ctx, cta, tile, tile + first, cluster - first, ptx.select(whole, 1, last - first + 1)
            ),
        )
        return work, position._replace(
            tile=ptx.select(whole, index + ctx.args["clusters"], index),
            at=ptx.select(whole, at, at + length),
        )
