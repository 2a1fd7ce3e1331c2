"""How a plan divides the columns of tensor memory."""

from __future__ import annotations

from typing import NamedTuple

from cutebuild.spec import terms
from cutebuild.spec.geometry import (
    ULTRA_K,
    ULTRA_SCALE_ATOMS,
    metadata_atoms,
    round_up,
    scale_tile,
    tmem_capacity,
    warp_tile,
)
from cutebuild.spec.plan import Plan
from cutebuild.spec.widening import converted_columns, most_copies, scale_ring

SHARED_TMEM_COLUMNS = 512  # an allocation of more is of all that the SM has, and exclusive


class TmemMap(NamedTuple):
    """Columns of tensor memory: two accumulators, which overlap if they must, then what the MMAs read."""

    width: int
    second: int
    a_scales: int
    b_scales: int
    a_metadata: int
    a_converted: int
    used: int

    @property
    def overlap(self) -> int:
        return self.width - self.second


def tmem_map(plan: Plan) -> TmemMap:
    width = terms.tmem_sums(plan) * round_up(warp_tile(plan).columns, 16)
    least = ULTRA_SCALE_ATOMS if plan.instruction_k == ULTRA_K else 0
    a_scales, b_scales = (
        4 * t.row_atoms * max(t.k_atoms, least) for t in (scale_tile(plan, x) for x in "ab")
    )
    if plan.widened:
        a_scales, b_scales = scale_ring(plan), 0
    others = a_scales + b_scales + 4 * metadata_atoms(plan)
    second = max(0, min(width, (tmem_capacity(plan) - others - width) // 16 * 16))
    end = second + width
    used = end + others + most_copies(plan) * converted_columns(plan)
    return TmemMap(width, second, end, end + a_scales, end + a_scales + b_scales, end + others, used)
