"""The calls that build and load kernels."""

from typing import Any

from cutebuild.runtime.gemm import Gemm, build, load
from cutebuild.schedules.select import select

__all__ = ["build_gemm", "load"]


def build_gemm(**request: Any) -> Gemm:
    """`select`, then compile, or fetch from the kernel cache. Needs no GPU. Raises `IllegalConfig`."""
    return build(select(**request))
