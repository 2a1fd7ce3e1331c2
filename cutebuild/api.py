"""The calls that build and load kernels."""

from contextlib import AbstractContextManager
from typing import Any

from cutebuild.runtime import machine
from cutebuild.runtime.gemm import Gemm, build, load
from cutebuild.schedules.select import select

__all__ = ["build_gemm", "building_for", "load"]


def build_gemm(**request: Any) -> Gemm:
    """`select`, then compile, or fetch from the kernel cache. Needs no GPU. Raises `IllegalConfig`."""
    return build(select(**request))


def building_for(arch: Any) -> AbstractContextManager[None]:
    """Inside the block, calls on CPU tensors put their kernels for that chip in the cache, and run nothing.

    Their results have the right shapes and types, and no meaning. Other threads go on computing.
    """
    return machine.using(machine.Absent.like(select(arch=arch).arch))
