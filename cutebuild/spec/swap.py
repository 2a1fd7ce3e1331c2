"""`swap_ab`: the kernel computes the transposed product, Bᵀ·Aᵀ, into the same memory.

An MMA's M is large and fixed while its N is fine-grained, so this suits a product with few rows. A plan's
operands, layouts and epilogue are always the caller's; its tile and cluster are always the kernel's.
Groups of rows then lie along the MMA's N, and a gate and its up in neighbouring rows of its M.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from typing import Any

from cutebuild.spec.plan import Plan, amend

_OTHER = {"row": "col", "col": "row", None: None}
_OPERAND_ARGUMENT = re.compile(
    r"([mn]|[ab](_scales|_metadata)?(_pitch|_batch_pitch|_block_pitch|_format)?)(\.\d+)?"
)


def exchanged(x: Any) -> dict[str, Any]:
    """The keywords of a plan or a request that differ for the transposed product."""
    return {
        "a": x.b,
        "b": x.a,
        "align_a": x.align_b,
        "align_b": x.align_a,
        "layout_a": _OTHER[x.layout_b],
        "layout_b": _OTHER[x.layout_a],
        "layout_c": _OTHER[x.layout_c],
        "layout_d": _OTHER[x.layout_d],
        "problem": x.problem and (x.problem[1], x.problem[0], *x.problem[2:]),
    }


def as_run(plan: Plan) -> Plan:
    """The plan with the operands as its kernel sees them."""
    return amend(plan, **exchanged(plan), swap_ab=False, is_transposed=True) if plan.swap_ab else plan


def letter(plan: Plan, operand: str) -> str:
    """The caller's name for the kernel's operand."""
    return {"a": "b", "b": "a"}.get(operand, operand) if plan.m_axis else operand


def arguments_as_run(plan: Plan, names: Iterable[str], values: Iterable[Any]) -> dict[str, Any]:
    """The launch arguments under the kernel's names. The epilogue's keep theirs."""
    other = dict(zip("abmn", "banm", strict=True)) if plan.swap_ab else {}

    def rename(name: str) -> str:
        return other.get(name[0], name[0]) + name[1:] if _OPERAND_ARGUMENT.fullmatch(name) else name

    return dict(zip(map(rename, names), values, strict=True))


def as_asked(plan: Plan) -> Plan:
    """The reverse of `as_run`."""
    return amend(plan, **exchanged(plan), swap_ab=True, is_transposed=False) if plan.is_transposed else plan
