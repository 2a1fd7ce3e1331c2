"""The devices of one simulation, and the order in which their warps and asynchronous work run."""

from __future__ import annotations

import heapq
import itertools
import random
from collections.abc import Callable

import numpy as np

from ptxsim import ordering
from ptxsim.barriers import MBarrier, Signal
from ptxsim.errors import Deadlock, Finding, TransactionCount
from ptxsim.global_memory import GlobalMemory
from ptxsim.grid import Grid
from ptxsim.launch import Launch
from ptxsim.ordering import Clock, Stamp
from ptxsim.program import Program
from ptxsim.warp import Warp

IDLE_ROUNDS = 48  # how often polling warps get another look, with time passing, before it is a deadlock
_REPORTED_WARPS = 40


class World:
    """The actor of highest priority always runs, so the others are starved for as long as is legal.

    The seed draws the priorities. Asynchronous work completes as late as it can when the seed is 0 modulo
    4, at once when it is 1, and else at some time between, while the warps' priorities keep changing.
    """

    def __init__(self, sms: int, seed: int = 0, strict: bool = True, devices: int = 1) -> None:
        self.sms, self.seed, self.strict, self.devices = sms, seed, strict, devices
        self.random = random.Random(seed)
        self.memory = GlobalMemory()
        self.time = 0  # counts accesses
        self.nanoseconds = 0  # passes only while everything waits
        self.stream_clocks = [self.new_clock() for _ in range(devices)]
        self.releases: dict[object, dict[object, Clock]] = {}  # by flag and then by scope
        self.map_releases: dict[Warp, int] = {}  # the time of each warp's last tensormap fence
        self.flags = Signal(self, "a flag in memory to change")
        self.flag_changes = 0
        self.forms: set[str] = set()  # what was exercised that an opcode does not show
        self.grids: list[Grid] = []
        self.pollers: dict[Warp, None] = {}
        self.idle_rounds, self.preempted = 0, False
        self._ready: list[tuple[float, int, Warp | Callable[[], None]]] = []
        self._order, self._running, self._finished = itertools.count(), 0.0, []

    def new_clock(self) -> Clock:
        return np.zeros(self.devices * self.sms * ordering.AGENTS_PER_SM, np.int32)

    def start(self, program: Program, launch: Launch, device: int = 0) -> Grid:
        self.grids.append(Grid(self, device, program, launch))
        return self.grids[-1]

    def finish(self, grid: Grid) -> None:
        """The device's next launch comes after all that this one did, and all that it knew of others."""
        own = slice(grid.first_agent, grid.first_agent + self.sms * ordering.AGENTS_PER_SM)
        self.stream_clocks[grid.device][own] = self.time
        self.grids.remove(grid)
        self._finished.append(grid)

    def schedule(self, warp: Warp) -> None:
        if not warp.queued:
            warp.queued = True
            if self.seed & 2 and self.random.random() < 0.1:
                warp.priority = self.random.random()
            self._push(warp.priority, warp)

    def later(self, stamp: Stamp, complete: Callable[[], None]) -> None:
        """Let asynchronous work complete at some time from now on."""

        def actor() -> None:
            try:
                complete()
            except Finding as error:
                raise type(error)(f"{error}\n  on completion of {stamp}") from None

        self._push(self.random.random() + (1, -1, 0, 0)[self.seed % 4], actor)

    def _push(self, priority: float, actor: Warp | Callable[[], None]) -> None:
        heapq.heappush(self._ready, (priority, next(self._order), actor))
        self.preempted |= priority < self._running

    def run(self) -> Grid:
        """Run until some launch is over, and return it."""
        with np.errstate(all="ignore"):
            while not self._finished or (self._ready and not self.grids):
                if not self._ready:
                    self._let_time_pass()
                self._running, _, actor = heapq.heappop(self._ready)
                self.preempted = False
                if type(actor) is Warp:
                    actor.queued = False
                    actor.run()
                else:
                    actor()
        return self._finished.pop(0)

    def _let_time_pass(self) -> None:
        pollers, self.pollers = [warp for warp in self.pollers if warp.paths], {}
        if not pollers or self.idle_rounds >= IDLE_ROUNDS:
            raise self._deadlock()
        self.nanoseconds += 1000 << min(self.idle_rounds, 26)
        self.idle_rounds += 1
        for warp in pollers:
            warp.polls.clear()
            warp.wake()

    def _deadlock(self) -> Finding:
        ctas = [cta for grid in self.grids for cluster in grid.running for cta in cluster.ctas]
        waits = [(warp, pc, wait) for cta in ctas for warp in cta.warps for pc, wait in warp.blocked.items()]
        lines = [
            f"  {warp}, PTX line {warp.program.steps[pc].instructions[0].line}: waits for {wait}"
            for warp, pc, wait in waits
        ]
        if len(lines) > _REPORTED_WARPS:
            lines[_REPORTED_WARPS:] = [f"  and {len(lines) - _REPORTED_WARPS} more"]
        if unstarted := sum(len(grid.waiting) for grid in self.grids):
            lines.append(f"  {unstarted} clusters wait for an SM")
        for _, _, wait in waits:
            if isinstance(wait, MBarrier) and wait.bytes and not wait.pending:
                return TransactionCount("\n".join([f"deadlock: a wrong transaction count on {wait}", *lines]))
        return Deadlock("\n".join(["deadlock", *lines]))
