"""Checking one operand against what its kernel was built for, and how the kernel addresses it."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import torch

from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.quantized import Quantized
from cutebuild.spec import operands, sparsity
from cutebuild.spec.formats import DYNAMIC_ELEMENTS, FORMATS, Format
from cutebuild.spec.geometry import operand_tile, round_up
from cutebuild.spec.plan import Plan

Operand = torch.Tensor | Quantized

MAX_PITCH = 1 << 40  # TMA's limit on a stride, in bytes
FORMAT_OF = {dtype: name for name, dtype in STORAGE.items() if name in FORMATS and FORMATS[name].bits >= 8}
FORMAT_OF |= {torch.float32: "f32", torch.float4_e2m1fn_x2: "e2m1"}


@dataclass(frozen=True)
class TensorSpec:
    """The format, layout and alignment that a kernel needs of one matrix."""

    label: str  # the caller's name for it
    keyword: str  # the request's: "a", "b", "c" or "d"
    axes: str  # such as "MK"
    format: Format
    layout: str
    alignment: int  # bytes, of the address and of every pitch
    granule: int  # the contiguous extent is a multiple of this many elements
    planar: bool = False

    @classmethod
    def of(cls, plan: Plan, keyword: str, label: str | None = None) -> TensorSpec:
        kind = FORMATS[getattr(plan, keyword)]
        promised = max(getattr(plan, f"align_{keyword}") * kind.bits // 8, 1)
        if keyword == sparsity.operand(plan) and operand_tile(plan, "a").k_major:
            promised //= 2  # the request counts the pruned elements too
        alignment, granule = promised & -promised, {4: 2, 6: 4}.get(kind.bits, 1)
        if keyword in "ab" and kind.bits < 8 and plan.kind.endswith("f8f6f4") and not plan.widened:
            alignment, granule = 32, 128  # TMA's terms for unpacking FP4 and FP6
        axes = {"a": "MK", "b": "KN"}.get(keyword, "MN")
        layout = getattr(plan, f"layout_{keyword}")
        return cls(label or keyword, keyword, axes, kind, layout, alignment, granule, plan.planar)

    @cached_property
    def inner(self) -> int:
        """The contiguous axis."""
        return -1 if self.layout == "row" else -2

    @property
    def block_axis(self) -> int:
        return {"a": -1, "b": -2}.get(self.keyword, self.inner)


@dataclass(slots=True)
class View:
    """How the kernel addresses one tensor. Every step is in bytes."""

    alignment: int
    pitch: int
    batch_steps: tuple[int, ...]  # one for each batch dimension of the result
    pitch_axis: str  # what the pitch steps along: "M", "N", "K", or "" for scales
    varies_with_m: bool
    block_pitch: int = 0  # of f32 scales, along their rows


def format_of(label: str, operand: Operand, declared: Format) -> Format:
    """The operand's own format, which must be one that the declared format stands for."""
    if not isinstance(operand, torch.Tensor):
        name = operand.format
    else:
        name = FORMAT_OF.get(operand.dtype, "")
        if name == "u8" and declared.bits == 4:
            name = "e2m1"
    if name == declared.name:
        return declared
    elements = DYNAMIC_ELEMENTS.get(declared.element, (declared.element.replace("tf32", "f32"),))
    actual = FORMATS.get(name)
    if (
        actual
        and actual.element in elements
        and replace(actual, name=declared.name, element=declared.element) == declared
    ):
        return actual
    if declared.scale or declared.bits < 8:
        fix = f"pass a Quantized of {declared.name}, from cutebuild.quantize or cutebuild.Quantized"
    else:
        fix = f"convert it to {' or '.join(str(STORAGE[element]) for element in elements)}"
    if isinstance(operand, torch.Tensor):
        found = f"a tensor of {operand.dtype}"
    else:
        found = f"a {type(operand).__name__} of {name}"
    rebuild = f", or build a kernel for {name}" if name else ""
    raise TypeError(f"{label} is {found}, and this kernel was built for {declared.name}: {fix}{rebuild}")


def batch_steps(tensor: torch.Tensor, own_axes: int, batch: tuple[int, ...]) -> tuple[int, ...]:
    """The steps between matrices or vectors, 0 where the tensor is broadcast."""
    if not batch:
        return ()
    leading = list(zip(tensor.shape, tensor.stride(), strict=True))[: max(tensor.ndim - own_axes, 0)]
    steps = (0 if size == 1 else stride * tensor.itemsize for size, stride in leading)
    return (0,) * (len(batch) - len(leading)) + tuple(steps)


