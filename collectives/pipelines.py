"""mbarriers, and the ring of stages that a producer and its consumers pass between them."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from cutlass import Boolean, Int32

from cutebuild.collectives import flow, ptx
from cutebuild.spec.geometry import BARRIER_BYTES


@dataclass
class Barriers:
    """Hands out the control area of shared memory, and initialises the barriers in it."""

    base: Int32
    capacity: int
    used: int = 0
    arrivals: dict[int, int] = field(default_factory=dict)

    def reserve(self, size: int, alignment: int = BARRIER_BYTES) -> Int32:
        start = -(-self.used // alignment) * alignment
        self.used = start + size
        assert self.used <= self.capacity, "the parts need more control bytes than the plan counts"
        return self.base + start

    def add(self, count: int, arrivals: int) -> Int32:
        address = self.reserve(count * BARRIER_BYTES)
        self.arrivals.update({self.used - BARRIER_BYTES * (count - i): arrivals for i in range(count)})
        return address

    def initialise(self) -> None:
        for offset, arrivals in self.arrivals.items():
            ptx.asm(f"mbarrier.init.shared::cta.b64 [$0+{offset}], {arrivals};", self.base)
        ptx.asm("fence.mbarrier_init.release.cluster;")
        ptx.fence_async_shared()


def wait(barrier: Int32, parity: Int32, from_cluster: bool = False) -> None:
    """With `from_cluster`, what other CTAs' threads wrote before they signalled can be read afterwards."""
    scope = ".acquire.cluster" * from_cluster
    ptx.asm(
        "{\n.reg .pred done;\nWAIT:\n"
        f"mbarrier.try_wait.parity{scope}.shared::cta.b64 done, [$0], $1, 10000000;"
        "\n@!done bra WAIT;\n}",
        barrier,
        parity,
    )


def arrive(barrier: Int32, only_if: Boolean, rank: Int32 | None = None) -> None:
    """Arrive on this CTA's barrier, or on its twin in the CTA of that rank."""
    if rank is None:
        ptx.asm("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier, only_if=only_if)
    else:
        ptx.asm("mbarrier.arrive.shared::cluster.b64 _, [$0];", ptx.in_cta(barrier, rank), only_if=only_if)


def expect_bytes(barrier: Int32, count: int, only_if: Boolean | None = None) -> None:
    ptx.asm(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {count};", barrier, only_if=only_if)


class Slot(NamedTuple):
    """A position in a ring: the stage, and the parity of the laps so far."""

    stage: Int32
    lap: Int32


@dataclass(frozen=True)
class Ring:
    stages: int
    full_barriers: Int32
    empty_barriers: Int32

    @staticmethod
    def create(barriers: Barriers, stages: int, producers: int, consumers: int) -> Ring:
        return Ring(stages, barriers.add(stages, producers), barriers.add(stages, consumers))

    @staticmethod
    def start() -> Slot:
        return Slot(Int32(0), Int32(0))

    def after(self, slot: Slot) -> Slot:
        wraps = slot.stage == self.stages - 1
        return Slot(ptx.select(wraps, 0, slot.stage + 1), ptx.select(wraps, slot.lap ^ 1, slot.lap))

    def before(self, slot: Slot, count: int) -> Slot:
        """`count` is at most a lap."""
        wraps = slot.stage < count
        return Slot(slot.stage + ptx.select(wraps, self.stages - count, -count), slot.lap ^ Int32(wraps))

    def skip(self, slot: Slot, count: Int32) -> Slot:
        laps, stage = ptx.divide(slot.stage + count, self.stages)
        return Slot(stage, slot.lap ^ laps & 1)

    def full(self, slot: Slot) -> Int32:
        return self.full_barriers + slot.stage * BARRIER_BYTES

    def empty(self, slot: Slot) -> Int32:
        return self.empty_barriers + slot.stage * BARRIER_BYTES

    def wait_full(self, slot: Slot) -> None:
        wait(self.full(slot), slot.lap)

    def wait_empty(self, slot: Slot) -> None:
        """Passes at once on the first lap: a new barrier counts the phase before its first as complete."""
        wait(self.empty(slot), slot.lap ^ 1)

    def wait_released(self, slot: Slot) -> None:
        """Until this lap's consumers are done with the stage. Its next lap must depend on the waiter."""
        wait(self.empty(slot), slot.lap)

    def wait_until_idle(self, slot: Slot) -> None:
        """A producer whose consumers are in other CTAs must outlive their last signals."""

        def step(_: Int32, slot: Slot) -> Slot:
            self.wait_empty(slot)
            return self.after(slot)

        flow.repeat(0, self.stages, slot, step)
