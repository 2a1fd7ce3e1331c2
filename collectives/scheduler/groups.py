"""The orders of problems that differ in size. Offsets on the device may hold anything: they are clamped."""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from math import gcd
from typing import NamedTuple

from cutlass import Boolean, Int32, Int64

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Arguments, Context, Cta, State, Work, listed
from cutebuild.collectives.scheduler.order import Bands, Batches, tile_counts
from cutebuild.spec import abi, geometry
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan


def _read(ctx: Context, name: str, group: Int32, limit: Int32) -> Int32:
    """A group's entry, or 0 if there is no such group."""
    exists: Boolean = (group >= 0) & (group < ctx.args["batches"])
    entry = ptx.load_global(ctx.args[name] + Int64(group) * ctx.args[f"{name}_pitch"], 4, exists)[0]
    return ptx.minimum(ptx.maximum(entry, 0), limit)


def _scan(ctx: Context, value: Int32, combine: Callable[[Int32, Int32], Int32]) -> Int32:
    """Each lane's value combined with those of the lanes before it."""
    for distance in (1, 2, 4, 8, 16):
        value = ptx.select(ctx.lane >= distance, combine(value, ptx.shuffle(value, distance, "up")), value)
    return value


class Cursor(NamedTuple):
    """The last group that was looked at: its tiles' numbers and its rows."""

    group: Int32
    first_tile: Int32
    end_tile: Int32
    first_row: Int32
    end_row: Int32


@dataclass(frozen=True)
class RowGroups:
    """Groups of rows that follow each other, or batches that each have their own count of valid rows."""

    ctx: Context
    counts: tuple[Int32, Int32, Int32]
    reads_device = True
    parameters = staticmethod(tile_counts)

    def begin(self) -> Cursor:
        return Cursor(Int32(-1), Int32(0), Int32(0), Int32(0), Int32(0))

    def tile(self, index: Int32, cta: Cta, cursor: Cursor) -> tuple[Work, Cursor]:
        ctx, (_, columns, depth) = self.ctx, self.counts
        if ctx.plan.scheduler == "clc":  # which does not promise rising numbers
            fields = zip(self.begin(), cursor, strict=True)
            cursor = Cursor(*(ptx.select(index < cursor.first_tile, *each) for each in fields))
        cursor = flow.repeat_while(
            lambda at: (index >= at.end_tile) & (at.group + 1 < ctx.args["batches"]),
            cursor,
            lambda at: self.search(index, at),
        )
        top, rows = self.rows(cursor.first_row, cursor.end_row)
        bands = Bands.of(ctx.plan, ptx.maximum(rows, 1), columns, ctx.args["band"])
        m, n = bands.corner(ctx, index - cursor.first_tile, cta)
        span = (cursor.first_row, cursor.end_row)
        return Work(top + m, n, cursor.group, Int32(0), depth, index < cursor.end_tile, span), cursor

    def rows(self, first: Int32, end: Int32) -> tuple[Int32, Int32]:
        """Where a group's tiles start, and how many rows of them it has.

        Block scales are those of the whole of A, so with them a tile starts where it could in a plain GEMM.
        """
        plan = self.ctx.asked
        top = first
        if FORMATS[plan.a].scale_bytes:
            top &= -gcd(geometry.cta_tile(plan)[0], geometry.SCALE_ATOM_ROWS)
        return top, ptx.select(end > first, ptx.ceil_divide(end - top, abi.cluster_tile(plan)[0]), 0)

    def search(self, index: Int32, after: Cursor) -> Cursor:
        """Each lane takes one of the next 32 groups. This gives the one with the tile, or else the last."""
        ctx, group = self.ctx, after.group + 1 + self.ctx.lane
        if ctx.plan.valid_rows:
            first, end = Int32(0), _read(ctx, "valid_rows", group, ctx.args["m"])
        else:
            end = ptx.maximum(
                after.end_row, _scan(ctx, _read(ctx, "offs", group, ctx.args["m"]), ptx.maximum)
            )
            first = ptx.select(ctx.lane == 0, after.end_row, ptx.shuffle(end, 1, "up"))
        tiles = self.rows(first, end)[1] * self.counts[1]
        end_tile = after.end_tile + _scan(ctx, tiles, operator.add)
        lane = ptx.minimum(ptx.count_lanes(end_tile <= index), 31)
        return Cursor(*(ptx.shuffle(x, lane) for x in (group, end_tile - tiles, end_tile, first, end)))


@dataclass(frozen=True)
class DepthGroups(Batches):
    """Groups along K, each with a result of its own. An empty one multiplies one stage of zeros."""

    reads_device = True

    def tile(self, index: Int32, cta: Cta, cursor: State) -> tuple[Work, State]:
        ctx, (work, cursor) = self.ctx, super().tile(index, cta, cursor)
        first, end = (_read(ctx, "offs", work.batch + i, ctx.args["k"]) for i in (-1, 0))
        depth = ptx.ceil_divide(ptx.maximum(end - first, 1), geometry.stage_depth(ctx.plan))
        return work._replace(k_end=depth, span=(first, end)), cursor


@dataclass(frozen=True)
class ProblemList:
    """Unrelated problems. Each has its own launch arguments and tensor maps, so nothing is read or rewritten."""

    ctx: Context
    end_tiles: tuple[Int32, ...]
    reads_device = False

    @staticmethod
    def parameters(plan: Plan, args: Arguments) -> tuple[Int32, ...]:
        counts = [tile_counts(plan, listed(args, i)) for i in range(abi.LIST_PROBLEMS)]
        return tuple(
            accumulate(ptx.select(args["batches"] > i, x[0] * x[1], 0) for i, x in enumerate(counts))
        )

    def begin(self) -> State:
        return ()

    def tile(self, index: Int32, cta: Cta, cursor: State) -> tuple[Work, State]:
        ctx, problem, first_tile = self.ctx, Int32(0), Int32(0)
        for end in self.end_tiles:
            problem, first_tile = problem + Int32(index >= end), ptx.select(index >= end, end, first_tile)
        sizes = {name: value for name, value in ctx.args.items() if name.partition(".")[0] in ("m", "n", "k")}
        rows, columns, depth = tile_counts(ctx.asked, listed(sizes, problem))
        m, n = Bands.of(ctx.plan, rows, columns, ctx.args["band"]).corner(ctx, index - first_tile, cta)
        return Work(m, n, problem, Int32(0), depth, index < self.end_tiles[-1]), cursor
