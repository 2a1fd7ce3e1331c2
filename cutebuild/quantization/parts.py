"""The tensors inside a `Quantized`: their shapes, and checking those that were made elsewhere."""

from __future__ import annotations

import math
import numbers
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cutebuild.quantization import elements, zero_points
from cutebuild.quantization import scales as layouts
from cutebuild.quantization.elements import STORAGE
from cutebuild.spec.formats import Format, integers_in_groups
from cutebuild.spec.geometry import ceil_div, round_up
from cutebuild.spec.scaling import LARGEST_F32, LEAST_GLOBAL_SCALE


def scale_shape(shape: tuple[int, ...], kind: Format) -> tuple[int, ...]:
    """[..., rows, blocks] for a tensor with blocks along its last axis. A vector is one row."""
    *batch, rows = shape[:-1] or (1,)
    return (*batch, ceil_div(rows, kind.block_rows), ceil_div(shape[-1], kind.block))


def in_bytes(scales_shape: tuple[int, ...], kind: Format) -> tuple[int, ...]:
    """The tiled layouts order bytes, so a 16-bit scale counts as two columns. f32 scales stay whole."""
    return (*scales_shape[:-1], scales_shape[-1] * (kind.scale_bytes or 1))


def scale_storage(kind: Format) -> torch.dtype:
    return torch.int32 if kind.zero_points else STORAGE[str(kind.scale)]


def empty_scales(
    shape: tuple[int, ...], kind: Format, device: torch.device, zero_padding: bool
) -> Callable[[], torch.Tensor]:
    """A function that makes room for the scales of a tensor of that shape, in the kernels' layout."""
    logical, dtype = in_bytes(scale_shape(shape, kind), kind), scale_storage(kind)
    if kind.name == "fp8_1x128":  # each block's column is one aligned run, which a kernel copies whole
        rows = [math.prod(logical[axis + 1 : -1]) for axis in range(-1, len(logical) - 1)]
        strides = *rows[1:], round_up(rows[0], 4)
        return partial(torch.empty_strided, logical, strides, dtype=dtype, device=device)
    stored = layouts.stored_shape(logical, layouts.native(kind))
    make = torch.zeros if zero_padding and stored != logical else torch.empty
    words = torch.int32 if kind.is_blockwise else torch.uint8
    return lambda: layouts.viewed(make(stored, dtype=words, device=device), dtype)


def padded(data: torch.Tensor) -> torch.Tensor:
    """A copy whose rows each start on a multiple of 16 bytes."""
    *outer, length = data.shape
    pitch = round_up(length * data.dtype.itemsize, 16) // data.dtype.itemsize
    return data.new_empty((*outer, pitch))[..., :length].copy_(data)


def is_column_major(x: torch.Tensor) -> bool:
    return x.ndim > 1 and x.stride(-1) != 1 and x.stride(-2) == 1


def checked_number(scale: Any, name: str) -> float:
    if not LEAST_GLOBAL_SCALE <= float(scale) <= LARGEST_F32:
        raise ValueError(
            f"{name} is {scale}: it must be positive and finite, from 2**-120 to the largest f32"
        )
    return float(scale)


def as_global_scale(
    scale: torch.Tensor | float | None,
    shape: tuple[int, ...],
    device: torch.device,
    name: str = "global_scale",
) -> torch.Tensor | None:
    """An f32 tensor on the device that broadcasts against the rows of a tensor of that shape."""
    if scale is None:
        return None
    if type(scale) is torch.Tensor and not (scale.ndim or scale.requires_grad):
        if scale.dtype == torch.float32 and scale.device == device:
            return scale
    if isinstance(scale, numbers.Real):
        return torch.full((), checked_number(scale, name), dtype=torch.float32, device=device)
    if not isinstance(scale, torch.Tensor) or not scale.is_floating_point():
        raise TypeError(
            f"{name} must be a number or a float tensor, not {getattr(scale, 'dtype', type(scale))}"
        )
    given, rows = tuple(scale.shape), tuple(shape[:-1])
    if scale.numel() == 1:
        scale = scale.reshape(())
    elif scale.ndim == len(shape) and given[-1] == 1:  # as amax(-1, keepdim=True) leaves it
        scale = scale.squeeze(-1)
    pairs = zip(reversed(scale.shape), reversed(rows), strict=False)
    if scale.ndim > len(rows) or any(size not in (1, wanted) for size, wanted in pairs):
        each = f", or one a matrix, {(*rows[:-1], 1)}" if len(rows) > 1 else ""
        raise ValueError(f"{name} has shape {given}: it must be a scalar, or one value a row, {rows}{each}")
    return scale.detach().to(device, torch.float32)


