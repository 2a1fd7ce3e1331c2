"""The spellings of a number format: cutebuild's, torch's, CUTLASS's and the CuTe DSL's."""

from __future__ import annotations

import re

from cutebuild import rules
from cutebuild.rules.elements import bare
from cutebuild.schedules.catalog import Tag
from cutebuild.spec.formats import FORMATS, Format, unlisted
from cutebuild.spec.spelling import LONGEST_NAME, UnknownName

VOID = "void"

CPP_LAYOUTS = {"row": "RowMajor", "col": "ColumnMajor"}
CPP_NAMES = {
    "c64": "complex<float>",
    "f32": "float",
    "tf32": "tfloat32_t",
    "f16": "half_t",
    "bf16": "bfloat16_t",
    "s4": "int4b_t",
    "s8": "int8_t",
    "u8": "uint8_t",
    "s32": "int32_t",
    **{name: f"float_{name}_t" for name in ("e4m3", "e5m2", "e3m2", "e2m3", "e2m1", "ue8m0", "ue4m3")},
    **{f"f{bits}_dynamic": f"type_erased_dynamic_float{bits}_t" for bits in (4, 6, 8)},
}
_OTHER_NAMES = {
    "c64": "complex64 cfloat",
    "f32": "float32 fp32",
    "tf32": "tfloat32",
    "f16": "float16 fp16 half",
    "bf16": "bfloat16",
    "s8": "int8 i8",
    "u8": "uint8",
    "s32": "int32 i32 int",
    "e4m3": "float8_e4m3fn float8e4m3fn fp8_e4m3 fp8",
    "e5m2": "float8_e5m2 float8e5m2 fp8_e5m2",
    "e3m2": "float6_e3m2fn float6e3m2fn float6e3m2fnx4",
    "e2m3": "float6_e2m3fn float6e2m3fn float6e2m3fnx4",
    "e2m1": "float4_e2m1fn_x2 float4_e2m1fn float4e2m1fn float4e2m1fnx2",
    "mxfp8": "mxfp8_e4m3",
    VOID: "none",
}
_NO_DOUBLES = "double precision, for which there is no kernel: the most accurate is {!r} with fast_fp32=True"
_WITHOUT_KERNELS = {
    **dict.fromkeys(("f64", "fp64", "float64", "double"), _NO_DOUBLES.format("f32")),
    **dict.fromkeys(("c128", "complex128", "cdouble", "complex<double>"), _NO_DOUBLES.format("c64")),
    **dict.fromkeys(
        ("s16", "i16", "int16", "u16", "uint16", "u32", "uint32", "s64", "i64", "int64", "u64", "uint64"),
        "an integer type that no tensor core has: operands may be 's8' or 'u8', and their product 's32'",
    ),
}
_SPELLINGS = {
    **{name: name for name in (*FORMATS, VOID)},
    **{cpp: name for name, cpp in CPP_NAMES.items() if name in FORMATS},
    **{other: name for name, others in _OTHER_NAMES.items() for other in others.split()},
}


def cpp_pair(format: Format) -> tuple[str, str, int]:
    """A block-scaled format as the rules take it."""
    return CPP_NAMES[format.element], CPP_NAMES[str(format.scale)], format.block


_BY_PAIR = {cpp_pair(format): name for name, format in reversed(FORMATS.items()) if format.mma_scale}


def format_name(value: object, schedule: Tag | str = "KernelScheduleAuto") -> str:
    """cutebuild's name for a format. The schedule gives a `tuple<T,SF>` its block size, as in CUTLASS."""
    text = value.__name__ if isinstance(value, type) else str(value)
    if isinstance(value, type) and text == "Int4":
        return "s4"  # the DSL's bare element, where the name "int4" is a format with scales
    text = bare(text[:LONGEST_NAME]).lower().removeprefix("torch.")
    if text in _SPELLINGS:
        return _SPELLINGS[text]
    if found := unlisted(text):
        return found.name
    if text in _WITHOUT_KERNELS:
        raise ValueError(f"{text} is {_WITHOUT_KERNELS[text]}")
    if "<" not in text:
        raise UnknownName("a number format", text, _SPELLINGS)
    data, scale, block = rules.blockscaled_type(schedule, re.sub(r"\bint<", "Int<", text))
    if scale == CPP_NAMES["ue4m3"] and text.count(",") == 1:
        block = 16  # the only size that the hardware has for these scales
    if (data, scale, block) not in _BY_PAIR:
        raise ValueError(
            f"no MMA takes {data} with one {scale} scale for {block} elements: MX formats have a ue8m0 scale "
            f"for 32, and FP4 may have a ue4m3 or ue8m0 scale for 16; sparse MMAs double both"
        )
    name = _BY_PAIR[data, scale, block]
    return "mxfp4_32" if name == "mxfp4" and re.search("Sparse.*Nvf4Sm", str(schedule)) else name
