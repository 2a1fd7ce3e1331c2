"""One launch on one device: its parameters, and the clusters that wait for an SM."""

from __future__ import annotations

import math
from collections import deque
from typing import TYPE_CHECKING

import numpy as np

from ptxsim import ordering
from ptxsim.cluster import Cluster, points
from ptxsim.errors import Unsupported, require
from ptxsim.launch import Dim3, Launch
from ptxsim.onchip import SHARED_BASE
from ptxsim.program import Program

if TYPE_CHECKING:
    from ptxsim.world import World

_SHARED_CAPACITY = (
    {80: 166912, 107: 334848}
    | dict.fromkeys((86, 89, 120, 121), 101376)
    | dict.fromkeys((90, 100, 103, 110), 232448)
)


class Grid:
    """An SM holds one CTA at a time. Clusters start in order, as soon as there is room."""

    def __init__(self, world: World, device: int, program: Program, launch: Launch) -> None:
        self.world, self.device, self.program, self.launch = world, device, program, launch
        self.threads = math.prod(launch.block)
        self._check()
        require(math.prod(launch.cluster) <= world.sms, f"a cluster of {launch.cluster} on {world.sms} SMs")
        self.parameters = self._parameters()
        # Among several devices each launch gets a narrow band of priorities, so that some run far ahead.
        self._band = (world.random.random(), 0.01) if world.devices > 1 else (0, 1)
        self.first_agent = device * world.sms * ordering.AGENTS_PER_SM
        world.time = self.started = world.time + 1
        self.start_clock = world.stream_clocks[device].copy()
        ordering.fence_proxy(self.start_clock, True, True)
        if not launch.overlaps_previous:
            self.start_clock[self.first_agent + ordering.PREVIOUS_GRID] = self.started

        self.waiting: deque[tuple[Dim3, Dim3]] = deque()  # (origin, shape)
        shape = launch.preferred_cluster or launch.cluster
        for origin in points(launch.grid, shape):
            whole = shape == launch.cluster or (math.prod(shape) <= world.sms and world.random.random() < 0.5)
            self.waiting += [(origin, shape)] if whole else self._fallbacks(origin, shape)
        self.running: list[Cluster] = []
        self._free = list(range(world.sms))
        self._fill()

    def _check(self) -> None:
        launch = self.launch
        require(min(*launch.grid, *launch.block) > 0, f"an empty launch: {launch.grid} x {launch.block}")
        require(max(launch.grid[1:]) < 2**16, f"the grid {launch.grid} is past 65,535 in y or z")
        require(self.threads <= 1024, f"a CTA of {self.threads} threads")
        larger = launch.preferred_cluster or launch.cluster
        for whole, part in ((launch.grid, larger), (larger, launch.cluster)):
            require(
                all(n % size == 0 for n, size in zip(whole, part, strict=True)),
                f"{whole} is not a multiple of the cluster {part}",
            )
        require(math.prod(larger) <= 16, f"a cluster of {math.prod(larger)} CTAs")
        size = self.program.dynamic_shared - SHARED_BASE + launch.smem_bytes
        capacity = _SHARED_CAPACITY[int(self.program.target[3:].rstrip("af"))]
        require(
            size <= capacity, f"{size} bytes of shared memory, where {self.program.target} has {capacity}"
        )

    def _parameters(self) -> np.ndarray:
        program, given = self.program, self.launch.parameters
        if len(given) != len(program.parameters):
            raise Unsupported(
                f"{len(given)} launch operands for the PTX's {len(program.parameters)} parameters"
            )
        data = np.zeros(program.parameter_bytes + -program.parameter_bytes % 16, np.uint8)
        for variable, value in zip(program.parameters, given, strict=True):
            if len(value) > variable.size:
                raise Unsupported(f"{len(value)} bytes for {variable}")
            start = program.parameter_offsets[variable.name]
            data[start : start + len(value)] = np.frombuffer(value, np.uint8)
        return data

    def _fallbacks(self, origin: Dim3, shape: Dim3) -> list[tuple[Dim3, Dim3]]:
        return [(at, self.launch.cluster) for at in points(shape, self.launch.cluster, origin)]

    def _fill(self) -> None:
        while self.waiting and (size := math.prod(self.waiting[0][1])) <= len(self._free):
            sms, self._free = self._free[:size], self._free[size:]
            self.running.append(Cluster(self, *self.waiting.popleft(), sms))
            for cta in self.running[-1].ctas:
                for warp in cta.warps:
                    warp.wake()

    def priority(self) -> float:
        low, width = self._band
        return low * (1 - width) + width * self.world.random.random()

    def cancel(self, shape: Dim3) -> Dim3 | None:
        """Take a cluster of that shape that has not started, and give its origin."""
        for at, (origin, size) in enumerate(self.waiting):
            if size == shape or shape == self.launch.cluster:
                del self.waiting[at]
                if size != shape:
                    self.waiting.extendleft(self._fallbacks(origin, size)[:0:-1])
                return origin
        return None

    def retire(self, cluster: Cluster) -> None:
        self.running.remove(cluster)
        self._free += [cta.sm for cta in cluster.ctas]
        self._fill()
        if not self.running:
            self.world.finish(self)
