"""Launching the small kernels that are no GEMMs: the quantiser's, and an expert layer's."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from cutebuild.runtime import machine
from cutebuild.runtime.cache import kernel_for
from cutebuild.runtime.machine import Gpu
from cutebuild.runtime.program import AnyJob, JobProgram

kernels: dict[AnyJob, Any] = {}  # each a `Kernel` that this process has used, or loaded from a bundle


def arguments_of(job: AnyJob) -> tuple[str, ...]:
    """Those of the job's kernel, which is built if there is none."""
    if job not in kernels:
        kernels[job] = kernel_for(JobProgram(job, tuple(job.arguments)))
    return kernels[job].program.arguments


def launch(job: AnyJob, gpu: Gpu, values: Mapping[str, Any], tensors: Sequence[Tensor]) -> None:
    arguments = list(map(values.__getitem__, arguments_of(job)))
    machine.current().launch(kernels[job], gpu, arguments, tensors)
