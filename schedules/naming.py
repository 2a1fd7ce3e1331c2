"""A finished choice in words: the names of its parts, and the reason for each."""

from __future__ import annotations

from cutebuild.schedules.builders import BUILDERS
from cutebuild.schedules.drafts import Draft
from cutebuild.schedules.report import ASKED, Report, by_x
from cutebuild.schedules.request import Request
from cutebuild.schedules.traits import traits
from cutebuild.spec import geometry, memory, register_budget, sparsity, swap, terms, widening
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.parts.base import Part
from cutebuild.spec.plan import Decision, Plan, amend

_READING_ORDER = (
    "arch",
    "schedule",
    "loader",
    "mainloop",
    "instruction",
    "tile",
    "cluster",
    "warps",
    "stages",
    "epilogue",
)


def _note_parts(request: Request, plan: Plan, estimate: str, report: Report) -> None:
    """Note what each part does. The mainloop, the MMA and our stores have their own lines."""

    def said(part: Part) -> str:
        text = part.summary.removesuffix(".")
        return text[:1].lower() + text[1:] if text[1:2].islower() or text[1:2] == " " else text or ASKED

    parts = plan.parts
    report.note("loader", parts.loader.name, said(parts.loader))
    report.note("scheduler", plan.scheduler, said(parts.scheduler))
    for part in plan.own_parts:
        if part.kind in ("mainloop", "store"):
            report.note(part.kind, part.name, said(part))
    if plan.scatter_d or plan.store == "staged":
        report.note("store", parts.store.name, said(parts.store))
    if plan.split_k > 1 and parts.reduction:
        report.note(
            "split_k", plan.split_k, f"{ASKED if request.split_k else estimate}; {said(parts.reduction)}"
        )
    if plan.all_reduce:
        route = "multimem" if plan.multimem else "peer pointers"
        report.note("all_reduce", plan.all_reduce, f"over {plan.ranks} ranks, tile by tile, through {route}")
    if plan.group_by:
        report.note("group_by", plan.group_by, said(parts.order))


def finish(original: Request, draft: Draft, plan: Plan, earlier: list[Decision]) -> Plan:
    """Name the parts, and say why each was chosen."""
    request, instruction_reason = draft.request, draft.instruction_reason
    asked, report = swap.as_asked(plan), Report(decisions=earlier)
    if request.swap_ab:
        why = ASKED if original.swap_ab else "few rows suit the MMA's N better than its M"
        if register_budget.transposed_steps(plan) and not original.swap_ab:
            why = "wgmma takes a transposed TF32 operand only as its A"
        report.note("swap_ab", True, f"{why}; the tile and the cluster are those of the transposed product")
    named, builder = traits(request.schedule).concrete, BUILDERS[plan.mma]
    schedule = plan.schedule if named else builder.schedule(plan)
    (mainloop, mainloop_reason), instruction = builder.mainloop(plan), builder.instruction(plan)
    mainloop += "_block_scaled" if plan.multiplied("a").mma_scale else ""
    mainloop += f"_{plan.operands}" if plan.operands not in ("plain", "terms") else ""
    mainloop += ("_complex" if plan.is_complex else "") + ("_fast_fp32" if plan.fast_fp32 else "")
    mainloop += "_k96" if plan.instruction_k == geometry.ULTRA_K else ""
    chosen = "the first legal choice for a large problem"
    if asked.problem and all(asked.problem):
        among = "" if request.tile else " on this weight's shortlist"
        chosen = f"the best estimate for {by_x(asked.problem)}{among}"
    if register_budget.sums_by_stage(plan) and plan.operands in ("plain", "sparse"):
        instruction_reason += "; sums are promoted to f32 as it goes (fast_accum=False)"
    if geometry.has_double_k(plan):
        instruction_reason += "; the tile suits the instruction with twice the K"
    if register_budget.transposed_steps(plan):
        instruction_reason += "; A is transposed on its way into registers"
    report.note("schedule", schedule, ASKED if named else "CUTLASS's name for these types and this mainloop")
    if plan.parts.mainloop in plan.own_parts:
        mainloop = plan.parts.mainloop.name
    else:
        report.note("mainloop", mainloop, mainloop_reason)
    report.note("instruction", instruction, instruction_reason)
    report.note("tile", by_x(plan.tile), ASKED if request.tile else chosen)
    only = "this chip has no multicast" if CHIPS[plan.arch].max_cluster == 1 else chosen
    report.note("cluster", by_x(plan.cluster), ASKED if request.cluster else only)
    if plan.sparse:
        route = (
            "with each stage" if plan.metadata == "smem" else "from L2, as two stages leave no room for it"
        )
        pattern = sparsity.pattern_of(plan)
        report.note(
            "sparse", pattern, f"{'B' if request.swap_ab else 'A'} is compressed; its metadata comes {route}"
        )
    if plan.operands == "terms":
        origin = "split from each stage" if plan.is_split else "as they are loaded"
        report.note(
            "terms",
            terms.count(plan),
            f"MMAs a step, on {terms.planes(plan)} planes of each operand, {origin}",
        )
    if plan.widened:
        where = (
            "in registers" if widening.converted_steps(plan) or plan.widened == "e4m3" else builder.conversion
        )
        if widening.converted_columns(plan):
            where = "into tensor memory, by more warps"
        report.note("converted", f"to {plan.widened}", where)
    promised = ASKED if request.align_a and request.align_b else "the least that TMA needs"
    if plan.cp_async and promised != ASKED:
        promised = "for cp.async's largest copies unless you asked for less"
    report.note("alignment", f"A {asked.align_a}, B {asked.align_b}", f"elements, {promised}")
    _note_parts(request, plan, chosen, report)
    capacity = f"of {CHIPS[plan.arch].smem_bytes:,}"
    if plan.tmem_columns and (used := memory.smem_map(plan).used) < plan.smem_bytes:
        capacity += f"; {used:,} are used, and the rest keep out CTAs that would find no tensor memory"
    report.note("smem", f"{plan.smem_bytes:,} bytes", capacity)
    builder.note_accumulator(plan, report)
    rank = {subject: index for index, subject in enumerate(_READING_ORDER)}
    decisions = sorted(report.decisions, key=lambda each: rank.get(each.subject, len(rank)))
    return amend(
        asked, schedule=schedule, mainloop=mainloop, instruction=instruction, decisions=tuple(decisions)
    )