def wrap_data(data: torch.Tensor, kind: Format, packed: bool) -> tuple[torch.Tensor, torch.Size, int]:
    """The storage, the logical shape and the packed axis."""
    allowed = {STORAGE[kind.element], torch.uint8} | ({torch.float4_e2m1fn_x2} if kind.bits == 4 else set())
    if not isinstance(data, torch.Tensor) or data.dtype not in allowed:
        raise TypeError(
            f"{kind.name} data must be a tensor of {' or '.join(sorted(map(str, allowed)))}, not "
            f"{getattr(data, 'dtype', type(data))}: to quantise a float tensor, call cutebuild.quantize"
        )
    if data.ndim == 0:
        raise ValueError("data has no dimensions: it must be [..., rows, K]")
    data = data.detach().view(STORAGE[kind.element])
    if kind.bits == 8:
        return data, data.shape, -1
    if not packed:
        if data.numel() and (largest := int(data.max())) >> kind.bits:
            raise ValueError(f"data holds the byte {largest}, which is no {kind.element} code: is it packed?")
        return padded(elements.pack(data, kind.bits)), data.shape, -1
    axis = -2 if is_column_major(data) else -1
    shape = list(data.shape)
    shape[axis], spare = divmod(shape[axis] * 8, kind.bits)
    if spare:
        raise ValueError(
            f"{kind.name} packs 4 elements in 3 bytes, and data has rows of {data.shape[axis]} bytes: if it "
            "holds one code a byte, pass packed=False"
        )
    return data, torch.Size(shape), axis


def wrap_scales(
    scales: torch.Tensor | None, kind: Format, shape: torch.Size, layout: Any, device: torch.device
) -> torch.Tensor:
    layouts.check_layout(layout)
    if kind.is_blockwise:
        return _wrap_f32_scales(scales, kind, shape, layout, device)
    dtype = scale_storage(kind)
    if not isinstance(scales, torch.Tensor) or scales.dtype not in (dtype, torch.uint8):
        raise _wrong_scale_type(scales, kind)
    _check_device(scales, device)
    logical = scale_shape(shape, kind)
    if layout == "linear" and scales.itemsize > 1:
        _check_scale_shape(tuple(scales.shape), logical, layout, kind, shape)
        scales = scales.contiguous()
    stored, logical = scales.detach().view(torch.uint8), in_bytes(logical, kind)
    _check_scale_shape(tuple(stored.shape), logical, layout, kind, shape)
    if layout == "128x4" and stored.is_contiguous() and not _padding_may_poison(stored, logical):
        return layouts.viewed(stored.view(layouts.stored_shape(logical, layout)), dtype)
    if layout != "linear" and not stored.is_contiguous():
        raise ValueError(
            f"{layout} scales have strides {stored.stride()}, so the order of their bytes is ambiguous: pass "
            "the buffer as its quantiser wrote it, not a transpose or a slice, and use .T on the result"
        )
    return layouts.viewed(layouts.arrange(layouts.to_linear(stored, logical, layout), "128x4"), dtype)


def wrap_with_zero_points(
    scales: Any, points: Any, kind: Format, shape: torch.Size, layout: Any, device: torch.device
) -> torch.Tensor:
    """Without `points`, the scales may be the words that another `Quantized` holds."""
    if points is None and getattr(scales, "dtype", None) == torch.int32 and layout == "128x4":
        return wrap_scales(scales, kind, shape, layout, device)
    alone, logical = replace(kind, zero_points=False), scale_shape(shape, kind)
    stored = wrap_scales(scales, alone, shape, layout, device)
    zero_points.check(points, kind, logical, device)
    linear = layouts.to_linear(stored.view(torch.uint8), in_bytes(logical, alone), "128x4")
    words = zero_points.join(layouts.viewed(linear, stored.dtype), points.reshape(logical), kind)
    return layouts.viewed(layouts.arrange(words.contiguous().view(torch.uint8), "128x4"), torch.int32)


