"""One pass from keywords to a plan, or to every rule that they break."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cutebuild.rules.hardware import CHIPS
from cutebuild.schedules import features, heuristic, stages, tiles, warps
from cutebuild.schedules.operands import draft_plan
from cutebuild.schedules.report import ASKED, Report, by_x
from cutebuild.schedules.request import Request, parse
from cutebuild.schedules.traits import schedule_name, traits
from cutebuild.spec import geometry
from cutebuild.spec.errors import Violation
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan, amend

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


def _attempt(request: Request, draft: Plan, tiling: heuristic.Tiling) -> tuple[Plan, Report]:
    report = Report()
    plan = amend(
        draft,
        tile=tiling.tile,
        cluster=tiling.cluster,
        cta_group=tiling.ctas,
        teams=tiling.teams,
        warp_grid=geometry.tmem_warp_grid(tiling.tile[0], tiling.ctas),
    )
    tiles.check_tile(plan, report)
    if report.violations and not request.tile:
        return plan, report
    if plan.mma == "tcgen05":
        plan = amend(plan, tmem_columns=tiles.check_tmem(plan, report))
    elif not any(violation.rule in ("tile_m", "tile_n") for violation in report.violations):
        plan = warps.divide(request, plan, report)
    plan = stages.budget(request, plan, report)
    tiles.check_cluster(plan, report)
    return plan, report


def _search(request: Request, draft: Plan) -> tuple[Plan, Report]:
    """The first tiling that is legal, or else the one whose faults are most the request's own."""
    failures = []
    for tiling in heuristic.tilings(request, draft):
        plan, report = _attempt(request, draft, tiling)
        broken = {violation.rule for violation in report.violations}
        if broken <= {"align_d", "stages", "cluster_k", "cluster_size"}:  # no other tiling would mend these
            return plan, report
        failures.append((any(rule.startswith("tile") for rule in broken), plan, report))
    return failures[0][1:] if request.tile else min(failures, key=lambda each: each[0])[1:]


def _instruction(plan: Plan) -> str:
    k, operand = plan.instruction_k, FORMATS[plan.a]
    scaling = f".block_scale.block{operand.block if operand.scale else 32}" * plan.kind.startswith("mx")
    if plan.mma == "tcgen05":
        shape = f"m{plan.tile[0]}n{plan.tile[1]}k{k}"
        return f"tcgen05.mma.cta_group::{plan.cta_group}.kind::{plan.kind}{scaling} {shape}"
    types = ".".join("tf32" if name == "f32" else FORMATS[name].element for name in (plan.a, plan.b))
    if plan.mma == "wgmma":
        return f"wgmma.mma_async.m64n{geometry.warp_tile(plan).columns}k{k}.{plan.acc}.{types}"
    kind = f".kind::{plan.kind}" * bool(scaling or min(operand.bits, FORMATS[plan.b].bits) < 8)
    return f"mma.sync.m16n8k{k}{kind}{scaling}.{plan.acc}.{types}"


def _mainloop(plan: Plan) -> tuple[str, str]:
    scaled = "_block_scaled" * bool(FORMATS[plan.a].scale)
    if plan.mma == "tcgen05":
        who = (
            "a pair of CTAs shares each MMA and its B"
            if plan.cta_group == 2
            else "each CTA issues its own MMAs"
        )
        scaled += "_k96" * (plan.instruction_k == geometry.ULTRA_K)
        return f"tcgen05_{plan.cta_group}sm{scaled}", f"{who}; one accumulator drains while the next fills"
    if plan.teams == 2:
        return (
            f"{plan.mma}_pingpong{scaled}",
            "two teams take tiles in turn, so one drains while one multiplies",
        )
    return f"{plan.mma}_cooperative{scaled}", "all math warps share each tile"


def _finish(request: Request, plan: Plan, instruction_reason: str, report: Report) -> Plan:
    """Name the parts, and say why each was chosen."""
    named = traits(request.schedule).concrete
    schedule = plan.schedule if named else schedule_name(plan)
    (mainloop, mainloop_reason), instruction = _mainloop(plan), _instruction(plan)
    estimate = f"the best estimate for {by_x(plan.problem)}" if plan.problem and all(plan.problem) else ""
    chosen = estimate or "the first legal choice for a large problem"
    if geometry.promotion_columns(plan):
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
    walk = "resident CTAs walk the tiles" if plan.scheduler == "persistent" else "one CTA for each tile"
    report.note("scheduler", plan.scheduler, walk)
    report.note("smem", f"{plan.smem_bytes:,} bytes", f"of {CHIPS[plan.arch].smem_bytes:,}")
    if plan.tmem_columns:
        overlap = geometry.tmem_map(plan).overlap
        shared = f", which share {overlap} columns" * bool(overlap)
        scales = ", and one stage's scales" * bool(FORMATS[plan.a].scale)
        report.note("tmem", f"{plan.tmem_columns} columns", f"two accumulators{shared}{scales}")
    rank = {subject: index for index, subject in enumerate(_READING_ORDER)}
    decisions = sorted(report.decisions, key=lambda each: rank.get(each.subject, len(rank)))
    return amend(
        plan, schedule=schedule, mainloop=mainloop, instruction=instruction, decisions=tuple(decisions)
    )


def resolve(keywords: Mapping[str, Any]) -> Plan | list[Violation]:
    report = Report()
    request = parse(keywords, report)
    arch = features.choose_arch(request, report)
    request = features.check_mma(features.check_tags(request, arch, report), arch, report)
    features.check_options(request, arch, report)
    draft, instruction_reason = draft_plan(request, arch, report)
    if draft.mma == "wgmma":
        draft = amend(draft, mma=warps.hopper_mma(request, draft))
    plan, last = _search(request, draft)
    if violations := report.violations + last.violations:
        return violations
    report.decisions += last.decisions
    return _finish(request, plan, instruction_reason, report)
