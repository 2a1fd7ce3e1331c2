"""The rules of gather and scatter. None looks at the tile."""

from __future__ import annotations

from cutebuild.schedules.report import Report
from cutebuild.spec import geometry, indexing, sparsity, swap
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import gating
from cutebuild.spec.parts.choose import built_in
from cutebuild.spec.parts.reductions import NO_ALL_REDUCE
from cutebuild.spec.plan import Plan


def check(draft: Plan, report: Report) -> None:
    plan = swap.as_asked(draft)
    for name in indexing.indices(plan):
        without, kind = {name: False}, "store" if name == "scatter_d" else "loader"
        if plan.group_by == "list":
            message = f"{name}=True with group_by='list': the problems of a list take no index vectors"
            report.refuse("index_form", message, {"group_by": "m"}, without)
        if plan.all_reduce:
            message = f"{name}=True: there is no kernel yet for an index vector with an all-reduce"
            report.refuse("index_form", message, NO_ALL_REDUCE, without)
        if any(part.kind == kind for part in plan.own_parts):
            message = f"{name}=True is a {kind} of ours, and the request gives its own"
            report.refuse("index_form", message, {kind: None}, without)
        if name != "scatter_d":
            _check_gather(plan, name, report)
        elif plan.layout_d != "row":
            message = "scatter_d=True writes whole rows, so it needs layout_d='row', not 'col'"
            report.refuse("index_layout", message, {"layout_d": "row"}, without)


def _check_gather(plan: Plan, name: str, report: Report) -> None:
    operand, without = name[-1], {name: False}
    if operand == "b" and plan.group_by != "k":
        message = f"gather_b=True indexes the K of a product with group_by='k', not {plan.group_by!r}"
        along_k = {"group_by": "k", "layout_a": "col", "layout_b": "row"}
        report.refuse("index_form", message, along_k, without)
        return
    if operand == "b" and gating(plan.epilogue) == "halves":
        message = "gather_b=True copies one run of each of B's rows, and gate and up in halves are two"
        report.refuse("index_form", message, {"epilogue": None}, without)
    if plan.group_by != "k" and plan.layout_a != "row":
        message = "gather_a=True reads whole rows, so it needs layout_a='row', not 'col'"
        report.refuse("index_layout", message, {"layout_a": "row"}, without)
    if operand == sparsity.operand(plan):
        message = f"{name}=True: the metadata of a sparse {operand.upper()} interleaves its rows"
        report.refuse("index_form", message, {"sparse": False}, without)
    if plan.cp_async and built_in(plan).loader.relays:  # type: ignore[attr-defined]
        message = f"{name}=True: beside {plan.mma}, the warps that cp.async needs leave none to gather"
        aligned = dict.fromkeys(("schedule", "align_a", "align_b"))
        report.refuse("index_form", message, aligned, without)
    elif plan.cp_async and getattr(plan, f"align_{operand}") * FORMATS[getattr(plan, operand)].bits % 128:
        message = f"{name}=True copies 16 aligned bytes at a time, and align_{operand} promises fewer"
        report.refuse("index_layout", message, {f"align_{operand}": None}, without)
    if misfit := _misfit(plan, operand):
        reason, other = misfit
        message = f"{name}=True with {operand}={getattr(plan, operand)!r}: {reason}"
        report.refuse("gather_type", message, {operand: other}, {"a": other, "b": other}, without)


def _misfit(plan: Plan, operand: str) -> tuple[str, str] | None:
    """Why lanes cannot copy the operand, and the nearest format that they can."""
    format = FORMATS[getattr(plan, operand)]
    if format.bits == 32 and not (plan.cp_async or plan.fast_fp32):
        return "TMA rounds f32 to TF32 as it loads, and a gather only copies", "bf16"
    if format.bits < 8 and plan.kind.endswith("f8f6f4") and not plan.widened:
        reason = f"TMA unpacks its elements for the {plan.kind} MMA, and a gather only copies"
        return reason, "mxfp8" if format.scale else "e4m3"
    if format.is_prepared or (format.is_blockwise and geometry.blockwise_weight(plan)):
        return "in this product that is the format of a weight, whose rows are read in order", "bf16"
    if format.name == "s4":
        return "an entry of -1 gathers bytes of zero, which in s4 stand for -8", "int4_row"
    if format.block_rows > 1:
        return f"{format.block_rows} rows share each scale, and a gather would part them", "fp8_1x128"
    return None
