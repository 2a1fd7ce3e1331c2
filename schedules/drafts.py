"""A request's drafts: one for each MMA, and each order of the operands, that a candidate tiling asks for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from cutebuild.schedules import epilogues, features
from cutebuild.schedules.builders import BUILDERS
from cutebuild.schedules.builders.scheduler import check_scheduling, with_scheduling
from cutebuild.schedules.operands import draft_plan
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import Request
from cutebuild.schedules.traits import traits
from cutebuild.spec import swap
from cutebuild.spec.errors import Violation
from cutebuild.spec.plan import Plan, amend

_TWINS = {"a": "b", "align_a": "align_b", "layout_a": "layout_b"}
_TWINS |= {twin: key for key, twin in _TWINS.items()}


class Draft(NamedTuple):
    """A plan whose tile is still unset. With `swap_ab`, it and its request are as the kernel sees them."""

    request: Request
    plan: Plan
    instruction_reason: str
    violations: list[Violation]


def draft(request: Request, arch: str) -> Draft:
    report = Report()
    request = epilogues.check_epilogue(features.check_mma(request, arch, report), arch, report)
    before = len(report.violations)
    if request.swap_ab:
        a = request.a or traits(request.schedule).format or "bf16"
        request = replace(request, **swap.exchanged(replace(request, a=a, b=request.b or a)))
    plan, reason = draft_plan(request, arch, report)
    report.violations[before:] = as_asked(request, report.violations[before:])
    plan = amend(plan, mma=BUILDERS[plan.mma].family_for(request, plan))
    BUILDERS[plan.mma].check_types(plan, report)
    plan = with_scheduling(request, plan)
    check_scheduling(request, plan, report)
    return Draft(request, plan, reason, report.violations)


def _exchanged(repair: Mapping[str, Any]) -> dict[str, Any]:
    flipped = {"row": "col", "col": "row"}
    return {_TWINS.get(key, key): flipped.get(x) if "layout" in key else x for key, x in repair.items()}


def as_asked(request: Request, violations: list[Violation]) -> list[Violation]:
    """Violations with their rules and repairs in the caller's terms."""
    if not request.swap_ab:
        return violations
    return [
        Violation(
            _TWINS.get(each.rule, each.rule),
            f"with A and B exchanged and transposed by swap_ab, {each.message}",
            (*map(_exchanged, each.repairs), {"swap_ab": False}),
        )
        for each in violations
    ]
