"""One pass from keywords to a plan, or to every rule that they break."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import compress
from typing import TYPE_CHECKING, Any

from cutebuild.schedules import drafts, features, mixed_input, own_parts, tiles
from cutebuild.schedules.builders import BUILDERS
from cutebuild.schedules.builders.epilogue import with_store_and_stages
from cutebuild.schedules.builders.scheduler import check_scheduling, default_reduction
from cutebuild.schedules.drafts import Draft
from cutebuild.schedules.heuristics.candidates import Tiling
from cutebuild.schedules.heuristics.rows import as_ranked, typical_k
from cutebuild.schedules.heuristics.search_space import SearchSpace, all_tilings, search_space
from cutebuild.schedules.naming import finish
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import Request, parse
from cutebuild.spec import geometry, sums
from cutebuild.spec.errors import Violation
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan, amend

if TYPE_CHECKING:
    from cutebuild.schedules.heuristics.ranking import Ranking

Tilings = Callable[[Request, Plan], Iterable[Tiling]]

_INVARIANT_ROWS = 256  # the M whose tile serves every M, where the tile decides how a row's sum is rounded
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
    plan = with_store_and_stages(request, plan, tiling, report)
    tiles.check_cluster(plan, report)
    if not (report.violations or draft.violations):
        own_parts.check(plan, report)
    return plan, report


def _space(first: Draft) -> SearchSpace:
    space = search_space(first.request, first.plan)
    return space if first.allows_fp8 else space._replace(inputs=space.inputs._replace(swaps_to_fp8=False))


def shortlist(request: Request, first: Draft) -> Ranking:
    """That of the weight in the request's problem."""
    from cutebuild.schedules.heuristics import ranking  # and numpy, which only a problem needs

    def accepts(tiling: Tiling) -> bool:
        return any(not report.violations for *_, report in _attempts(request, first, [tiling]))

    size, space = [*(first.request.problem or ())], _space(first)
    size[bool(first.request.swap_ab)] = 0
    size[2] = typical_k(size[2], [*compress(space.inputs.pitches, space.inputs.k_major)])
    weight = replace(first.request, problem=tuple(size))
    return ranking.shortlist(ranking.Weight(weight, space, request.layout_a, accepts))


def _promising(request: Request, first: Draft) -> Iterator[Tiling]:
    """The tilings that agree with what the request fixes, the most promising first."""
    own = first.request
    space = _space(first)
    problem = as_ranked(request.problem or (0, 0, 0), request.layout_a, bool(own.swap_ab))
    # For a given tile, the choice between one CTA and a pair is CUTLASS's.
    ranks = all(problem) and not (first.violations or (own.tile and space.inputs.builder.pairs_ctas))
    best = shortlist(request, first).by_cost(problem)[:1] if ranks and not own.tile else []
    yield from best
    for tile_k in space.tile_ks[: 1 if own.tile else None]:
        if ranks:
            from cutebuild.schedules.heuristics import ranking

            yield from (x for x in ranking.of_space(space, tile_k).by_cost(problem) if x not in best)
        else:
            yield from all_tilings(space._replace(knows_size=False), tile_k)
    if space.swaps:  # their candidates may all be swapped
        yield from all_tilings(space._replace(knows_size=False, swaps=False), space.tile_ks[0])


def _attempts(
    request: Request, first: Draft, tilings: Iterable[Tiling]
) -> Iterator[tuple[Draft, Plan, Report]]:
    """An attempt at each tiling, but for those whose own draft is illegal.

    A tiling that the FP8 MMA can run always gets it, so that a plan follows from its keywords.
    """
    own = bool(first.request.swap_ab), first.plan.mma, first.allows_fp8
    made = {own: first}
    for tiling, allows_fp8 in ((x, y) for x in tilings for y in dict.fromkeys((True, first.allows_fp8))):
        key = own[0] if tiling.swap_ab is None else tiling.swap_ab, tiling.mma or own[1], allows_fp8
        if key != own and (first.violations or (request.sparse and key[0] != own[0])):
            continue  # a swap would also change which operand is the sparse one
        if key not in made:
            made[key] = drafts.draft(replace(request, swap_ab=key[0], mma=key[1]), first.plan.arch, key[2])
        if key == own or not made[key].violations:
            yield made[key], *_attempt(made[key], tiling)


def _in_16_bits(request: Request, first: Draft) -> Draft | None:
    """For int4 against e4m3, the draft to try where no tiling suits the FP8 MMA."""
    if first.allows_fp8 and mixed_input.fp8_operand(FORMATS[first.plan.a], FORMATS[first.plan.b]):
        return drafts.draft(request, first.plan.arch, allows_fp8=False)
    return None


def _search(request: Request, first: Draft) -> tuple[Draft, Plan, Report]:
    """The first tiling that is legal, or else the one whose faults are most the request's own."""
    failures = []
    for draft, plan, report in _attempts(request, first, _promising(request, first)):
        broken = {violation.rule for violation in report.violations}
        if not broken or (draft is first and broken <= _BEYOND_TILINGS):
            return draft, plan, report
        at_fault = not request.tile and any(rule.startswith("tile") for rule in broken)
        failures.append(((draft is not first, at_fault), (draft, plan, report)))
    if wide := _in_16_bits(request, first):
        return _search(request, wide)
    return min(failures, key=lambda each: each[0])[1]


def begin(keywords: Mapping[str, Any]) -> tuple[Request, Draft, Report]:
    report = Report()
    request = parse(keywords, report)
    arch = features.choose_arch(request, report)
    request = features.check_epilogue_tag(features.check_schedule(request, arch, report), arch, report)
    request = features.check_form(request, report)
    if request.batch_invariant and request.problem and sums.sums_rows(request.epilogue):
        request = replace(request, problem=(_INVARIANT_ROWS, *request.problem[1:3]))
    return request, drafts.draft(request, arch), report


def resolve(keywords: Mapping[str, Any]) -> Plan | list[Violation]:
    request, first, report = begin(keywords)
    draft, plan, last = _search(request, first)
    if violations := report.violations + draft.violations + drafts.as_asked(draft.request, last.violations):
        return violations
    return finish(request, draft, plan, report.decisions + last.decisions)


def ranked(keywords: Mapping[str, Any], tilings: Tilings | None = None) -> Iterator[Plan]:
    """Every legal candidate, the best first. That one is what `resolve` gives."""
    request, first, report = begin(keywords)
    start, is_found = None if report.violations or first.violations else first, False
    while start and not is_found:
        tried = tilings(start.request, start.plan) if tilings else _promising(request, start)
        for draft, plan, last in _attempts(request, start, tried):
            if not last.violations:
                is_found = True
                yield finish(request, draft, plan, report.decisions + last.decisions)
        start = _in_16_bits(request, start)
