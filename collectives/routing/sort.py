"""A stable counting sort of pairs by expert, in one launch.

Every CTA counts all the ids for itself, so no CTA waits for another and there is no workspace to zero. That
is one pass over a vector in L2, which is little beside the products that those pairs go through. A CTA keeps
the counts in a table with a column for each expert and a last one for all other ids. Its rows are the pairs
before the CTA's own, each of its warps' runs, and the pairs after. Summed in order, they are the places where
each warp's pairs start.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import cutlass
from cutlass import Boolean, Int32, Int64, Uint32, cute

from cutebuild.collectives import faults, flow, ptx
from cutebuild.collectives.jobs import JobKernel
from cutebuild.collectives.routing.job import BAD, DROPPED, LOADS, Sort
from cutebuild.spec.faults import Fault
from cutebuild.spec.geometry import ceil_div, round_up


def kernel(job: Sort) -> JobKernel:
    return JobKernel(
        job, "sort_by_expert", _sort, job.warps, 4 * (_table_words(job) + 32), keeps_registers=True
    )


def _table_words(job: Sort) -> int:
    return round_up((job.warps + 2) * (job.experts + 1), 4)


def _sort(job: Sort, args: dict[str, Any], wait: Callable[[], None]) -> None:
    thread, smem = cute.arch.thread_idx()[0], Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 16).toint())
    # Knowing their ranges, the compiler would make a constant of a guard, which PTX has no syntax for.
    thread, warp, lane = (ptx.pure(Int32, "mov.b32 #0, $0;", x) for x in (thread, thread >> 5, thread & 31))
    cta = _Cta(job, args, smem, warp, lane, cute.arch.block_idx()[0])
    for first in range(0, _table_words(job), 4 * 32 * job.warps):
        word = first + 4 * thread
        ptx.store("shared", smem + 4 * word, 16, [Int32(0)] * 4, word < _table_words(job))
    cute.arch.sync_threads()
    wait()
    cta.count()
    cute.arch.sync_threads()
    flow.when(cta.warp < cta.segments, cta.add_up)
    cute.arch.sync_threads()
    total = ptx.load_shared(cta.segment_total(cta.lane), 4, cta.lane < cta.segments)[0]
    starts = ptx.scan(total, cta.lane, operator.add) - total
    flow.when((cta.index == 0) & (cta.warp >= job.warps - cta.segments), lambda: cta.write_offs(starts))
    cta.place(starts)


@dataclass(frozen=True)
class _Cta:
    """A segment is the columns that one warp adds up. `starts` has, in lane i, where segment i starts."""

    job: Sort
    args: dict[str, Any]
    smem: Int32
    warp: Int32
    lane: Int32
    index: Int32

    @property
    def lane_columns(self) -> int:
        return ceil_div(self.job.experts + 1, 32 * self.job.warps)

    @property
    def segments(self) -> int:
        return ceil_div(self.job.experts + 1, 32 * self.lane_columns)

    def entry(self, row: ptx.Int, column: Int32) -> Int32:
        return self.smem + 4 * (row * (self.job.experts + 1) + column)

    def segment_total(self, segment: Int32) -> Int32:
        return self.smem + 4 * (_table_words(self.job) + segment)

    def start_of(self, column: Int32, starts: Int32) -> Int32:
        """Of the segment that has this column."""
        return ptx.shuffle(starts, ptx.divide(column, 32 * self.lane_columns)[0])

    def load_id(self, pair: Int32, only_if: Boolean, offset: int = 0) -> Int32:
        """The low word, or at an offset of 4 the high one. The low one alone decides the column."""
        address = self.args["ids"] + Int64(pair) * Int64(self.args["id_bytes"]) + offset
        return ptx.load_global(address, 4, only_if)[0]

    def column_of(self, id: Int32) -> Int32:
        return Int32(cutlass.min(Uint32(id), Uint32(self.job.experts)))

    def count(self) -> None:
        args, warps = self.args, self.job.warps

        def step(first: Int32) -> Int32:
            pairs = [first + 32 * i + self.lane for i in range(LOADS)]
            for pair, id in [(pair, self.load_id(pair, pair < args["pairs"])) for pair in pairs]:
                run = (pair >> args["run_bits"]) + (1 - self.index * warps)
                entry = self.entry(ptx.minimum(ptx.maximum(run, 0), warps + 1), self.column_of(id))
                ptx.asm("red.shared.add.u32 [$0], 1;", entry, only_if=pair < args["pairs"])
            return first + 32 * LOADS * warps

        flow.repeat_while(lambda first: first < args["pairs"], self.warp * (32 * LOADS), step)

    def add_up(self) -> None:
        """Each count becomes the sum of those before it in its segment, taken column by column."""
        job, first = self.job, (32 * self.warp + self.lane) * self.lane_columns
        entries = [
            (self.entry(row, first + i), first + i <= job.experts)
            for i in range(self.lane_columns)
            for row in range(job.warps + 2)
        ]
        sums = [Int32(0), *accumulate([ptx.load_shared(at, 4, exists)[0] for at, exists in entries])]
        end = ptx.scan(sums[-1], self.lane, operator.add)
        for (at, exists), before in zip(entries, sums, strict=False):
            ptx.store("shared", at, 4, [end - sums[-1] + before], exists)
        ptx.store("shared", self.segment_total(self.warp), 4, [end], self.lane == 31)

    def write_offs(self, starts: Int32) -> None:
        """A group ends where the next starts. The last warps do this, since few pairs leave them idle."""
        for i in range(self.lane_columns):
            expert = 32 * (i * self.segments + self.job.warps - 1 - self.warp) + self.lane
            after = self.column_of(expert + 1)
            end = self.start_of(after, starts) + ptx.load_shared(self.entry(0, after))[0]
            ptx.store("global", self.args["offs"] + 4 * Int64(expert), 4, [end], expert < self.job.experts)

    def place(self, starts: Int32) -> None:
        args, experts = self.args, self.job.experts
        begin = self.index * self.job.warps + self.warp << args["run_bits"]
        end = ptx.minimum(begin + (Int32(1) << args["run_bits"]), args["pairs"])

        def step(first: Int32) -> Int32:
            pair, is_wide = first + self.lane, args["id_bytes"] == 8
            exists = pair < end
            low, high = self.load_id(pair, exists), self.load_id(pair, exists & is_wide, 4)
            id = ptx.select(is_wide & (high != low >> 31), high >> 31 ^ 0x7FFFFFFF, low)  # saturated
            column = self.column_of(low)
            place = self.start_of(column, starts) + self.take_place(column, exists)
            is_bad = (id < -1) | (id > experts)
            own = ptx.select(is_bad, BAD, ptx.select(column == experts, DROPPED, place))
            token = ptx.divide(pair, args["top"])[0]
            ptx.store("global", args["places"] + 4 * Int64(pair), 4, [own], exists)
            ptx.store("global", args["rows"] + 4 * Int64(place), 4, [token], exists)
            faults.report(args["fault_word"], Fault.EXPERT, exists & is_bad, id, token)
            return first + 32

        flow.repeat_while(lambda first: first < end, begin, step)

    def take_place(self, column: Int32, exists: Boolean) -> Int32:
        """Lanes with the same column take the warp's next places in it, in their own order."""
        alike = ptx.ballot(exists)
        for bit in range(self.job.experts.bit_length()):
            is_set = column >> bit & 1 == 1
            alike &= ptx.ballot(is_set) ^ ptx.select(is_set, 0, -1)
        rank = _count_bits(alike & (Int32(1) << self.lane) - 1)
        add = "mov.b32 #0, 0;\n@$2 atom.shared.add.u32 #0, [$0], $1;"
        entry, leader = self.entry(self.warp + 1, column), _count_bits((alike & -alike) - 1)
        (first,) = ptx.asm(add, entry, _count_bits(alike), exists & (rank == 0), out=[Int32])
        return ptx.shuffle(first, leader) + rank


def _count_bits(word: Int32) -> Int32:
    return ptx.pure(Int32, "popc.b32 #0, $0;", word)
