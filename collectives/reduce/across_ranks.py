"""The all-reduce. A warp sends its share of a tile, and finishes it as soon as every rank has sent its own.

In one shot a warp sends to every rank, and each sums for itself, in the order of the ranks. In two, one rank
owns the slot, sums it, and sends the sum. Either way all ranks get the same bits. They take tiles in the same
order with all their CTAs resident, so the earliest unfinished tile can always go on.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from cutebuild.collectives import convert, flow, ptx
from cutebuild.collectives.contracts import Accumulator, Consume, Context, Place, Sink, State, Work
from cutebuild.collectives.epilogue.ops.loads import load
from cutebuild.collectives.epilogue.region import Region
from cutebuild.collectives.reduce import flags
from cutebuild.spec import exchange, geometry
from cutebuild.spec.fusion import own_part, steps

Piece = tuple[int, int]  # an MMA row, and the first of the columns that a lane moves in one access
_PIECES_AT_ONCE = 4


class AllReduce(Sink):
    def begin(self) -> State:
        return flags.call_number(self.ctx), self.after.begin()

    def end(self, state: State) -> None:
        self.after.end(state[1])
        flags.count_call(self.ctx, state[0])

    def prepare(self, work: Work, place: Place) -> Consume:
        region, consume = Region.of(self.ctx, work, place), self.after.prepare(work, place)
        scales = [load(region, step) for step in steps(own_part(self.ctx.asked)) if step.node.op == "load"]
        for scale in scales:
            scale.begin()

        def scaled(acc: Accumulator, slot: Slot, piece: Piece) -> list[Float32]:
            """Each rank's operands have scales of their own, so these come before the sum."""
            values = []
            for i, value in enumerate(acc.read(*piece, slot.width)):
                at = region.row_offsets[2 * piece[0] + (i >> 1 & 1)], piece[1] + 8 * (i >> 2) + (i & 1)
                values.append(
                    math.prod((x.at(*at) for x in scales), start=Float32(value) * self.ctx.args["alpha"])
                )
            return values

        def reduce(acc: Accumulator, state: State) -> State:
            slot = Slot.of(region, state[0])
            parts = ((piece, slot.packed(scaled(acc, slot, piece))) for piece in slot.pieces())
            exchanged = _one_shot if self.ctx.plan.all_reduce == "one_shot" else _two_shot
            total = exchanged(slot, parts)
            return state[0], consume(total, state[1])

        return reduce


