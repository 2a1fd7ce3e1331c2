"""The builder for schedulers: how tiles are dealt out, with a split K or with groups."""

from __future__ import annotations

from cutebuild.schedules import indexing, own_parts
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import CHIP_SCHEDULER, Request
from cutebuild.schedules.traits import traits
from cutebuild.spec import swap
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.indexing import INDICES
from cutebuild.spec.parts.choose import built_in
from cutebuild.spec.parts.reductions import NO_ALL_REDUCE
from cutebuild.spec.plan import Plan, amend


def default_reduction(split_k: int, scheduler: str, asked: str | None) -> str | None:
    return (asked or "global") if split_k > 1 or scheduler == "stream_k" else None


def with_scheduling(request: Request, draft: Plan) -> Plan:
    usual = "data_parallel" if traits(request.schedule).one_warpgroup else "persistent"
    scheduler, split_k = request.scheduler or usual, request.split_k or 1
    if scheduler == CHIP_SCHEDULER:
        scheduler = "clc" if CHIPS[draft.arch].has(Capability.CLUSTER_LAUNCH_CONTROL) else "persistent"
    kept = (
        *("group_by", "raster", "swizzle", "fallback_cluster", "batch_invariant", "valid_rows"),
        *("all_reduce", "ranks", "multimem", "own_parts", *INDICES),
    )
    return amend(
        draft,
        grouped=bool(request.group_by),
        scheduler=scheduler,
        split_k=split_k,
        reduction=default_reduction(split_k, scheduler, request.reduction),
        **{key: getattr(request, key) for key in kept},
    )


def check_scheduling(request: Request, plan: Plan, report: Report) -> None:
    """Check our parts' rules, none of which looks at the tile, and the keywords that no part reads."""
    own_parts.check_needs(plan, report)
    parts = built_in(plan)
    for part in filter(None, (parts.scheduler, parts.reduction)):
        report.violations += part.check(plan)
    if request.reduction and not plan.reduction:
        message = f"reduction={request.reduction!r} says where the parts of a split K meet, and split_k is 1"
        report.refuse("split_k", message, {"split_k": 2}, {"reduction": None})
    report.violations += parts.order.check(swap.as_asked(plan))
    indexing.check(plan, report)
    if parts.all_reduce:
        report.violations += parts.all_reduce.check(plan)
    elif plan.ranks > 1 or plan.multimem:
        message = f"ranks={plan.ranks} and multimem={plan.multimem} need an all_reduce"
        repair = {"all_reduce": "two_shot", "ranks": max(plan.ranks, 2)}
        report.refuse("all_reduce", message, repair, NO_ALL_REDUCE)
