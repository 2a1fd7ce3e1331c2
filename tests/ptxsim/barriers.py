"""What warps wait on: plain signals, named and cluster barriers, and mbarriers."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ptxsim.errors import Forbidden, TransactionCount
from ptxsim.ordering import Clock, Stamp

if TYPE_CHECKING:
    from ptxsim.warp import Warp
    from ptxsim.world import World

MAX_COUNT = 2**20 - 1  # of an mbarrier's arrivals and of its bytes


class Signal:
    """An instruction that cannot finish returns one of these, and is tried again when it fires."""

    def __init__(self, world: World, name: str) -> None:
        self.world, self.name = world, name
        self.waiters: dict[Warp, None] = {}

    def fire(self) -> None:
        self.world.idle_rounds = 0
        if self.waiters:
            waiters, self.waiters = self.waiters, {}
            for warp in waiters:
                warp.wake()

    def __str__(self) -> str:
        return self.name


class Phased(Signal):
    """Gathers the clocks of those who arrive, and shows them to those who see the phase complete."""

    def __init__(self, world: World, name: str) -> None:
        super().__init__(world, name)
        self.phase = 0
        self.gathered: Clock = world.new_clock()
        self.completed: Clock | None = None

    def gather(self, clock: Clock | None) -> None:
        if clock is not None:
            np.maximum(self.gathered, clock, out=self.gathered)

    def complete(self) -> None:
        self.phase += 1
        self.completed = self.gathered.copy()
        self.fire()


class Barrier(Phased):
    """Counted in warps. With no `expected`, it waits for all that have not exited."""

    def __init__(self, world: World, name: str) -> None:
        super().__init__(world, name)
        self.arrived = 0
        self.expected: int | None = None
        self.votes: list[int] = []
        self.result: list[int] = []

    def settle(self, live: int) -> None:
        if self.arrived and self.arrived >= (self.expected or live):
            self.arrived, self.result, self.votes = 0, self.votes, []
            self.complete()

    def __str__(self) -> str:
        return f"{self.name} ({self.arrived} of {self.expected or 'all'} warps arrived)"


class MBarrier(Phased):
    def __init__(self, world: World, name: str, agent: int, count: int, made: Stamp) -> None:
        super().__init__(world, name)
        self.agent, self.count, self.pending, self.bytes = agent, count, count, 0
        self.made = made
        self.users: set[Warp] = set()  # the warps that are known to come after the initialisation

    def update(self, arrivals: int = 0, bytes_: int = 0, clock: Clock | None = None) -> None:
        self.gather(clock)
        self.bytes += bytes_
        self.pending -= arrivals
        if self.pending < 0:
            kind = TransactionCount if self.bytes and self.pending + arrivals == 0 else Forbidden
            raise kind(f"too many arrivals on {self}")
        if abs(self.bytes) > MAX_COUNT:
            raise TransactionCount(f"the transaction count is out of range on {self}")
        if self.pending == 0 and self.bytes == 0:
            self.pending = self.count
            self.gathered[self.agent] = self.world.time
            self.complete()

    def __str__(self) -> str:
        pending = f"{self.pending} of {self.count} arrivals and {self.bytes} bytes pending"
        return f"{self.name} (phase {self.phase}, {pending})"