@dataclass(frozen=True)
class Slot:
    """A warp's share in the buffers. What lies outside D does not travel."""

    ctx: Context
    region: Region
    number: Int32
    count: Int32  # of the call's slots
    flags: flags.Flags
    data: Int64  # the offset of this lane's first bytes in the half

    @staticmethod
    def of(region: Region, call: Int32) -> Slot:
        ctx, work, args = region.ctx, region.work, region.ctx.args
        (height, width), warps = geometry.cta_tile(ctx.plan), geometry.consumer_group_warps(ctx.plan)
        down, across = ptx.ceil_divide(args["m"], height), ptx.ceil_divide(args["n"], width)
        tile = (work.batch * down + ptx.divide(work.m, height)[0]) * across + ptx.divide(work.n, width)[0]
        number = tile * warps + ptx.divide(ctx.warp, warps)[1]
        half = Int64(call & 1) * args["half_bytes"] + exchange.HEADER_BYTES
        own_flags = flags.Flags(ctx, call, half + Int64(number) * (ctx.plan.ranks * exchange.FLAG_BYTES))
        data = half + (args["half_bytes"] >> exchange.FLAGS_SHIFT)
        return Slot(ctx, region, number, args["batches"] * down * across * warps, own_flags, data)

    @property
    def wire(self) -> str:
        return exchange.wire(self.ctx.plan)

    @property
    def width(self) -> int:
        return 16 if self.wire != "f32" and self.ctx.plan.subtile[1] % 16 == 0 else 8

    @property
    def lane_bytes(self) -> int:
        return self.width * (2 if self.wire == "f32" else 1)

    @property
    def is_live(self) -> Boolean:
        return (self.region.row < self.region.rows) & (self.region.column < self.region.columns)

    def pieces(self) -> Iterator[Piece]:
        for column in range(0, self.region.width, self.width):
            yield from ((mma_row, column) for mma_row in range(len(self.region.row_offsets) // 2))

    def place(self, buffer: Int64, index: Int32) -> Int64:
        """Where this lane's part of one of the half's slot-sized places begins."""
        start = buffer + self.data + Int64(index) * exchange.slot_bytes(self.ctx.plan)
        return start + Int64(self.ctx.lane * self.lane_bytes)

    def locate(self, place: Int64, piece: Piece) -> tuple[Int64, Boolean]:
        (mma_row, column), region, lane = piece, self.region, self.ctx.lane
        row_inside = region.rows - region.row - (lane >> 2) > region.row_offsets[2 * mma_row]
        inside = row_inside & (region.columns - region.column - 2 * (lane & 3) > column)
        return place + (mma_row * region.width + column) // self.width * 32 * self.lane_bytes, inside

    def packed(self, values: Sequence[Float32]) -> list[Int32]:
        pairs = zip(values[::2], values[1::2], strict=True)
        return [word for pair in pairs for word in convert.encode_pair(*pair, self.wire)]

    def store(self, place: Int64, piece: Piece, words: Sequence[Int32]) -> None:
        address, inside = self.locate(place, piece)
        ptx.store("global", address, self.lane_bytes, words, inside)

    def broadcast(self, index: Int32, piece: Piece, words: Sequence[Int32]) -> None:
        ctx = self.ctx
        if not ctx.plan.multimem:
            for rank in range(ctx.plan.ranks):
                self.store(self.place(flags.buffer_of(ctx, rank), index), piece, words)
            return
        address, inside = self.locate(self.place(ctx.args["multicast"], index), piece)
        text = f"multimem.st.relaxed.sys.global.v{len(words)}.f32 [$0], {ptx.vector('$', len(words), 1)};"
        ptx.asm(text, address, *words, only_if=inside)

    def total(self, places: Sequence[Int64], piece: Piece, start: Float32) -> list[Float32]:
        sums = [start] * (self.width // 2)
        for address, inside in (self.locate(place, piece) for place in places):
            words = ptx.load_global(address, self.lane_bytes, inside)
            halves = words if self.wire == "f32" else [half for word in words for half in (word, word >> 16)]
            sums = [x + convert.decode(half, self.wire) for x, half in zip(sums, halves, strict=True)]
        return sums

    def total_in_switch(self, index: Int32, piece: Piece) -> Sequence[Int32]:
        address, inside = self.locate(self.place(self.ctx.args["multicast"], index), piece)
        count = self.lane_bytes // 4
        kind = f"v{count}.f32" if self.wire == "f32" else f"acc::f32.v{count}.{self.wire}x2"
        load = f"multimem.ld_reduce.relaxed.sys.global.add.{kind} {ptx.vector('#', count)}, [$0];"
        return ptx.load_words(load, address, count, inside)


@dataclass(frozen=True)
class Total(Accumulator):
    """The accumulator that the epilogue reads: the sum of some places, or NaN if a rank never came."""

    slot: Slot
    places: Sequence[Int64]
    arrived: Boolean

    def read(self, mma_row: int, column: int, width: int) -> list[Any]:
        start = ptx.select(self.arrived, 0.0, math.nan, Float32)
        columns = range(column, column + width, self.slot.width)
        return [x for at in columns for x in self.slot.total(self.places, (mma_row, at), start)]


def _one_shot(slot: Slot, parts: Iterator[tuple[Piece, list[Int32]]]) -> Total:
    ctx, first = slot.ctx, slot.number * slot.ctx.plan.ranks
    for piece, words in parts:
        slot.broadcast(first + ctx.args["rank"], piece, words)
    slot.flags.raise_at(slot.is_live)
    own = flags.buffer_of(ctx, ctx.args["rank"])
    places = [slot.place(own, first + rank) for rank in range(ctx.plan.ranks)]
    return Total(slot, places, slot.flags.wait_for(slot.is_live))


def _two_shot(slot: Slot, parts: Iterator[tuple[Piece, list[Int32]]]) -> Total:
    """With multimem a part stays at home, and the switch sums it. Otherwise it goes to the owner."""
    ctx, rank, ranks = slot.ctx, slot.ctx.args["rank"], slot.ctx.plan.ranks
    owner, own = ptx.divide(slot.number, ranks)[1], flags.buffer_of(ctx, rank)
    inbox, result = slot.number - owner, ptx.ceil_divide(slot.count, ranks) * ranks + slot.number
    if ctx.plan.multimem:
        place = slot.place(own, slot.number)
    else:
        place = slot.place(flags.buffer_of(ctx, owner), inbox + rank)
    for piece, words in parts:
        slot.store(place, piece, words)
    slot.flags.raise_at(slot.is_live & (ctx.lane == owner) & (rank != owner))

    def total(piece: Piece) -> Sequence[Int32]:
        if ctx.plan.multimem:
            return slot.total_in_switch(slot.number, piece)
        places = [slot.place(own, inbox + i) for i in range(ranks)]
        return slot.packed(slot.total(places, piece, Float32(0.0)))

    def send_total() -> None:
        # Several pieces are loaded before any is stored, so that their loads are in flight together.
        pieces = list(slot.pieces())
        for at in range(0, len(pieces), _PIECES_AT_ONCE):
            for piece, words in [(piece, total(piece)) for piece in pieces[at : at + _PIECES_AT_ONCE]]:
                slot.broadcast(result, piece, words)
        slot.flags.raise_at(slot.is_live)

    flow.when(
        slot.is_live & (rank == owner), lambda: flow.when(slot.flags.wait_for(ctx.lane != rank), send_total)
    )
    return Total(slot, [slot.place(own, result)], slot.flags.wait_for(slot.is_live & (ctx.lane == owner)))
