"""A warp: its registers, its divergent paths, and what it knows of the other agents."""

from __future__ import annotations

from collections import deque
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from ptxsim import ordering
from ptxsim.errors import Deadlock, Finding, Forbidden, MissingFence, Unsupported
from ptxsim.lanes import FULL, LANES, U32, Value, flags, in_lane, members, spread, storage
from ptxsim.onchip import RANK_SHIFT
from ptxsim.ordering import Clock, Stamp

if TYPE_CHECKING:
    from ptxsim.barriers import Signal
    from ptxsim.cluster import Cta
    from ptxsim.parser import Address, Instruction

MAX_JUMPS = 1_000_000  # a warp that loops more often than this is taken never to stop
TIMERS = ("%globaltimer", "%globaltimer_lo", "%clock", "%clock64")


class InFlight:
    """Stands in the registers that an asynchronous MMA owns, so that any use of them fails."""

    def __init__(self, instruction: Instruction) -> None:
        self.instruction = instruction


class Groups:
    """The commit groups of one kind of asynchronous work, each as the time of its last access."""

    def __init__(self) -> None:
        self._closed: deque[int] = deque()
        self.latest = self.done = 0

    def add(self, time: int) -> None:
        self.latest = time

    def commit(self) -> None:
        self._closed.append(self.latest)

    def all_but(self, count: int) -> int:
        """The time up to which work is over once at most `count` groups are left."""
        while len(self._closed) > count:
            self.done = self._closed.popleft()
        return self.done


