"""The order in which the builder tries tilings. It only ranks: the first one that the rules accept wins."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from cutebuild import rules
from cutebuild.rules.hardware import CHIPS, INSTRUCTION_K_BITS, sm100_dense_is_2sm, tcgen05_m
from cutebuild.schedules.operands import ULTRA_TILE_K
from cutebuild.schedules.request import Request
from cutebuild.schedules.traits import traits
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.geometry import ULTRA_K
from cutebuild.spec.plan import Plan


class Tiling(NamedTuple):
    tile: tuple[int, int, int]
    cluster: tuple[int, int, int]
    ctas: int  # per MMA
    teams: int
    # None keeps what the request, or its default, says. The tile and the cluster are the kernel's own.
    swap_ab: bool | None = None
    mma: str | None = None
    split_k: int | None = None
    reduction: str | None = None
    scheduler: str | None = None
    stages: int | None = None  # the most that are worth having


class Rates(NamedTuple):
    """Round figures for a flagship board, per clock. They rank tilings and predict no time."""

    sms: int
    mma: int  # one SM's multiply-adds, times the bytes of an element
    l2: int  # bytes, over the whole chip
    dram: int


_RATES = {
    "sm90": Rates(132, 4096, 3200, 1750),
    "sm100": Rates(148, 8192, 5500, 4000),
    "sm103": Rates(148, 8192, 5500, 4000),
    "sm120": Rates(170, 1024, 3000, 700),
    "sm121": Rates(48, 1024, 1000, 110),
}
_SM_INTAKE = 56  # bytes that one SM can take in per clock
_TILE_CLOCKS, _CLUSTER_CLOCKS = 400, 500

# (M, N, teams or CTAs per MMA), in the order that suits a large problem.
_WGMMA = [
    *((128, n, 1) for n in (256, 192)),
    *((128, n, 2) for n in (128, 192, 64)),
    *((128, n, 1) for n in (224, 160, 128, 96, 64, 32)),
    *((64, n, teams) for n in (256, 128, 64, 32, 16) for teams in (2, 1)),
]
_WARP = [
    *((m, n, teams) for m, n in ((128, 128), (128, 64), (64, 128), (64, 64)) for teams in (1, 2)),
    *((m, n, teams) for m, n in ((32, 128), (32, 64), (16, 128), (16, 64), (32, 32)) for teams in (1, 2)),
]
_TCGEN05 = [
    *((128 * ctas, n, ctas) for n in (256, 192, 128, 64, 32) for ctas in (2, 1)),
    *((64 * ctas, n, ctas) for n in (256, 128, 64, 32) for ctas in (2, 1)),
]


def _depths(draft: Plan) -> tuple[int, ...]:
    """A stage's K: one 128-byte swizzle, or half of one where that would leave too few stages."""
    if draft.instruction_k == ULTRA_K:
        return (ULTRA_TILE_K,)
    full = draft.instruction_k * 1024 // INSTRUCTION_K_BITS
    return (full // 2,) if draft.mma == "warp" and draft.kind.startswith("mxf4") else (full, full // 2)


def _ctas_for(request: Request, draft: Plan, tile: tuple[int, int, int]) -> tuple[int, ...]:
    """CUTLASS's choice between one CTA and a pair first, and then the other."""
    cluster = request.cluster or (2 if tile[0] > 128 else 1, 1, 1)
    if not FORMATS[draft.a].mma_scale:
        pair = sm100_dense_is_2sm(tile, cluster)
    else:
        pair = tile[0] in (128, 256) and rules.is_2sm(tile, cluster, request.schedule)
    return (2, 1) if pair or tile[0] > 128 else (1, 2)


def _shapes(request: Request, draft: Plan, depth: int) -> Iterator[tuple[tuple[int, int, int], int]]:
    """Each tile, with its teams or its CTAs per MMA."""
    wanted, tcgen05 = traits(request.schedule), draft.mma == "tcgen05"
    fixed = (wanted.ctas or traits(request.epilogue_schedule).ctas) if tcgen05 else wanted.teams
    if request.tile:
        open_choice = _ctas_for(request, draft, request.tile) if tcgen05 else (1, 2)
        yield from ((request.tile, count) for count in ((fixed,) if fixed else open_choice))
        return
    if tcgen05 and not fixed and request.cluster and request.cluster[0] % 2:
        fixed = 1
    for m, n, count in _TCGEN05 if tcgen05 else _WGMMA if draft.mma == "wgmma" else _WARP:
        if fixed in (None, count) and (not tcgen05 or m in tcgen05_m(draft.kind, count)):
            yield (m, n, depth), count


def _clusters(request: Request, draft: Plan, ctas: int) -> list[tuple[int, int, int]]:
    if request.cluster:
        return [request.cluster]
    if draft.mma == "warp" or CHIPS[draft.arch].max_cluster == 1:
        return [(1, 1, 1)]
    if draft.mma == "wgmma":
        return [(2, 1, 1), (1, 1, 1), (1, 2, 1)] if request.problem else [(2, 1, 1)]
    return [(ctas, 1, 1)]


def _clocks(draft: Plan, problem: tuple[int, ...], tiling: Tiling) -> float:
    """Waves of tiles, each bound by its MMAs or its loads, and never faster than memory allows."""
    rates, (m, n, k) = _RATES[draft.arch], problem[:3]
    (rows, columns, _), (down, across, _), ctas, teams = tiling[:4]
    rows //= ctas
    k_bytes = k * (0.5 if draft.kind.startswith("mxf4") else 32 / draft.instruction_k)
    tiles = -(-m // (rows * down or 1)) * down * -(-n // (columns * across)) * across
    waves = -(-tiles // rates.sms)
    # Narrow instructions wait on shared memory, and a lone tcgen05 CTA with 64 rows idles half its lanes.
    lanes = 128 if draft.mma == "tcgen05" and ctas == 1 else rows
    multiply = lanes * max(columns, 32 + columns // 2) * k_bytes / rates.mma
    if draft.mma != "tcgen05" and teams == 1 and rows == 64:
        multiply *= 1.15  # one warpgroup alone leaves gaps between its MMAs
    real_rows, real_columns = min(rows, m), min(columns, n)
    load = (real_rows + real_columns / ctas) * k_bytes / _SM_INTAKE
    drains = 1 if teams == 2 or draft.mma == "tcgen05" else waves
    drain = drains * (rows * columns / 16 * teams + _TILE_CLOCKS)
    l2 = tiles * (real_rows / across + real_columns / down) * k_bytes / rates.l2
    bound = max(waves * max(multiply, load), l2, (m + n) * k_bytes / rates.dram)
    return bound + drain + 0.15 * l2 + _CLUSTER_CLOCKS * (down * across > 1)


def estimate(plan: Plan, problem: tuple[int, ...]) -> float:
    """Microseconds, at 1.7 GHz."""
    size = (problem[1], problem[0], problem[2]) if plan.swap_ab else problem
    return _clocks(plan, size, Tiling(plan.tile, plan.cluster, plan.cta_group, plan.teams)) / 1700


def tilings(request: Request, draft: Plan) -> Iterator[Tiling]:
    """The tilings that agree with what the request fixes, the most promising first."""
    tcgen05 = draft.mma == "tcgen05"
    for depth in _depths(draft)[: 1 if request.tile else None]:
        found = (
            Tiling(tile, cluster, count if tcgen05 else 1, 1 if tcgen05 else count)
            for tile, count in _shapes(request, draft, depth)
            for cluster in _clusters(request, draft, count)
        )
        if (problem := request.problem) and all(problem) and not (tcgen05 and request.tile):
            yield from sorted(found, key=lambda tiling: _clocks(draft, problem, tiling))
        else:
            yield from found
