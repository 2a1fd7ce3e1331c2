"""Launching the quantiser's kernels."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from cutebuild.collectives.quantize.job import (
    ARGUMENTS,
    RESIDENT_CTAS,
    RUN,
    SCALE_ARGUMENTS,
    WARP_COLUMNS,
    WARPS,
    WARPS_DOWN,
    Job,
)
from cutebuild.quantization import reference
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.recipe import Recipe
from cutebuild.runtime import faults, guards, jobs, machine
from cutebuild.runtime.allocate import like
from cutebuild.runtime.machine import Gpu
from cutebuild.spec import scaling
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.geometry import ceil_div

SOURCES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
_ONE_WARP_COLUMNS = 2048  # the longest row that one warp scales alone
_MAX_EXTENT = 2**31 - 2**20  # indices are 32-bit, and the last warps run a little past the end


class _Form(NamedTuple):
    """All that follows from a tensor's shape, strides and type."""

    values: dict[str, int]
    plain: Job  # the conversion with no global scale
    scaled: Job
    search: Job
    search_values: dict[str, int]
    data: Callable[[], torch.Tensor]  # with the padding of its rows, where a ragged last run ends
    length: int | None  # of the rows, if they are padded
    scales: Callable[[], torch.Tensor] | None
    one_scale: Callable[[], torch.Tensor]
    row_scales: Callable[[], torch.Tensor]


def run(x: torch.Tensor, recipe: Recipe) -> Quantized:
    """Quantise by our kernels on a GPU, and in torch anywhere else."""
    kind, building_ahead = recipe.kind, isinstance(machine.current(), machine.Absent)
    if (
        (x.is_cuda or building_ahead)
        and x.numel()
        and kind.block_rows == 1
        and not kind.is_weight_only  # those are for weights, which are quantised once
        and (gpu := machine.current().gpu_of(x))
    ):
        result = quantize(x, recipe, gpu)
        if not building_ahead:
            return result
    if building_ahead:  # x or its scale may be the result of a launch that did nothing
        x, given = x.nan_to_num(0.0, 0.0, 0.0), recipe.global_scale
        if isinstance(given, torch.Tensor):
            recipe = recipe._replace(global_scale=given.where(given.isfinite() & (given > 1e-30), 1.0))
    return reference.quantize(x, recipe)


def quantize(x: torch.Tensor, recipe: Recipe, gpu: Gpu) -> Quantized:
    """What `reference.quantize` gives, for a tensor that is not empty."""
    faults.check()
    (kind, rounding, given, per), shape, strides = recipe, x.shape, None
    if not x.is_contiguous() or x.is_neg() or x.dtype not in SOURCES:
        x = (x if x.dtype in SOURCES else x.float()).resolve_neg().reshape(_as_batch(shape, kind))
        strides = x.stride()
    if not (address := x.data_ptr()):
        raise guards.bad_address("x", address, 1)
    form = _form(gpu, x.device, kind.name, rounding, per, shape, strides, x.dtype, address % 16 == 0)
    data, scales, overall = form.data(), form.scales() if form.scales else None, None
    tensors, values = [x, data], form.values | {"x": address, "data": data.data_ptr()}
    if scales is not None:
        written = scales  # but a kernel from a bundle of format 1 writes f32 scales row by row
        if kind.is_blockwise and "scales_pitch" not in jobs.arguments_of(form.plain):
            written = scales.new_empty(scales.shape)
        tensors.append(written)
        values["scales"] = written.data_ptr()
    if per:
        tensors.append(overall := form.row_scales() if per == "row" else form.one_scale().zero_())
        values["global_scale"] = overall.data_ptr()
        jobs.launch(form.search, gpu, values | form.search_values, tensors)
    elif given is not None:
        overall = _give_scale(given, form, shape, values, tensors)
    if not per and (isinstance(given, torch.Tensor) or not kind.has_nan):
        tensors.append(word := faults.word(x.device))
        values["fault_word"] = word.data_ptr()
    if per != "row" or kind.scale:
        jobs.launch(form.plain if overall is None else form.scaled, gpu, values, tensors)
    if scales is not None and written is not scales:
        scales.copy_(written)
    return Quantized._along_rows(
        data[..., : form.length] if form.length else data, scales, overall, kind.name, shape
    )


