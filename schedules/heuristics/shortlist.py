"""The two dozen kernels, at most, that between them serve one weight best, at every M.

The search takes some 40 ms a weight, which is nothing beside a build and too much for `select`.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

from cutebuild.schedules import resolve
from cutebuild.schedules.heuristics.candidates import Tiling
from cutebuild.schedules.heuristics.search_space import SearchSpace, all_tilings, by_cost, cost, search_space
from cutebuild.schedules.select import select
from cutebuild.spec.plan import Plan

KERNELS = 24
# Values of M, with how much each counts: decoding and whole powers of two are what models mostly run.
_ROWS = {64 * round(2 ** (i / 4)): 1 for i in range(4, 30)} | {8 << i: 3 for i in range(11)}


def _plan(keywords: Mapping[str, Any], tiling: Tiling) -> Plan | None:
    return next(resolve.ranked(keywords, lambda request, draft: [tiling]), None)


class _Shortlist(NamedTuple):
    space: SearchSpace
    swapped: bool  # by the request itself
    tilings: list[Tiling]
    plans: dict[Tiling, Plan | None]  # each as it was made for the first problem that chose it


@lru_cache(maxsize=1024)
def _shortlist(request: tuple[tuple[str, Any], ...], n: int, k: int, batches: int) -> _Shortlist:
    """A greedy cover: each next tiling takes the most off the others' times, as a share of the best."""
    keywords = {**dict(request), "problem": (1, n, k, batches)}
    select(**keywords)  # raises if it is illegal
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
        if all(map(float.__ge__, own, so_far)):
            break
        if _plan(keywords, best):
            chosen.append(best)
            so_far = list(map(min, so_far, own))
    return _Shortlist(space, bool(draft.request.swap_ab), chosen, {})


def choose(request: Mapping[str, Any], problem: tuple[int, ...]) -> Plan:
    """The best plan for a problem among those on its weight's shortlist."""
    keywords, (m, n, k, batches) = {**request, "problem": problem}, (*problem, 1)[:4]
    if not request.get("tile") and 0 not in problem:
        space, swapped, tilings, plans = _shortlist(tuple(sorted(request.items())), n, k, batches)
        for tiling in by_cost(space, tilings, *((n, m) if swapped else (m, n)), k, batches):
            if tiling not in plans:
                plans[tiling] = _plan(keywords, tiling)
            if plan := plans[tiling]:
                return plan
    return select(**keywords)
