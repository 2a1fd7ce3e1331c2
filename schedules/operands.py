"""The second step of a selection: the types, layouts and alignments, and the instruction for them."""

from __future__ import annotations

from math import lcm
from typing import Any

from cutebuild import rules
from cutebuild.rules.hardware import CHIPS, INSTRUCTION_K_BITS, Chip, accumulators, unscaled_kind
from cutebuild.rules.tags import Tag
from cutebuild.schedules import widening
from cutebuild.schedules.epilogues import PLAIN_TYPES
from cutebuild.schedules.report import Report, one_of
from cutebuild.schedules.request import AUTO, Request
from cutebuild.schedules.traits import sm100_equivalent, sparse_equivalent, traits
from cutebuild.schedules.type_names import CPP_NAMES, cpp_pair
from cutebuild.spec.formats import DOUBLED, DYNAMIC_ELEMENTS, FORMATS, HALVED, Format
from cutebuild.spec.geometry import ULTRA_K, round_up
from cutebuild.spec.plan import Plan

CPP_LAYOUTS = {"row": "RowMajor", "col": "ColumnMajor"}
ULTRA_TILE_K = 768
ULTRA_TILE_N = (128, 192, 256)

_PLAIN_F8F6F4 = ("KernelScheduleF8f6f4Sm120", "KernelScheduleSparseF8f6f4Sm120")
_NIBBLES = (CPP_NAMES["e2m1"], CPP_NAMES["s4"])
_K_MAJOR = {"layout_a": "row", "layout_b": "col"}


def _both(name: str) -> dict[str, Any]:
    return {"a": name, "b": name}


def _with_scales(operand: Format) -> str:
    scaled = (f for f in FORMATS.values() if f.element == operand.element and f.block == 32)
    return next((format.name for format in scaled), "mxfp8")


def _fixed(operand: Format) -> str:
    """The format with its run-time element type settled."""
    element = DYNAMIC_ELEMENTS.get(operand.element, (operand.element,))[0]
    wanted = (element, operand.scale, operand.block)
    return next(f.name for f in FORMATS.values() if (f.element, f.scale, f.block) == wanted)


def _check_pair(a: Format, b: Format, chip: Chip, report: Report) -> bool:
    """Whether one MMA can multiply them, scale formats aside."""
    repairs = [{"b": a.name}, {"a": b.name, "b": b.name}, _both("bf16")]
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
        repairs.insert(0, {"b": _with_scales(b)} if a.scale else {"a": _with_scales(a), "b": b.name})
    elif unscaled_kind(a) != unscaled_kind(b) or (a.bits == 16 and a != b):
        reason = (
            "one MMA takes two f16, two bf16, two tf32, two 8-bit integers, or any two of FP8, FP6 and FP4"
        )
    elif a.is_dynamic != b.is_dynamic:
        reason = "if one operand's type is set at run time, the other's must be too"
        repairs.insert(0, {"a": _fixed(a), "b": _fixed(b)})
    else:
        return True
    if widening.is_pair(a, b, chip):
        reason += "; only a dense weight is widened, under an automatic or a MixedInput schedule"
        repairs.insert(0, {"schedule": None})
    report.refuse("operand_types", f"{a.name} x {b.name}: {reason}", *repairs)
    return False


def _check_chip(a: Format, b: Format, chip: Chip, report: Report) -> None:
    pair = f"{a.name} x {b.name}"
    if not chip.is_blackwell and (a.mma_scale or b.mma_scale or min(a.bits, b.bits) < 8):
        message = f"{pair}: {chip.name}'s tensor cores have neither block scaling nor FP4 and FP6"
        report.refuse("types_arch", message, {"arch": "sm100"}, {"arch": "sm120"}, _both("e4m3"))
    elif (a.is_dynamic or b.is_dynamic) and "tcgen05" not in chip.mmas:
        message = f"{pair}: only tcgen05 takes its types at run time, and {chip.name} has none"
        report.refuse("types_arch", message, {"a": _fixed(a), "b": _fixed(b)}, {"arch": "sm100"})
    elif chip.name == "sm103" and unscaled_kind(a) == "i8":
        report.refuse(
            "types_arch", f"{pair}: sm103 has no tcgen05 MMA for integers", {"arch": "sm100"}, _both("e4m3")
        )


