"""Each token's weighted sum of its experts' rows. It is taken in f32, in the order of the token's pairs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from cutlass import Float32, Int32, Int64, cute

from cutebuild.collectives import convert, flow, ptx
from cutebuild.collectives.jobs import JobKernel
from cutebuild.collectives.routing.job import BAD, COMBINE_WARPS, DROPPED, Combine
from cutebuild.spec.formats import ELEMENT_BITS

_BYTES = 2  # of an element


def kernel(job: Combine) -> JobKernel:
    return JobKernel(job, "combine_experts", _combine, COMBINE_WARPS, keeps_registers=True)


def _combine(job: Combine, args: dict[str, Any], wait: Callable[[], None]) -> None:
    thread, size = cute.arch.thread_idx()[0], _BYTES * job.width
    share, lane = cute.arch.block_idx()[0] * COMBINE_WARPS + (thread >> 5), thread & 31
    (token, part), live = ptx.divide(share, args["across"]), share < args["shares"]
    first, offsets = part * job.columns + lane * job.width, range(0, job.columns, 32 * job.width)
    inside = [live & (first + offset < args["columns"]) for offset in offsets]

    def addresses(name: str, row: Int32) -> list[Int64]:
        start = args[name] + _BYTES * (Int64(row) * Int64(args["columns"]) + Int64(first))
        return [start + _BYTES * offset for offset in offsets]

    def load(place: Int32) -> list[Int32]:
        """A row is read once, so it should not push the rows that are still to be read out of L2."""
        pieces = zip(addresses("y", place), inside, strict=True)
        return [word for at, exists in pieces for word in ptx.load_once(at, size, exists & (place >= 0))]

    def add(turn: Int32, sums: tuple[Float32, ...]) -> tuple[Float32, ...]:
        place, weight = _pair(job, args, token, turn * job.at_once + (lane & job.at_once - 1), live)
        for i, words in enumerate([load(ptx.shuffle(place, i)) for i in range(job.at_once)]):
            factor = ptx.shuffle(convert.bits_of(weight), i).bitcast(Float32)
            values = [x for word in words for x in convert.decode_pair(word, job.element)[: job.width]]
            sums = tuple(ptx.f32("fma.rn", x, factor, total) for x, total in zip(values, sums, strict=True))
        return sums

    wait()
    zeros = (Float32(0.0),) * (job.columns // 32)
    sums = flow.repeat(0, ptx.ceil_divide(args["top"], job.at_once), zeros, add)
    for i, (at, exists) in enumerate(zip(addresses("out", token), inside, strict=True)):
        own = [*sums[i * job.width : (i + 1) * job.width], zeros[0]]
        words = [convert.encode_pair(own[j], own[j + 1], job.element)[0] for j in range(0, job.width, 2)]
        ptx.store("global", at, size, words, exists)


def _pair(job: Combine, args: dict[str, Any], token: Int32, index: Int32, live: Any) -> tuple[Int32, Float32]:
    """Its place and its weight. One with no row has a weight of zero, or of NaN if its id is bad."""
    exists, weight = live & (index < args["top"]), Float32(1.0)
    (place,) = ptx.load_global(args["places"] + 4 * Int64(token * args["top"] + index), 4, exists)
    if job.weight:
        at = args["weights"] + Int64(token) * args["weights_pitch"] + Int64(index) * args["weights_step"]
        weight = convert.decode(ptx.load_global(at, ELEMENT_BITS[job.weight] // 8, exists)[0], job.weight)
    place = ptx.select(exists, place, DROPPED)
    return place, ptx.select(place >= 0, weight, ptx.select(place == BAD, math.nan, 0.0, Float32), Float32)
