"""The calling thread's CUDA context.

A launcher encodes its tensor maps through the driver, and aborts the process if that fails. torch leaves a
new thread, such as autograd's, with no context until its first kernel, so every launch checks first.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import torch
from cuda.bindings import driver

_device_of_context = driver.cuCtxGetDevice


def checked(result: tuple[Any, ...], asked: str) -> Any:
    """The first value of a driver call's result."""
    error, *values = result
    if error:
        raise RuntimeError(f"the CUDA driver gave {error.name} when asked {asked}")
    return values[0] if values else None


def is_ready(index: int) -> bool:
    """Whether the thread has a working context on that GPU."""
    error, device = _device_of_context()
    return not error and int(device) == index


@contextmanager
def made_ready(index: int) -> Iterator[None]:
    """In the block the thread has a context on that GPU. If it had none, it keeps torch's afterwards."""
    with torch.cuda.device(index):
        if not is_ready(index):
            checked(driver.cuCtxSetCurrent(_primary(index)), f"for the context of cuda:{index}")
            checked(_device_of_context(), f"to launch on cuda:{index}, where an earlier kernel has failed")
        yield


@cache
def _primary(index: int) -> Any:
    device = checked(driver.cuDeviceGet(index), f"for cuda:{index}")
    return checked(driver.cuDevicePrimaryCtxRetain(device), f"for the context of cuda:{index}")


def allocate_pinned(index: int, size: int) -> int:
    """The address of new host memory that the GPU can write. Unlike torch's, it is never a graph's own."""
    exchange, asked = driver.cuThreadExchangeStreamCaptureMode, "for pinned memory"
    with made_ready(index):
        mode = checked(exchange(driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED), asked)
        try:
            return int(checked(driver.cuMemHostAlloc(size, driver.CU_MEMHOSTALLOC_DEVICEMAP), asked))
        finally:
            exchange(mode)
