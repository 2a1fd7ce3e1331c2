"""Mixed-input products: pairs that no MMA takes, of which the mainloop converts the narrow one."""

from __future__ import annotations

from cutebuild.schedules.request import Request
from cutebuild.schedules.traits import traits
from cutebuild.spec.arch import Capability, Chip
from cutebuild.spec.formats import HALVED, WHOLE_ROW, Format
from cutebuild.spec.plan import Plan

STAGE_UNIT = 64  # elements of K: one 128-byte swizzle once they are converted
FP8_STAGE_UNIT = 128
PAIRS = "FP8, FP4, int8 or int4 weights against bf16 or f16, or 4-bit weights against e4m3"


def _is_weight(weight: Format, other: Format, chip: Chip) -> bool:
    if weight.element not in ("e4m3", "e5m2", "e2m1", "s4", "s8") or weight.name in HALVED:
        return False
    if weight.is_blockwise and weight.block != 128:  # those are only outputs
        return False
    is_native = weight.name == "e2m1" and chip.has(Capability.FP4)
    return other.name in ("bf16", "f16") or (other.name == "e4m3" and weight.bits == 4 and not is_native)


def is_pair(a: Format, b: Format, chip: Chip) -> bool:
    return _is_weight(a, b, chip) or _is_weight(b, a, chip)


def applies(request: Request, a: Format, b: Format, chip: Chip) -> bool:
    """Whether to convert. A tag for other operands forbids it, but SM100's grouped tags have no twins."""
    wanted = traits(request.schedule)
    if request.sparse or wanted.scaled or wanted.blockwise or wanted.fast_accum:
        return False
    if wanted.scaled is False and not wanted.grouped:
        return False
    return "F8f6f4" not in request.schedule.__name__ and is_pair(a, b, chip)


def suits_fp8(weight: Format, other: Format) -> bool:
    """Whether the weights' codes are e4m3 numbers, and each FP8 MMA's 32 of them have one scale."""
    has_whole_groups = not weight.scale or weight.block == WHOLE_ROW or weight.block % 32 == 0
    return (weight.element, other.name) == ("s4", "e4m3") and has_whole_groups and not weight.zero_points


def fp8_operand(a: Format, b: Format) -> str | None:
    """The operand that suits the FP8 MMA in that way, if one does."""
    return "a" if suits_fp8(a, b) else "b" if suits_fp8(b, a) else None


def stage_unit(plan: Plan) -> int:
    return FP8_STAGE_UNIT if plan.widened == "e4m3" else STAGE_UNIT
