"""The calling thread's CUDA context.

A launcher encodes its tensor maps through the driver, and aborts the process if that fails. It fails on a
new thread, such as autograd's, which torch leaves with no context until its first kernel. It also fails once
any kernel has faulted. So every launch first asks the driver a question that fails in just those cases.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from cuda.bindings import driver

_probe: Callable[[], int] = lambda: 1  # noqa: E731 - until `made_ready` has loaded the driver


def checked(result: tuple[Any, ...], asked: str) -> Any:
    """The first value of a driver call's result."""
    error, *values = result
    if error:
        raise RuntimeError(f"the CUDA driver gave {error.name} when asked {asked}")
    return values[0] if values else None


def is_ready(index: int) -> bool:
    """Whether the thread has a working context on that GPU."""
    return not _probe() and torch._C._cuda_getDevice() == index


@contextmanager
def made_ready(index: int) -> Iterator[None]:
    """In the block the thread has a context on that GPU. If it had none, it keeps torch's afterwards."""
    global _probe
    _probe = _driver_probe()
    with torch.cuda.device(index):
        if _probe():
            checked(driver.cuCtxSetCurrent(_primary(index)), f"for the context of cuda:{index}")
            if error := _probe():
                raise RuntimeError(
                    f"cuda:{index} cannot launch: an earlier kernel failed with {driver.CUresult(error).name}"
                )
        yield


@cache
def _driver_probe() -> Callable[[], int]:
    """Through cuda-python the same call would add a twentieth to a launch's host time."""
    return partial(ctypes.PyDLL("libcuda.so.1").cuCtxGetCacheConfig, ctypes.byref(ctypes.c_int()))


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
