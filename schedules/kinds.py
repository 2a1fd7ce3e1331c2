"""Whether a chip can multiply a pair of formats under a schedule tag, and with which kind of MMA."""

from __future__ import annotations

from cutebuild import rules
from cutebuild.rules.hardware import unscaled_kind
from cutebuild.schedules import mixed_input
from cutebuild.schedules.catalog import TAGS, Tag
from cutebuild.schedules.operands import K_MAJOR, both, fixed_type, with_scales
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import AUTO, Request
from cutebuild.schedules.traits import traits
from cutebuild.schedules.type_names import CPP_LAYOUTS, cpp_pair
from cutebuild.spec.arch import Capability, Chip, suggested_chips
from cutebuild.spec.formats import Format

_NARROW = Capability.FP4 | Capability.BLOCK_SCALING
# For a kind of MMA: the capability, its types in words, and a format to offer in their place.
_EIGHT_BITS = {"i8": (Capability.INT8, "integers", "e4m3"), "f8f6f4": (Capability.FP8, "FP8", "bf16")}
_PLAIN_F8F6F4 = ("KernelScheduleF8f6f4Sm120", "KernelScheduleSparseF8f6f4Sm120")
_SCALED_WARP_MMA = Capability.WARP_MMA | Capability.BLOCK_SCALING
_UNIT_SCALES = "unit scales, reported to be faster here than the MMA without scales"


def check_pair(a: Format, b: Format, chip: Chip, report: Report) -> bool:
    """Whether one MMA can multiply them, scale formats aside."""
    repairs = [{"b": a.name}, both(b.name), both("bf16")]
    if a.is_weight_only or b.is_weight_only:
        weight = b if b.is_weight_only else a
        reason = "int4 is only for weights, against bf16, f16 or e4m3"
        if weight.element == "s8":
            reason = "int8 in groups is only for weights, against bf16 or f16"
        elif weight.is_prepared:
            reason = "a prepared operand is a weight against bf16, f16 or e4m3, and its unprepared() is not"
        repairs.insert(0, {"a": "bf16", "b": b.name} if weight is b else {"b": "bf16"})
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
    elif unscaled_kind(a) != unscaled_kind(b) or ((a.bits == 16 or 64 in (a.bits, b.bits)) and a != b):
        reason = "a product takes two f16, bf16, tf32, c64 or 8-bit integers, or any two of FP8, FP6 and FP4"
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


def _check_schedule(request: Request, a: Format, b: Format, report: Report) -> Tag:
    """The tag by which to judge the operands further: the automatic one, if the request's does not fit."""
    schedule, wanted = request.schedule, traits(request.schedule)
    is_f8f6f4 = unscaled_kind(a) == "f8f6f4"
    if wanted.mixed:
        needs, types = mixed_input.PAIRS, {"a": "bf16", "b": "int4"}
    elif wanted.blockwise and not a.is_blockwise:
        needs, types = "FP8 with f32 block scales", {"a": "fp8_1x128", "b": "fp8_128x128"}
    elif wanted.scaled and not a.mma_scale:
        needs = "operands with ue8m0 or ue4m3 block scales"
        types = both(wanted.format) if wanted.format else {"a": with_scales(a), "b": with_scales(b)}
    elif wanted.scaled is False and a.scale:
        needs, types = "operands without block scales", {"a": a.element, "b": b.element}
    elif wanted.ultra and max(a.bits, b.bits) > 4:
        needs, types = "FP4 operands", both(wanted.format or "nvfp4")
    elif (wanted.fast_accum or schedule.__name__ in _PLAIN_F8F6F4) and not is_f8f6f4:
        needs, types = "FP8 operands" if wanted.fast_accum else "FP8, FP6 or FP4 operands", both("e4m3")
    elif wanted.ultra:  # CUTLASS's type checks know no SM103 tag, so they get SM100's for the same operands
        block = rules.find_vector_size(schedule) if schedule.final else a.block
        return TAGS[f"KernelTmaWarpSpecialized1Sm{'Nvf4' if block == 16 else 'Mxf4'}Sm100"]
    else:
        return schedule if wanted.scaled or wanted.consumer_groups else AUTO
    repairs = [{"schedule": None, "a": a.name}, types]
    message = f"{schedule} is for {needs}, not {a.name} x {b.name}"
    report.refuse("schedule_types", message, *(repairs if request.a else reversed(repairs)))
    return AUTO


