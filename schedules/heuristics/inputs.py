"""What the cost model is told: a chip's board, and a product's types."""

from __future__ import annotations

from functools import lru_cache
from math import ceil
from typing import NamedTuple

from cutebuild.schedules.builders import BUILDERS, Builder
from cutebuild.schedules.heuristics.candidates import Tiling
from cutebuild.schedules.stages import MIN_STAGES, stage_count
from cutebuild.spec import geometry, swap
from cutebuild.spec.arch import CHIPS, Board
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import gating
from cutebuild.spec.plan import Plan

_BARRIER_BYTES = 512
_HIDDEN_STAGING = 16 << 10  # bytes, under another consumer warp group's MMAs
# Counted in SASS, not fitted: an SM's clocks to convert one element, at four fifths of its rate of issue.
_CONVERT = {"s4": 0.026, "e2m1": 0.033, "e4m3": 0.028, "e5m2": 0.028}


class CostInputs(NamedTuple):
    """What the model needs of a request, with the operands as its kernel sees them."""

    board: Board
    smem: int
    builder: Builder
    a_bytes: float  # of an element, with its share of scales and metadata
    b_bytes: float
    pitches: tuple[float, float]  # the bytes that an element adds to a line of A, and of B
    k_major: tuple[bool, bool]  # whether those lines run along K
    mma_bytes: float  # of an element at the tensor core's rate
    d_bytes: float
    promotes: bool
    sparse: bool
    scale_runs: tuple[int, int]  # with f32 scales, how many rows of A and of B share one; else 0
    arithmetic: float  # the epilogue's time, against that of a plain store
    group_by: str | None
    converts: tuple[float, float]  # clocks for an element of A and of B
    split_stage_k: int | None  # where a tile's K fills several stages, that of each

    @staticmethod
    def of(plan: Plan) -> CostInputs:
        """The inputs for a plan, whose tile and stages may still be unset."""
        plan, chip = swap.as_run(plan), CHIPS[plan.arch]
        a, b, d = (FORMATS[name] for name in (plan.a, plan.b, plan.d))
        a_bytes, b_bytes = (x.bits / 8 + (x.scale_bytes or bool(x.scale)) / x.block for x in (a, b))
        slowdown = 1 if plan.mma == chip.mmas[0] else chip.board.slower_mma
        if plan.acc == "f32" and not plan.kind.startswith("mx"):
            slowdown *= chip.board.f32_sums
        converts = (_CONVERT.get(a.element, 0), _CONVERT.get(b.element, 0)) if plan.widened else (0, 0)
        return CostInputs(
            chip.board,
            chip.smem_bytes,
            BUILDERS[plan.mma].for_operands(converts),
            a_bytes * (9 / 16 if plan.sparse else 1),
            b_bytes,
            (a.bits / (16 if plan.sparse else 8), b.bits / 8),
            (plan.layout_a == "row", plan.layout_b == "col"),
            32 / plan.instruction_k * slowdown,
            d.bits / (16 if gating(plan.epilogue) else 8),
            a.is_blockwise or BUILDERS[plan.mma].promotes(plan),
            plan.sparse,
            (a.block_rows, b.block_rows) if a.is_blockwise else (0, 0),
            1.5 if plan.epilogue or plan.c or d.scale else 1,
            plan.group_by,
            converts,
            geometry.ULTRA_STAGE_K if plan.instruction_k == geometry.ULTRA_K else None,
        )

    @lru_cache(maxsize=256)  # noqa: B019 (a tuple of numbers)
    def variant(self, swap_ab: bool | None, mma: str | None) -> CostInputs:
        """The inputs for a tiling that swaps the operands, or that takes the chip's second MMA."""
        swapped = self._replace(
            builder=self.builder.for_operands(self.converts[::-1]),
            a_bytes=self.b_bytes,
            b_bytes=self.a_bytes,
            pitches=self.pitches[::-1],
            k_major=self.k_major[::-1],
            converts=self.converts[::-1],
            scale_runs=self.scale_runs[::-1],
        )
        own = swapped if swap_ab else self
        if not mma:
            return own
        return own._replace(builder=BUILDERS[mma], mma_bytes=own.board.slower_mma * own.mma_bytes)

    def stage_k(self, tiling: Tiling) -> int:
        return self.split_stage_k or tiling.tile[2]

    def stage_bytes(self, tiling: Tiling) -> float:
        rows, columns, _ = tiling.tile
        return (rows * self.a_bytes + columns * self.b_bytes) * self.stage_k(tiling) / tiling.ctas

    def stages(self, tiling: Tiling) -> int:
        """The stages that leave room for D's staging: without that, a tile's last microsecond doubles."""
        values, split = tiling.tile[0] * tiling.tile[1] / tiling.ctas, tiling.split_k or 1
        staging = min(
            values * self.d_bytes,
            _HIDDEN_STAGING if tiling.consumer_groups == 2 else self.builder.staging_bytes,
            self.smem / 16 * (1 if self.smem < 128 << 10 else 4),
        )
        inbox = (
            4 * values * tiling.consumer_groups * (split - 1) / split if tiling.reduction == "cluster" else 0
        )
        loaded, converted = self.stage_bytes(tiling), self.converted_bytes(tiling) * self.stage_k(tiling)
        carveout = ceil(_BARRIER_BYTES + staging + inbox)
        return max(
            MIN_STAGES, stage_count(self.builder, self.smem, carveout, round(loaded), round(converted))
        )

    def converted_bytes(self, tiling: Tiling) -> float:
        """What a CTA converts into shared memory, for each element of K."""
        if not self.builder.converts_in_smem:
            return 0
        (rows, columns, _), (of_a, of_b) = tiling.tile, self.converts
        return 2 * ((rows if of_a else 0) + (columns if of_b else 0)) / tiling.ctas

    def conversion_clocks(self, tiling: Tiling) -> float:
        """A CTA's clocks to convert one element of K."""
        (rows, columns, _), (of_a, of_b) = tiling.tile, self.converts
        once = (rows * of_a + columns * of_b) / tiling.ctas
        return once and self.builder.conversion_clocks(self, tiling, once)
