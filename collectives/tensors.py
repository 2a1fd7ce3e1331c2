"""The kernel's addresses as CuTe tensors, for parts and kernels that are written in CuTe's terms."""

from __future__ import annotations

from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from cutebuild.spec import geometry
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import aux_tensors
from cutebuild.spec.memory import Region
from cutebuild.spec.parts.base import Vector
from cutebuild.spec.plan import Plan

ELEMENTS: dict[str, Any] = {
    "f32": cutlass.Float32,
    "tf32": cutlass.Float32,
    "f16": cutlass.Float16,
    "bf16": cutlass.BFloat16,
    "e4m3": cutlass.Float8E4M3FN,
    "e5m2": cutlass.Float8E5M2,
    "s8": cutlass.Int8,
    "u8": cutlass.Uint8,
    "s32": cutlass.Int32,
}
_PACKED = {
    "e2m1": cutlass.Float4E2M1FN,
    "e2m3": cutlass.Float6E2M3FN,
    "e3m2": cutlass.Float6E3M2FN,
    "s4": cutlass.Int4,
}


def _element(plan: Plan, operand: str) -> Any:
    if (element := FORMATS[getattr(plan, operand)].element) not in ELEMENTS:
        raise ValueError(f"{operand} is {element}, which is packed or set at run time: address its bytes")
    return ELEMENTS[element]


def of_buffer(address: Int32, region: Region, dtype: Any) -> cute.Tensor:
    length = 8 * region.bytes // dtype.width
    shape = (length, region.copies) if region.copies > 1 else length
    return cute.make_tensor(cute.make_ptr(dtype, address, cutlass.AddressSpace.smem), cute.make_layout(shape))


def of_stages(address: Int32, plan: Plan, operand: str) -> cute.Tensor:
    """See `geometry.OperandTile`."""
    tile, dtype = geometry.operand_tile(plan, operand), _element(plan, operand)
    line, panel, stage = (
        8 * size // tile.bits for size in (tile.swizzle_bytes, tile.panel_bytes, tile.bytes)
    )
    across, along = (tile.lines, line), ((line, tile.panels), (1, panel))
    modes = (across, along) if tile.k_major else (along, across)
    shape, stride = zip(*modes, (plan.stages, stage), strict=True)
    bits = (2, 5, 2) if tile.wide_atoms else (tile.swizzle_bytes.bit_length() - 5, 4, 3)
    swizzle = cute.make_swizzle(*bits)
    pointer = cute.make_ptr(dtype, address, cutlass.AddressSpace.smem, assumed_align=128)
    return cute.make_tensor(cute.recast_ptr(pointer, swizzle), cute.make_layout(shape, stride=stride))


def of_operand(args: dict[str, Any], plan: Plan, name: str) -> cute.Tensor:
    dtype, k_major = _element(plan, name), geometry.operand_tile(plan, name).k_major
    pitch, batch_pitch = (args[f"{name}_{each}"] // (dtype.width // 8) for each in ("pitch", "batch_pitch"))
    shape = args["m" if name == "a" else "n"], args["k"], args["batches"]
    layout = cute.make_layout(shape, stride=(pitch, 1, batch_pitch) if k_major else (1, pitch, batch_pitch))
    alignment = geometry.alignment_bytes(plan, name)
    return cute.make_tensor(
        cute.make_ptr(dtype, args[name], cutlass.AddressSpace.gmem, assumed_align=alignment), layout
    )


def of_vector(args: dict[str, Any], vector: Vector) -> cute.Tensor:
    pointer = cute.make_ptr(ELEMENTS[vector.dtype], args[vector.name], cutlass.AddressSpace.gmem)
    return cute.make_tensor(pointer, cute.make_layout(args[f"{vector.name}_length"]))


def as_arguments(plan: Plan, name: str, tensor: cute.Tensor) -> dict[str, Any]:
    """The other way: a caller's tensor as the launch arguments of that name. A last mode may be its batch."""
    aux, size = aux_tensors(plan).get(name), tensor.element_type.width
    is_matrix = name in ("a", "b", "d") or (aux and aux.axes == "mn") or _has_f32_scales(plan, name)
    rank = 2 if is_matrix else 1
    if cute.depth(tensor) > 1 or cute.rank(tensor) not in (rank, rank + 1):
        raise ValueError(f"{name} is {tensor.layout}: it must have {rank} flat modes, and perhaps a batch")
    strides = [Int64(x) * size // 8 for x in cute.flatten_to_tuple(tensor.stride)]
    pitches = {f"{name}_pitch": strides[0], f"{name}_batch_pitch": (*strides, 0)[rank]}
    found = {name: tensor.iterator.toint(), **pitches}
    if name in ("a", "b", "d") or aux:
        _check_type(name, tensor, aux.dtype if aux else FORMATS[getattr(plan, name)].element)
    if _has_f32_scales(plan, name):
        found[f"{name}_block_pitch"] = strides[1]
    elif is_matrix:
        layout = aux.layout if aux else getattr(plan, f"layout_{name}")
        inner = int((layout == "row") != (name == "b"))  # a request's B is [K, N]
        if not (isinstance(step := tensor.stride[inner], int) and step == 1):
            raise ValueError(
                f"{name} is {tensor.layout}, and its layout is {layout!r}: mode {inner} needs a static "
                "stride of 1"
            )
        found[f"{name}_pitch"] = strides[1 - inner]
        if name in ("a", "b") or (name == "d" and plan.is_staged):
            _check_alignment(name, tensor, inner, geometry.alignment_bytes(plan, name))
    return found | {f"{name}_length": cute.size(tensor)}


def _has_f32_scales(plan: Plan, name: str) -> bool:
    return name in ("a_scales", "b_scales", "d_scales") and FORMATS[getattr(plan, name[0])].is_blockwise


def _check_type(name: str, tensor: cute.Tensor, element: str) -> None:
    wanted = ELEMENTS.get(element) or _PACKED.get(element)
    if tensor.element_type is not wanted:
        raise TypeError(
            f"{name} is a tensor of {tensor.element_type}, and the request has {element}: pass {wanted}"
        )


def _check_alignment(name: str, tensor: cute.Tensor, inner: int, unit: int) -> None:
    """As far as the types tell. A run-time stride is the caller's promise."""
    strides = cute.flatten_to_tuple(tensor.stride)
    steps = [x for mode, x in enumerate(strides) if mode != inner and isinstance(x, int)]
    if tensor.iterator.alignment < unit or any(x * tensor.element_type.width % (8 * unit) for x in steps):
        raise ValueError(
            f"{name} is {tensor.layout}, aligned to {tensor.iterator.alignment} bytes, and the request needs "
            f"its address and strides in multiples of {unit}: make it with assumed_align={unit}"
        )