def _check_schedule(request: Request, a: Format, b: Format, report: Report) -> Tag:
    """The tag by which to judge the operands further: the automatic one, if the request's does not fit."""
    schedule, wanted = request.schedule, traits(request.schedule)
    is_f8f6f4 = unscaled_kind(a) == "f8f6f4"
    if wanted.mixed:
        needs, types = widening.PAIRS, {"a": "bf16", "b": "int4"}
    elif wanted.blockwise and not a.is_blockwise:
        needs, types = "FP8 with f32 block scales", {"a": "fp8_1x128", "b": "fp8_128x128"}
    elif wanted.scaled and not a.mma_scale:
        needs = "operands with ue8m0 or ue4m3 block scales"
        types = _both(wanted.format) if wanted.format else {"a": _with_scales(a), "b": _with_scales(b)}
    elif wanted.scaled is False and a.scale:
        needs, types = "operands without block scales", {"a": a.element, "b": b.element}
    elif wanted.ultra and max(a.bits, b.bits) > 4:
        needs, types = "FP4 operands", _both(wanted.format or "nvfp4")
    elif (wanted.fast_accum or schedule.__name__ in _PLAIN_F8F6F4) and not is_f8f6f4:
        needs, types = "FP8 operands" if wanted.fast_accum else "FP8, FP6 or FP4 operands", _both("e4m3")
    elif wanted.ultra:
        return sm100_equivalent(schedule, a)
    else:
        return schedule if wanted.scaled or wanted.teams else AUTO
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
    if traits(tag).chips == ("sm90",):
        tag = AUTO
    open_tag = sparse_equivalent(AUTO) if request.sparse else AUTO
    tag = sparse_equivalent(tag) if request.sparse else tag
    try:
        rules.check_input_datatypes(tag, *pairs, "K", "K")
    except rules.StaticAssertError as error:
        message = f"{a.name} x {b.name}: {error.message.replace(str(tag), str(request.schedule))}"
        if error.check.endswith("differ"):
            report.refuse("scale_formats", message, {"b": a.name}, _both(b.name))
        else:
            fitting = _both(traits(tag).format or _with_scales(a))
            report.refuse("schedule_types", message, automatic, fitting)
        tag, pairs = open_tag, (pairs[0], pairs[0]) if error.check.endswith("differ") else pairs
    try:
        rules.check_input_datatypes(tag, *pairs, *majors)
        instruction = rules.select_instr(*pairs, "float", *majors, tag)
    except rules.StaticAssertError as error:
        report.refuse("operand_layout", f"{a.name} x {b.name}: {error}", _K_MAJOR, automatic)
        instruction = rules.BlockScaledInstr.MXF4_NVF4
    if instruction is rules.BlockScaledInstr.MXF4F6F8:
        return "mxf8f6f4"
    return "mxf4nvf4" if a.block == (32 if request.sparse else 16) else "mxf4"


def _check_layouts(request: Request, a: Format, b: Format, chip: Chip, report: Report) -> None:
    if "tcgen05" in chip.mmas:
        return
    for (key, wanted), operand in zip(_K_MAJOR.items(), (a, b), strict=True):
        if getattr(request, key) != wanted and operand.bits != 16:
            message = (
                f"{key}={getattr(request, key)!r}: {chip.name} transposes only 16-bit operands, "
                f"so {operand.name} must be contiguous along K ({wanted!r})"
            )
            report.refuse("operand_layout", message, {key: wanted})


def _is_aligned(element: str, given: int, kind: str, layout: str | None) -> bool:
    """`layout` is that of a sparse A, and None for a dense operand."""
    # By the instruction's own tag: under an automatic one the C++ passes what TMA cannot unpack.
    family = f"KernelSchedule{'Sparse' * bool(layout)}{'Mxf8f6f4' if kind == 'mxf8f6f4' else 'MxNvf4'}Sm100"
    if layout:
        scaled, plain = rules.sm1xx_blockscaled_sparse_gemm_is_aligned, rules.sm1xx_sparse_gemm_is_aligned
        check = scaled if kind.startswith("mx") else plain
        return check(element, given, CPP_LAYOUTS[layout], element, given, family)
    if kind.startswith("mx") or (kind == "f16" and element in _NIBBLES):  # to be widened, they travel packed
        return rules.sm1xx_blockscaled_gemm_is_aligned(element, given, element, given, family)
    return rules.sm1xx_gemm_is_aligned(element, given, element, given)


