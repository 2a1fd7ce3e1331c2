"""What the parts of a kernel promise each other."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from cutlass import Boolean, Int32

from cutebuild.collectives.pipelines import Barriers
from cutebuild.spec.plan import Plan

Arguments = dict[str, Any]  # the launch arguments of `spec.abi`, by name
State = Any  # run-time values, in tuples


@dataclass(frozen=True)
class Context:
    """What every part knows inside the kernel."""

    plan: Plan
    args: Arguments
    maps: dict[str, Any]  # the addresses of the tensor maps
    smem: Int32
    barriers: Barriers
    warp: Int32
    lane: Int32
    rank: Int32  # in the cluster: cta[0] + cluster M * cta[1]
    cta: tuple[Int32, Int32]

    @property
    def cluster_size(self) -> int:
        return self.plan.cluster[0] * self.plan.cluster[1]


class Work(NamedTuple):
    """One CTA's tile: its first row and column in D, and its range of K tiles, which is never empty."""

    m: Int32
    n: Int32
    batch: Int32
    k_begin: Int32
    k_end: Int32
    valid: Boolean


@dataclass(frozen=True)
class Role:
    """What a range of warps does with each piece of work. Roles follow each other from warp 0 up."""

    warps: int
    begin: Callable[[], State]
    step: Callable[[Work, State], State]
    end: Callable[[State], None]
    registers: int | None = None  # the warps' budget from here on; None keeps that of the launch
    idle_warps: int = 0  # these fill the role's last warpgroup and only give up their registers


class Place(NamedTuple):
    """The first row and column of a warp's share of the CTA's tile."""

    row: Int32
    column: Int32


class Accumulator(Protocol):
    """A warp's share of a finished tile, wherever the chip keeps it.

    It comes in blocks of 16 x 8. Lane 4g + t holds four values of each: columns 2t and 2t + 1 of row g,
    then of row g + 8. mma.sync, wgmma and tcgen05.ld all deliver this, so one epilogue serves them all.
    """

    def read(self, strip: int, column: int, width: int) -> list[Any]:
        """The lane's values of `width` columns of one strip. Each is read exactly once."""


class Mainloop(Protocol):
    def roles(self) -> list[Role]: ...

    def finish(self) -> None:
        """Run by every thread, once its role has ended."""


class Scheduler(Protocol):
    def first(self) -> tuple[Work, State]: ...

    def next(self, position: State) -> tuple[Work, State]: ...
