"""Any view that torch takes -> one that a kernel can load, by a copy only where it cannot read that."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch

from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.sparse import Compressed
from cutebuild.runtime import allocate, aux_tensors, tensors
from cutebuild.runtime.problem import MAX_EXTENT, Problem
from cutebuild.runtime.tensors import Operand, TensorSpec
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import AuxTensor

K_MAJOR = {"a": "row", "b": "col"}
_TMA_ALIGNMENT = 16


def format_name(label: str, x: Operand) -> str:
    if not isinstance(x, torch.Tensor):
        return x.format
    if x.dtype not in tensors.FORMAT_OF:
        raise TypeError(f"{label} is a tensor of {x.dtype}, which no tensor core here multiplies: convert it")
    return tensors.FORMAT_OF[x.dtype]


def own_layout(keyword: str, x: Operand) -> str:
    """The layout in which the operand needs no copy. If there is none, the one that every chip takes."""
    other = "col" if K_MAJOR[keyword] == "row" else "row"
    spec = TensorSpec(
        keyword, keyword, "MK", FORMATS[format_name(keyword, x)], K_MAJOR[keyword], _TMA_ALIGNMENT, 1
    )
    return other if not fits(spec, x) and fits(replace(spec, layout=other), x) else K_MAJOR[keyword]


def form_in_place(keyword: str, x: torch.Tensor) -> tuple[str, int] | None:
    """The layout, and the alignment in elements, with which cp.async or TMA can read the tensor."""
    format = FORMATS[format_name(keyword, x)]
    for size, layout in product(
        (_TMA_ALIGNMENT, 8, 4), sorted(K_MAJOR.values(), key=K_MAJOR[keyword].__ne__)
    ):
        if size >= x.itemsize and fits(TensorSpec(keyword, keyword, "MK", format, layout, size, 1), x):
            return layout, size // x.itemsize
    return None


def fits(spec: TensorSpec, x: Operand) -> bool:
    if isinstance(x, Compressed):
        return x.packed_axis == spec.inner
    data, shape = x.data if isinstance(x, Quantized) else x, tuple(x.shape)
    if data.ndim == 1:
        data, shape = (data[None], (1, *shape)) if spec.keyword == "a" else (data[:, None], (*shape, 1))
    try:
        view = tensors.matrix_view(spec, data, (shape[-2], shape[-1]), shape[:-2])
        if isinstance(x, Quantized):
            tensors.check_axes(spec, x)
    except ValueError:
        return False
    lines_apart = view.pitch >= data.shape[spec.inner] * data.itemsize
    return lines_apart and data.data_ptr() % spec.alignment == 0


def copier(spec: TensorSpec, x: Operand, k: int) -> Callable[[Operand], Operand] | None:
    """What makes operands like `x` fit, with zeros along K up to `k`. None if they already do."""
    axis = -2 if spec.keyword == "b" and x.ndim > 1 else -1
    if 0 in x.shape or isinstance(x, Compressed) or (fits(spec, x) and x.shape[axis] == k):
        return None
    return partial(_copy, spec, axis, k)


def aux_copier(aux: AuxTensor, x: torch.Tensor, problem: Problem) -> Callable[[Operand], Operand] | None:
    """`copier` for an epilogue's matrix. The kernel will refuse one of the wrong shape or type."""
    with suppress(ValueError):
        if x.data_ptr() % aux_tensors.view(aux, x, problem).alignment == 0:
            return None
    shape = (*x.shape[:-1], aux_tensors.columns_of(aux, problem))
    broadcasts = aux.op == "load" and x.shape[-1:] in ((), (1,))
    if tensors.FORMAT_OF.get(x.dtype) != aux.dtype or not (x.shape == shape or broadcasts):
        return None
    return lambda y: allocate.empty(aux_tensors.spec_of(aux), shape, y.device).copy_(y)  # type: ignore[union-attr, arg-type]


def index_copier(name: str, x: torch.Tensor) -> Callable[[Any], Operand] | None:
    """`copier` for an index vector. An entry that int32 cannot hold stays out of range."""
    if x.dtype not in (torch.int64, torch.int32, torch.int16, torch.int8):
        raise TypeError(
            f"{name} is a tensor of {x.dtype}: pass row numbers as int32, such as a mask's nonzero"
        )
    if x.dtype == torch.int64:
        return lambda y: y.clamp(-MAX_EXTENT, MAX_EXTENT).int().contiguous()
    return None if x.dtype == torch.int32 and x.is_contiguous() else lambda y: y.int().contiguous()


def _copy(spec: TensorSpec, axis: int, k: int, x: Operand) -> Operand:
    shape = list(x.shape)
    shape[axis] = k
    blank = allocate.empty if k == x.shape[axis] else allocate.zeros
    if isinstance(x, torch.Tensor):
        # A matrix that is broadcast over a batch is copied once.
        once = x[tuple(slice(1 if stride == 0 else None) for stride in x.stride()[:-2])]
        copy = blank(spec, (*once.shape[:-2], *shape[-2:]), x.device)
        assert isinstance(copy, torch.Tensor)
        copy.narrow(axis, 0, x.shape[axis]).copy_(once)
        return copy.expand(shape)
    inner = spec.inner if x.ndim > 1 else -1
    if x.packed_axis != inner and spec.format.bits < 8:
        x = x.contiguous() if inner == -1 else x.T.contiguous().T
    # K is padded only to the end of a tile of scales, so they stay as they are.
    copy = blank(replace(spec, format=FORMATS[spec.format.element]), tuple(shape), x.device)
    data = copy.data if isinstance(copy, Quantized) else copy
    data.view(torch.uint8)[tuple(map(slice, x.data.shape))] = x.data.view(torch.uint8)
    return x._with(data=data, shape=torch.Size(shape), packed_axis=inner)