def _alignment(request: Request, key: str, operand: Format, kind: str, report: Report) -> int:
    element, unpacks = CPP_NAMES[operand.element], kind.endswith("f8f6f4")
    sparse_layout = request.layout_a if request.sparse and key == "align_a" else None
    least = lcm(rules.get_input_alignment_bits(element, unpacks), operand.bits) // operand.bits
    least *= 2 if sparse_layout == "row" else 1
    given = getattr(request, key) or least
    if not _is_aligned(element, given, kind, sparse_layout):
        reason = "needs addresses and pitches that are multiples of 16 bytes"
        if unpacks and operand.bits < 8:
            reason = f"widens {operand.bits}-bit elements for the {kind} MMA only in runs of 128"
        message = f"{key}={given}: TMA {reason}, so {operand.name} needs a multiple of {least} elements"
        message += ", half of which are stored" * (sparse_layout == "row")
        report.refuse(key, message, {key: round_up(given, least)})
    return given


def _accumulator(request: Request, kind: str, a: Format, widens: bool, chip: Chip, report: Report) -> str:
    legal = ("f32",) if a.is_blockwise or widens else accumulators(kind, a)
    is_warp = request.mma == "warp" or (request.tile and request.tile[0] < 64)
    if request.sparse and kind == "f8f6f4" and is_warp and not chip.is_blackwell:
        legal = ("f32",)  # Hopper's sparse warp MMA has no other for FP8
    if request.acc not in (None, *legal):
        message = f"acc={request.acc!r}: the tensor cores accumulate {a.name} in {one_of(legal)}"
        report.refuse("accumulator_type", message, {"acc": legal[0]})
    return request.acc if request.acc in legal else legal[0]


def _stored(name: str) -> str:
    """TF32 is a way to multiply; in memory it is f32."""
    return "f32" if name == "tf32" else name


def _addend(key: str, name: str | None, report: Report) -> str | None:
    if name and _stored(name) not in PLAIN_TYPES:
        report.refuse(
            f"{key}_type", f"{key}={name!r}: the epilogue reads {one_of(PLAIN_TYPES)}", {key: "bf16"}
        )
        return "bf16"
    return name and _stored(name)


def _output(request: Request, a: Format, chip: Chip, report: Report) -> str:
    d = FORMATS[_stored(request.d or ("s32" if a.is_integer else a.name if a.bits >= 16 else "bf16"))]
    if d.is_dynamic:
        message = (
            f"d={d.name!r}: the epilogue's conversion is compiled in, so D's type cannot be set at run time"
        )
        report.refuse("d_type", message, {"d": _fixed(d)})
    elif d.element == "s4":
        report.refuse("d_type", f"d={d.name!r}: int4 is only for weights", {"d": "bf16"})
        return "bf16"
    elif d.block_rows > 1:
        message = f"d={d.name!r}: a block of {d.block_rows} rows spans several warps, which never meet"
        report.refuse("d_type", message, {"d": "fp8_1x128"})
    elif (d.mma_scale or d.bits < 8) and not chip.is_blackwell:
        message = f"d={d.name!r}: {chip.name} has no conversions to FP4, FP6 or block scales"
        report.refuse("d_type", message, {"d": "e4m3"}, {"d": "bf16"}, {"arch": "sm100"})
    return d.name


def _choose_kind(request: Request, a: Format, b: Format, chip: Chip, report: Report) -> tuple[str, str]:
    """The kind of MMA, and why."""
    tag = _check_schedule(request, a, b, report)
    if a.is_blockwise:
        return "f8f6f4", f"plain FP8; each {a.block} of K is summed apart, and then scaled in f32"
    if a.mma_scale:
        kind = _scaled_kind(request, tag, a, b, report)
        if kind != "mxf8f6f4":
            return kind, f"packed FP4 with one {a.scale} scale for {a.block} elements, at twice FP8's rate"
        return kind, f"FP8, FP6 and FP4 in any pairing, with one ue8m0 scale for {a.block} elements"
    kind = unscaled_kind(a) or "i8"
    on_geforce = chip.mmas == ("warp",) and request.schedule.__name__ not in _PLAIN_F8F6F4
    if kind == "f8f6f4" and on_geforce and a.bits == b.bits == 8 and request.acc in (None, "f32"):
        return (
            "mxf8f6f4",
            "unit scales, reported to be faster than plain FP8 here "
            f"({_PLAIN_F8F6F4[bool(request.sparse)]} opts out)",
        )
    if "f32" in (a.name, b.name):
        return kind, "f32 operands multiply as TF32, with 10 bits of mantissa"
    return kind, f"the MMA for {a.name} x {b.name}"


