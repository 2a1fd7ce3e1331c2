"""The formats, layouts and alignments of A and B, and the types of the accumulator, C, the bias and D."""

from __future__ import annotations

from math import lcm
from typing import Any

from cutebuild import rules
from cutebuild.schedules.epilogues import PLAIN_TYPES
from cutebuild.schedules.report import Report, one_of
from cutebuild.schedules.request import Request
from cutebuild.schedules.traits import traits
from cutebuild.schedules.type_names import CPP_LAYOUTS, CPP_NAMES
from cutebuild.spec.arch import Capability, Chip, suggested_chips
from cutebuild.spec.formats import DOUBLED, DYNAMIC_ELEMENTS, FORMATS, HALVED, Format
from cutebuild.spec.geometry import round_up

ULTRA_TILE_K = 768
ULTRA_TILE_N = (128, 192, 256)
K_MAJOR = {"layout_a": "row", "layout_b": "col"}
_NIBBLES = (CPP_NAMES["e2m1"], CPP_NAMES["s4"])


def both(name: str) -> dict[str, Any]:
    return {"a": name, "b": name}


def with_scales(operand: Format) -> str:
    scaled = (f for f in FORMATS.values() if f.element == operand.element and f.block == 32)
    return next((format.name for format in scaled), "mxfp8")


def fixed_type(operand: Format) -> str:
    """The format with its run-time element type settled."""
    element = DYNAMIC_ELEMENTS.get(operand.element, (operand.element,))[0]
    wanted = (element, operand.scale, operand.block)
    return next(f.name for f in FORMATS.values() if (f.element, f.scale, f.block) == wanted)


def names_of(request: Request) -> tuple[str, str]:
    a = request.a or traits(request.schedule).format or "bf16"
    return a, request.b or a


def formats_of(request: Request, report: Report) -> tuple[Format, Format]:
    """The formats of A and B, with blocks as long as the MMA has them."""
    names = names_of(request)
    a, b = ((DOUBLED if request.sparse else HALVED).get(name, name) for name in names)
    if not request.sparse and (a, b) != names:
        message = f"{' x '.join(names)}: only a sparse MMA has blocks of this doubled length"
        report.refuse("scale_formats", message, {"sparse": True}, {"a": a, "b": b})
    return FORMATS[a], FORMATS[b]


def elements_in(bits: int, name: str) -> int:
    """The fewest elements that fill a whole number of units of `bits`."""
    return lcm(bits, FORMATS[name].bits) // FORMATS[name].bits


def check_layouts(request: Request, a: Format, b: Format, chip: Chip, converts: bool, report: Report) -> None:
    for (key, wanted), operand in zip(K_MAJOR.items(), (a, b), strict=True):
        if (given := getattr(request, key)) == wanted:
            continue
        if converts:
            reason = "weights are converted in runs along K, so both operands must be contiguous along it"
        elif operand.bits != 16 and not chip.has(Capability.TCGEN05):
            reason = (
                f"{chip.name} transposes only 16-bit operands, so {operand.name} must be contiguous along K"
            )
        else:
            continue
        report.refuse("operand_layout", f"{key}={given!r}: {reason} ({wanted!r})", {key: wanted})


def _is_aligned(element: str, given: int, kind: str, layout: str | None) -> bool:
    """Whether TMA can load the operand. `layout` is that of a sparse A, and None for a dense operand."""
    # By the instruction's own tag: under an automatic one the C++ passes what TMA cannot unpack.
    instruction = "Mxf8f6f4" if kind == "mxf8f6f4" else "MxNvf4"
    family = f"KernelSchedule{'Sparse' if layout else ''}{instruction}Sm100"
    if layout:
        scaled, plain = rules.sm1xx_blockscaled_sparse_gemm_is_aligned, rules.sm1xx_sparse_gemm_is_aligned
        check = scaled if kind.startswith("mx") else plain
        return check(element, given, CPP_LAYOUTS[layout], element, given, family)
    if kind.startswith("mx") or (kind == "f16" and element in _NIBBLES):  # packed until they are converted
        return rules.sm1xx_blockscaled_gemm_is_aligned(element, given, element, given, family)
    return rules.sm1xx_gemm_is_aligned(element, given, element, given)


def alignment(request: Request, key: str, operand: Format, kind: str, report: Report) -> int:
    element, unpacks = CPP_NAMES[operand.element], kind.endswith("f8f6f4")
    sparse_layout = request.layout_a if request.sparse and key == "align_a" else None
    least = elements_in(rules.get_input_alignment_bits(element, unpacks), operand.name)
    least *= 2 if sparse_layout == "row" else 1
    given = getattr(request, key) or least
    if not _is_aligned(element, given, kind, sparse_layout):
        reason = "needs addresses and pitches that are multiples of 16 bytes"
        if unpacks and operand.bits < 8:
            reason = f"converts {operand.bits}-bit elements for the {kind} MMA only in runs of 128"
        message = f"{key}={given}: TMA {reason}, so {operand.name} needs a multiple of {least} elements"
        if sparse_layout == "row":
            message += ", half of which are stored"
        report.refuse(key, message, {key: round_up(given, least)})
    return given


def accumulator(request: Request, kind: str, a: Format, converts: bool, report: Report) -> str:
    has_f16 = (kind == "f8f6f4" or a.element == "f16") and not (a.is_blockwise or converts)
    legal: tuple[str, ...] = ("s32",) if kind == "i8" else ("f32", "f16") if has_f16 else ("f32",)
    if request.acc not in (None, *legal):
        message = f"acc={request.acc!r}: the tensor cores accumulate {a.name} in {one_of(legal)}"
        report.refuse("accumulator_type", message, {"acc": legal[0]})
    return request.acc if request.acc in legal else legal[0]


def _stored(name: str) -> str:
    """A format's type in memory: TF32 is a way to multiply, and is stored as f32."""
    return "f32" if name == "tf32" else name


def addend(key: str, name: str | None, report: Report) -> str | None:
    if name and _stored(name) not in PLAIN_TYPES:
        report.refuse(
            f"{key}_type", f"{key}={name!r}: the epilogue reads {one_of(PLAIN_TYPES)}", {key: "bf16"}
        )
        return "bf16"
    return name and _stored(name)


def output(request: Request, a: Format, chip: Chip, report: Report) -> str:
    d = FORMATS[_stored(request.d or ("s32" if a.is_integer else a.name if a.bits >= 16 else "bf16"))]
    if d.is_dynamic:
        message = (
            f"d={d.name!r}: the epilogue's conversion is compiled in, so D's type cannot be set at run time"
        )
        report.refuse("d_type", message, {"d": fixed_type(d)})
    elif d.element == "s4":
        report.refuse("d_type", f"d={d.name!r}: int4 is only for weights", {"d": "bf16"})
        return "bf16"
    elif d.block_rows > 1:
        message = f"d={d.name!r}: a block of {d.block_rows} rows spans several warps, which never meet"
        report.refuse("d_type", message, {"d": "fp8_1x128"})
    elif (d.mma_scale or d.bits < 8) and not chip.has(Capability.FP4):
        message = f"d={d.name!r}: {chip.name} has no conversions to FP4, FP6 or block scales"
        report.refuse(
            "d_type", message, {"d": "e4m3"}, {"d": "bf16"}, {"arch": suggested_chips(Capability.FP4)[0]}
        )
    return d.name