def matrix_view(
    spec: TensorSpec, data: torch.Tensor, extents: tuple[int, int], batch: tuple[int, ...]
) -> View:
    """`data` is the storage as [..., rows, columns]; `extents` count elements, which FP4 and FP6 pack."""
    label, inner, outer = spec.label, spec.inner, -3 - spec.inner
    length, strides, itemsize = data.shape[inner], data.stride(), data.itemsize
    if length > 1 and strides[inner] != 1:
        raise ValueError(_wrong_layout(spec, data))
    if extents[inner] % spec.granule:
        raise ValueError(
            f"{label} has {spec.axes[inner]} = {extents[inner]}, and this kernel moves "
            f"{spec.format.name} in runs of {spec.granule} elements: pad {spec.axes[inner]} with "
            f"zeros to {round_up(extents[inner], spec.granule)}"
        )
    pitch = strides[outer] * itemsize if extents[outer] > 1 else round_up(length * itemsize, spec.alignment)
    steps = batch_steps(data, 2, batch)
    for step in (pitch, *steps):
        if step % spec.alignment:
            raise ValueError(_misaligned_stride(spec, data, extents, step))
        if step >= MAX_PITCH:
            raise ValueError(f"{label} has a stride of {step} bytes, and the limit is 2**40: make a copy")
    return View(spec.alignment, pitch, steps, spec.axes[outer], "M" in spec.axes)


def part_view(
    spec: TensorSpec, part: operands.OperandTensor, tensor: torch.Tensor, batch: tuple[int, ...]
) -> View:
    """An operand's scales or metadata. Only a plain matrix of scales has pitches of its own."""
    assert part.alignment
    view = View(part.alignment, 0, batch_steps(tensor, part.axes, batch), "", "M" in spec.axes)
    if "pitch" in part.pitches:
        view.pitch, view.block_pitch = (tensor.itemsize * stride for stride in tensor.stride()[-2:])
        view.pitch_axis = spec.axes[-3 - spec.block_axis] if spec.format.block_rows == 1 else ""
    return view


def check_axes(spec: TensorSpec, operand: Quantized) -> None:
    """A quantised matrix's blocks and packing cannot be changed by strides."""
    if operand.ndim == 1:
        block_axis = packed_axis = -2 if spec.keyword == "b" else -1
    else:
        block_axis, packed_axis = operand.block_axis, operand.packed_axis
    label, axes = spec.label, spec.axes
    if operand.scales is not None and block_axis != spec.block_axis:
        along, across = axes[spec.block_axis], axes[-3 - spec.block_axis]
        raise ValueError(
            f"{label} has its scale blocks along {across}, and they must run along {along}: quantise it as "
            f"[{across}, {along}] and pass that{'' if spec.block_axis == -1 else ' with .T'}"
        )
    if spec.format.bits < 8 and packed_axis != spec.inner:
        raise ValueError(_wrong_layout(spec, operand.data))


def _wrong_layout(spec: TensorSpec, data: torch.Tensor) -> str:
    label, keyword = spec.label, f"layout_{spec.keyword}"
    copy = f"{label}.contiguous()" if spec.layout == "row" else f"{label}.mT.contiguous().mT"
    fix = f"pass a tensor laid out as {copy}"
    if data.ndim > 1 and data.stride(-3 - spec.inner) == 1:
        fix += f", or build with {keyword}={'col' if spec.layout == 'row' else 'row'!r}"
    return (
        f"{label} has strides {data.stride()}, and this kernel has {keyword}={spec.layout!r}, which needs "
        f"it contiguous along {spec.axes[spec.inner]}: {fix}"
    )


def _misaligned_stride(spec: TensorSpec, data: torch.Tensor, extents: tuple[int, int], step: int) -> str:
    bits, axis = spec.format.bits, spec.axes[spec.inner]
    multiple = spec.alignment * 8 // (bits & -bits)
    padded = round_up(extents[spec.inner], multiple)
    fix = "make a contiguous copy"
    if padded != extents[spec.inner]:
        fix = f"pad {axis} from {extents[spec.inner]} to {padded}, or pass a view of a padded buffer"
    if spec.keyword in "cd":
        fix += f", or build with a smaller align_{spec.keyword}"
    return (
        f"{spec.label} has strides {data.stride()}, one of which is {step} bytes, and this kernel needs "
        f"multiples of {spec.alignment} bytes: {fix}"
    )