def _wrong_scale_type(scales: Any, kind: Format) -> TypeError:
    fix = "other scales need the values quantised again"
    if kind.in_groups:
        bf16, f16 = (
            integers_in_groups(kind.element, x, kind.block, "_zp" in kind.name) for x in ("bf16", "f16")
        )
        fix = f"{bf16.name} has bf16 scales, and {f16.name} has f16 ones"
    return TypeError(
        f"{kind.name} scales must be a tensor of {scale_storage(kind)}, or its bytes as torch.uint8, not "
        f"{getattr(scales, 'dtype', type(scales))}: {fix}"
    )


def _wrap_f32_scales(
    scales: Any, kind: Format, shape: torch.Size, layout: str, device: torch.device
) -> torch.Tensor:
    """The kernels take any strides, so f32 scales are never copied."""
    if not isinstance(scales, torch.Tensor) or not scales.is_floating_point():
        raise TypeError(
            f"{kind.name} scales must be a float tensor, not {getattr(scales, 'dtype', type(scales))}"
        )
    if layout != "linear":
        raise ValueError(f"{kind.name} scales are a plain matrix: pass scale_layout='linear', not {layout!r}")
    _check_device(scales, device)
    wanted = scale_shape(shape, kind)
    if scales.shape == (*wanted[:-1], 1, wanted[-1], 1):  # as ModelOpt stores them
        scales = scales[..., 0, :, 0]
    if scales.shape != wanted and (len(shape) > 1 or scales.shape != wanted[1:]):
        raise ValueError(
            f"scales have shape {tuple(scales.shape)}, but {kind.name} elements of shape {tuple(shape)} have "
            f"one for each block of {kind.block_rows}x{kind.block}, which is {wanted}. Wrap a weight as "
            "[N, K], and use .T on the result"
        )
    return scales.detach().float().reshape(wanted)


def _check_device(scales: torch.Tensor, device: torch.device) -> None:
    if scales.device != device:
        raise ValueError(f"data is on {device} and scales on {scales.device}: move them to one device")


def _check_scale_shape(
    given: tuple[int, ...], logical: tuple[int, ...], layout: str, kind: Format, shape: torch.Size
) -> None:
    wanted, batch = layouts.stored_shape(logical, layout), logical[:-2]
    flat = layout != "linear" or len(given) == 1
    if math.prod(given) != math.prod(wanted) or not (flat or given == wanted):
        hint = " If data holds one code a byte, pass packed=False." if kind.bits < 8 else ""
        raise ValueError(
            f"scales have shape {given}, but {kind.name} elements of shape {tuple(shape)} have a scale for "
            f"each {min(kind.block, shape[-1])} along the last axis, which in the {layout} layout is "
            f"{wanted}, {math.prod(wanted)} in all. Wrap a weight as [N, K], and use .T on the result.{hint}"
        )
    if math.prod(batch) > 1 and wanted[-2] != logical[-2] and given[: len(batch)] != batch:
        raise ValueError(
            f"scales of shape {given} are ambiguous for a batch of {batch}: they may be padded matrix by "
            f"matrix, or as one tall matrix. For the first, view them as {wanted}; for the second, flatten "
            "the data to two dimensions"
        )


def _padding_may_poison(stored: torch.Tensor, logical: tuple[int, ...]) -> bool:
    """Scales past K multiply zeros, so a NaN among them would spoil whole rows of a product."""
    if logical[-1] % 4 == 0:
        return False
    if stored.is_cuda and torch.cuda.is_current_stream_capturing():
        return True  # a graph cannot wait for the answer
    whole = layouts.to_linear(stored, (*logical[:-1], round_up(logical[-1], 4)), "128x4")
    return bool(whole[..., logical[-1] :].any())
