"""The dozen kernels that between them serve one weight best, at every M.

The search takes some 20 ms a weight, which is nothing beside a build and too much for `select`.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from cutebuild.schedules import resolve
from cutebuild.schedules.heuristics.candidates import Tiling
from cutebuild.schedules.heuristics.search_space import all_tilings, by_cost, cost, search_space
from cutebuild.schedules.select import select
from cutebuild.spec.plan import Plan

KERNELS = 12
# Values of M, with how much each counts: decoding and whole powers of two are what models mostly run.
_ROWS = {64 * round(2 ** (i / 4)): 1 for i in range(4, 30)} | {8 << i: 3 for i in range(11)}


def _plan(keywords: Mapping[str, Any], tiling: Tiling) -> Plan | None:
    return next(resolve.ranked(keywords, lambda request, draft: [tiling]), None)


@lru_cache(maxsize=1024)
def _shortlist(request: tuple[tuple[str, Any], ...], n: int, k: int, batches: int) -> list[Tiling]:
    """A greedy cover: each next tiling takes the most off the others' times, as a share of the best."""
    keywords = {**dict(request), "problem": (1, n, k, batches)}
    draft = resolve.begin(keywords)[1]
    space, groups = search_space(draft.request, draft.plan), batches if draft.plan.group_by == "m" else 1
    sizes = [(n, m, k, batches) if draft.request.swap_ab else (m * groups, n, k, batches) for m in _ROWS]
    times = {x: [cost(space, x, *size) for size in sizes] for x in all_tilings(space, space.tile_ks[0])}
    fastest = map(min, zip(*times.values(), strict=True))
    scales = [weight / time for weight, time in zip(_ROWS.values(), fastest, strict=False)]
    chosen, so_far = list[Tiling](), [float("inf")] * len(sizes)
    while times and len(chosen) < KERNELS:
        best = min(times, key=lambda x: sum(map(float.__mul__, map(min, so_far, times[x]), scales)))
        own = times.pop(best)
        if _plan(keywords, best):
            chosen.append(best)
            so_far = list(map(min, so_far, own))
    return chosen


def choose(request: Mapping[str, Any], problem: tuple[int, ...]) -> Plan:
    """As `select(**request, problem=problem)`, from the weight's shortlist."""
    plain, (m, n, k, batches) = select(**request, problem=problem), (*problem, 1)[:4]
    keywords = {**request, "problem": problem}
    draft = resolve.begin(keywords)[1]
    if draft.request.tile or 0 in problem:
        return plain
    size = (n, m, k, batches) if draft.request.swap_ab else (m, n, k, batches)
    shortlist = _shortlist(tuple(sorted(request.items())), n, k, batches)
    ranked = by_cost(search_space(draft.request, draft.plan), shortlist, *size)
    return next(filter(None, (_plan(keywords, tiling) for tiling in ranked)), plain)
