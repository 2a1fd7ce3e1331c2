"""The order of tiles, which every scheduler shares: from a cluster tile's index to one CTA's work."""

from __future__ import annotations

from typing import NamedTuple

from cutlass import Int32, Int64, Uint64

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Arguments, Context, Work
from cutebuild.spec.geometry import cta_tile, stage_depth
from cutebuild.spec.plan import Plan


class Divisor(NamedTuple):
    """A divisor with its reciprocal, which the host works out once so that the device only multiplies."""

    value: Int32
    reciprocal: Uint64

    @staticmethod
    def of(value: Int32) -> Divisor:
        return Divisor(value, Uint64(2**64 - 1) // Uint64(value))

    def divide(self, x: Int32) -> tuple[Int32, Int32]:
        quotient = Int32(ptx.pure(Int64, "mul.hi.u64 #0, $0, $1;", Int64(x) + 1, self.reciprocal))
        return quotient, x - quotient * self.value


class TileOrder(NamedTuple):
    """Tiles run down a band of rows, column after column, and the next band runs back the other way."""

    rows: Int32
    columns: Int32
    depth: Int32
    per_batch: Divisor
    per_band: Divisor
    band: Divisor
    last_band: Divisor

    @staticmethod
    def of(plan: Plan, args: Arguments) -> TileOrder:
        height, width = cta_tile(plan)
        rows = ptx.ceil_divide(args["m"], height * plan.cluster[0])
        columns = ptx.ceil_divide(args["n"], width * plan.cluster[1])
        band = args["band"]
        divisors = (rows * columns, band * columns, band, ptx.divide(rows - 1, band)[1] + 1)
        return TileOrder(
            rows, columns, ptx.ceil_divide(args["k"], stage_depth(plan)), *map(Divisor.of, divisors)
        )

    def tile(self, ctx: Context, index: Int32) -> Work:
        (height, width), cluster = cta_tile(ctx.plan), ctx.plan.cluster
        batch, in_batch = self.per_batch.divide(index)
        band, in_band = self.per_band.divide(in_batch)
        top = band * self.band.value
        whole = top + self.band.value <= self.rows
        tall = (ptx.select(whole, x, y, type(x)) for x, y in zip(self.band, self.last_band, strict=True))
        column, row = Divisor(*tall).divide(in_band)
        column = ptx.select(band & 1 == 1, self.columns - 1 - column, column)
        m = ((top + row) * cluster[0] + ctx.cta[0]) * height
        n = (column * cluster[1] + ctx.cta[1]) * width
        return Work(m, n, batch, Int32(0), self.depth, batch < ctx.args["batches"])
