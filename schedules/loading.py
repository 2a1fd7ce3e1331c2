"""Whether TMA or cp.async loads each operand, and the alignment that it needs."""

from __future__ import annotations

from cutebuild import rules
from cutebuild.schedules.operands import elements_in
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import Request
from cutebuild.schedules.traits import traits
from cutebuild.schedules.type_names import CPP_LAYOUTS, CPP_NAMES
from cutebuild.spec.arch import Capability, Chip
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.geometry import round_up
from cutebuild.spec.plan import Plan

_NIBBLES = (CPP_NAMES["e2m1"], CPP_NAMES["s4"])
_LEAST_COPY_BITS, _TMA_BITS = 32, 128


def copied_operands(request: Request, chip: Chip, a: Format, b: Format, converts: bool) -> str:
    """Those of "ab" that cp.async loads: as the tag says, or both where TMA is absent or cannot read them."""
    wanted = traits(request.schedule)
    if wanted.cp_async or not chip.has(Capability.TMA):
        return wanted.cp_async or "ab"
    is_open = Capability.TMA not in wanted.needs and 2 not in (
        wanted.ctas,
        traits(request.epilogue_schedule).ctas,
    )
    is_plain = not (request.sparse or converts or a.scale or b.scale) and min(a.bits, b.bits) >= 8
    is_plain &= not (request.fast_fp32 or request.planar or a.name == "c64")
    promised = ((request.align_a or 0) * a.bits, (request.align_b or 0) * b.bits)
    return "ab" if is_open and is_plain and any(bits % _TMA_BITS for bits in promised) else ""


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


def alignment(request: Request, name: str, operand: Format, kind: str, cp_async: str, report: Report) -> int:
    """That of "a" or "b", in elements."""
    key, element, unpacks = f"align_{name}", CPP_NAMES[operand.element], kind.endswith("f8f6f4")
    sparse_layout = request.layout_a if request.sparse and name == "a" else None
    least = elements_in(rules.get_input_alignment_bits(element, unpacks), operand.name)
    least *= 2 if sparse_layout == "row" else 1
    given, loader = getattr(request, key) or least, "cp.async" if name in cp_async else "TMA"
    if name in cp_async and operand.bits >= 8 and not (operand.scale or sparse_layout):
        least, reason = (
            elements_in(_LEAST_COPY_BITS, operand.name),
            "copies 4, 8 or 16 aligned bytes at a time",
        )
        if given % least == 0:
            return given
    elif _is_aligned(element, given, kind, sparse_layout):
        return given
    elif unpacks and operand.bits < 8:
        reason = f"converts {operand.bits}-bit elements for the {kind} MMA only in runs of 128"
    else:
        reason = "needs addresses and pitches that are multiples of 16 bytes"
    message = f"{key}={given}: {loader} {reason}, so {operand.name} needs a multiple of {least} elements"
    if sparse_layout == "row":
        message += ", half of which are stored"
    is_tags_fault = loader == "TMA" and given * operand.bits % _LEAST_COPY_BITS == 0
    report.refuse(key, message, {key: round_up(given, least)}, *[{"schedule": None}] * is_tags_fault)
    return given


def check(draft: Plan, report: Report) -> None:
    """What cp.async cannot do. The draft is as the kernel sees it."""
    for name in draft.cp_async:
        operand = FORMATS[getattr(draft, name)]
        if operand.bits < 8 and draft.kind.endswith("f8f6f4") and not (draft.widened or report.violations):
            message = (
                f"{draft.schedule} loads {name.upper()} by cp.async, which only copies, and "
                f"the {draft.kind} MMA needs {operand.name} unpacked by TMA"
            )
            other = "mxfp8" if operand.scale else "e4m3"
            report.refuse("loader_types", message, {"schedule": None, "a": draft.a}, {name: other})
