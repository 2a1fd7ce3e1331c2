"""Block-scaled operands: their scale vectors, their legal pairings and their instruction.

Where CUTLASS releases differ, these functions answer as 4.7 does.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from enum import StrEnum
from typing import NamedTuple

from cutebuild.rules.asserts import StaticAssertError
from cutebuild.rules.elements import F8F6F4_TYPES, RUNTIME_TYPES, as_element, bare, sizeof_bits
from cutebuild.rules.layouts import Major
from cutebuild.rules.tags import Tag, TagLike, as_tag
from cutebuild.rules.trail import recorded

UE8M0, UE4M3 = "float_ue8m0_t", "float_ue4m3_t"

Pair = str | tuple[str, str] | tuple[str, str, int]
"""`"nv_float4_t<float_e2m1_t>"`, `"tuple<T,SF>"`, `"tuple<T,SF,Int<16>>"`, or a Python tuple."""


class BlockScaledInstr(StrEnum):
    MXF4_NVF4 = "MXF4_NVF4"
    MXF4F6F8 = "MXF4F6F8"


class BlockScaledType(NamedTuple):
    data_type: str
    sf_type: str
    SfVectorSize: int


def _instruction_families(instruction: str) -> tuple[str, ...]:
    forms = (("", 100), ("PtrArray", 100), ("Sparse", 100), ("", 120), ("Sparse", 120))
    return tuple(f"KernelSchedule{form}{instruction}Sm{chip}" for form, chip in forms)


_MXF8F6F4 = _instruction_families("Mxf8f6f4")
_MXNVF4 = _instruction_families("MxNvf4")
_DENSE = ("KernelScheduleBlockScaledGemmSm100", "KernelScheduleBlockScaledGemmSm120")
_SPARSE = ("KernelScheduleBlockScaledSparseGemmSm100", "KernelScheduleBlockScaledSparseGemmSm120")
_GROUPS = ("KernelTmaWarpSpecializedPingpong", "KernelTmaWarpSpecializedCooperative")
_ARRAY_GROUPS = ("KernelPtrArrayTmaWarpSpecializedPingpong", "KernelPtrArrayTmaWarpSpecializedCooperative")
_AUTO = "KernelScheduleAuto"
_LEAVE_INSTRUCTION_OPEN = frozenset(
    (_AUTO, *_DENSE, *_SPARSE, *_GROUPS, *_ARRAY_GROUPS, "KernelSchedulePtrArrayBlockScaledGemmSm100")
) | {
    f"Kernel{feed}WarpSpecialized{ctas}SmBlockScaledSm100"
    for feed in ("Tma", "PtrArrayTma", "SparseTma", "MixedTmaCpAsync")
    for ctas in (1, 2)
}
_WRAPPER = re.compile(r"(nv_float4_t|mx_float[468]_t)<(\w+)>")
_TUPLE = re.compile(r"tuple<(\w+),(\w+)(?:,(?:(?:Int|C)<(\d{1,9})>|_(\d{1,9})))?>")


@recorded
def find_vector_size(schedule: TagLike) -> int:
    """The elements along K that share a scale under this tag: 32 unless the tag names another size."""
    tag = as_tag(schedule)
    name = tag.__name__
    if not tag.final:
        return 32
    if "Sm103" in name:
        return 16 if "Vs16" in name else 32
    if not tag.derives_from(*_MXNVF4, *_MXF8F6F4):
        return 32
    return (16 if "Nvf4" in name else 32) * (2 if tag.derives_from(*_SPARSE) else 1)


@recorded
def blockscaled_type(schedule: TagLike, pair: Pair) -> BlockScaledType:
    """Split an operand type into its data type, its scale type and its scale vector size."""
    tag = as_tag(schedule)
    if not isinstance(pair, str):
        data, scale, *size = pair
        vector = int(size[0]) if size else find_vector_size(tag)
        return BlockScaledType(as_element(data), as_element(scale), vector)
    if found := _WRAPPER.fullmatch(bare(pair)):
        scale, vector = (UE4M3, 16) if found[1] == "nv_float4_t" else (UE8M0, 32)
        return BlockScaledType(as_element(found[2]), scale, vector * (2 if tag.derives_from(*_SPARSE) else 1))
    if found := _TUPLE.fullmatch(bare(pair)):
        vector = int(found[3] or found[4] or find_vector_size(tag))
        return BlockScaledType(as_element(found[1]), as_element(found[2]), vector)
    raise StaticAssertError(
        "pair", f"{pair} is not a block-scaled type such as nv_float4_t<T>, mx_float8_t<T> or tuple<T,SF>"
    )


def _require_mxf8f6f4_vector(check: str, tag: Tag, size: int, names_dense: bool) -> None:
    """MXF8F6F4 has one scale for 32 elements of K, which stand for 64 of a sparse operand."""
    dense = names_dense or tag.derives_from(_AUTO, *_DENSE)
    if not ((size == 32 and dense) or (size == 64 and tag.derives_from(*_SPARSE))):
        raise StaticAssertError(
            check,
            f"the MXF8F6F4 instruction needs a block-scaled schedule and one scale for 32 elements (64 if "
            f"sparse); got {tag} and one for {size}",
        )


def _require_k_major(check: str, major_a: Major | str, major_b: Major | str) -> None:
    if (Major(major_a), Major(major_b)) != (Major.K, Major.K):
        raise StaticAssertError(
            check,
            f"the packed FP4 instruction cannot transpose, so A must be row-major and B column-major; "
            f"got A {major_a}-major and B {major_b}-major",
        )


def _require_ue8m0(check: str, operand: BlockScaledType) -> None:
    if operand.sf_type != UE8M0:
        raise StaticAssertError(
            check, f"the MXF8F6F4 instruction takes {UE8M0} scales, not {operand.sf_type}"
        )


def _require_float_pair(check: str, a: BlockScaledType, b: BlockScaledType) -> None:
    types = {a.data_type, b.data_type}
    if not (types <= RUNTIME_TYPES or types <= F8F6F4_TYPES):
        raise StaticAssertError(
            check,
            f"block-scaled A and B must be FP4, FP6 or FP8, both fixed or both chosen at run time; "
            f"got {a.data_type} and {b.data_type}",
        )


def _require_tags_vector(check: str, tag: Tag, operand: BlockScaledType) -> None:
    if find_vector_size(tag) != operand.SfVectorSize:
        raise StaticAssertError(
            check, f"{tag} has one scale for {find_vector_size(tag)} elements, not for {operand.SfVectorSize}"
        )


def _check_scales(tag: Tag, a: BlockScaledType, b: BlockScaledType) -> None:
    if a.sf_type != b.sf_type:
        raise StaticAssertError(
            "sf_types_differ", f"one MMA has one scale type, but A's is {a.sf_type} and B's is {b.sf_type}"
        )
    if a.SfVectorSize != b.SfVectorSize:
        raise StaticAssertError(
            "sf_sizes_differ",
            f"one MMA has one scale vector size, but A's is {a.SfVectorSize} and B's is {b.SfVectorSize}",
        )
    if a.SfVectorSize == 0 and tag.__name__ in _LEAVE_INSTRUCTION_OPEN:
        raise StaticAssertError(
            "sf_size_zero", f"{tag} takes the scale vector size from the types, which give 0"
        )
    if a.sf_type not in (UE8M0, UE4M3):
        raise StaticAssertError("sf_type", f"scales must be {UE8M0} or {UE4M3}, not {a.sf_type}")


def _check_mixed(tag: Tag, a: BlockScaledType, b: BlockScaledType) -> None:
    _require_ue8m0("mixed_sf_type", a)
    _require_float_pair("mixed_ab_types", a, b)
    _require_mxf8f6f4_vector("mixed_sf_size", tag, a.SfVectorSize, tag.__name__ in _GROUPS + _ARRAY_GROUPS)
    if not (tag.derives_from(*_MXF8F6F4) or tag.__name__ in _LEAVE_INSTRUCTION_OPEN):
        raise StaticAssertError(
            "mixed_schedule",
            f"{a.data_type} x {b.data_type} needs the MXF8F6F4 instruction, which {tag} does not issue",
        )


def _check_fp4(
    tag: Tag, a: BlockScaledType, b: BlockScaledType, majors: tuple[Major | str, Major | str]
) -> None:
    _require_float_pair("f4_ab_types", a, b)
    if tag.derives_from(*_MXF8F6F4):
        _require_ue8m0("f4_mxf8f6f4_sf_type", a)
        _require_tags_vector("f4_mxf8f6f4_sf_size", tag, a)
    elif tag.derives_from(*_MXNVF4):
        _require_k_major("f4_mxnvf4_major", *majors)
        _require_tags_vector("f4_mxnvf4_sf_size", tag, a)
    elif tag.__name__ not in _LEAVE_INSTRUCTION_OPEN:
        raise StaticAssertError("f4_schedule", f"{tag} is not a schedule for block-scaled FP4")
    elif a.SfVectorSize == 16 or a.sf_type == UE4M3:
        _require_k_major("f4_auto_major", *majors)


@recorded
def check_input_datatypes(
    schedule: TagLike, a: Pair, b: Pair, major_a: Major | str, major_b: Major | str
) -> bool:
    """Whether these are operands of a block-scaled MMA: False for data wider than 8 bits.

    Raises `StaticAssertError` for narrow operands that the schedule cannot multiply.
    """
    tag = as_tag(schedule)
    type_a, type_b = blockscaled_type(tag, a), blockscaled_type(tag, b)
    _check_scales(tag, type_a, type_b)
    widest = max(sizeof_bits(type_a.data_type), sizeof_bits(type_b.data_type))
    if widest == 4:
        _check_fp4(tag, type_a, type_b, (major_a, major_b))
    elif widest <= 8:
        _check_mixed(tag, type_a, type_b)
    return widest <= 8


@recorded
def select_instr(
    a: Pair, b: Pair, acc: str, major_a: Major | str, major_b: Major | str, schedule: TagLike
) -> BlockScaledInstr | None:
    """The instruction that the tag names, else the one that the operands call for; None if there is none."""
    tag = as_tag(schedule)
    as_element(acc)
    type_a, type_b = blockscaled_type(tag, a), blockscaled_type(tag, b)
    if tag.derives_from(*_MXF8F6F4):
        return BlockScaledInstr.MXF4F6F8
    if tag.derives_from(*_MXNVF4):
        return BlockScaledInstr.MXF4_NVF4
    narrowest, widest = sorted((sizeof_bits(type_a.data_type), sizeof_bits(type_b.data_type)))
    size = max(type_a.SfVectorSize, type_b.SfVectorSize)
    if widest > 8:
        return None
    if narrowest > 4:
        _require_mxf8f6f4_vector("f8f6_sf_size", tag, size, tag.derives_from(*_GROUPS, *_ARRAY_GROUPS))
    elif widest == 4:
        if (Major(major_a), Major(major_b)) == (Major.K, Major.K):
            return BlockScaledInstr.MXF4_NVF4
        _require_mxf8f6f4_vector("f4_non_tn_sf_size", tag, size, tag.derives_from(*_GROUPS))
        _require_ue8m0("f4_non_tn_types", type_a)
        _require_float_pair("f4_non_tn_types", type_a, type_b)
    return BlockScaledInstr.MXF4F6F8


@recorded
def is_2sm(tile: Sequence[int], cluster: Sequence[int | str | None], schedule: TagLike) -> bool:
    """Whether a pair of CTAs shares each MMA. A cluster extent of None or `"dynamic"` is set at run time."""
    tag = as_tag(schedule)
    if tag.derives_from("KernelSchedule1Sm", "KernelSchedule2Sm"):
        return tag.derives_from("KernelSchedule2Sm")
    extents = [extent for extent in cluster if isinstance(extent, int)]
    if len(extents) < len(cluster):
        if tile[0] == 256:
            raise StaticAssertError(
                "dynamic_cluster_m256",
                "tile M = 256 needs a CTA pair; with a run-time cluster, name a 2Sm schedule",
            )
        return False
    if extents[0] % 2:
        return False
    if tile[0] not in (128, 256):
        raise StaticAssertError(
            "tile_m",
            f"with an even cluster M, an automatic schedule needs tile M of 128 or 256, not {tile[0]}",
        )
    return tile[0] == 256
