"""The calls that build and load kernels."""

from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Unpack

from cutebuild.runtime import machine
from cutebuild.runtime.gemm import Gemm, build
from cutebuild.schedules.select import checked, select, select_alone
from cutebuild.spec.plan import Plan
from cutebuild.spec.request import RequestKeywords, takes_request

if TYPE_CHECKING:
    from cutebuild.collectives.standalone import CollectiveEpilogue, CollectiveMainloop


@takes_request
def build_gemm(plan: Plan | None = None, **request: Unpack[RequestKeywords]) -> Gemm:
    """`select`, then compile, or fetch from the kernel cache. Needs no GPU. Raises `IllegalConfig`.

    Given a `Plan` and no keywords, it builds that plan as it is.
    """
    if plan is None:
        return build(select(**request))
    if not isinstance(plan, Plan):
        raise TypeError(
            f"{plan!r:.80} is not a Plan: give a request as keywords, as in build_gemm(**request)"
        )
    if request:
        raise TypeError(
            f"a Plan is built as it is, so {', '.join(request)} cannot go with it: to change it, call "
            "build_gemm(**plan.keywords() | changes)"
        )
    return build(checked(plan))


@takes_request
def build_mainloop(**request: Unpack[RequestKeywords]) -> "CollectiveMainloop":
    """The mainloop that `build_gemm` would select, for use inside a `cute.kernel` of your own."""
    from cutebuild.collectives.standalone import CollectiveMainloop

    return CollectiveMainloop(select_alone(request))


@takes_request
def build_epilogue(**request: Unpack[RequestKeywords]) -> "CollectiveEpilogue":
    """The epilogue that fits `build_mainloop` of the same request."""
    from cutebuild.collectives.standalone import CollectiveEpilogue

    return CollectiveEpilogue(select_alone(request))


def building_for(arch: str | int | tuple[int, int]) -> AbstractContextManager[None]:
    """Inside the block, calls on CPU tensors put their kernels for that chip in the cache, and run nothing.

    Their results have the right shapes and types, and no meaning. Other threads go on computing.
    """
    return machine.using(machine.Absent.like(select(arch=arch).arch))
