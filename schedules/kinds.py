"""The kind of MMA for a pair of formats under a schedule tag."""

from __future__ import annotations

from cutebuild import rules
from cutebuild.rules.hardware import unscaled_kind
from cutebuild.rules.tags import Tag
from cutebuild.schedules import mixed_input
from cutebuild.schedules.loads import K_MAJOR
from cutebuild.schedules.pairs import both, with_scales
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import AUTO, Request
from cutebuild.schedules.traits import sm100_equivalent, sparse_equivalent, traits
from cutebuild.schedules.type_names import CPP_LAYOUTS, cpp_pair
from cutebuild.spec.arch import Capability, Chip
from cutebuild.spec.formats import Format

_PLAIN_F8F6F4 = ("KernelScheduleF8f6f4Sm120", "KernelScheduleSparseF8f6f4Sm120")
_SCALED_WARP_MMA = Capability.WARP_MMA | Capability.BLOCK_SCALING
_UNIT_SCALES = "unit scales, reported to be faster here than the MMA without scales"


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
    elif wanted.ultra:
        return sm100_equivalent(schedule, a)
    else:
        return schedule if wanted.scaled or wanted.consumer_groups else AUTO
    repairs = [{"schedule": None, "a": a.name}, types]
    message = f"{schedule} is for {needs}, not {a.name} x {b.name}"
    report.refuse("schedule_types", message, *(repairs if request.a else reversed(repairs)))
    return AUTO


def _scaled_kind(request: Request, tag: Tag, a: Format, b: Format, report: Report) -> str:
    pairs, automatic = (cpp_pair(a), cpp_pair(b)), {"schedule": None, "a": a.name}
    majors = (
        rules.tag_to_umma_major_A(CPP_LAYOUTS[request.layout_a]),
        rules.tag_to_umma_major_B(CPP_LAYOUTS[request.layout_b]),
    )
    if Capability.WGMMA in traits(tag).needs:
        tag = AUTO
    open_tag = sparse_equivalent(AUTO) if request.sparse else AUTO
    tag = sparse_equivalent(tag) if request.sparse else tag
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
        if kind != "mxf8f6f4":
            return kind, f"packed FP4 with one {a.scale} scale for {a.block} elements, at twice FP8's rate"
        return kind, f"FP8, FP6 and FP4 in any pairing, with one ue8m0 scale for {a.block} elements"
    kind = unscaled_kind(a) or "i8"
    if kind == "f8f6f4" and unit_scales and request.acc in (None, "f32"):
        return "mxf8f6f4", f"{_UNIT_SCALES} ({_PLAIN_F8F6F4[bool(request.sparse)]} opts out)"
    if "f32" in (a.name, b.name):
        return kind, "f32 operands multiply as TF32, with 10 bits of mantissa"
    return kind, f"the MMA for {a.name} x {b.name}"
