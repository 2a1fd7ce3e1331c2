"""Launching the quantiser's kernels."""

from __future__ import annotations

import math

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
from cutebuild.runtime.cache import kernel_for
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.machine import Gpu
from cutebuild.runtime.program import QuantizeProgram
from cutebuild.spec import scaling
from cutebuild.spec.formats import Format
from cutebuild.spec.geometry import ceil_div

SOURCES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_MAX_EXTENT = 2**31 - 2**20  # indices are 32-bit, and the last warps run a little past the end


def quantize(
    x: torch.Tensor, kind: Format, rounding: str, global_scale: torch.Tensor | None, gpu: Gpu
) -> Quantized:
    """What `reference.quantize` gives, for a tensor that is not empty."""
    if gpu.arch not in CHIPS:
        raise ValueError(f"x is on {gpu.name} ({gpu.arch}), which cutebuild has no kernels for: use x.cpu()")
    shape, device = x.shape, x.device
    rows, columns = (1, *shape)[-2:] if kind.scale else (math.prod(shape[:-1]), shape[-1])
    batches = x.numel() // (rows * columns)
    shares = batches * ceil_div(rows, 128) * WARPS_DOWN * ceil_div(columns, WARP_COLUMNS)
    if max(rows, columns, shares) > _MAX_EXTENT:
        raise ValueError(f"x has shape {tuple(shape)}, which is too large for 32-bit indices: split it")
    x = (x if x.dtype in SOURCES else x.float()).resolve_neg().reshape(batches, rows, columns)
    batch_pitch, pitch, step = _pitches(x)
    aligned = step == x.itemsize and not (columns % RUN or (x.data_ptr() | pitch | batch_pitch) % 16)

    result = Quantized._empty(kind, shape, device)
    data, scales, data_pitch = result.data, result.scales, result.data.stride(-2) if len(shape) > 1 else 0
    values = dict.fromkeys(ARGUMENTS, 0) | {"rows": rows, "columns": columns, "shares": shares}
    values |= {"x": x.data_ptr(), "x_step": step, "x_pitch": pitch, "x_batch_pitch": batch_pitch}
    values |= {"data": data.data_ptr(), "data_pitch": data_pitch, "data_batch_pitch": rows * data_pitch}
    tensors = [x, data if data.is_contiguous() and not columns % RUN else _whole(data)]

    def launch(format: str | None, warps: int) -> None:
        kernel = _kernel(Job(CHIPS[gpu.arch].target, SOURCES[x.dtype], aligned, format))
        values["ctas"] = ceil_div(warps, WARPS)
        machine.current.launch(kernel, gpu, list(values.values()), tensors)

    if scales is not None:
        tensors.append(scales)
        values |= {"scales": scales.data_ptr(), "carry": scaling.carry(kind.element, rounding)}
    if kind.has_global_scale:
        search = global_scale is None
        if global_scale is None:
            global_scale = torch.zeros((), dtype=torch.float32, device=device)
        by_row = global_scale
        if global_scale.ndim:
            by_row = global_scale.expand(shape[:-1]).reshape(batches, rows)
            values["global_scale_batch_pitch"], values["global_scale_pitch"] = _pitches(by_row)
        tensors.append(by_row)
        values["global_scale"] = by_row.data_ptr()
        if search:
            launch(None, min(shares, gpu.sms * RESIDENT_CTAS * WARPS))
    launch(kind.name, shares)
    result.global_scale = global_scale
    return result


def _whole(data: torch.Tensor) -> torch.Tensor:
    """With the padding of its rows, where a ragged last run ends."""
    return data.as_strided((data.untyped_storage().nbytes(),), (1,))


def _pitches(x: torch.Tensor) -> list[int]:
    return [stride * x.itemsize * (size > 1) for size, stride in zip(x.shape, x.stride(), strict=True)]


kernels: dict[Job, Kernel] = {}  # that this process has used, or loaded from a bundle


def _kernel(job: Job) -> Kernel:
    if job not in kernels:
        kernels[job] = kernel_for(QuantizeProgram(job))
    return kernels[job]
