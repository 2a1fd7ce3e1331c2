"""The legal completions of a partial request, over a grid of tiles and clusters."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import product
from typing import Any

from cutebuild.schedules import tiles
from cutebuild.schedules.builders import BUILDERS
from cutebuild.schedules.heuristics.candidates import Tiling
from cutebuild.schedules.operands import ULTRA_TILE_K
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import Request, parse
from cutebuild.schedules.resolve import ranked
from cutebuild.schedules.traits import traits
from cutebuild.spec import geometry
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.plan import Plan, amend

CLUSTERS = [(m, n, 1) for m, n in product((1, 2, 4), repeat=2)]
STAGE_INSTRUCTIONS = (2, 4, 8)  # a stage's K, in MMAs


def _tiles(draft: Plan, count: int) -> Iterator[tuple[int, ...]]:
    tile_ks = [draft.instruction_k * steps for steps in STAGE_INSTRUCTIONS]
    if draft.instruction_k == geometry.ULTRA_K:
        tile_ks = [ULTRA_TILE_K]
    return product(*BUILDERS[draft.mma].tile_grid(draft, count), tile_ks)


def _grid(request: Request, draft: Plan) -> Iterator[Tiling]:
    """Every tile for 1SM or 2SM, or Cooperative or Pingpong, in the least cluster that the request allows."""
    builder = BUILDERS[draft.mma]
    fixed = builder.fixed_members(request)
    for count in (fixed,) if fixed else (1, 2):
        ctas, consumer_groups = (count, 1) if builder.pairs_ctas else (1, count)
        down, across, _ = request.fallback_cluster or (ctas, 1, 1)
        cluster = request.cluster or (down * (2 if request.fallback_cluster else 1), across, 1)
        for m, n, k in (request.tile,) if request.tile else _tiles(draft, count):
            yield Tiling((m, n, k), cluster, ctas, consumer_groups)


def _in_each_cluster(plan: Plan) -> Iterator[Plan]:
    """The plan in each legal cluster. Nothing else in it depends on that, so one rule is asked again."""
    for cluster in CLUSTERS if CHIPS[plan.arch].max_cluster > 1 else CLUSTERS[:1]:
        report, moved = Report(), amend(plan, cluster=cluster)
        tiles.check_cluster(moved, report)
        if not report.violations:
            yield moved


def _with_each_store(keywords: Mapping[str, Any], request: Request) -> Iterator[Plan]:
    plans = list(ranked(keywords, _grid))
    yield from plans
    if traits(request.epilogue_schedule).store is None:
        for name in dict.fromkeys(
            BUILDERS[plan.mma].epilogue_schedule(plan, "direct") for plan in plans if plan.is_staged
        ):
            yield from ranked({**keywords, "epilogue_schedule": name}, _grid)


def completions(keywords: Mapping[str, Any]) -> Iterator[Plan]:
    """The legal plans: with no `arch`, for every chip that runs the schedule."""
    request = parse(keywords, Report())
    for arch in (request.arch,) if request.arch else traits(request.schedule).chips:
        for plan in dict.fromkeys(_with_each_store({**keywords, "arch": arch}, request)):
            yield from (plan,) if request.cluster else _in_each_cluster(plan)
