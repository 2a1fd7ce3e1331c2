"""The nearest legal requests. Each rule offers repairs for itself; this chains them until none is broken."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from cutebuild.schedules.report import Report
from cutebuild.schedules.request import parse
from cutebuild.schedules.resolve import resolve
from cutebuild.schedules.traits import traits
from cutebuild.spec.arch import Capability, suggested_chips
from cutebuild.spec.errors import Violation
from cutebuild.spec.expression import Expr
from cutebuild.spec.plan import KEYWORDS, Plan

Fix = dict[str, Any]

MOST_FIXES = 3
_KEPT = ("a", "b", "sparse", "grouped")  # a fix changes these only by saying so
_ATTEMPTS = 40  # for each way to mend the first violation


def _shown(value: object) -> str:
    if isinstance(value, Expr):
        return "an expression"  # no fix offers one, and one past the limits may be too large to print
    return "" if isinstance(value, int) and value.bit_length() > 64 else repr(value)


def _keeping_form(request: Mapping[str, Any], fix: Fix) -> Fix:
    """A fix that leaves the schedule to the builder still asks for a sparse or a grouped one."""
    if fix.get("schedule", True) is not None:
        return fix
    wanted = traits(parse({"schedule": request.get("schedule")}, Report()).schedule)
    return fix | {
        key: True
        for key in ("sparse", "grouped")
        if getattr(wanted, key) and request.get(key) is None and key not in fix
    }


def _complete(request: Mapping[str, Any], first: Fix) -> tuple[Fix, Plan] | None:
    """A fix that begins with one repair, found depth first by mending the first rule still broken."""
    pending = [first]
    seen: set[frozenset[tuple[str, str]]] = {frozenset()}
    while pending and len(seen) <= _ATTEMPTS:
        fix = _keeping_form(request, pending.pop())
        # Values are compared as text, since a caller's can be of any type.
        changes = frozenset((key, repr(x)) for key, x in fix.items() if repr(x) != _shown(request.get(key)))
        if changes in seen:
            continue
        seen.add(changes)
        outcome = resolve({**request, **fix})
        if isinstance(outcome, Plan):
            return fix, outcome
        pending += [{**fix, **repair} for repair in reversed(outcome[0].repairs)]
    return None


def _start_over(request: Mapping[str, Any]) -> tuple[Fix, Plan]:
    """The fix that leaves everything to the builder, on the requested chip if that is a real one."""
    fix: Fix = {key: None for key, value in request.items() if key != "arch" and value is not None}
    outcome = resolve({**request, **fix})
    if not isinstance(outcome, Plan):
        fix["arch"] = suggested_chips(Capability.TMA)[0]
        outcome = resolve({**request, **fix})
    assert isinstance(outcome, Plan)
    return fix, outcome


def _tidy(request: Mapping[str, Any], fix: Fix, plan: Plan) -> Fix:
    """Say what the builder would choose in place of each None, and drop the changes that are not needed."""

    def keeps_types(trial: Fix) -> bool:
        outcome = resolve({**request, **trial})
        return isinstance(outcome, Plan) and all(getattr(outcome, key) == getattr(plan, key) for key in _KEPT)

    spelt = {key: getattr(plan, key) if key in KEYWORDS else None for key in fix}
    if keeps_types(spelt):
        fix = spelt
    for key in [key for key in fix if key in KEYWORDS]:  # an unknown keyword must always go
        without = {other: value for other, value in fix.items() if other != key}
        moved_here = request.get(key) is None and any(other not in KEYWORDS for other in fix)
        if not moved_here and keeps_types(without):
            fix = without
    return fix


def nearest_fixes(request: Mapping[str, Any], violations: Sequence[Violation]) -> list[Fix]:
    """At least one set of changes that makes the request legal, the nearest first."""
    fixes: list[Fix] = []
    for repair in violations[0].repairs:
        if found := _complete(request, dict(repair)):
            fix = _tidy(request, *found)
            # A part of an earlier fix only drops what that one corrects; a superset of one is noise.
            if not any(fix.items() <= known.items() or known.items() <= fix.items() for known in fixes):
                fixes.append(fix)
        if len(fixes) == MOST_FIXES:
            break
    return fixes or [_tidy(request, *_start_over(request))]
