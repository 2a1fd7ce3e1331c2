"""What TMA and the MMA ask of the layouts and the alignments of A and B."""

from __future__ import annotations

from math import lcm

from cutebuild import rules
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import Request
from cutebuild.schedules.type_names import CPP_LAYOUTS, CPP_NAMES
from cutebuild.spec.arch import Capability, Chip
from cutebuild.spec.formats import Format
from cutebuild.spec.geometry import round_up

K_MAJOR = {"layout_a": "row", "layout_b": "col"}
_NIBBLES = (CPP_NAMES["e2m1"], CPP_NAMES["s4"])


def check_layouts(request: Request, a: Format, b: Format, chip: Chip, report: Report) -> None:
    if chip.has(Capability.TCGEN05):
        return
    for (key, wanted), operand in zip(K_MAJOR.items(), (a, b), strict=True):
        if getattr(request, key) != wanted and operand.bits != 16:
            message = (
                f"{key}={getattr(request, key)!r}: {chip.name} transposes only 16-bit operands, "
                f"so {operand.name} must be contiguous along K ({wanted!r})"
            )
            report.refuse("operand_layout", message, {key: wanted})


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
    least = lcm(rules.get_input_alignment_bits(element, unpacks), operand.bits) // operand.bits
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
