"""The orders of problems that differ in size. With bad offsets on the device they have no tiles."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from itertools import accumulate
from math import gcd
from typing import NamedTuple

from cutlass import Int32

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Arguments, Context, Cta, Order, State, Work, listed
from cutebuild.collectives.scheduler import counts
from cutebuild.collectives.scheduler.order import Batches, RasterGroups, tile_counts
from cutebuild.spec import abi, geometry
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan


class Cursor(NamedTuple):
    """The last 32 groups that were read, so that most tiles are found with no load. Each lane has one."""

    next_group: Int32
    first_tile: Int32
    next_tile: Int32
    own_end_tile: Int32
    own_first_row: Int32
    own_end_row: Int32


@dataclass(frozen=True)
class RowGroups:
    """Groups of rows that follow each other, or batches that each have their own count of valid rows.

    Rows and columns are the caller's.
    """

    ctx: Context
    tiles: tuple[Int32, Int32, Int32]
    reads_device = True
    parameters = staticmethod(tile_counts)

    def begin(self) -> Cursor:
        start = Cursor(*[Int32(0)] * len(Cursor._fields))
        return start._replace(next_group=ptx.select(counts.are_bad(self.ctx), self.ctx.args["batches"], 0))

    def tile(self, index: Int32, cta: Cta, cursor: Cursor) -> tuple[Work, Cursor]:
        ctx, axis, k_tiles = self.ctx, self.ctx.plan.m_axis, self.tiles[2]
        if not ctx.parts.scheduler.rising:
            cursor = Cursor(*(ptx.select(index < cursor.first_tile, 0, each) for each in cursor))
        cursor = flow.repeat_while(
            lambda at: (index >= at.next_tile) & (at.next_group < ctx.args["batches"]), cursor, self.read_on
        )
        lane = ptx.minimum(ptx.count_lanes(cursor.own_end_tile <= index), 31)
        end_tile, first, end = (ptx.shuffle(own, lane) for own in cursor[3:])
        top, rows = self.rows(first, end)
        down, across = (self.columns, ptx.maximum(rows, 1)) if axis else (ptx.maximum(rows, 1), self.columns)
        raster_groups = RasterGroups.of(ctx.plan, down, across, ctx.args["band"])
        m, n = raster_groups.corner(ctx, index - end_tile + rows * self.columns, cta)
        m, n = (m, top + n) if axis else (top + m, n)
        group = cursor.next_group - 32 + lane
        return Work(m, n, group, Int32(0), k_tiles, index < end_tile, (first, end)), cursor

    @property
    def columns(self) -> Int32:
        """The tiles along the caller's N."""
        return self.tiles[1 - self.ctx.plan.m_axis]

    def rows(self, first: Int32, end: Int32) -> tuple[Int32, Int32]:
        """Where a group's tiles start, and how many rows of them it has.

        Block scales are those of the whole of A, so with them a tile starts where it could in a plain GEMM.
        """
        plan = self.ctx.asked
        top = first
        if FORMATS[plan.a].scale_bytes:
            top &= -gcd(geometry.cta_tile(plan)[plan.m_axis], geometry.SCALE_ATOM_ROWS)
        return top, ptx.select(
            end > first, ptx.ceil_divide(end - top, abi.cluster_tile(plan)[plan.m_axis]), 0
        )

    def read_on(self, after: Cursor) -> Cursor:
        ctx, group = self.ctx, after.next_group + self.ctx.lane
        if ctx.plan.valid_rows:
            first, end = Int32(0), counts.read(ctx, group)
        else:
            start, given = ptx.shuffle(after.own_end_row, 31), counts.read(ctx, group)
            end = ptx.maximum(start, ptx.scan(given, ctx.lane, ptx.maximum))
            first = ptx.select(ctx.lane == 0, start, ptx.shuffle(end, 1, "up"))
        end_tile = after.next_tile + ptx.scan(self.rows(first, end)[1] * self.columns, ctx.lane, operator.add)
        return Cursor(after.next_group + 32, after.next_tile, ptx.shuffle(end_tile, 31), end_tile, first, end)


class KGroups(Batches):
    """Groups along K, each with a result of its own. An empty one multiplies one stage of zeros."""

    reads_device = True

    def begin(self) -> Int32:
        return Int32(counts.are_bad(self.ctx))

    def tile(self, index: Int32, cta: Cta, cursor: State) -> tuple[Work, State]:
        ctx, (work, cursor) = self.ctx, super().tile(index, cta, cursor)
        first, end = (counts.read(ctx, work.batch + i) for i in (-1, 0))
        k_tiles = ptx.ceil_divide(ptx.maximum(end - first, 1), geometry.stage_k(ctx.plan))
        return work._replace(k_end=k_tiles, bounds=(first, end), valid=work.valid & (cursor == 0)), cursor


@dataclass(frozen=True)
class ProblemList(Order):
    """Unrelated problems. Each has its own launch arguments and tensor maps, so no map is rewritten."""

    ctx: Context
    end_tiles: tuple[Int32, ...]
    reads_device = False

    @staticmethod
    def parameters(plan: Plan, args: Arguments) -> tuple[Int32, ...]:
        counts = [tile_counts(plan, listed(args, i)) for i in range(abi.LIST_PROBLEMS)]
        return tuple(
            accumulate(ptx.select(args["batches"] > i, x[0] * x[1], 0) for i, x in enumerate(counts))
        )

    def tile(self, index: Int32, cta: Cta, cursor: State) -> tuple[Work, State]:
        ctx, problem, first_tile = self.ctx, Int32(0), Int32(0)
        for end in self.end_tiles:
            problem, first_tile = problem + Int32(index >= end), ptx.select(index >= end, end, first_tile)
        sizes = {name: value for name, value in ctx.args.items() if name.partition(".")[0] in ("m", "n", "k")}
        rows, columns, k_tiles = tile_counts(ctx.asked, listed(sizes, problem))
        m, n = RasterGroups.of(ctx.plan, rows, columns, ctx.args["band"]).corner(ctx, index - first_tile, cta)
        return Work(m, n, problem, Int32(0), k_tiles, index < self.end_tiles[-1]), cursor
