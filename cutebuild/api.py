"""The calls that build and load kernels."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

from cutebuild.runtime import machine
from cutebuild.runtime.gemm import Gemm, build, load
from cutebuild.schedules.select import select
from cutebuild.schedules.standalone import select_alone

if TYPE_CHECKING:
    from cutebuild.collectives.standalone import CollectiveEpilogue, CollectiveMainloop

__all__ = ["build_epilogue", "build_gemm", "build_mainloop", "building_for", "load"]


def build_gemm(**request: Any) -> Gemm:
    """`select`, then compile, or fetch from the kernel cache. Needs no GPU. Raises `IllegalConfig`."""
    return build(select(**request))


def build_mainloop(**request: Any) -> "CollectiveMainloop":
    """The mainloop that `build_gemm` would select, for use inside a `cute.kernel` of your own."""
    from cutebuild.collectives.standalone import CollectiveMainloop

    return CollectiveMainloop(select_alone(request))


def build_epilogue(**request: Any) -> "CollectiveEpilogue":
    """The epilogue that fits `build_mainloop` of the same request."""
    from cutebuild.collectives.standalone import CollectiveEpilogue

    return CollectiveEpilogue(select_alone(request))


def building_for(arch: Any) -> AbstractContextManager[None]:
    """Inside the block, calls on CPU tensors put their kernels for that chip in the cache, and run nothing.

    Their results have the right shapes and types, and no meaning. Other threads go on computing.
    """
    return machine.using(machine.Absent.like(select(arch=arch).arch))