def _operands(request: Request, report: Report) -> tuple[Format, Format]:
    """The formats of A and B, with blocks as long as the MMA has them."""
    a = request.a or traits(request.schedule).format or "bf16"
    names = a, request.b or a
    a, b = ((DOUBLED if request.sparse else HALVED).get(name, name) for name in names)
    if not request.sparse and (a, b) != names:
        message = f"{' x '.join(names)}: only a sparse MMA has blocks of this doubled length"
        report.refuse("scale_formats", message, {"sparse": True}, {"a": a, "b": b})
    return FORMATS[a], FORMATS[b]


def draft_plan(request: Request, arch: str, report: Report) -> tuple[Plan, str]:
    """A plan with everything settled that does not depend on the tile, and the reason for its instruction."""
    chip, wanted = CHIPS[arch], traits(request.schedule)
    a, b = _operands(request, report)
    given_b, widens = b, widening.applies(request, a, b, chip)
    if widens:
        widening.check_layouts(request, report)
        kind, reason = "f16", f"no MMA takes {a.name} x {b.name}, so the mainloop widens them to 16 bits"
    else:
        _check_chip(a, b, chip, report)
        _check_layouts(request, a, b, chip, report)
        if not _check_pair(a, b, chip, report):
            a = b = FORMATS["bf16"] if a.element == "s4" else a
        kind, reason = _choose_kind(request, a, b, chip, report)
    align_a = _alignment(request, "align_a", a, kind, report)
    align_b = _alignment(request, "align_b", given_b, kind if b is given_b else "mxf4", report)
    if wanted.fast_accum and request.fast_accum is False:
        message = f"fast_accum=False, but {request.schedule} never promotes its partial sums"
        report.refuse("fast_accum", message, {"fast_accum": True}, {"schedule": None})
    if a.is_blockwise and (request.fast_accum or wanted.fast_accum):
        message = f"{a.name} is scaled as its partial sums are promoted, which fast_accum would skip"
        report.refuse("fast_accum", message, {"fast_accum": False}, {"fast_accum": False, "schedule": None})
    if a.is_blockwise and request.sparse:
        report.refuse(
            "no_kernel", f"there is no kernel yet for sparse {a.name}", {"sparse": False}, _both("e4m3")
        )
    packed = kind.startswith("mxf4")
    step = (
        INSTRUCTION_K_BITS
        // (4 if packed else 16 if widens else max(a.bits, 8))
        * (2 if request.sparse else 1)
    )
    ultra = (
        packed
        and not request.sparse
        and (wanted.ultra or (request.schedule is AUTO and _suits_ultra(request, arch)))
    )
    if ultra:
        reason = (
            f"packed FP4 with one {a.scale} scale for {a.block} elements, and half as much K again as SM100's"
        )
    plan = Plan(
        schedule=str(request.schedule),
        epilogue_schedule=str(request.epilogue_schedule),
        arch=arch,
        a=a.name,
        b=b.name,
        c=_addend("c", request.c, report),
        d=_output(request, b if widens and b.bits == 16 else a, chip, report),
        acc=_accumulator(request, kind, a, widens, chip, report),
        fast_accum=bool(request.fast_accum or wanted.fast_accum),
        layout_a=request.layout_a,
        layout_b=request.layout_b,
        layout_c=request.layout_c or request.layout_d,
        layout_d=request.layout_d,
        align_a=align_a,
        align_b=align_b,
        align_c=0,
        align_d=0,
        tile=(0, 0, 0),
        cluster=(1, 1, 1),
        stages=0,
        mma=request.mma or chip.mmas[0],
        bias=_addend("bias", request.bias, report),
        epilogue=request.epilogue,
        problem=request.problem,
        target=chip.target,
        mainloop="",
        instruction="",
        kind=kind,
        instruction_k=ULTRA_K if ultra else step,
        sparse=bool(request.sparse),
        metadata="smem" if request.sparse else None,
        warp_grid=(4, 1),
        store="direct",
    )
    return plan, reason


def _suits_ultra(request: Request, arch: str) -> bool:
    """It finishes a ragged K with SM100's MMA, so only a narrow or shallow problem is better without it."""
    if request.tile:
        return arch == "sm103" and request.tile[2] == ULTRA_TILE_K
    n, k = request.problem[1:3] if request.problem else (ULTRA_TILE_N[0], ULTRA_TILE_K)
    return arch == "sm103" and n >= ULTRA_TILE_N[0] and k >= ULTRA_TILE_K
