"""CTAs, and the clusters that they are launched in."""

from __future__ import annotations

import itertools
import math
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from ptxsim import ordering
from ptxsim.barriers import Barrier, MBarrier, Signal
from ptxsim.errors import BadAddress, Forbidden, Race, TransactionCount, Uninitialised
from ptxsim.lanes import UNSIGNED
from ptxsim.launch import Dim3
from ptxsim.onchip import OFFSET_MASK, RANK_SHIFT, SHARED_BASE, TMEM_COLUMNS, TMEM_LANES, Memory
from ptxsim.ordering import Stamp
from ptxsim.warp import Warp

if TYPE_CHECKING:
    from ptxsim.grid import Grid


def points(shape: Dim3, step: Dim3 = (1, 1, 1), origin: Dim3 = (0, 0, 0)) -> list[Dim3]:
    """The points of a box, x fastest."""
    axes = [range(o, o + n, s) for o, n, s in zip(origin, shape, step, strict=True)]
    return [point[::-1] for point in itertools.product(*axes[::-1])]


class Cta:
    def __init__(self, cluster: Cluster, rank: int, position: Dim3, sm: int) -> None:
        self.cluster, self.grid, self.rank, self.position, self.sm = cluster, cluster.grid, rank, position, sm
        grid, world = self.grid, self.grid.world
        self.first_agent = grid.first_agent + sm * ordering.AGENTS_PER_SM
        self.exit_clock = world.new_clock()

        end = grid.program.dynamic_shared + grid.launch.smem_bytes
        self.bytes = np.full(end + -end % 16, 0xFF, np.uint8)
        self.views = {size: self.bytes.view(dtype) for size, dtype in UNSIGNED.items()}
        self.lines = self.bytes.view("V16")
        self.shared = Memory(
            (1 << end) - (1 << SHARED_BASE),
            lambda offset: f"shared memory {offset:#x} of {self}",
            f"the launch's shared memory, [{SHARED_BASE:#x}, {end:#x})",
        )
        self.tensor = Memory(
            0,
            lambda cell: f"tensor memory lane {cell % TMEM_LANES}, column {cell // TMEM_LANES} of {self}",
            "the allocated columns",
        )
        self.allocations: dict[int, int] = {}  # first column: columns
        self.last_allocation = (0, TMEM_COLUMNS)
        self.may_allocate = True
        self.allocators: set[Warp] = set()
        self.last_mmas: dict[int, tuple[tuple, Stamp]] = {}  # by accumulator: the shape, and who issued it
        self.cta_group: str | None = None
        self.resources = Signal(world, "registers or tensor memory to be freed")
        self.spare_registers = 0
        self.refused = False  # it has seen a request to cancel another cluster fail

        self.mbarriers: dict[int, MBarrier] = {}
        self.mbarrier_agents: dict[int, int] = {}
        self.barriers: dict[object, Barrier] = {}
        self.map_acquires: dict[int, int] = {}  # by a tensor map's address, the time of its last fence
        self.warpgroups: dict[int, object] = {}
        self.visitors: dict[int, Stamp] = {}  # by agent, the last access that the CTA must outlive
        self.names = self._names()
        self.warps = [Warp(self, i) for i in range(-(-grid.threads // 32))]
        self.live = len(self.warps)

    def _names(self) -> dict[str, int]:
        grid, program, shape = self.grid, self.grid.program, self.cluster.shape
        names = {name: self.rank << RANK_SHIFT | offset for name, offset in program.shared_offsets.items()}
        names |= program.parameter_offsets | program.local_offsets
        names |= {"%cluster_ctarank": self.rank, "%cluster_nctarank": math.prod(shape), "%smid": self.sm}
        names |= {"%nsmid": grid.world.sms, "%dynamic_smem_size": grid.launch.smem_bytes}
        for axis, at, ctas, threads, size in zip(
            "xyz", self.position, grid.launch.grid, grid.launch.block, shape, strict=True
        ):
            special = {"ctaid": at, "nctaid": ctas, "ntid": threads, "clusterid": at // size}
            special |= {"nclusterid": ctas // size, "cluster_ctaid": at % size, "cluster_nctaid": size}
            names |= {f"%{name}.{axis}": value for name, value in special.items()}
        return names

    def __str__(self) -> str:
        x, y, z = self.position
        device = f"device {self.grid.device} " * (self.grid.world.devices > 1)
        return f"{device}CTA {x if self.grid.launch.grid[1:] == (1, 1) else (x, y, z)}"

    @cached_property
    def tmem(self) -> np.ndarray:
        """uint32[column, lane]."""
        return np.full((TMEM_COLUMNS, TMEM_LANES), 0xFFFFFFFF, np.uint32)

    def barrier(self, key: object, name: str) -> Barrier:
        return self.barriers.get(key) or self.barriers.setdefault(key, Barrier(self.grid.world, name))

    def mbarrier(self, address: int, user: Warp) -> MBarrier:
        offset = address & OFFSET_MASK
        if not (barrier := self.mbarriers.get(offset)):
            raise Uninitialised(f"there is no initialised mbarrier at {offset:#x} of {self}")
        if user not in barrier.users:
            if not barrier.made.known(user.clock):
                raise Race(f"{barrier.name} is used in a race with its initialisation\n  by {barrier.made}")
            barrier.users.add(user)
        return barrier

    def visit(self, stamp: Stamp) -> None:
        """Note an access that may come after the CTA's own warps are done."""
        if not self.live:
            raise BadAddress(f"{self} has exited while a peer still addresses it")
        self.visitors[stamp.agent] = stamp

    def warp_exits(self, warp: Warp) -> None:
        self.live -= 1
        np.maximum(self.exit_clock, warp.now(), out=self.exit_clock)
        for barrier in self.barriers.values():
            barrier.settle(self.live)
        if not self.live:
            self._check_exit()
            stream = self.grid.world.stream_clocks[self.grid.device]
            np.maximum(stream, self.exit_clock, out=stream)
        self.cluster.warp_exits()

    def _check_exit(self) -> None:
        if self.allocations:
            raise Forbidden(
                f"{self} exits with {sum(self.allocations.values())} columns of tensor memory allocated"
            )
        for stamp in self.visitors.values():
            if stamp.known(self.exit_clock):
                continue
            if stamp.warp.cta is self:
                raise BadAddress(
                    f"{self} exits without waiting for its own asynchronous access\n  by {stamp}"
                )
            if self.grid.world.strict:
                raise BadAddress(f"{self} exits while a peer may still address it\n  by {stamp}")
        for barrier in self.mbarriers.values():
            if barrier.bytes:
                raise TransactionCount(f"{self} exits with an open transaction on {barrier}")


class Cluster:
    def __init__(self, grid: Grid, origin: Dim3, shape: Dim3, sms: list[int]) -> None:
        self.grid, self.shape = grid, shape
        self.barrier = Barrier(grid.world, "the cluster barrier")
        self.ctas = [Cta(self, rank, at, sms[rank]) for rank, at in enumerate(points(shape, origin=origin))]
        self.live = sum(cta.live for cta in self.ctas)

    def cta(self, rank: int) -> Cta:
        if rank >= len(self.ctas):
            raise BadAddress(f"a cluster of {len(self.ctas)} has no CTA of rank {rank}")
        if not self.ctas[rank].live:
            raise BadAddress(f"{self.ctas[rank]} has exited while a peer still addresses it")
        return self.ctas[rank]

    def warp_exits(self) -> None:
        self.live -= 1
        self.barrier.settle(self.live)
        if not self.live:
            self.grid.retire(self)
