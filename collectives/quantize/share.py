"""The part of the tensor that one warp reads.

A thread takes one run from each of four rows that are 32 apart, and the two halves of a warp take
neighbouring rows. Those are the rows whose scales share a 32-byte sector of the 128x4 layout, so every
sector is written whole, with no shared memory. It also keeps eight 16-byte loads of a thread in flight.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from cutebuild.collectives import convert, ptx
from cutebuild.collectives.quantize.job import RUN, WARP_COLUMNS, WARPS_DOWN, Job
from cutebuild.spec.formats import ELEMENT_BITS


@dataclass(frozen=True)
class Share:
    job: Job
    args: dict[str, Any]
    batch: Int32
    tile: Int32  # of 128 rows, counted through all the batches
    rows: list[Int32]
    column: Int32
    live: Boolean

    @classmethod
    def of(cls, job: Job, args: dict[str, Any], index: Int32, lane: Int32) -> Share:
        down, across = ptx.divide(index, ptx.ceil_divide(args["columns"], WARP_COLUMNS))
        tile, pair = ptx.divide(down, WARPS_DOWN)
        batch, own_tile = ptx.divide(tile, ptx.ceil_divide(args["rows"], 128))
        row = own_tile * 128 + pair * 2 + (lane >> 4)
        column = across * WARP_COLUMNS + (lane & 15) * RUN
        return cls(job, args, batch, tile, [row + 32 * i for i in range(4)], column, index < args["shares"])

    def has(self, row: Int32, column: Int32) -> Boolean:
        return self.live & (row < self.args["rows"]) & (column < self.args["columns"])

    def addresses(self, name: str, offset: Int64 | int = 0) -> list[Int64]:
        """Of a place in each of the thread's rows."""
        pitch, matrix = self.args[f"{name}_pitch"], Int64(self.batch) * self.args[f"{name}_batch_pitch"]
        first = self.args[name] + matrix + Int64(self.rows[0]) * pitch + offset
        return [first + pitch * (32 * i) for i in range(len(self.rows))]

    def load(self) -> list[list[Int32]]:
        """Each run's words. What lies outside the tensor is zero."""
        size, column = ELEMENT_BITS[self.job.source] // 8, self.column
        step = size if self.job.aligned else self.args["x_step"]

        def run(row: Int32, start: Int64) -> list[Int32]:
            if not self.job.aligned:
                return [
                    ptx.load_global(start + step * i, size, self.has(row, column + i))[0] for i in range(RUN)
                ]
            inside = self.has(row, column)
            return [
                word for at in range(0, RUN * size, 16) for word in ptx.load_global(start + at, 16, inside)
            ]

        return list(map(run, self.rows, self.addresses("x", Int64(column) * step)))

    def values(self, words: list[Int32]) -> list[Float32]:
        source = self.job.source
        if len(words) == RUN:
            return [convert.decode(word, source) for word in words]
        return [value for word in words for value in convert.decode_pair(word, source)]
