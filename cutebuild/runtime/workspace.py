"""The memory that a launch needs beside its operands: constants, and where the parts of a split K meet.

Partial sums live for one call, so torch's allocator keeps them safe across streams and graphs. Counters
must be zero at a launch, and a kernel leaves them so: each stream keeps its own. A graph being captured gets
new ones, zeroed inside the graph and never freed, so nothing that happens later can move or spoil them.
"""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any, NamedTuple

import torch
from cuda.bindings import driver

from cutebuild.runtime import context
from cutebuild.runtime.machine import Gpu, Machine
from cutebuild.spec.abi import Workspace

_LEAST_COUNTERS = 1024


class _Counters(NamedTuple):
    machine: Machine
    capture: int | None
    zeros: torch.Tensor


_by_stream: dict[tuple[int, int, bool], _Counters] = {}
_captured: list[torch.Tensor] = []
_constants: dict[tuple[torch.device, float], torch.Tensor] = {}
_in_pool = threading.Lock()  # torch lets one thread at a time allocate from a pool


@contextmanager
def own_pool(device: torch.device) -> Iterator[None]:
    """While `torch.compile` warms up or records a graph, it takes all other allocations to be the graph's."""
    with _in_pool, torch.cuda.use_mem_pool(_pool(device), device) if device.type == "cuda" else nullcontext():
        yield


@cache
def _pool(device: torch.device) -> Any:
    with torch.cuda.device(device):
        return torch.cuda.MemPool()


def constant(value: float, device: torch.device) -> torch.Tensor:
    """One f32 that stands for an absent vector. Its memory is kept for good, so graphs may capture it."""
    if (device, value) not in _constants:
        with torch.cuda.device(device) if device.type == "cuda" else nullcontext():
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                # It is filled only when that graph runs, so it is that graph's alone.
                return torch.full((), value, dtype=torch.float32, device=device)
            with own_pool(device):
                tensor = torch.full((), value, dtype=torch.float32, device=device)
            if device.type == "cuda":
                torch.cuda.current_stream().synchronize()  # any stream may read it from now on
        return _constants.setdefault((device, value), tensor)
    return _constants[device, value]


def allocate(size: Workspace, machine: Machine, gpu: Gpu, device: torch.device) -> list[torch.Tensor]:
    """The partial sums and the counters for one launch on the current stream."""
    stream = machine.stream(gpu)
    capture = _capture_id(gpu, stream) if device.type == "cuda" and stream else None
    key = gpu.index, stream, capture is None
    kept = _by_stream.get(key)
    if not (
        kept and kept.machine is machine and kept.capture == capture and kept.zeros.numel() >= size.counters
    ):
        with own_pool(device):
            zeros = torch.zeros(max(2 * size.counters, _LEAST_COUNTERS), dtype=torch.int32, device=device)
        if capture is not None:
            _captured.append(zeros)
        kept = _by_stream[key] = _Counters(machine, capture, zeros)
    return [torch.empty(size.partial_bytes, dtype=torch.uint8, device=device), kept.zeros]


def _capture_id(gpu: Gpu, stream: int) -> int | None:
    with nullcontext() if context.is_ready(gpu.index) else context.made_ready(gpu.index):
        answer = driver.cuStreamGetCaptureInfo(stream)
    status = context.checked(answer, "whether a stream is being captured")
    return None if status == driver.CUstreamCaptureStatus.CU_STREAM_CAPTURE_STATUS_NONE else int(answer[2])
