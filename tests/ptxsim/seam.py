"""The simulator as the runtime's `Machine`."""

from __future__ import annotations

import gc
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any
from unittest import mock

import torch

from cutebuild.runtime import cache, machine
from cutebuild.runtime import compile as compiler
from cutebuild.runtime.kernel import Kernel, Program
from cutebuild.runtime.machine import Gpu
from ptxsim import host, program, tensor_map
from ptxsim.errors import Forbidden, TooLarge
from ptxsim.global_memory import Span
from ptxsim.host import HostFunction
from ptxsim.launch import Launch
from ptxsim.ranks import Ranks
from ptxsim.world import World

MAX_BYTES = 32 << 20
emitted: set[str] = set()  # the forms of all the kernels that the product has launched in this process
_MULTICAST_WINDOW = 1 << 56  # no address of the process is this high


def span(tensor: torch.Tensor) -> Span:
    unit, start = tensor.itemsize, tensor.data_ptr()
    axes = sorted(
        (stride * unit, n)
        for n, stride in zip(tensor.shape, tensor.stride(), strict=True)
        if n > 1 and stride
    )
    size, nested = unit, True
    for stride, n in axes:
        nested, size = nested and stride >= size, size + (n - 1) * stride
    gaps = nested and size > unit * math.prod(n for _, n in axes)
    dimensions = (*((n, stride) for stride, n in axes[::-1]), (unit, 1)) if gaps else ()
    return Span(start, start + size * (tensor.numel() > 0), dimensions)


def _host_path(source: Program) -> Path:
    """Beside the kernel in the cache, so that a filled cache simulates where there is no compiler."""
    return cache.entry_path(source).with_suffix(".host1.json")


def _store(source: Program, function: HostFunction) -> None:
    path = _host_path(source)
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(f".{os.getpid()}")
    partial.write_text(json.dumps(function))
    partial.replace(path)


@lru_cache(64)
def host_function(source: Program) -> HostFunction:
    if not _host_path(source).exists():
        from ptxsim import capture

        _store(
            source, capture.host_function(*source.trace(), f"--gpu-arch {source.target} {compiler.OPTIONS}")
        )
    return HostFunction(*json.loads(_host_path(source).read_text()))


@contextmanager
def _keeping_host_functions() -> Iterator[None]:
    """Save a second trace of each kernel that is compiled in the block."""
    compile_program = compiler.compile_program

    def compile_and_keep(source: Program) -> Kernel:
        from ptxsim import capture

        found: list[HostFunction] = []
        with capture.watching(found.append):
            kernel = compile_program(source)
        for function in found:
            _store(source, function)
        return kernel

    with mock.patch.object(compiler, "compile_program", compile_and_keep):
        yield


@contextmanager
def _collector_paused() -> Iterator[None]:
    """A simulation makes many objects that live to its end, and collecting among them finds nothing."""
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


class Simulator:
    def __init__(self, arch: str, sms: int, seed: int, strict: bool, max_bytes: int) -> None:
        self.arch, self.sms, self.seed, self.strict, self.max_bytes = arch, sms, seed, strict, max_bytes
        self.launches: list[Launch] = []
        self.forms: set[str] = set()  # the opcodes of the kernels launched, and the descriptors' forms
        self.edit: Callable[[str], str] = lambda ptx: ptx  # for seeding faults
        self._ranks: Ranks | None = None
        self._kept: list[torch.Tensor] = []
        self._multicast: dict[tuple[int, int], list[torch.Tensor]] = {}

    def ranks(self, count: int, function: Callable[[int], Any]) -> list[Any]:
        """Call `function(rank)` for each of `count` devices, whose kernels run side by side."""
        self._ranks = Ranks(self._world(self.sms, count))
        try:
            return self._ranks.run(function)
        finally:
            self._ranks, self._kept = None, []

    def multicast(self, copies: Sequence[torch.Tensor]) -> int:
        """The multimem address of a buffer that each rank has a copy of."""
        start, end, _ = span(copies[0])
        address = _MULTICAST_WINDOW + (len(self._multicast) << 40)
        self._multicast[address, address + end - start] = list(copies)
        return address

    def local_gpu(self) -> Gpu:
        index = self._ranks.current if self._ranks else 0
        return Gpu(index, self.arch, self.sms, f"simulated {self.arch}", 50 << 20)

    def gpu_of(self, tensor: torch.Tensor) -> Gpu | None:
        return self.local_gpu() if tensor.device.type == "cpu" else None

    def stream(self, gpu: Gpu) -> int:
        """Each rank has its own, as its CPU tensors cannot say whose they are."""
        return self.local_gpu().index

    def max_clusters(self, kernel: Kernel, gpu: Gpu, ctas_per_cluster: int) -> int:
        return max(gpu.sms // ctas_per_cluster, 1)

    def launch(
        self, kernel: Kernel, gpu: Gpu, arguments: Sequence[int | float], tensors: Sequence[torch.Tensor]
    ) -> None:
        size = sum(min(x.numel() * x.itemsize, end - start) for x in tensors for start, end, _ in [span(x)])
        if size > self.max_bytes:
            raise TooLarge(f"the launch's tensors hold {size:,} bytes, and max_bytes is {self.max_bytes:,}")
        if not gpu.runs(kernel.program.target):
            raise Forbidden(f"a kernel for {kernel.program.target} does not run on {gpu.arch}")
        for launch in host.launches(host_function(kernel.program), arguments, kernel.resources.registers):
            self.execute(ptx := self.edit(kernel.ptx), launch, tensors)
            if ptx is kernel.ptx:
                emitted.update(self.forms)

    @_collector_paused()
    def execute(self, ptx: str, launch: Launch, tensors: Sequence[torch.Tensor]) -> None:
        """Run one launch of any PTX, which may touch these tensors and no other memory."""
        code = program.load(ptx)
        if int(self.arch[2:]) >= 100:
            storages = [x.untyped_storage() for x in tensors]
            for each in tensor_map.among(launch.parameters):
                each.check_backing([range(x.data_ptr(), x.data_ptr() + x.nbytes()) for x in storages])
        sms = max(min(self.sms, math.prod(launch.grid)), math.prod(launch.cluster))
        world = self._ranks.world if self._ranks else self._world(sms, 1)
        self.launches.append(launch)
        self.forms |= code.opcodes
        for addresses, copies in self._multicast.items():
            world.memory.multicast[addresses] = [x.data_ptr() for x in copies]
            tensors = [*tensors, *copies]
        world.memory.expose(map(span, tensors))
        if self._ranks:
            self._kept += tensors  # or another rank could be given their memory, and inherit its history
            self._ranks.launch(code, launch)
        else:
            world.start(code, launch)
            world.run()

    def _world(self, sms: int, devices: int) -> World:
        world = World(sms, self.seed + 4 * len(self.launches), self.strict, devices)
        world.forms = self.forms
        return world


@contextmanager
def simulating(
    arch: str, sms: int = 4, seed: int = 0, strict: bool = True, max_bytes: int = MAX_BYTES
) -> Iterator[Simulator]:
    """In the block, cutebuild takes `arch` for the local GPU and CPU tensors for that GPU's."""
    simulator = Simulator(arch, sms, seed, strict, max_bytes)
    with machine.using(simulator), _keeping_host_functions():
        yield simulator
