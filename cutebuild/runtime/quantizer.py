"""Launching the quantiser's kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import torch

from cutebuild.collectives.quantize.job import (
    ARGUMENTS,
    RESIDENT_CTAS,
    RUN,
    WARP_COLUMNS,
    WARPS,
    WARPS_DOWN,
    Job,
)
from cutebuild.quantization.quantized import Quantized
from cutebuild.rules.hardware import CHIPS
from cutebuild.runtime import machine
from cutebuild.runtime.allocate import like
from cutebuild.runtime.cache import kernel_for
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.machine import Gpu
from cutebuild.runtime.program import QuantizeProgram
from cutebuild.spec import scaling
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.geometry import ceil_div

SOURCES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_MAX_EXTENT = 2**31 - 2**20  # indices are 32-bit, and the last warps run a little past the end


class _Form(NamedTuple):
    """All that follows from a tensor's shape, strides and type."""

    values: dict[str, int]
    job: Job
    search_ctas: int
    data: Callable[[], torch.Tensor]  # with the padding of its rows, where a ragged last run ends
    length: int | None  # of the rows, if they are padded
    scales: Callable[[], torch.Tensor] | None


def quantize(
    x: torch.Tensor, kind: Format, rounding: str, global_scale: torch.Tensor | None, gpu: Gpu
) -> Quantized:
    """What `reference.quantize` gives, for a tensor that is not empty."""
    shape, strides = x.shape, None
    if not x.is_contiguous() or x.is_neg() or x.dtype not in SOURCES:
        x = (x if x.dtype in SOURCES else x.float()).resolve_neg().reshape(_as_batch(shape, kind))
        strides = x.stride()
    address = x.data_ptr()
    form = _form(gpu, x.device, kind.name, rounding, shape, strides, x.dtype, address % 16 == 0)
    data, scales = form.data(), form.scales() if form.scales else None
    tensors, values = [x, data], form.values | {"x": address, "data": data.data_ptr()}
    if scales is not None:
        tensors.append(scales)
        values["scales"] = scales.data_ptr()
    if kind.has_global_scale:
        search = global_scale is None
        if global_scale is None:
            global_scale = torch.zeros((), dtype=torch.float32, device=x.device)
        by_row = global_scale
        if global_scale.ndim:
            by_row = global_scale.expand(shape[:-1]).reshape(-1, values["rows"])
            values["global_scale_batch_pitch"], values["global_scale_pitch"] = (
                4 * step for step in by_row.stride()
            )
        tensors.append(by_row)
        values["global_scale"] = by_row.data_ptr()
        if search:
            arguments = list((values | {"ctas": form.search_ctas}).values())
            machine.current().launch(_kernel(form.job._replace(format=None)), gpu, arguments, tensors)
    machine.current().launch(_kernel(form.job), gpu, list(values.values()), tensors)
    return Quantized._along_rows(
        data[..., : form.length] if form.length else data, scales, global_scale, kind.name, shape
    )


def _as_batch(shape: torch.Size, kind: Format) -> tuple[int, int, int]:
    """Only scales, which are padded matrix by matrix, keep the matrices of a batch apart."""
    rows, columns = (1, *shape)[-2:] if kind.scale else (math.prod(shape[:-1]), shape[-1])
    return math.prod(shape) // (rows * columns), rows, columns


@lru_cache(maxsize=4096)
def _form(
    gpu: Gpu,
    device: torch.device,
    format: str,
    rounding: str,
    shape: torch.Size,
    strides: tuple[int, ...] | None,
    dtype: torch.dtype,
    starts_aligned: bool,
) -> _Form:
    if gpu.arch not in CHIPS:
        raise ValueError(f"x is on {gpu.name} ({gpu.arch}), which cutebuild has no kernels for: use x.cpu()")
    kind = FORMATS[format]
    batches, rows, columns = extents = _as_batch(shape, kind)
    shares = batches * ceil_div(rows, 128) * WARPS_DOWN * ceil_div(columns, WARP_COLUMNS)
    if max(rows, columns, shares) > _MAX_EXTENT:
        raise ValueError(f"x has shape {tuple(shape)}, which is too large for 32-bit indices: split it")
    steps = zip(extents, strides or (rows * columns, columns, 1), strict=True)
    batch_pitch, pitch, step = (stride * dtype.itemsize * (size > 1) for size, stride in steps)
    aligned = starts_aligned and step == dtype.itemsize and not (columns % RUN or (pitch | batch_pitch) % 16)

    sample = Quantized._empty(kind, shape, torch.device("meta"))
    data_pitch, length = sample.data.untyped_storage().nbytes() // (batches * rows), sample.data.shape[-1]
    values = dict.fromkeys(ARGUMENTS, 0) | {"rows": rows, "columns": columns, "shares": shares}
    values |= {"ctas": ceil_div(shares, WARPS), "carry": scaling.carry(kind.element, rounding)}
    values |= {"x_step": step, "x_pitch": pitch, "x_batch_pitch": batch_pitch}
    values |= {"data_pitch": data_pitch, "data_batch_pitch": rows * data_pitch}
    return _Form(
        values,
        Job(CHIPS[gpu.arch].target, SOURCES[dtype], aligned, format),
        min(values["ctas"], gpu.sms * RESIDENT_CTAS),
        like(sample.data.new_empty((*shape[:-1], data_pitch)), device),
        None if length == data_pitch else length,
        None if sample.scales is None else like(sample.scales, device),
    )


kernels: dict[Job, Kernel] = {}  # that this process has used, or loaded from a bundle


def _kernel(job: Job) -> Kernel:
    if job not in kernels:
        kernels[job] = kernel_for(QuantizeProgram(job))
    return kernels[job]
