"""The order in which the builder tries tilings for a problem. The first one that the rules accept wins.

A weight meets every number of tokens, and each new kernel takes a second to build. So the first choices are
those on the weight's shortlist: the two dozen at most that between them serve it best, at every number.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from cutebuild.schedules.heuristics import correction, cost
from cutebuild.schedules.heuristics.candidates import Tiling
from cutebuild.schedules.heuristics.search_space import SearchSpace, all_tilings
from cutebuild.schedules.request import Request

KERNELS = 24
# Numbers of tokens, with how much each counts: decoding and whole powers of two are what models mostly run.
_TOKENS = {8 * round(2 ** (i / 8)): 1 for i in range(12, 89)} | {8 << i: 3 for i in range(11)}
# The M of a column-major A is more often a layer's width, in its gradient. A tile suits few of those.
_WIDTHS = {32 * round(2 ** (i / 32)): 1 for i in range(128, 321)} | _TOKENS
# The speed-up that a split through global memory must promise, for its f32 copies of D.
_WORTH_A_WORKSPACE = 1.1
_WORTH_ANOTHER_FORM = 1.05  # and another cluster or schedule for a given tile, for its kernel
_WORTH_A_KERNEL = 0.005  # the least gain, summed over those values


class Ranking(NamedTuple):
    """Some tilings of a space, ready to be ranked for any problem."""

    space: SearchSpace
    tilings: Sequence[Tiling]
    profiles: cost.Profile
    handicaps: np.ndarray
    distrust: np.ndarray  # of the correction

    def clocks(self, *problem: cost.Numbers) -> np.ndarray:
        handicaps = self.handicaps * self.distrust ** correction.applies(self.profiles, *problem)
        return cost.clocks(self.space.inputs.board, self.profiles, *problem) * handicaps

    def by_cost(self, problem: Sequence[int]) -> list[Tiling]:
        return [self.tilings[i] for i in self.clocks(*problem)[:, 0].argsort(kind="stable")]


@lru_cache(maxsize=256)
def of_space(space: SearchSpace, tile_k: int) -> Ranking:
    tilings = all_tilings(space, tile_k)
    profiles = cost.stack(cost.profile(space.inputs.variant(x.swap_ab, x.mma), x) for x in tilings)
    handicaps = _WORTH_A_WORKSPACE ** (profiles.split > profiles.layers)
    if space.tile:
        handicaps[1:] *= _WORTH_ANOTHER_FORM
    return Ranking(space, tilings, profiles, handicaps, correction.handicaps(profiles))


@dataclass(frozen=True)
class Weight:
    """A request whose problem has 0 tokens and a typical K, and whether the rules accept a tiling for it."""

    request: Request
    space: SearchSpace
    layout_a: str | None  # the caller's, before any swap
    accepts: Callable[[Tiling], bool] = field(compare=False)


@lru_cache(maxsize=1024)
def shortlist(weight: Weight) -> Ranking:
    """A greedy cover: each next tiling takes the most off the others' times, as a share of the best."""
    space, problem = weight.space, (*(weight.request.problem or ()), 1)[:4]
    every = of_space(space, space.tile_ks[0])
    groups = problem[3] if space.inputs.has_row_groups else 1
    rows = _WIDTHS if weight.layout_a == "col" else _TOKENS
    times = every.clocks(*(extent or groups * np.array([*rows], float) for extent in problem))
    times *= [*rows.values()] / times.min(0, initial=np.inf)
    chosen, so_far = list[int](), np.full(len(rows), np.inf)
    while len(chosen) < KERNELS:
        totals = np.minimum(times, so_far).sum(1)
        gaining = (i for i in totals.argsort(kind="stable") if totals[i] < so_far.sum() - _WORTH_A_KERNEL)
        for best in gaining:
            if weight.accepts(every.tilings[best]):
                break
            times[best] = np.inf
        else:
            break
        chosen.append(best)
        so_far = np.minimum(so_far, times[best])
    profiles = cost.Profile(*(column[chosen] for column in every.profiles))
    tilings = [every.tilings[i] for i in chosen]
    return Ranking(space, tilings, profiles, every.handicaps[chosen], every.distrust[chosen])
