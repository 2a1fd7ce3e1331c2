"""The shapes and types of the MMA instructions, after the PTX ISA."""

from __future__ import annotations

from collections.abc import Sequence

from cutebuild.rules.trail import recorded
from cutebuild.spec.formats import Format

INSTRUCTION_K_BITS = 256
"""Of each row's K, in every dense MMA but SM103's FP4 one. A sparse MMA covers twice as much."""

_KINDS = {"c64": "tf32", "f32": "tf32", "tf32": "tf32", "f16": "f16", "bf16": "f16", "s8": "i8", "u8": "i8"}


def unscaled_kind(operand: Format) -> str | None:
    """The kind of MMA that multiplies these elements; None if none does."""
    if operand.is_weight_only:
        return None
    return _KINDS.get(operand.element, "f8f6f4" if operand.bits <= 8 else None)


@recorded
def tcgen05_m(kind: str, cta_group: int, sparse: bool = False) -> Sequence[int]:
    """The M of one tcgen05.mma, over both CTAs of a pair. Metadata and scales come in atoms of 128 rows."""
    return (128 * cta_group,) if sparse or kind.startswith("mx") else (64 * cta_group, 128 * cta_group)


@recorded
def tcgen05_n(kind: str, cta_group: int, sparse: bool = False) -> Sequence[int]:
    if kind.startswith("mx"):
        return range(64, 257, 64)  # the ISA has steps of 8, but B's scales are addressed in units of 64 rows
    if kind == "i8":
        return (8, *range(16, 257, 16)) if cta_group == 1 else range(32, 257, 32)
    step = (16 if sparse and kind == "f8f6f4" else 8) * cta_group
    return range(step, 257, step)


def wgmma_n(kind: str) -> Sequence[int]:
    return (8, 16, 24, *range(32, 257, 16)) if kind == "i8" else range(8, 257, 8)
