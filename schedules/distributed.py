"""What an all-reduce in the epilogue needs of the rest of a plan."""

from __future__ import annotations

from cutebuild.schedules.report import Report
from cutebuild.spec.exchange import MAX_RANKS
from cutebuild.spec.expression import Expr
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import gating
from cutebuild.spec.plan import Plan

_WITH_NAN = ("f32", "tf32", "f16", "bf16", "e4m3", "e5m2")


def _check_outputs(plan: Plan, alone: dict[str, None], report: Report) -> None:
    """A block-scaled D has its NaN in the scales."""
    why = "a rank that waits in vain marks its results with NaN"
    d = FORMATS[plan.d]
    if not d.scale and d.element not in _WITH_NAN:
        message = f"all_reduce={plan.all_reduce!r} with d={plan.d!r}: {why}, and {plan.d} has none"
        report.refuse("all_reduce", message, {"d": "f32" if d.bits == 32 else "bf16"}, alone)
    if isinstance(plan.epilogue, Expr):
        for node in plan.epilogue.find("cast", "store"):
            if node.dtype not in _WITH_NAN:
                what = f"stores {node.name} as" if node.op == "store" else "casts to"
                message = (
                    f"all_reduce={plan.all_reduce!r} with an epilogue that {what} {node.dtype}: {why}, and "
                    f"{node.dtype} has none. Use a type that has, such as bf16, and convert after the call"
                )
                report.refuse("all_reduce", message, {"epilogue": None}, alone)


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
    }
    for key, conflict in conflicts.items():
        if isinstance(conflict, tuple):
            message = (
                f"all_reduce={plan.all_reduce!r} with {key}={getattr(plan, key)!s:.60}: it {conflict[0]}"
            )
            report.refuse("all_reduce", message, {key: conflict[1]}, alone)
    _check_outputs(plan, alone, report)
