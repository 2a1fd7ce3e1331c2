"""What an all-reduce in the epilogue needs of the rest of a plan."""

from __future__ import annotations

from cutebuild.schedules.report import Report
from cutebuild.spec.exchange import MAX_RANKS
from cutebuild.spec.fusion import gating, is_integral
from cutebuild.spec.plan import Plan


def check_all_reduce(plan: Plan, report: Report) -> None:
    alone = {"all_reduce": None, "ranks": None, "multimem": None}
    if not plan.all_reduce:
        if plan.ranks > 1 or plan.multimem:
            message = f"ranks={plan.ranks} and multimem={plan.multimem} need an all_reduce"
            report.refuse(
                "all_reduce", message, {"all_reduce": "two_shot", "ranks": max(plan.ranks, 2)}, alone
            )
        return
    if not 2 <= plan.ranks <= MAX_RANKS:
        message = f"ranks={plan.ranks}: an all-reduce is compiled for its group's size, from 2 to {MAX_RANKS}"
        report.refuse("all_reduce", message, {"ranks": min(max(plan.ranks, 2), MAX_RANKS)}, alone)
    waits = "waits for other ranks, so all its CTAs must be resident and take tiles in one order"
    conflicts = {
        "scheduler": plan.scheduler != "persistent" and (waits, "persistent"),
        "fallback_cluster": plan.fallback_cluster and (waits, None),
        "grouped": plan.grouped and ("needs the same tiles on every rank", None),
        "valid_rows": plan.valid_rows and ("needs the same tiles on every rank", None),
        "epilogue": gating(plan.epilogue) and ("sums whole columns, which a gated epilogue would pair", None),
        "d": is_integral(plan) and ("sums in f32, which would lose the low bits of integers", "f32"),
    }
    for key, conflict in conflicts.items():
        if isinstance(conflict, tuple):
            message = (
                f"all_reduce={plan.all_reduce!r} with {key}={getattr(plan, key)!s:.60}: it {conflict[0]}"
            )
            report.refuse("all_reduce", message, {key: conflict[1]}, alone)
