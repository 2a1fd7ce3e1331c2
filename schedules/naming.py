"""A finished choice in words: the names of its parts, and the reason for each."""

from __future__ import annotations

from cutebuild.schedules import scheduling, warps
from cutebuild.schedules.drafts import Draft
from cutebuild.schedules.report import ASKED, Report, by_x
from cutebuild.schedules.request import Request
from cutebuild.schedules.traits import schedule_name, traits
from cutebuild.spec import geometry, sparsity, swap
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.formats import FORMATS, HALVED
from cutebuild.spec.plan import Decision, Plan, amend

_READING_ORDER = (
    "arch",
    "schedule",
    "mainloop",
    "instruction",
    "tile",
    "cluster",
    "warps",
    "stages",
    "epilogue",
)


def _instruction(plan: Plan) -> str:
    k, operand, sp = (
        plan.instruction_k,
        FORMATS[plan.widened or HALVED.get(plan.a, plan.a)],
        ".sp" * plan.sparse,
    )
    scaling = f".block_scale.block{operand.block if operand.mma_scale else 32}" * plan.kind.startswith("mx")
    if plan.mma == "tcgen05":
        shape = f"m{plan.tile[0]}n{plan.tile[1]}k{k}"
        return f"tcgen05.mma{sp}.cta_group::{plan.cta_group}.kind::{plan.tcgen05_kind}{scaling} {shape}"
    types = ".".join("tf32" if plan.kind == "tf32" else plan.multiplied(x).element for x in "ab")
    if plan.mma == "wgmma":
        return f"wgmma.mma_async{sp}.m64n{geometry.warp_tile(plan).columns}k{k}.{plan.acc}.{types}"
    kind = f".kind::{plan.kind}" * bool(scaling or min(operand.bits, plan.multiplied("b").bits) < 8)
    return f"mma{sp}.sync.m16n8k{k}{kind}{scaling}.{plan.acc}.{types}"


def _mainloop(plan: Plan) -> tuple[str, str]:
    scaled = "_block_scaled" * bool(plan.multiplied("a").mma_scale) + f"_{plan.operands}".removeprefix(
        "_plain"
    )
    if plan.mma == "tcgen05":
        who = (
            "a pair of CTAs shares each MMA and its B"
            if plan.cta_group == 2
            else "each CTA issues its own MMAs"
        )
        scaled += "_k96" * (plan.instruction_k == geometry.ULTRA_K)
        return f"tcgen05_{plan.cta_group}sm{scaled}", f"{who}; one accumulator drains while the next fills"
    if plan.consumer_groups == 2:
        return (
            f"{plan.mma}_pingpong{scaled}",
            "two consumer warp groups take tiles in turn, so one drains while one multiplies",
        )
    return f"{plan.mma}_cooperative{scaled}", "all math warps share each tile"


def finish(original: Request, draft: Draft, plan: Plan, earlier: list[Decision]) -> Plan:
    """Name the parts, and say why each was chosen."""
    request, instruction_reason = draft.request, draft.instruction_reason
    asked, report = swap.as_asked(plan) if request.swap_ab else plan, Report(decisions=earlier)
    if request.swap_ab:
        why = ASKED if original.swap_ab else "few rows suit the MMA's N better than its M"
        report.note("swap_ab", True, f"{why}; the tile and the cluster are those of the transposed product")
    named = traits(request.schedule).concrete
    schedule = plan.schedule if named else schedule_name(plan)
    (mainloop, mainloop_reason), instruction = _mainloop(plan), _instruction(plan)
    estimate = f"the best estimate for {by_x(asked.problem)}" if asked.problem and all(asked.problem) else ""
    chosen = estimate or "the first legal choice for a large problem"
    if geometry.promotion_columns(plan) and plan.operands != "blockwise":
        instruction_reason += "; sums are promoted to f32 as it goes (fast_accum=False)"
    report.note("schedule", schedule, ASKED if named else "CUTLASS's name for these types and this mainloop")
    report.note("mainloop", mainloop, mainloop_reason)
    report.note("instruction", instruction, instruction_reason)
    report.note("tile", by_x(plan.tile), ASKED if request.tile else chosen)
    only = "this chip has no multicast" if CHIPS[plan.arch].max_cluster == 1 else chosen
    report.note("cluster", by_x(plan.cluster), ASKED if request.cluster else only)
    if plan.mma != "tcgen05":
        registers = f"{warps.accumulator_registers(plan)} accumulator registers a thread"
        report.note("warps", by_x(plan.warp_grid), f"the {plan.warp_policy} partition, {registers}")
    if plan.sparse:
        route = (
            "with each stage" if plan.metadata == "smem" else "from L2, as two stages leave no room for it"
        )
        pattern = sparsity.pattern_of(plan.kind)
        report.note(
            "sparse", pattern, f"{'B' if request.swap_ab else 'A'} is compressed; its metadata comes {route}"
        )
    if plan.widened:
        where = {"warp": "in registers", "wgmma": "in shared memory, by the math warps"}
        report.note(
            "widened", f"to {plan.widened}", where.get(plan.mma, "in shared memory, by four more warps")
        )
    promised = ASKED if request.align_a and request.align_b else "the least that TMA needs"
    report.note("alignment", f"A {asked.align_a}, B {asked.align_b}", f"elements, {promised}")
    scheduling.note_scheduling(request, plan, chosen, report)
    capacity = f"of {CHIPS[plan.arch].smem_bytes:,}"
    if (used := geometry.smem_map(plan).used) < plan.smem_bytes:
        capacity += f"; {used:,} are used, and the rest keep out CTAs that would find no tensor memory"
    report.note("smem", f"{plan.smem_bytes:,} bytes", capacity)
    if plan.tmem_columns:
        overlap = geometry.tmem_map(plan).overlap
        shared = f", which share {overlap} columns" * bool(overlap)
        scales = ", and one stage's scales" * bool(plan.multiplied("a").mma_scale)
        report.note("tmem", f"{plan.tmem_columns} columns", f"two accumulators{shared}{scales}")
    rank = {subject: index for index, subject in enumerate(_READING_ORDER)}
    decisions = sorted(report.decisions, key=lambda each: rank.get(each.subject, len(rank)))
    return amend(
        asked, schedule=schedule, mainloop=mainloop, instruction=instruction, decisions=tuple(decisions)
    )
