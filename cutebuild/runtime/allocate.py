"""New tensors in the form that a kernel needs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from cutebuild.quantization.elements import STORAGE, packed_bytes
from cutebuild.quantization.parts import empty_scales
from cutebuild.quantization.planar import Planar
from cutebuild.quantization.quantized import Quantized
from cutebuild.runtime.tensors import Operand, TensorSpec
from cutebuild.spec.geometry import round_up


def allocator(
    spec: TensorSpec,
    shape: tuple[int, ...],
    device: torch.device,
    squeezed: tuple[int, ...] = (),
    for_launch: bool = False,
) -> Callable[[], Operand]:
    """A function that makes an uninitialised [..., rows, columns], less the `squeezed` axes of size 1.

    Lines are padded to the alignment, so the result is a strided view if their length is ragged. What is
    not `for_launch` may be called while torch traces, with fake tensors.
    """
    if spec.planar:
        part: Any = allocator(replace(spec, planar=False), shape, device, squeezed, for_launch)
        return lambda: Planar(part(), part())  # type: ignore[return-value]
    format, inner, outer = spec.format, spec.inner, -3 - spec.inner
    dtype, bits = STORAGE[format.element], format.bits
    sizes, strides = list(shape), [1] * len(shape)
    if bits < 8:
        sizes[inner] = packed_bytes(shape[inner], bits)
    step = round_up(max(sizes[inner], 1), max(spec.alignment // dtype.itemsize, 1))
    for axis in (outer, *range(-3, -len(shape) - 1, -1)):
        strides[axis] = step
        step *= max(sizes[axis], 1)
    extents = list(shape)
    for axis in squeezed:
        del sizes[axis], strides[axis], extents[axis]
    is_plain = not format.scale and bits >= 8
    if is_plain and for_launch and device.type == "cuda":
        return partial(_empty_on_gpu, tuple(sizes), tuple(strides), dtype, device.index)
    make_data = partial(torch.empty_strided, tuple(sizes), tuple(strides), dtype=dtype, device=device)
    if is_plain:
        return make_data
    if squeezed and (len(shape) > 2 or inner in squeezed or inner == -2):
        raise ValueError(
            f"a {format.name} result needs matrices: unsqueeze the operand that has one dimension"
        )

    blocked = shape if spec.block_axis == -1 else (*shape[:-2], shape[-1], shape[-2])
    make_scales = empty_scales(blocked, format, device, zero_padding=True) if format.scale else lambda: None
    facts: dict[str, Any] = {"format": format.name, "shape": torch.Size(extents)}
    facts |= {"block_axis": spec.block_axis, "packed_axis": inner}
    return lambda: Quantized._of(data=make_data(), scales=make_scales(), global_scale=None, **facts)


def like(sample: torch.Tensor, device: torch.device) -> Callable[[], torch.Tensor]:
    """A function that makes such a tensor for a launch, uninitialised."""
    form = tuple(sample.shape), sample.stride()
    if device.type == "cuda":
        return partial(_empty_on_gpu, *form, sample.dtype, device.index)
    return partial(torch.empty_strided, *form, dtype=sample.dtype, device=device)


def _empty_on_gpu(
    sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype, index: int
) -> torch.Tensor:
    """Allocate as torch's own compiled code does, which skips the dispatcher."""
    if torch._C._cuda_getDevice() == index:
        return _empty_strided_cuda(sizes, strides, dtype)
    return torch.empty_strided(sizes, strides, dtype=dtype, device=index)


def empty(spec: TensorSpec, shape: tuple[int, ...], device: torch.device) -> Operand:
    """An uninitialised operand that fits the spec. It may be a vector."""
    if len(shape) > 1:
        return allocator(spec, shape, device)()
    return allocator(replace(spec, keyword="a", layout="row"), (1, *shape), device, squeezed=(-2,))()


def filled(operand: Operand, value: int) -> Operand:
    for part in (operand,) if isinstance(operand, torch.Tensor) else operand._tensors[:2]:
        if part is not None:
            part.view(torch.uint8 if part.itemsize == 1 else part.dtype).fill_(value)
    return operand


def zeros(spec: TensorSpec, shape: tuple[int, ...], device: torch.device) -> Operand:
    return filled(empty(spec, shape, device), 0)
