"""The order of one problem's tiles, which every scheduler shares: from a number to one CTA's work."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from cutlass import Int32, Int64, Uint64

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Arguments, Context, Cta, Order, State, Work
from cutebuild.spec import abi, geometry
from cutebuild.spec.plan import Plan


class Divisor(NamedTuple):
    """A divisor that the host knows comes with its reciprocal, so that the device only multiplies."""

    value: Int32
    reciprocal: tuple[Uint64, ...] = ()

    @staticmethod
    def of(value: Int32, on_host: bool) -> Divisor:
        return Divisor(value, (Uint64(2**64 - 1) // Uint64(value),) if on_host else ())

    def divide(self, x: Int32) -> tuple[Int32, Int32]:
        if not self.reciprocal:
            return ptx.divide(x, self.value)
        quotient = Int32(ptx.pure(Int64, "mul.hi.u64 #0, $0, $1;", Int64(x) + 1, *self.reciprocal))
        return quotient, x - quotient * self.value


class RasterGroups(NamedTuple):
    """Tiles run across a group of lines, step after step along them, and the next group runs back."""

    lines: Int32
    length: Int32
    per_group: Divisor
    raster_group: Divisor
    last_group: Divisor

    @staticmethod
    def of(
        plan: Plan, rows: Int32, columns: Int32, raster_group: Int32, on_host: bool = False
    ) -> RasterGroups:
        lines, length = (rows, columns) if plan.raster == "n" else (columns, rows)
        divisors = (raster_group * length, raster_group, ptx.divide(lines - 1, raster_group)[1] + 1)
        return RasterGroups(lines, length, *(Divisor.of(each, on_host) for each in divisors))

    def corner(self, ctx: Context, index: Int32, cta: Cta) -> tuple[Int32, Int32]:
        """The first row and column of a CTA's tile."""
        raster_group, in_group = self.per_group.divide(index)
        first = raster_group * self.raster_group.value
        whole = first + self.raster_group.value <= self.lines
        reciprocals = zip(self.raster_group.reciprocal, self.last_group.reciprocal, strict=True)
        step, line = Divisor(
            ptx.select(whole, self.raster_group.value, self.last_group.value),
            tuple(ptx.select(whole, x, y, Uint64) for x, y in reciprocals),
        ).divide(in_group)
        step = ptx.select(raster_group & 1 == 1, self.length - 1 - step, step)
        row, column = (first + line, step) if ctx.plan.raster == "n" else (step, first + line)
        (height, width), cluster = geometry.cta_tile(ctx.plan), ctx.asked.cluster
        return (row * cluster[0] + cta[0]) * height, (column * cluster[1] + cta[1]) * width


def tile_counts(plan: Plan, args: Arguments) -> tuple[Int32, Int32, Int32]:
    """The cluster tiles along M and N, and the stages along K."""
    extents = zip("mnk", (*abi.cluster_tile(plan), geometry.stage_k(plan)), strict=True)
    rows, columns, k_tiles = (ptx.ceil_divide(args[name], extent) for name, extent in extents)
    return rows, columns, k_tiles


class Grid(NamedTuple):
    k_tiles: Int32
    per_batch: Divisor
    raster_groups: RasterGroups


@dataclass(frozen=True)
class Batches(Order):
    """Equal problems, one after the other."""

    ctx: Context
    grid: Grid
    reads_device = False

    @staticmethod
    def parameters(plan: Plan, args: Arguments) -> Grid:
        rows, columns, k_tiles = tile_counts(plan, args)
        raster_groups = RasterGroups.of(plan, rows, columns, args["band"], on_host=True)
        return Grid(k_tiles, Divisor.of(rows * columns, on_host=True), raster_groups)

    @property
    def count(self) -> Int32:
        """How many tiles there are."""
        return self.grid.per_batch.value * self.ctx.args["batches"]

    def tile(self, index: Int32, cta: Cta, cursor: State) -> tuple[Work, State]:
        batch, in_batch = self.grid.per_batch.divide(index)
        m, n = self.grid.raster_groups.corner(self.ctx, in_batch, cta)
        return Work(m, n, batch, Int32(0), self.grid.k_tiles, batch < self.ctx.args["batches"]), cursor