class Warp:
    """Lanes that have parted are paths, each at its own instruction. The earliest path runs first."""

    def __init__(self, cta: Cta, index: int) -> None:
        self.cta, self.index, self.grid, self.world = cta, index, cta.grid, cta.grid.world
        self.program, self.strict = cta.grid.program, self.world.strict
        self.live = self.mask = FULL >> max(0, 32 * (index + 1) - cta.grid.threads)
        self.paths = {0: self.live}
        self.blocked: dict[int, Signal | str] = {}
        self.priority, self.queued, self.jumps = cta.grid.priority(), False, 0
        self.regs: list = self.program.file.initial.copy()
        self._temporary, self._bits = self.program.temporary, self.program.file.bits
        known = cta.names | self._special_registers()
        for name, slot in self.program.file.named.items():
            if name not in known and name not in TIMERS:
                raise Unsupported(f"the name {name}")
            self.regs[slot] = known.get(name, 0)
        self.local = np.full(32 * self.program.local_bytes, 0xFF, np.uint8)
        self.register_count = cta.grid.launch.registers and -(-cta.grid.launch.registers // 8) * 8
        self.at_register_change = False

        # What the async proxy's accesses are checked with: only strict mode asks for the fence.
        self.shared_proxy = ordering.FENCED_THREAD * self.strict
        self.global_proxy = ordering.FENCED_GLOBAL * self.strict
        self.agent = cta.first_agent + index
        self.clock: Clock = cta.grid.start_clock.copy()
        self.fenced: dict[
            str, Clock
        ] = {}  # by scope, the clock at the last fence: what a relaxed write releases
        self.observed: dict[str, Clock] = {}  # by scope, what relaxed reads saw: the next fence acquires it
        self.tensor_clock: Clock = self.clock.copy() if self.strict else self.clock  # as tcgen05 sees it
        self.tensor_waits: dict[int, int] = {}  # by agent, the time of the last tcgen05.wait
        self.ticket: int | None = None  # the phase of the barrier that the warp stands at
        self.cluster_ticket: int | None = None
        self.polls: dict[Instruction, object] = {}  # what each polling instruction last found
        self.groups: dict[object, Groups] = {}
        self.commits: deque = deque()  # tcgen05.commit arrives in order
        self.wgmma_fence: list | None = None  # the registers at the last wgmma.fence

    def _special_registers(self) -> dict[str, Value]:
        thread, (x, y, _) = LANES + 32 * self.index, self.grid.launch.block
        below = (1 << LANES) - 1
        ids = {"%tid.x": thread % x, "%tid.y": thread // x % y, "%tid.z": thread // (x * y)}
        ids = {name: int(v[0]) if (v == v[0]).all() else v for name, v in ids.items()}
        masks = {"eq": below + 1, "lt": below, "le": 2 * below + 1, "ge": ~below, "gt": ~(2 * below + 1)}
        ids |= {f"%lanemask_{name}": mask for name, mask in masks.items()}
        return ids | {"%laneid": LANES, "%warpid": self.index, "WARP_SZ": 32}

    def __str__(self) -> str:
        return f"{self.cta} warp {self.index}"

    # Registers

    def set(self, slot: int, value: Value) -> None:
        if self.mask == self.live or self._temporary[slot]:
            self.regs[slot] = value
            return
        old, bits = self.regs[slot], self._bits[slot]
        if bits == 1:
            self.regs[slot] = old & ~self.mask | value & self.mask
        elif bits == 128:
            self.regs[slot] = value
        elif not (type(old) is type(value) is int and old == value):
            self.regs[slot] = np.where(
                flags(self.mask), spread(value, storage(bits)), spread(old, storage(bits))
            )

    def gather(self, slots: Sequence[int]) -> np.ndarray:
        """32-bit registers as uint32[register, lane]."""
        regs = self.regs
        values = [regs[slot] for slot in slots]
        try:
            return np.concatenate(values).reshape(-1, 32)
        except ValueError:
            return np.array([x if type(x) is np.ndarray else spread(int(x)) for x in values], U32)

    def scatter(self, slots: Sequence[int], rows: np.ndarray) -> None:
        """The inverse of `gather`, for instructions that the whole warp executes."""
        regs = self.regs
        for slot, row in zip(slots, rows, strict=True):
            regs[slot] = row

    def uniform(self, slot: int) -> int:
        """An operand that must be the same in every active lane."""
        value = self.regs[slot]
        if type(value) is int:
            return value
        values = set(value[flags(self.mask)].tolist())
        if len(values) > 1:
            raise Forbidden(f"the lanes disagree on an operand that must be uniform: {sorted(values)[:4]}")
        return values.pop()

    def address(self, operand: Address, lane: int) -> int:
        base = operand.base
        value = base.number if base.index is None else in_lane(self.regs[base.index], lane)
        return value + operand.offset & (FULL if base.index is None or base.bits == 32 else 2**64 - 1)

    @property
    def lanes(self) -> tuple[int, ...]:
        return members(self.mask)

    # Ordering

    def now(self) -> Clock:
        """The clock, with all that this warp has done so far."""
        self.clock[self.agent] = self.world.time
        return self.clock

    def stamp(self, instruction: Instruction, row: int = ordering.THREAD, strong: bool = False) -> Stamp:
        """A new access by the warp, or by its unit in that row of agents."""
        self.world.time = time = self.world.time + 1
        self.clock[self.agent] = time
        return Stamp(self.agent + row, time, self, instruction, strong)

    def acquire(self, clock: Clock | None) -> None:
        if clock is not None:
            np.maximum(self.clock, clock, out=self.clock)

    def learn(self, agent: int, time: int) -> None:
        self.clock[agent] = max(time, self.clock.item(agent))

    def released(self, relaxed: bool) -> Clock | None:
        """What an arrival on a barrier passes on. A relaxed one passes only what a fence came after."""
        return self.fenced.get("cta") if relaxed and self.strict else self.now()

    def group(self, key: object) -> Groups:
        return self.groups.get(key) or self.groups.setdefault(key, Groups())

    def polls_in_vain(self, instruction: Instruction, found: object) -> bool:
        """Whether the instruction finds just what it found last time, so that the warp may as well sleep."""
        if self.polls.get(instruction) == found:
            self.world.pollers[self] = None
            return True
        self.polls[instruction] = found
        return False

    def check_previous_grid(self) -> None:
        if self.clock.item(ordering.PREVIOUS_GRID + self.grid.first_agent) < self.grid.started:
            raise MissingFence(
                "global memory is touched before griddepcontrol.wait, in a launch that overlaps the last"
            )

    def shared_address(self, offset: int) -> int:
        return self.cta.rank << RANK_SHIFT | offset

    # Execution

    def wake(self) -> None:
        self.blocked.clear()
        self.world.schedule(self)

    def run(self) -> None:
        """Run until every path is blocked, or until another actor should have its turn."""
        paths, blocked = self.paths, self.blocked
        while ready := [pc for pc in paths if pc not in blocked]:
            if not self._advance(min(ready)):
                self.world.schedule(self)
                return

    def _advance(self, pc: int) -> bool:
        """Run one path for as long as it is the one to run. False if the warp must give way."""
        steps, straight, regs, paths = self.program.steps, self.program.straight, self.regs, self.paths
        world, mask = self.world, paths.pop(pc)
        others, moved = min(paths, default=len(steps)), False
        try:
            while True:
                self.mask = mask
                while execute := straight[pc]:
                    execute(self)
                    pc, moved = pc + 1, True
                step = steps[pc]
                if moved and ((pc >= others and step.boundary) or (world.preempted and not paths)):
                    self._park(pc, mask)
                    return len(paths) > 1 or not world.preempted
                moved = True
                active = mask if step.guard is None else mask & (regs[step.guard] ^ step.inverted)
                if not active:
                    pc += 1
                elif step.execute:
                    self.mask = active
                    if step.collective and active != self.live:
                        if mask == self.live:
                            raise Forbidden(
                                "only some lanes execute an instruction that is for the whole warp"
                            )
                        wait = "its other lanes"
                    elif not (wait := step.execute(self)):
                        pc += 1
                        continue
                    else:
                        wait.waiters[self] = None
                    if pc not in paths:
                        self.blocked[pc] = wait
                    paths[pc] = paths.get(pc, 0) | mask
                    return True
                elif (target := step.target) is None:
                    self._exit(active)
                    if mask != active:
                        self._park(pc + 1, mask & ~active)
                    return True
                else:
                    self.jumps += target <= pc
                    if self.jumps > MAX_JUMPS:
                        raise Deadlock(f"the warp is still looping after {MAX_JUMPS:,} turns")
                    if active != mask:
                        self._park(target, active)
                        self._park(pc + 1, mask & ~active)
                        return True
                    pc = target
        except (Finding, Unsupported) as error:
            raise type(error)(f"{error}\n  in {self}, {steps[pc].instructions[0]}") from None
        except (TypeError, AttributeError, ValueError):
            for instruction in steps[pc].instructions:
                self._blame_in_flight(instruction)
            raise

    def _park(self, pc: int, mask: int) -> None:
        self.paths[pc] = self.paths.get(pc, 0) | mask
        self.blocked.pop(pc, None)

    def _exit(self, lanes: int) -> None:
        self.live &= ~lanes
        self.blocked.clear()
        if not self.live:
            self.cta.warp_exits(self)

    def _blame_in_flight(self, instruction: Instruction) -> None:
        for slot in instruction.registers():
            if isinstance(owner := self.regs[slot], InFlight):
                raise MissingFence(
                    "an accumulator register is used before wgmma.wait_group has seen its MMA complete\n"
                    f"  the MMA: {owner.instruction}\n  in {self}, {instruction}"
                ) from None
