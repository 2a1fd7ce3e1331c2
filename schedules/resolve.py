"""One pass from keywords to a plan, or to every rule that they break."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from cutebuild.schedules import drafts, features, own_parts, tiles
from cutebuild.schedules.builders import BUILDERS
from cutebuild.schedules.builders.epilogue import with_store_and_stages
from cutebuild.schedules.builders.scheduler import check_scheduling, default_reduction
from cutebuild.schedules.drafts import Draft
from cutebuild.schedules.heuristics import ranking
from cutebuild.schedules.heuristics.candidates import Tiling
from cutebuild.schedules.naming import finish
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import Request, parse
from cutebuild.spec import geometry
from cutebuild.spec.errors import Violation
from cutebuild.spec.plan import Plan, amend

Tilings = Callable[[Request, Plan], Iterable[Tiling]]

_BEYOND_TILINGS = {"align_d", "stages", "cluster_k"}  # no other tiling would mend these


def _attempt(draft: Draft, tiling: Tiling) -> tuple[Plan, Report]:
    request, report = draft.request, Report()
    split_k, scheduler = tiling.split_k or draft.plan.split_k, tiling.scheduler or draft.plan.scheduler
    plan = amend(
        draft.plan,
        tile=tiling.tile,
        cluster=tiling.cluster,
        cta_group=tiling.ctas,
        consumer_groups=tiling.consumer_groups,
        warp_grid=geometry.tmem_warp_grid(tiling.tile[0], tiling.ctas),
        split_k=split_k,
        scheduler=scheduler,
        reduction=default_reduction(split_k, scheduler, tiling.reduction or request.reduction),
    )
    if not draft.violations:
        check_scheduling(request, plan, report)
    builder = BUILDERS[plan.mma]
    builder.check_tile_mn(plan, report)
    tiles.check_k(plan, report)
    for operand in "ab":
        tiles.check_lines(plan, operand, report)
    if report.violations and not request.tile:
        return plan, report
    has_shape = not any(violation.rule in ("tile_m", "tile_n") for violation in report.violations)
    plan = builder.place_accumulator(request, plan, has_shape, report)
    plan = with_store_and_stages(request, plan, tiling.stages, report)
    tiles.check_cluster(plan, report)
    if not (report.violations or draft.violations):
        own_parts.check(plan, report)
    return plan, report


def _attempts(
    request: Request, first: Draft, tilings: Tilings = ranking.tilings
) -> Iterator[tuple[Draft, Plan, Report]]:
    """Each candidate of the heuristic, in its order, but for those whose own draft is illegal."""
    own = bool(first.request.swap_ab), first.plan.mma
    made = {own: first}
    for tiling in tilings(first.request, first.plan):
        key = own[0] if tiling.swap_ab is None else tiling.swap_ab, tiling.mma or own[1]
        if key != own and (first.violations or (request.sparse and key[0] != own[0])):
            continue  # a swap would also change which operand is the sparse one
        if key not in made:
            made[key] = drafts.draft(replace(request, swap_ab=key[0], mma=key[1]), first.plan.arch)
        if key == own or not made[key].violations:
            yield made[key], *_attempt(made[key], tiling)


def _search(request: Request, first: Draft) -> tuple[Draft, Plan, Report]:
    """The first tiling that is legal, or else the one whose faults are most the request's own."""
    failures = []
    for draft, plan, report in _attempts(request, first):
        broken = {violation.rule for violation in report.violations}
        if not broken or (draft is first and broken <= _BEYOND_TILINGS):
            return draft, plan, report
        at_fault = not request.tile and any(rule.startswith("tile") for rule in broken)
        failures.append(((draft is not first, at_fault), (draft, plan, report)))
    return min(failures, key=lambda each: each[0])[1]


def begin(keywords: Mapping[str, Any]) -> tuple[Request, Draft, Report]:
    report = Report()
    request = parse(keywords, report)
    arch = features.choose_arch(request, report)
    request = features.check_epilogue_tag(features.check_schedule(request, arch, report), arch, report)
    request = features.check_form(request, report)
    return request, drafts.draft(request, arch), report


def resolve(keywords: Mapping[str, Any]) -> Plan | list[Violation]:
    request, first, report = begin(keywords)
    draft, plan, last = _search(request, first)
    if violations := report.violations + draft.violations + drafts.as_asked(draft.request, last.violations):
        return violations
    return finish(request, draft, plan, report.decisions + last.decisions)


def ranked(keywords: Mapping[str, Any], tilings: Tilings = ranking.tilings) -> Iterator[Plan]:
    """Every legal candidate, the best first. That one is what `resolve` gives."""
    request, first, report = begin(keywords)
    if not (report.violations or first.violations):
        for draft, plan, last in _attempts(request, first, tilings):
            if not last.violations:
                yield finish(request, draft, plan, report.decisions + last.decisions)
