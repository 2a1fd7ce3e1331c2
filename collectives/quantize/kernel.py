"""The quantiser's kernels: the conversion, and the searches for a global scale."""

from collections.abc import Callable
from typing import Any

from cutlass import cute

from cutebuild.collectives.jobs import JobKernel
from cutebuild.collectives.quantize import blocks, search
from cutebuild.collectives.quantize.job import WARPS, Job

_STEPS = {"convert": blocks.quantize, "find_scale": search.find_scale, "by_rows": search.by_rows}


def kernel(job: Job) -> JobKernel:
    name, smem_bytes = f"quantize_{job.format}_{job.step}", 4 * WARPS if job.step == "by_rows" else 0
    return JobKernel(job, name, _quantize, WARPS, smem_bytes, keeps_registers=job.step != "convert")


def _quantize(job: Job, args: dict[str, Any], wait: Callable[[], None]) -> None:
    thread = cute.arch.thread_idx()[0]
    warp, lane = cute.arch.block_idx()[0] * WARPS + (thread >> 5), thread & 31
    wait()
    _STEPS[job.step](job, args, warp, lane)
