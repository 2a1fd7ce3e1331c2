"""Structured sparsity: its patterns, and the size of what is stored.

Every pattern cuts K into groups of four slots and keeps two. A slot is half a TF32 element, a pair of packed
FP4 elements before SM107, or else one element. Four bits of metadata name a group's two slots, the lower
first. Metadata comes in lines of 16 bytes: a row's 32 groups, which is an atom's depth.
"""

from __future__ import annotations

from typing import Any

from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.plan import Plan

GROUPS = {"1:2": 2, "2:4": 4, "4:8": 8}
"""The elements in a group of each pattern."""

LINE_BYTES = 16
LINE_GROUPS = 32
ATOM_ROWS = 128
MMA_ROW_HEIGHT = 16  # for 16- and 32-bit elements, this many rows are interleaved over as many lines


def operand(plan: Plan) -> str | None:
    """The caller's name for the compressed operand, which is the MMA's A."""
    return "ab"[plan.swap_ab] if plan.sparse else None


def pattern_of(plan: Plan) -> str:
    """The pattern that the plan's MMA takes."""
    in_pairs = plan.kind.startswith("mxf4") and not CHIPS[plan.arch].has(Capability.SPARSE_FP4_2_4)
    return "1:2" if plan.kind == "tf32" else "4:8" if in_pairs else "2:4"


def atom_k(pattern: str) -> int:
    return LINE_GROUPS * GROUPS[pattern]


def padding(bits: int, pattern: str) -> int:
    """K is padded with zeros to a multiple of this: whole groups, or whole runs for TMA to unpack."""
    return 256 if bits < 8 and pattern == "2:4" else GROUPS[pattern]


def lane_place(lane: Any, half: Any) -> tuple[Any, Any]:
    """The line of an MMA row, and the byte in it, of the word that a lane gives mma.sp or wgmma.sp."""
    return (lane >> 2) + 8 * (lane & 1), 8 * half + 2 * (lane & 2)