def _sparse_equivalent(tag: Tag) -> Tag:
    """The tag that CUTLASS's type checks need to see, to take a request for sparse."""
    if traits(tag).sparse and traits(tag).scaled and tag.final:
        return tag
    leaf = next((leaf for leaf in ("Mxf8f6f4", "Mxf4", "Nvf4") if leaf in tag.__name__), None)
    if leaf and (tag.final or leaf == "Mxf8f6f4"):
        return TAGS[f"KernelSparseTmaWarpSpecialized1Sm{leaf}Sm100"]
    return TAGS["KernelScheduleBlockScaledSparseGemmSm100"]


def _scaled_kind(request: Request, tag: Tag, a: Format, b: Format, report: Report) -> str:
    pairs, automatic = (cpp_pair(a), cpp_pair(b)), {"schedule": None, "a": a.name}
    majors = (
        rules.tag_to_umma_major_A(CPP_LAYOUTS[request.layout_a]),
        rules.tag_to_umma_major_B(CPP_LAYOUTS[request.layout_b]),
    )
    if Capability.WGMMA in traits(tag).needs:
        tag = AUTO
    open_tag = _sparse_equivalent(AUTO) if request.sparse else AUTO
    tag = _sparse_equivalent(tag) if request.sparse else tag
    try:
        rules.check_input_datatypes(tag, *pairs, "K", "K")
    except rules.StaticAssertError as error:
        message = f"{a.name} x {b.name}: {error.message.replace(str(tag), str(request.schedule))}"
        if error.check.endswith("differ"):
            report.refuse("scale_formats", message, {"b": a.name}, both(b.name))
        else:
            fitting = both(traits(tag).format or with_scales(a))
            report.refuse("schedule_types", message, automatic, fitting)
        tag, pairs = open_tag, (pairs[0], pairs[0]) if error.check.endswith("differ") else pairs
    try:
        rules.check_input_datatypes(tag, *pairs, *majors)
        instruction = rules.select_instr(*pairs, "float", *majors, tag)
    except rules.StaticAssertError as error:
        report.refuse("operand_layout", f"{a.name} x {b.name}: {error}", K_MAJOR, automatic)
        instruction = rules.BlockScaledInstr.MXF4_NVF4
    if instruction is rules.BlockScaledInstr.MXF4F6F8:
        return "mxf8f6f4"
    return "mxf4nvf4" if a.block == (32 if request.sparse else 16) else "mxf4"


def choose_kind(request: Request, a: Format, b: Format, chip: Chip, report: Report) -> tuple[str, str]:
    """The kind of MMA, and why."""
    tag = _check_schedule(request, a, b, report)
    unit_scales = chip.has(_SCALED_WARP_MMA) and request.schedule.__name__ not in _PLAIN_F8F6F4
    if a.is_blockwise:
        scaling = f"each {a.block} of K is summed apart, and then scaled in f32"
        if unit_scales:
            return "mxf8f6f4", f"{_UNIT_SCALES}; {scaling}"
        return "f8f6f4", f"plain FP8; {scaling}"
    if a.mma_scale:
        kind = _scaled_kind(request, tag, a, b, report)
        if kind != "mxf8f6f4" and request.sparse and not chip.has(Capability.SPARSE_FP4):
            message = f"sparse {a.name}: the chips of {chip.name} have no sparse MMA for packed FP4 in common"
            report.refuse("types_arch", message, {"arch": chip.name.removesuffix("f")})
        if kind != "mxf8f6f4":
            return kind, f"packed FP4 with one {a.scale} scale for {a.block} elements, at twice FP8's rate"
        return kind, f"FP8, FP6 and FP4 in any pairing, with one ue8m0 scale for {a.block} elements"
    kind = unscaled_kind(a) or "i8"
    if kind == "f8f6f4" and unit_scales and request.acc in (None, "f32"):
        return "mxf8f6f4", f"{_UNIT_SCALES} ({_PLAIN_F8F6F4[bool(request.sparse)]} opts out)"
    if {"f32", "c64"} & {a.name, b.name}:
        return kind, "f32 values multiply as TF32, with 10 bits of mantissa (fast_fp32=True keeps all 23)"
    return kind, f"the MMA for {a.name} x {b.name}"
