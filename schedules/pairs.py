"""Whether a chip can multiply these two formats."""

from __future__ import annotations

from typing import Any

from cutebuild.rules.hardware import unscaled_kind
from cutebuild.schedules import mixed_input
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import Request
from cutebuild.schedules.traits import traits
from cutebuild.spec.arch import Capability, Chip, suggested_chips
from cutebuild.spec.formats import DOUBLED, DYNAMIC_ELEMENTS, FORMATS, HALVED, Format

_NARROW = Capability.FP4 | Capability.BLOCK_SCALING
# For a kind of MMA: the capability, its types in words, and a format to offer in their place.
_EIGHT_BITS = {"i8": (Capability.INT8, "integers", "e4m3"), "f8f6f4": (Capability.FP8, "FP8", "bf16")}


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


def formats_of(request: Request, report: Report) -> tuple[Format, Format]:
    """The formats of A and B, with blocks as long as the MMA has them."""
    a = request.a or traits(request.schedule).format or "bf16"
    names = a, request.b or a
    a, b = ((DOUBLED if request.sparse else HALVED).get(name, name) for name in names)
    if not request.sparse and (a, b) != names:
        message = f"{' x '.join(names)}: only a sparse MMA has blocks of this doubled length"
        report.refuse("scale_formats", message, {"sparse": True}, {"a": a, "b": b})
    return FORMATS[a], FORMATS[b]


def check_pair(a: Format, b: Format, chip: Chip, report: Report) -> bool:
    """Whether one MMA can multiply them, scale formats aside."""
    repairs = [{"b": a.name}, both(b.name), both("bf16")]
    if "s4" in (a.element, b.element):
        reason = "int4 is only for weights, against bf16, f16 or e4m3"
        repairs.insert(0, {"a": "bf16", "b": b.name} if b.element == "s4" else {"b": "bf16"})
    elif unscaled_kind(a) is None or unscaled_kind(b) is None:
        reason = "tensor cores multiply no 32-bit integers"
    elif any(x.is_blockwise and x.block != 128 for x in (a, b)):
        reason = "f32 scales for fewer than 128 elements are only for an output"
        repairs.insert(0, {"a": "fp8_1x128", "b": "fp8_128x128"})
    elif a.is_blockwise != b.is_blockwise:
        reason = "f32 scales are applied to each block's sum, so both operands need them"
        repairs.insert(0, {"b": "fp8_128x128"} if a.is_blockwise else {"a": "fp8_1x128", "b": b.name})
    elif bool(a.scale) != bool(b.scale):
        reason = "a block-scaled MMA needs scales on both operands"
        repairs.insert(0, {"b": with_scales(b)} if a.scale else {"a": with_scales(a), "b": b.name})
    elif unscaled_kind(a) != unscaled_kind(b) or (a.bits == 16 and a != b):
        reason = (
            "one MMA takes two f16, two bf16, two tf32, two 8-bit integers, or any two of FP8, FP6 and FP4"
        )
    elif a.is_dynamic != b.is_dynamic:
        reason = "if one operand's type is set at run time, the other's must be too"
        repairs.insert(0, {"a": fixed_type(a), "b": fixed_type(b)})
    else:
        return True
    if mixed_input.is_pair(a, b, chip):
        reason += "; only a dense weight is converted, under an automatic or a MixedInput schedule"
        repairs.insert(0, {"schedule": None})
    report.refuse("operand_types", f"{a.name} x {b.name}: {reason}", *repairs)
    return False


def check_chip(a: Format, b: Format, chip: Chip, report: Report) -> None:
    """Whether the chip's tensor cores have the two types."""
    pair, kind = f"{a.name} x {b.name}", unscaled_kind(a)
    if (a.mma_scale or b.mma_scale or min(a.bits, b.bits) < 8) and not chip.has(_NARROW):
        message = f"{pair}: {chip.name}'s tensor cores have neither block scaling nor FP4 and FP6"
        report.refuse("types_arch", message, *({"arch": x} for x in suggested_chips(_NARROW)), both("e4m3"))
    elif (a.is_dynamic or b.is_dynamic) and not chip.has(Capability.TCGEN05):
        message = f"{pair}: only tcgen05 takes its types at run time, and {chip.name} has none"
        fixed = {"a": fixed_type(a), "b": fixed_type(b)}
        report.refuse("types_arch", message, fixed, {"arch": suggested_chips(Capability.TCGEN05)[0]})
    elif kind in _EIGHT_BITS and not chip.has(_EIGHT_BITS[kind][0]):
        needs, types, other = _EIGHT_BITS[kind]
        message = f"{pair}: {chip.name} has no {chip.mmas[0]} MMA for {types}"
        report.refuse("types_arch", message, {"arch": suggested_chips(needs)[0]}, both(other))
