"""The memory through which the parts of a split K meet.

Partial sums live for one call, so torch's allocator keeps them safe across streams and graphs. Counters
must be zero at a launch, and a kernel leaves them so: each stream keeps its own. A graph being captured gets
new ones, zeroed inside the graph and never freed, so nothing that happens later can move or spoil them.
"""

from __future__ import annotations

from contextlib import nullcontext
from typing import NamedTuple

import torch
from cuda.bindings import driver

from cutebuild.runtime import context
from cutebuild.runtime.machine import Gpu, Machine
from cutebuild.runtime.persistent_buffers import own_pool
from cutebuild.spec.abi import Workspace

_LEAST_COUNTERS = 1024


class _Counters(NamedTuple):
    machine: Machine
    capture: int | None
    zeros: torch.Tensor


_by_stream: dict[tuple[int, int, bool], _Counters] = {}
_captured: list[torch.Tensor] = []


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
