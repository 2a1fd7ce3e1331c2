"""Persistent buffers: device memory that outlives the call which asked for it."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from typing import Any

import torch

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
