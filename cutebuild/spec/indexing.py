"""Gather and scatter: the index vectors of a call, and what is read or written through each.

A plan's `gather_a`, `gather_b` and `scatter_d` are the caller's, swapped or not. Each is also the name of a
launch argument, an int32 vector, and "gather_a_limit" and its like say how many lines that vector can name.
"""

from __future__ import annotations

from typing import Any

from cutebuild.spec.plan import Plan

INDICES = ("gather_a", "gather_b", "scatter_d")
NO_ROW = -1  # it gathers zeros, and scatters nothing
MAX_PITCH = 2**31 - 1  # of a gathered operand, in bytes: an address is then one multiplication
_ROW_SCALES = ("a_global_scale", "scale_a", "epilogue_scale_a", "token_scales")


def indices(x: Any) -> list[str]:
    """Those that a plan or a request has."""
    return [name for name in INDICES if getattr(x, name)]


def axis(name: str, group_by: str | None) -> str:
    """The axis of the caller's product that an index vector runs along."""
    return "k" if group_by == "k" and name != "scatter_d" else "m"


def gathered(plan: Plan) -> dict[str, str]:
    """The gathered operands as the kernel sees them, each with its index vector."""
    operands = "ba" if plan.m_axis else "ab"
    return {x: name for x, name in zip(operands, INDICES, strict=False) if getattr(plan, name)}


def sharers(plan: Plan, operand: str) -> int:
    """How many CTAs of a cluster each load of an operand reaches. Only TMA multicasts."""
    if operand in plan.cp_async or operand in gathered(plan):
        return 1
    return plan.cluster[1] if operand == "a" else plan.cluster[0] // plan.cta_group


def scales_rows_of_a(plan: Plan, name: str) -> bool:
    """Whether a column vector of the epilogue has a value for each row that A is gathered from."""
    return plan.gather_a and plan.group_by != "k" and name in _ROW_SCALES
