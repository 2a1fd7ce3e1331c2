"""What the cost model is told: a chip's board, and a product's types."""

from __future__ import annotations

from functools import lru_cache
from math import ceil
from typing import NamedTuple

from cutebuild.schedules import mixed_input
from cutebuild.schedules.builders import BUILDERS, Builder
from cutebuild.schedules.heuristics.candidates import Tiling
from cutebuild.schedules.request import Request
from cutebuild.schedules.stages import MIN_STAGES, stage_count
from cutebuild.spec import geometry, swap, terms
from cutebuild.spec.arch import CHIPS, Board, Capability
from cutebuild.spec.expression import OUTPUTS, Expr
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan
from cutebuild.spec.widths import widths

_BARRIER_BYTES = 512
_HIDDEN_STAGING = 16 << 10  # bytes, under another consumer warp group's MMAs
# Counted in SASS, not fitted: an SM's clocks to convert one element, at four fifths of its rate of issue.
_CONVERT = {"s4": 0.026, "e2m1": 0.033, "e4m3": 0.028, "e5m2": 0.028, "s8": 0.024}
_CONVERT_NATIVELY = _CONVERT | dict.fromkeys(("e2m1", "e4m3", "e5m2", "s8"), 0.016)
_PREPARED = 0.7  # of those, in wgmma's registers
_SPLIT_ROWS = 24  # counted in bytes of shared memory, not fitted
_AS_FP8 = 0.015, 0.0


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
    group_by: str | None  # "n" for groups of rows that a swap has made columns
    converts: tuple[float, float]  # clocks for an element of A and of B
    split_stage_k: int | None  # where a tile's K fills several stages, that of each
    swaps_to_fp8: bool  # whether B is int4 that, as A, would run on the FP8 MMA
    terms: int  # MMAs to a step of K
    is_split: bool
    has_tensors: bool  # whether an ungrouped product's epilogue is an expression with tensors of its own

    @staticmethod
    def of(plan: Plan) -> CostInputs:
        """The inputs for a plan, whose tile and stages may still be unset."""
        plan, chip = swap.as_run(plan), CHIPS[plan.arch]
        a, b, d = (FORMATS[name] for name in (plan.a, plan.b, plan.d))
        a_bytes, b_bytes = (x.bits / 8 + (x.scale_bytes or bool(x.scale)) / x.block for x in (a, b))
        is_blockwise = plan.operands == "blockwise"
        slowdown = 1 if plan.mma == chip.mmas[0] else chip.board.slower_mma
        if plan.acc == "f32" and not plan.kind.startswith("mx"):
            slowdown *= chip.board.f32_sums
        clocks = _CONVERT_NATIVELY if chip.has(Capability.FP4) else _CONVERT
        of_a, of_b = (clocks.get(x.element, 0) * (_PREPARED if x.is_prepared else 1) for x in (a, b))
        converts = (of_a, of_b) if plan.widened else (0, 0)
        if plan.widened == "e4m3":
            converts = _AS_FP8 if plan.b == "e4m3" else _AS_FP8[::-1]
        return CostInputs(
            chip.board,
            chip.smem_bytes,
            BUILDERS[plan.mma].for_operands(converts),
            a_bytes * (9 / 16 if plan.sparse else 1),
            b_bytes,
            (a.bits / (16 if plan.sparse else 8), b.bits / 8),
            (plan.layout_a == "row", plan.layout_b == "col"),
            32
            / plan.instruction_k
            * slowdown
            / (1 + geometry.takes_double_k(plan) - geometry.has_double_k(plan)),
            d.bits / 8 * (1 + widths(plan.epilogue).joined) / (1 + widths(plan.epilogue).gated),
            is_blockwise or plan.widened == "e4m3" or BUILDERS[plan.mma].promotes(plan),
            plan.sparse,
            (a.block_rows, b.block_rows) if is_blockwise else (0, 0),
            1.5 if plan.epilogue or plan.c or d.scale else 1,
            "n" if plan.group_by == "m" and plan.m_axis else plan.group_by,
            converts,
            geometry.ULTRA_STAGE_K if plan.instruction_k == geometry.ULTRA_K else None,
            plan.widened != "e4m3"
            and mixed_input.suits_fp8(b, a)
            and bool(BUILDERS[plan.mma].int4_as_fp8(Request(), chip, "a")),
            terms.count(plan),
            plan.is_split,
            isinstance(plan.epilogue, Expr)
            and (plan.operands, plan.group_by) == ("plain", None)
            and bool(plan.epilogue.find("load", *OUTPUTS)),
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
            group_by="n" if self.group_by == "m" else self.group_by,
        )
        if self.swaps_to_fp8:
            builder = self.builder.for_operands(_AS_FP8)
            swapped = swapped._replace(builder=builder, converts=_AS_FP8, mma_bytes=1, promotes=True)
        own = swapped if swap_ab else self
        if not mma:
            return own
        return own._replace(builder=BUILDERS[mma], mma_bytes=own.board.slower_mma * own.mma_bytes)

    @property
    def has_row_groups(self) -> bool:
        return self.group_by in ("m", "n")

    def terms_stretch(self, tiling: Tiling) -> float:
        """The time of all the terms against one MMA's. Splitting takes shared memory's turns from them."""
        rows, columns = tiling.tile[0] / tiling.ctas, tiling.tile[1]
        return self.terms * (1 + _SPLIT_ROWS * (1 / rows + 1 / columns) if self.is_split else 1)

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
