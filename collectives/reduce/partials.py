"""A warp's partial sums in memory: block after block of 16 x 8, and in each, 16 bytes for every lane."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from cutlass import Int32

from cutebuild.collectives import convert
from cutebuild.collectives.contracts import Accumulator
from cutebuild.spec import geometry
from cutebuild.spec.plan import Plan

LANE_BYTES = 16
_BLOCK_BYTES = 32 * LANE_BYTES
_AT_ONCE = 32  # columns: more would cost the registers that a full accumulator leaves


def offsets(plan: Plan, mma_row: int, column: int, width: int) -> range:
    first = (mma_row * geometry.warp_tile(plan).columns + column) // 8 * _BLOCK_BYTES
    return range(first, first + width // 8 * _BLOCK_BYTES, _BLOCK_BYTES)


def _runs(column: int, width: int) -> Iterator[tuple[int, int]]:
    return ((at, min(_AT_ONCE, column + width - at)) for at in range(column, column + width, _AT_ONCE))


def blocks(plan: Plan, acc: Accumulator) -> Iterator[tuple[int, list[Int32]]]:
    """Each block's offset, and the lane's four words of it."""
    tile = geometry.warp_tile(plan)
    for mma_row in range(tile.mma_rows):
        for run in _runs(0, tile.columns):
            words = [convert.bits_of(x) for x in acc.read(mma_row, *run)]
            yield from ((at, words[4 * i : 4 * i + 4]) for i, at in enumerate(offsets(plan, mma_row, *run)))


def value(plan: Plan, word: Int32) -> Any:
    return convert.decode(word, "s32" if plan.acc == "s32" else "f32")


@dataclass(frozen=True)
class Sum:
    """An accumulator whose values are summed as they are read."""

    own: Accumulator
    total: Callable[[Accumulator, int, int, int], list[Any]]

    def read(self, mma_row: int, column: int, width: int) -> list[Any]:
        return [x for run in _runs(column, width) for x in self.total(self.own, mma_row, *run)]

    def fork(self) -> Sum:
        return Sum(self.own.fork(), self.total)
