"""The formats, layouts and alignments of A and B, and the types of the accumulator, C, the bias and D."""

from __future__ import annotations

from math import lcm
from typing import Any

from cutebuild.schedules.epilogues import PLAIN_TYPES
from cutebuild.schedules.report import Report, one_of
from cutebuild.schedules.request import Request
from cutebuild.schedules.traits import traits
from cutebuild.spec.arch import Capability, Chip, suggested_chips
from cutebuild.spec.formats import DOUBLED, DYNAMIC_ELEMENTS, FORMATS, HALVED, Format

ULTRA_TILE_K = 768
ULTRA_TILE_N = (128, 192, 256)
K_MAJOR = {"layout_a": "row", "layout_b": "col"}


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


def _transposes_tf32(request: Request, operand: Format, chip: Chip) -> bool:
    """Whether the operand could be transposed on its way into registers, which only wgmma's A can."""
    takes_wgmma = chip.has(Capability.WGMMA) and request.mma in (None, chip.mmas[0])
    return operand.bits == 32 and takes_wgmma and not (request.sparse or request.fast_fp32)


def needs_swap(request: Request, chip: Chip) -> bool:
    """Whether B's layout is one that the MMA takes only as its A."""
    b = FORMATS[names_of(request)[1]]
    return request.layout_a == request.layout_b == "row" and _transposes_tf32(request, b, chip)


def check_layouts(request: Request, a: Format, b: Format, chip: Chip, converts: bool, report: Report) -> None:
    for (key, wanted), operand in zip(K_MAJOR.items(), (a, b), strict=True):
        if (given := getattr(request, key)) == wanted:
            continue
        repairs: list[dict[str, Any]] = [{key: wanted}]
        if converts:
            reason = "weights are converted in runs along K, so both operands must be contiguous along it"
        elif operand.bits in (16, 64) or request.fast_fp32 or chip.has(Capability.TCGEN05):
            continue
        elif _transposes_tf32(request, operand, chip):
            if key == "layout_a":
                continue
            reason = f"wgmma transposes {operand.name} only as its A, so its B must be contiguous along K"
            repairs += [{"swap_ab": None}, {"layout_a": "row"}]
        else:
            who = "this MMA" if operand.bits == 32 else chip.name
            reason = f"{who} transposes only 16-bit operands, so {operand.name} must be contiguous along K"
        report.refuse("operand_layout", f"{key}={given!r}: {reason} ({wanted!r})", *repairs)


def accumulator(request: Request, kind: str, a: Format, converts: bool, report: Report) -> str:
    has_f16 = (kind == "f8f6f4" or a.element == "f16") and not (a.is_blockwise or converts or request.planar)
    legal: tuple[str, ...] = ("s32",) if kind == "i8" else ("f32", "f16") if has_f16 else ("f32",)
    if request.acc not in (None, *legal):
        message = f"acc={request.acc!r}: the tensor cores accumulate {a.name} in {one_of(legal)}"
        report.refuse("accumulator_type", message, {"acc": legal[0]})
    return request.acc if request.acc in legal else legal[0]


def _stored(name: str) -> str:
    """A format's type in memory: TF32 is a way to multiply, and is stored as f32."""
    return "f32" if name == "tf32" else name


def addend(key: str, name: str | None, report: Report) -> str | None:
    if name and _stored(name) not in (*PLAIN_TYPES, "c64"):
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
    elif d.is_weight_only:
        report.refuse(
            "d_type",
            f"d={d.name!r}: int4, int8 in groups and prepared formats are only for weights",
            {"d": "bf16"},
        )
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
