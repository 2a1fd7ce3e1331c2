"""mbarriers, and the pipeline of stages that a producer and its consumers pass between them."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from cutlass import Boolean, Int32, cute

from cutebuild.collectives import flow, ptx, target
from cutebuild.spec.geometry import BARRIER_BYTES


@dataclass
class BarrierArea:
    """Hands out the control area of shared memory, and initialises the barriers in it."""

    base: Int32
    capacity: int
    used: int = 0
    arrivals: dict[int, int] = field(default_factory=dict)

    def reserve(self, size: int, alignment: int = BARRIER_BYTES) -> Int32:
        start = -(-self.used // alignment) * alignment
        self.used = start + size
        if self.used > self.capacity:
            raise ValueError(
                f"the parts take {self.used} bytes of barriers, and declare {self.capacity}: declare each in "
                "its part's `barriers`"
            )
        return self.base + start

    def add(self, count: int, arrivals: int) -> Int32:
        address = self.reserve(count * BARRIER_BYTES)
        self.arrivals.update({self.used - BARRIER_BYTES * (count - i): arrivals for i in range(count)})
        return address

    def initialise(self) -> None:
        for offset, arrivals in self.arrivals.items():
            ptx.asm(f"mbarrier.init.shared::cta.b64 [$0+{offset}], {arrivals};", self.base)
        if target.has_sm90_instructions():
            ptx.asm("fence.mbarrier_init.release.cluster;")
        ptx.fence_async_shared()

    def invalidate(self) -> None:
        """Before the memory is initialised again, or put to another use."""
        for offset in self.arrivals:
            ptx.asm(f"mbarrier.inval.shared::cta.b64 [$0+{offset}];", self.base)


def wait(barrier: Int32, parity: Int32, from_cluster: bool = False) -> None:
    """With `from_cluster`, what other CTAs' threads wrote before they signalled can be read afterwards."""
    scope = ".acquire.cluster" if from_cluster else ""
    test = f"mbarrier.try_wait.parity{scope}.shared::cta.b64 done, [$0], $1, 10000000;"
    if not target.has_sm90_instructions():  # a warp that only spins would take the others' turns to issue
        test = "mbarrier.test_wait.parity.shared::cta.b64 done, [$0], $1;\n@!done nanosleep.u32 20;"
    ptx.asm(f"{{\n.reg .pred done;\nWAIT:\n{test}\n@!done bra WAIT;\n}}", barrier, parity)


def arrive(barrier: Int32, only_if: Boolean, rank: Int32 | None = None) -> None:
    """Arrive on this CTA's barrier, or on its twin in the CTA of that rank."""
    if rank is None:
        ptx.asm("mbarrier.arrive.shared::cta.b64 _, [$0];", barrier, only_if=only_if)
    else:
        ptx.asm("mbarrier.arrive.shared::cluster.b64 _, [$0];", ptx.in_cta(barrier, rank), only_if=only_if)


def expect_bytes(barrier: Int32, count: int, only_if: Boolean | None = None) -> None:
    ptx.asm(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {count};", barrier, only_if=only_if)


class PipelineState(NamedTuple):
    """A position in a pipeline: the stage, and the parity of the phases so far."""

    stage: Int32
    phase: Int32


@dataclass(frozen=True)
class Pipeline:
    stages: int
    full_barriers: Int32
    empty_barriers: Int32

    @staticmethod
    def create(barriers: BarrierArea, stages: int, producers: int, consumers: int) -> Pipeline:
        return Pipeline(stages, barriers.add(stages, producers), barriers.add(stages, consumers))

    @staticmethod
    def start() -> PipelineState:
        return PipelineState(Int32(0), Int32(0))

    def after(self, pipe_state: PipelineState) -> PipelineState:
        wraps = pipe_state.stage == self.stages - 1
        return PipelineState(
            ptx.select(wraps, 0, pipe_state.stage + 1),
            ptx.select(wraps, pipe_state.phase ^ 1, pipe_state.phase),
        )

    def before(self, pipe_state: PipelineState, count: int) -> PipelineState:
        """`count` is at most a phase."""
        wraps = pipe_state.stage < count
        return PipelineState(
            pipe_state.stage + ptx.select(wraps, self.stages - count, -count), pipe_state.phase ^ Int32(wraps)
        )

    def skip(self, pipe_state: PipelineState, count: Int32) -> PipelineState:
        phases, stage = ptx.divide(pipe_state.stage + count, self.stages)
        return PipelineState(stage, pipe_state.phase ^ phases & 1)

    def full(self, pipe_state: PipelineState) -> Int32:
        return self.full_barriers + pipe_state.stage * BARRIER_BYTES

    def empty(self, pipe_state: PipelineState) -> Int32:
        return self.empty_barriers + pipe_state.stage * BARRIER_BYTES

    def wait_full(self, pipe_state: PipelineState) -> None:
        wait(self.full(pipe_state), pipe_state.phase)

    def test_full(self, pipe_state: PipelineState) -> Int32:
        """1 if `wait_full` would pass at once, and is then as good as that; else 0."""
        test = "mbarrier.test_wait.parity.shared::cta.b64 done, [$0], $1;"
        text = f"{{\n.reg .pred done;\n{test}\nselp.b32 #0, 1, 0, done;\n}}"
        return ptx.asm(text, self.full(pipe_state), pipe_state.phase, out=[Int32])[0]

    def wait_empty(self, pipe_state: PipelineState) -> None:
        """Passes at once on the first phase: a new barrier counts the phase before its first as complete."""
        wait(self.empty(pipe_state), pipe_state.phase ^ 1)

    def wait_released(self, pipe_state: PipelineState) -> None:
        """Until this phase's consumers are done with the stage. Its next phase must depend on the waiter."""
        wait(self.empty(pipe_state), pipe_state.phase)

    def wait_until_idle(self, pipe_state: PipelineState) -> None:
        """A producer whose consumers are in other CTAs must outlive their last signals."""

        def step(_: Int32, pipe_state: PipelineState) -> PipelineState:
            self.wait_empty(pipe_state)
            return self.after(pipe_state)

        flow.repeat(0, self.stages, pipe_state, step)


class Consumer(NamedTuple):
    """A pipeline as the warps that multiply see it."""

    pipeline: Pipeline
    release: Callable[[PipelineState, Boolean | None], None]  # a stage, if the condition holds
    issued: Callable[[], None]  # to run as the tile's last MMAs are issued
    by_tma: bool = True  # whether TMA writes any of a stage

    def after_reads(self) -> Consumer:
        """For lanes that read a stage themselves: that must be over before it is written again."""

        def release(pipe_state: PipelineState, only_if: Boolean | None) -> None:
            if self.by_tma:
                ptx.fence_async_shared()
            cute.arch.sync_warp()
            self.release(pipe_state, only_if)

        return self._replace(release=release)
