"""The static scheduler: cluster c takes tiles c, c + clusters, and so on.

With as many clusters as fit on the GPU it is persistent, and with one a tile it is data-parallel.
"""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32, cute

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.spec.geometry import cta_tile


def tile_at(ctx: Context, index: Int32) -> Work:
    """Tiles run down a band of rows, column after column, and the next band runs back the other way."""
    plan, args = ctx.plan, ctx.args
    height, width = cta_tile(plan)
    rows = ptx.ceil_divide(args["m"], height * plan.cluster[0])
    columns = ptx.ceil_divide(args["n"], width * plan.cluster[1])
    batch, in_batch = ptx.divide(index, rows * columns)
    band, in_band = ptx.divide(in_batch, args["band"] * columns)
    top = band * args["band"]
    column, row = ptx.divide(in_band, ptx.minimum(args["band"], rows - top))
    column = ptx.select(band & 1 == 1, columns - 1 - column, column)
    return Work(
        ((top + row) * plan.cluster[0] + ctx.cta[0]) * height,
        (column * plan.cluster[1] + ctx.cta[1]) * width,
        batch,
        Int32(0),
        ptx.ceil_divide(args["k"], plan.tile[2]),
        batch < args["batches"],
    )


@dataclass(frozen=True)
class StaticScheduler:
    ctx: Context

    def first(self) -> tuple[Work, Int32]:
        index = ptx.divide(cute.arch.block_idx()[0], self.ctx.cluster_size)[0]
        return tile_at(self.ctx, index), index

    def next(self, position: Int32) -> tuple[Work, Int32]:
        index = position + self.ctx.args["clusters"]
        return tile_at(self.ctx, index), index
