"""Sums that repeat bit for bit, with no atomics on floats and no second kernel.

Each warp writes a record of its partial sums to its slot: see `spec.sums`. The slots that add up to the same
results are the leaves of a tree. The last warp to reach a node adds that node's records in their order, and
takes the total up to the next. So nobody waits, and the order of the additions depends only on the plan and
the size.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32, Int64, cute

from cutebuild.collectives import convert, flow, ptx
from cutebuild.collectives.epilogue.ops.base import Fragment, NodeOp, Position
from cutebuild.collectives.epilogue.region import Region
from cutebuild.collectives.epilogue.subtile import Subtile
from cutebuild.spec import geometry, sums
from cutebuild.spec.fusion import aux_tensors

_LANES = {"m": (1, 2), "n": (4, 8, 16), "": (1, 2, 4, 8, 16)}  # how far apart those are that share a result
_ROUNDS = 4  # of loads, at a node of the tree
_SMALL_ACCUMULATOR = 16 * 128  # bytes: it leaves registers for four times as many loads in flight


class Leaf(NamedTuple):
    """A warp's place among the `slots` from `first` on."""

    first: Int32
    number: Int32
    slots: Int32

    @staticmethod
    def of(region: Region, name: str) -> Leaf:
        ctx, work, plan = region.ctx, region.work, region.ctx.plan
        tile, warp, shifts = geometry.cta_tile(plan), geometry.warp_tile(plan), geometry.halving(plan)
        band, in_band = ptx.divide((region.row << shifts[0]) - work.m, warp.mma_rows * warp.mma_row_step)
        warps = (
            band * (warp.mma_row_step // 16) + (in_band >> 4),
            ptx.divide((region.column << shifts[1]) - work.n, warp.columns)[0],
        )
        first, places, counts = work.batch * ctx.args[f"{name}_slots"], [], []
        for axis in (1 - plan.m_axis, plan.m_axis):
            corner, size, each = (work.m, work.n)[axis], tile[axis], plan.warp_grid[axis]
            is_group = plan.group_by == "m" and axis == plan.m_axis
            before = ptx.ceil_divide(corner - work.bounds[0] if is_group else corner, size)
            places.append(before * each + warps[axis])
            counts.append((before + ptx.ceil_divide(ctx.args["mn"[axis]] - corner, size)) * each)
            if is_group:
                first = (ptx.divide(corner, size)[0] - before + work.batch) * each * counts[0]
        (column, row), (across, down) = places, counts
        axes = aux_tensors(ctx.asked)[name].axes
        if axes == "m":
            return Leaf(first + row * across, column, across)
        if axes == "n":
            return Leaf(first + column * down, row, down)
        return Leaf(first, row * across + column, down * across)


class Sum(NodeOp):
    """It takes both sides of a wide value at once."""

    def begin(self) -> None:
        self.lines: dict[tuple[int, int], Float32] = {}  # the lane's sums so far, by side and offset
        self.records: Records | None = None

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        axes, plan = self.aux.axes, self.region.ctx.plan
        for side, subtile in enumerate(x.subtile for x in args):
            for line, place, pair in subtile:
                for i, value in enumerate(pair):
                    key = side * self.aux.wide, {"m": position.row + line, "n": place + i, "": 0}[axes]
                    term = ptx.select(self.counts(subtile, line, place + i), value, 0.0, Float32)
                    self.lines[key] = self.lines[key] + term if key in self.lines else term
        if axes == "n" and position.square + plan.subtile[0] // 8 == len(self.region.row_offsets):
            self.hand_in(position.column)
        return args[0]

    def counts(self, subtile: Subtile, line: int, place: int) -> Boolean:
        """Whether a value is inside the output, along the axis that is summed."""
        lane = self.region.ctx.lane
        if self.aux.axes == "m":
            return subtile.holds_place(lane, place)
        return subtile.holds_line(lane, line) if self.aux.axes == "n" else subtile.holds(lane, line, place)

    def hand_in(self, first: int) -> None:
        """The sums so far, over the warp's lanes, to that place in its record."""
        region, aux, lane = self.region, self.aux, self.region.ctx.lane
        records = self.records = self.records or Records.of(region, aux.name)
        for side in range(1 + aux.wide):
            own = [x for (of, _), x in sorted(self.lines.items(), key=lambda item: item[0]) if of == side]
            values, number, writes = _across_lanes(lane, own, _LANES[aux.axes])
            for i, value in enumerate(values):
                at = {
                    "m": 8 * (number + i) + (lane >> 2),
                    "n": 8 * (number + i >> 1) + (number + i & 1) + 2 * (lane & 3),
                    "": 0,
                }[aux.axes]
                address = records.address(records.leaf.number, at + first + side * records.length // 2)
                ptx.store("global", address, 4, (convert.bits_of(value),), writes & records.is_live)
        self.lines = {}

    def end(self) -> None:
        if self.lines:
            self.hand_in(0)
        assert self.records
        self.records.climb(self.write)
        self.records = None

    def write(self, at: Int32, totals: Sequence[Float32], only_if: Boolean) -> None:
        """Consecutive values of the root's record, to the tensor."""
        region, aux = self.region, self.aux
        window = region.window(aux, 0)
        start = window.start
        if aux.wide:
            side, at = ptx.divide(at, sums.record_length(region.ctx.asked, self.asked) // 2)
            start = ptx.select(side == 0, start, region.window(aux, 1).start, Int64)
        index, first, end = region.column + at, region.first_column, region.columns
        if aux.axes == "m":
            adjacent = geometry.adjacent_output_rows(region.ctx.plan)
            step = (*region.row_offsets, 0)[adjacent // 8]
            run, within = ptx.divide(at, adjacent)
            index, first, end = region.row + run * step + within, region.first_row, region.rows
        targets = [(start, only_if)]
        if aux.axes:
            lines = [index + i for i in range(len(totals))]
            inside = [only_if & (x < end) & (True if first is None else x >= first) for x in lines]
            targets = [(start + Int64(x) * window.pitch, y) for x, y in zip(lines, inside, strict=True)]
        if not sums.is_stored(self.asked):
            before = [ptx.load_global(address, 4, wanted)[0].bitcast(Float32) for address, wanted in targets]
            totals = [*map(add, before, totals)]
        for (address, wanted), total in zip(targets, totals, strict=True):
            ptx.store("global", address, 4, (convert.bits_of(total),), wanted)

    @property
    def asked(self) -> Any:
        """Its tensor, with the caller's axes."""
        return aux_tensors(self.region.ctx.asked)[self.aux.name]


def _from_lane(value: Float32, distance: int) -> Float32:
    return convert.decode(ptx.shuffle(convert.bits_of(value), distance, "bfly"), "f32")


def _across_lanes(
    lane: Int32, values: list[Float32], distances: Sequence[int]
) -> tuple[list[Float32], Int32, Boolean]:
    """Each value summed over those lanes, which deal the work out while they can halve it.

    It gives the lane's share of the sums, the number of the first, and whether no lower lane has the same.
    """
    number, is_first = Int32(0), Boolean(True)
    for distance in distances:
        is_lower, half = lane & distance == 0, len(values) // 2
        if len(values) % 2:
            values, is_first = [x + _from_lane(x, distance) for x in values], is_first & is_lower
            continue
        values = [
            ptx.select(is_lower, x, y, Float32) + _from_lane(ptx.select(is_lower, y, x, Float32), distance)
            for x, y in zip(values[:half], values[half:], strict=True)
        ]
        number += ptx.select(is_lower, 0, half)
    return values, number, is_first


@dataclass(frozen=True)
class Records:
    """The slots of one tree. A node's total replaces its first record, and it has its second's counter."""

    lane: Int32
    leaf: Leaf
    is_live: Boolean  # a cluster's tiles may lie past the edge
    partials: Int64
    counters: Int64
    length: int
    in_flight: int

    @staticmethod
    def of(region: Region, name: str) -> Records:
        ctx, args, leaf = region.ctx, region.ctx.args, Leaf.of(region, name)
        length = sums.record_length(ctx.asked, aux_tensors(ctx.asked)[name])
        return Records(
            ctx.lane,
            leaf,
            (region.work.m < args["m"]) & (region.work.n < args["n"]),
            args["partials"] + args[f"{name}_partials"] + Int64(leaf.first) * (4 * length),
            args["counters"] + args[f"{name}_counters"] + Int64(leaf.first) * 4,
            length,
            16 if geometry.partial_bytes(ctx.plan) <= _SMALL_ACCUMULATOR else 4,
        )

    def address(self, index: Int32, at: ptx.Int) -> Int64:
        return self.partials + Int64(index) * (4 * self.length) + Int64(4 * at)

    @property
    def vector(self) -> int:
        """The values that a lane loads at once."""
        return min(4, self.length)

    @property
    def lanes(self) -> int:
        """Those that read one record, while the others read the next."""
        return min(32, 1 << (self.length // self.vector - 1).bit_length())

    @property
    def per_round(self) -> int:
        return self.in_flight * 32 // self.lanes

    def climb(self, write: Any) -> None:
        """`write` takes the root's totals."""
        leaf, children = self.leaf, _ROUNDS * self.per_round

        def step(state: tuple[Int32, Int32, Boolean]) -> tuple[Int32, Int32, Boolean]:
            node, stride = ptx.divide(state[0], children)[0], state[1]
            first = node * children * stride
            left = ptx.ceil_divide(leaf.slots - first, stride)
            count, is_root = ptx.minimum(left, children), (node == 0) & (left <= children)
            is_last = self.arrive(self.counters + Int64(first + stride) * 4, count)

            def part(number: Int32) -> None:
                at = (number * self.lanes + (self.lane & self.lanes - 1)) * self.vector
                totals, writes = (
                    self.total(first, stride, count, at),
                    (self.lane < self.lanes) & (at < self.length),
                )
                words = [convert.bits_of(x) for x in totals]
                cute.arch.sync_warp()
                ptx.store("global", self.address(first, at), 4 * self.vector, words, writes & ~is_root)
                write(at, totals, writes & is_root)

            flow.for_each(ptx.select(is_last, geometry.ceil_div(self.length, 32 * self.vector), 0), part)
            return node, stride * children, is_last & ~is_root

        flow.repeat_while(lambda state: state[2], (leaf.number, Int32(1), self.is_live), step)

    def arrive(self, counter: Int64, count: Int32) -> Boolean:
        """Whether this warp is the last. The counter then wraps to zero, as the next launch needs it."""
        cute.arch.sync_warp()
        text = "mov.b32 #0, 0;\n@$2 atom.acq_rel.gpu.global.inc.u32 #0, [$0], $1;"
        (before,) = ptx.asm(text, counter, count - 1, (self.lane == 0) & (count > 1), out=[Int32])
        cute.arch.sync_warp()
        return ptx.shuffle(before, 0) == count - 1

    def total(self, first: Int32, stride: Int32, count: Int32, at: Int32) -> list[Float32]:
        abreast, own = 32 // self.lanes, ptx.divide(self.lane, self.lanes)[0]

        def load(child: Int32) -> Sequence[Int32]:
            exists = (child < count) & (at < self.length)
            return ptx.load_global(self.address(first + child * stride, at), 4 * self.vector, exists)

        def one_round(number: Int32, totals: tuple[Float32, ...]) -> tuple[Float32, ...]:
            loaded = [load(number * self.per_round + i * abreast + own) for i in range(self.in_flight)]
            return tuple(
                reduce(add, (x[i].bitcast(Float32) for x in loaded), y) for i, y in enumerate(totals)
            )

        zeros = (Float32(0.0),) * self.vector
        totals = list(flow.repeat(0, ptx.ceil_divide(count, self.per_round), zeros, one_round))
        for distance in (x for x in _LANES[""] if x >= self.lanes):
            totals = [x + _from_lane(x, distance) for x in totals]
        return totals
