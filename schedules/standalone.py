"""Selecting a collective for a kernel that is written by hand, which has its own grid and order of tiles."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any

from cutebuild.schedules.select import Explanation, explain
from cutebuild.spec.errors import IllegalConfig, Violation
from cutebuild.spec.plan import Plan

_ALONE: dict[str, Any] = {"cluster": (1, 1, 1), "scheduler": "data_parallel", "swap_ab": False, "split_k": 1}
_WHOLE_KERNEL = ("grouped", "group_by", "valid_rows", "all_reduce", "fallback_cluster")
_WHY = "a collective that is used alone works on one CTA's tile of one problem, and the kernel does the rest"


def _explain(request: Mapping[str, Any]) -> Explanation:
    answer = explain(**_ALONE | {key: value for key, value in request.items() if value is not None})
    if (plan := answer.plan) is None:
        return answer
    keys = [key for key, value in _ALONE.items() if getattr(plan, key) != value]
    keys += [key for key in _WHOLE_KERNEL if getattr(plan, key)]
    violations = [Violation("standalone", f"{key}={getattr(plan, key)!r}: {_WHY}") for key in keys]
    return Explanation(None, violations, []) if violations else answer


def select_alone(request: Mapping[str, Any]) -> Plan:
    """Of the fixes that a whole kernel would get, it offers those that a lone collective takes too."""
    answer = _explain(request)
    if answer.plan:
        return answer.plan
    whole = [key for key, value in _ALONE.items() if request.get(key) not in (None, value)]
    whole += [*_WHOLE_KERNEL, "ranks", "multimem", "reduction"]
    left_out = (
        {key: None for key in (*whole, *more) if request.get(key) is not None}
        for more in ((), ("schedule", "epilogue_schedule"), ("schedule", "epilogue_schedule", "tile"))
    )
    fixes = [fix for fix in answer.fixes if _explain({**request, **fix}).legal]
    others = (fix for fix in left_out if _explain({**request, **fix}).legal)
    raise IllegalConfig(answer.violations, fixes or islice(others, 1))
