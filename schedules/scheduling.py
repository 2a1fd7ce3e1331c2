"""How work is dealt out: the tile scheduler, a split K, and groups."""

from __future__ import annotations

from dataclasses import replace

from cutebuild.schedules.distributed import check_all_reduce
from cutebuild.schedules.report import ASKED, Report
from cutebuild.schedules.request import Request
from cutebuild.schedules.traits import traits
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan, amend

MAX_SPLIT_K = 64

_GROUP_LAYOUTS = {
    "m": {"layout_a": "row", "layout_c": "row", "layout_d": "row"},
    "k": {"layout_a": "col", "layout_b": "row"},
    "list": {},
}
_WALKS = {
    "persistent": "resident CTAs walk the tiles",
    "data_parallel": "one CTA for each tile",
    "clc": "a CTA that finishes takes over one that has not started",
    "stream_k": "the last wave's tiles are split along K to fill the GPU",
}
_GROUPS = {
    "m": "runs of A's rows, each with its own B, at offsets on the device",
    "k": "runs of K, each with its own D, at offsets on the device",
    "list": "a list of problems, each of its own size",
}


def _misplaced(request: Request | Plan, group_by: str) -> dict[str, str]:
    wanted = _GROUP_LAYOUTS[group_by].items()
    return {key: layout for key, layout in wanted if getattr(request, key) not in (None, layout)}


def choose_groups(request: Request) -> Request:
    """Groups of rows where the layouts allow them, and else a list."""
    if request.grouped and not request.group_by:
        return replace(request, group_by="list" if _misplaced(request, "m") else "m")
    return request


def default_reduction(split_k: int, scheduler: str, asked: str | None) -> str | None:
    return "global" if scheduler == "stream_k" else (asked or "global") if split_k > 1 else None


def with_scheduling(request: Request, draft: Plan) -> Plan:
    usual = "data_parallel" if traits(request.schedule).one_warpgroup else "persistent"
    scheduler, split_k = request.scheduler or usual, request.split_k or 1
    kept = (
        *("group_by", "raster", "swizzle", "fallback_cluster", "batch_invariant", "valid_rows"),
        *("all_reduce", "ranks", "multimem"),
    )
    return amend(
        draft,
        grouped=bool(request.group_by),
        scheduler=scheduler,
        split_k=split_k,
        reduction=default_reduction(split_k, scheduler, request.reduction),
        **{key: getattr(request, key) for key in kept},
    )


def _check_stream_k(request: Request, plan: Plan, report: Report) -> None:
    conflicts = {
        "split_k": plan.split_k > 1 and "chooses for itself where to split K",
        "reduction": request.reduction == "cluster" and "sums across clusters, so through global memory",
        "grouped": plan.grouped and "needs the number of tiles before the launch",
        "valid_rows": plan.valid_rows and "needs the number of tiles before the launch",
        "batch_invariant": plan.batch_invariant and "splits K in places that depend on M",
    }
    for key, reason in conflicts.items():
        if reason:
            message = f"scheduler='stream_k' with {key}={getattr(request, key)!r}: stream-K {reason}"
            report.refuse("stream_k", message, {"scheduler": None}, {key: None})


def _check_groups(plan: Plan, swapped: bool, report: Report) -> None:
    if swapped and (plan.grouped or plan.valid_rows):
        key = "grouped" if plan.grouped else "valid_rows"
        report.refuse("swap_ab", f"{key}=True counts the rows of the MMA's own A", {"swap_ab": False})
        return
    if not plan.group_by:
        return
    if plan.valid_rows:
        message = "valid_rows=True with grouped=True: the groups already say which rows there are"
        report.refuse("valid_rows", message, {"valid_rows": False})
    if wanted := _misplaced(plan, plan.group_by):
        needs = " and ".join(f"{key}={layout!r}" for key, layout in wanted.items())
        message = (
            f"group_by={plan.group_by!r} needs {needs}: TMA can start a group at any line, not within one"
        )
        report.refuse("group_layout", message, wanted, {"group_by": "list"})
    narrow = [name for name in (plan.a, plan.b) if FORMATS[name].scale or FORMATS[name].bits < 8]
    if plan.group_by == "k" and narrow:
        message = f"group_by='k' lets a group end anywhere along K, which would cut the blocks of {narrow[0]}"
        report.refuse("group_types", message, {"group_by": "list"})


def check_scheduling(request: Request, plan: Plan, report: Report) -> None:
    if plan.scheduler == "clc" and not CHIPS[plan.arch].has(Capability.CLUSTER_LAUNCH_CONTROL):
        message = f"scheduler='clc': {plan.arch} has no cluster launch control, which came with Blackwell"
        report.refuse("scheduler_arch", message, {"scheduler": None})
    if plan.scheduler == "stream_k":
        _check_stream_k(request, plan, report)
    if plan.split_k > MAX_SPLIT_K:
        message = f"split_k={plan.split_k}: one CTA adds up the parts in turn, so the limit is {MAX_SPLIT_K}"
        report.refuse("split_k", message, {"split_k": MAX_SPLIT_K})
    if request.reduction and not plan.reduction:
        message = f"reduction={request.reduction!r} says where the parts of a split K meet, and split_k is 1"
        report.refuse("split_k", message, {"split_k": 2}, {"reduction": None})
    if plan.reduction == "cluster" and plan.fallback_cluster:
        message = (
            "reduction='cluster' needs all the parts of K in one cluster, which a fallback would break up"
        )
        report.refuse("fallback_cluster", message, {"reduction": "global"}, {"fallback_cluster": None})
    _check_groups(plan, bool(request.swap_ab), report)
    check_all_reduce(plan, report)


def note_scheduling(request: Request, plan: Plan, estimate: str, report: Report) -> None:
    report.note("scheduler", plan.scheduler, _WALKS[plan.scheduler])
    if plan.split_k > 1:
        place = "the cluster's shared" if plan.reduction == "cluster" else "global"
        why = ASKED if request.split_k else estimate
        report.note("split_k", plan.split_k, f"{why}; the parts are summed in order through {place} memory")
    if plan.all_reduce:
        route = "multimem" if plan.multimem else "peer pointers"
        report.note("all_reduce", plan.all_reduce, f"over {plan.ranks} ranks, tile by tile, through {route}")
    if plan.group_by:
        report.note("group_by", plan.group_by, _GROUPS[plan.group_by])
