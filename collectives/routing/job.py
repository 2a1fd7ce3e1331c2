"""What the routing kernels are told. The host reads this too, so it imports no compiler.

A pair is a token and one of its experts, and its place is its row once the pairs are sorted by expert.
"""

from typing import NamedTuple

DROPPED, BAD = -1, -2  # as places: the expert is another rank's, or its id is out of range
MAX_EXPERTS = 4096
LOADS = 8  # that a thread has in flight
COMBINE_WARPS = 4  # in a CTA
_TABLE_WORDS = 25_000  # that fit every chip's shared memory


class Sort(NamedTuple):
    """Each warp places a run of `2**run_bits` pairs."""

    target: str
    experts: int

    @property
    def module(self) -> str:
        return "cutebuild.collectives.routing.sort"

    @property
    def warps(self) -> int:
        return next(count for count in (32, 16, 8, 4) if (count + 2) * (self.experts + 1) <= _TABLE_WORDS)

    @property
    def arguments(self) -> dict[str, str]:
        counts = dict.fromkeys(("pairs", "top", "run_bits", "ctas", "id_bytes"), "i32")
        return counts | dict.fromkeys(("ids", "offs", "rows", "places", "fault_word"), "i64")


class Combine(NamedTuple):
    """A share is one warp's work: `columns` of one token, which has `across` shares. Pitches are in bytes."""

    target: str
    element: str  # "bf16" or "f16"
    weight: str | None  # the weights' element. With none, the rows are only added
    width: int  # elements in a load: 8 if rows are on 16-byte boundaries, and else 1
    at_once: int  # rows that are loaded together: a power of two, up to LOADS

    @property
    def module(self) -> str:
        return "cutebuild.collectives.routing.combine"

    @property
    def columns(self) -> int:
        return 32 * self.width * LOADS // self.at_once

    @property
    def arguments(self) -> dict[str, str]:
        counts = dict.fromkeys(("columns", "top", "across", "shares", "ctas"), "i32")
        return counts | dict.fromkeys(
            ("y", "places", "out", "weights", "weights_pitch", "weights_step"), "i64"
        )