def _give_scale(
    given: torch.Tensor | float,
    form: _Form,
    shape: torch.Size,
    values: dict[str, Any],
    tensors: list[torch.Tensor],
) -> torch.Tensor:
    """Add a caller's global scale to the launch, and return the result's own copy of it."""
    # The kernel copies a scalar or one value a row, unless it comes from a bundle of format 1.
    kernel_copies = "kept" in jobs.arguments_of(form.scaled)
    kernel_copies &= getattr(given, "shape", ()) in ((), shape[:-1])
    if not kernel_copies:
        given = kept = torch.as_tensor(given, dtype=torch.float32, device=tensors[0].device).clone()
    if isinstance(given, torch.Tensor):
        if given.ndim:
            given = given.expand(shape[:-1]).reshape(-1, values["rows"])
            for name, size, stride in zip(("batch_pitch", "pitch"), given.shape, given.stride(), strict=True):
                values[f"global_scale_{name}"] = 4 * stride * (size > 1)
        tensors.append(given)
        values["global_scale"] = given.data_ptr()
    else:
        values["number"] = given
    if kernel_copies:
        by_row = values["global_scale_pitch"] or values["global_scale_batch_pitch"]
        tensors.append(kept := form.row_scales() if by_row else form.one_scale())
        values["kept"] = kept.data_ptr()
    return kept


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
    per: str | None,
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
    row_warps = 1 if columns <= _ONE_WARP_COLUMNS else WARPS
    if max(rows, columns, shares, batches * rows * row_warps if per == "row" else 0) > _MAX_EXTENT:
        raise ValueError(f"x has shape {tuple(shape)}, which is too large for 32-bit indices: split it")
    steps = zip(extents, strides or (rows * columns, columns, 1), strict=True)
    batch_pitch, pitch, step = (stride * dtype.itemsize * (size > 1) for size, stride in steps)
    aligned = starts_aligned and step == dtype.itemsize and not (columns % RUN or (pitch | batch_pitch) % 16)

    sample = Quantized._empty(kind, shape, torch.device("meta"))
    data_pitch, length = sample.data.untyped_storage().nbytes() // (batches * rows), sample.data.shape[-1]
    values = dict.fromkeys((*ARGUMENTS, *SCALE_ARGUMENTS, "fault_word"), 0)
    values |= {"rows": rows, "columns": columns, "shares": shares}
    values |= {"ctas": ceil_div(shares, WARPS)}
    if kind.scale == "ue8m0":
        values["carry"] = scaling.carry(kind.element, rounding)
    values |= {"x_step": step, "x_pitch": pitch, "x_batch_pitch": batch_pitch}
    values |= {"data_pitch": data_pitch, "data_batch_pitch": rows * data_pitch}
    if kind.is_blockwise and sample.scales is not None:
        values["scales_pitch"], values["scales_block_pitch"] = (4 * x for x in sample.scales.stride()[-2:])
    search = {"ctas": min(values["ctas"], gpu.sms * RESIDENT_CTAS)}
    if per == "row":
        values |= {"global_scale_pitch": 4, "global_scale_batch_pitch": 4 * rows}
        search = {"shares": batches * rows, "row_warps": row_warps}
        search["ctas"] = ceil_div(batches * rows * row_warps, WARPS)
    job = partial(Job, CHIPS[gpu.arch].target, SOURCES[dtype], aligned, format)
    return _Form(
        values,
        job("convert", False),
        job("convert", True),
        job("by_rows" if per == "row" else "find_scale", True),
        search,
        like(sample.data.new_empty((*shape[:-1], data_pitch)), device),
        None if length == data_pitch else length,
        None if sample.scales is None else like(sample.scales, device),
        like(sample.data.new_empty((), dtype=torch.float32), device),
        like(sample.data.new_empty(shape[:-1], dtype=torch.float32), device),
    )
