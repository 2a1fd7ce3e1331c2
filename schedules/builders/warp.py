"""The builder for warp MMA (`mma.sync`), whose operands and accumulator are all in registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cutebuild.schedules.builders.base import ptx_scaling, tag_scaling, tag_stem
from cutebuild.schedules.builders.registers import RegisterBuilder, ptx_types, tag_consumers
from cutebuild.schedules.heuristics.candidates import Candidate, Tiling
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import Request
from cutebuild.schedules.tiles import MAX_TILE_M, TMA_BOX, multiples, require
from cutebuild.schedules.traits import traits
from cutebuild.spec import geometry, register_budget
from cutebuild.spec.arch import CHIPS, Capability, Chip
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan

if TYPE_CHECKING:
    from cutebuild.schedules.heuristics.inputs import CostInputs
    from cutebuild.schedules.heuristics.search_space import SearchSpace

ACCUMULATOR_REGISTERS = 160  # the rest hold fragments of A and B
_UNMOVED_REGISTERS = 64  # fewer for each of eight math warps, where the loading warps cannot give theirs up
_INT4_REGISTERS = 184  # for both accumulators and the operands
_ROW_CLOCKS = 0.085  # counted in SASS: for all of an SM's warps to read one element of the wide operand

# With few rows the conversion sets the pace, and warp MMA does it with the least traffic.
MIXED_INPUT_TILES = (
    *(
        Candidate(m, n)
        for m, n in ((128, 128), (64, 128), (32, 256), (32, 128), (16, 256), (16, 128), (16, 64))
    ),
    *(Candidate(m, n, swap_ab=True) for m in (256, 128) for n in (32, 16, 8)),
)


class WarpBuilder(RegisterBuilder):
    name = "warp"
    absence = "multiplies with tcgen05, and has no warp-MMA mainloop"
    multicasts = False
    conversion = "in registers"
    converts_in_smem = False
    metadata_from_global = True
    candidates = (
        *(Candidate(m, n, groups) for m in (128, 64) for n in (128, 64) for groups in (1, 2)),
        *(Candidate(m, n, groups) for m in (32, 16) for n in (128, 64, 32) for groups in (1, 2)),
        *(Candidate(m, 128, split_k=k) for m in (128, 64) for k in (2, 3, 5)),
    )
    terms_candidates = tuple(
        Candidate(m, n, groups)
        for m, n in ((128, 128), (128, 64), (64, 64), (64, 32), (32, 32), (16, 64))
        for groups in (1, 2)
    )
    mixed_input_candidates = (*MIXED_INPUT_TILES, Candidate(64, 64, 2), Candidate(16, 128, 2))

    def check_request(self, request: Request, report: Report) -> None:
        if Capability.WGMMA in traits(request.schedule).needs:
            message = f"{request.schedule} is a wgmma schedule; warp MMA has Cooperative and Pingpong"
            report.refuse("mma_schedule", message, {"mma": None}, {"schedule": None})

    def int4_as_fp8(self, request: Request, chip: Chip, operand: str) -> str | None:
        """The block-scaled instruction with unit scales, as for any FP8."""
        return "mxf8f6f4" if chip.has(Capability.BLOCK_SCALING) else None

    def check_types(self, draft: Plan, report: Report) -> None:
        if (draft.kind, draft.layout_a) == ("tf32", "col") and not (draft.is_split or report.violations):
            message = (
                f"layout_a='col': the tile takes warp MMA, which transposes only 16-bit operands, so "
                f"{draft.a} must be contiguous along K ('row')"
            )
            report.refuse("operand_layout", message, {"tile": None}, {"layout_a": "row"})
        if draft.sparse and (draft.kind, draft.acc) == ("f8f6f4", "f16"):
            if not CHIPS[draft.arch].has(Capability.SPARSE_FP8_IN_F16):
                message = f"acc='f16': {draft.arch}'s sparse warp MMA accumulates {draft.a} only in f32"
                report.refuse("accumulator_type", message, {"acc": "f32"})

    def check_tile_mn(self, plan: Plan, report: Report) -> None:
        require(plan, 0, multiples(16, MAX_TILE_M), "a warp's MMA has 16 rows", report)
        require(plan, 1, multiples(8, TMA_BOX), "a warp's MMA has 8 columns, and a TMA box 256", report)

    def tile_grid(self, draft: Plan, members: int) -> tuple[Sequence[int], Sequence[int]]:
        return (16, 32, 64, 96, 128, 192, 256), multiples(16, 256)

    def warp_counts(self, request: Request, plan: Plan) -> tuple[int, ...]:
        return (8,) if "Acc2x4" in request.schedule.__name__ else (8, 4)

    def warp_policies(self, plan: Plan) -> tuple[str, ...]:
        usual = ("square", "full_row", "full_col")
        if plan.widened and min(plan.tile[:2]) <= 32:  # so that no weight is converted twice
            return ("full_row" if FORMATS[plan.a].bits < FORMATS[plan.b].bits else "full_col", *usual)
        return usual

    def partial_registers(self, plan: Plan, own: int) -> int:
        is_scaled = plan.operands == "blockwise" or geometry.scales_int4_sums(plan)
        return own if is_scaled or self.promotes(plan) else 0

    def promotes(self, plan: Plan) -> bool:
        return register_budget.promotes_warp_mma(plan)

    def register_budget(self, plan: Plan) -> int:
        is_crowded = geometry.epilogue_warps(plan) > 4 and not register_budget.moves_registers(plan)
        return self._usual_budget(plan) - (_UNMOVED_REGISTERS if is_crowded else 0)

    def _usual_budget(self, plan: Plan) -> int:
        warp = geometry.warp_tile(plan)
        if plan.widened == "e4m3":  # two steps' fragments, and the weights' scales
            scales = warp.columns // 4 if plan.a == "e4m3" else 2 * warp.mma_rows
            return _INT4_REGISTERS - 2 * (4 * warp.mma_rows + warp.columns // 4) - scales
        if plan.widened:  # two steps of 32 along K are held as they are stored
            bits = 16 * warp.mma_rows * FORMATS[plan.a].bits + warp.columns * FORMATS[plan.b].bits
            return ACCUMULATOR_REGISTERS - bits // 16
        return ACCUMULATOR_REGISTERS - (32 if plan.sparse else 0)  # B's fragments are twice the size

    def instruction(self, plan: Plan) -> str:
        scaling, is_narrow = ptx_scaling(plan), any(plan.multiplied(x).bits < 8 for x in "ab")
        kind = f".kind::{plan.kind}" if scaling or is_narrow else ""
        opcode = "mma.sp" if plan.sparse else "mma"
        return f"{opcode}.sync.m16n8k{plan.instruction_k}{kind}{scaling}.{ptx_types(plan)}"

    def schedule(self, plan: Plan) -> str:
        operand, scaling, consumers = plan.multiplied("a"), tag_scaling(plan), tag_consumers(plan)
        if plan.cp_async and plan.consumer_groups == 1:
            return "KernelPtrArrayMultistage" if plan.grouped else "KernelMultistage"
        if plan.cp_async:
            return "KernelCpAsyncWarpSpecializedPingpong"
        if operand.is_blockwise and not plan.grouped and CHIPS[plan.arch].has(Capability.BLOCK_SCALING):
            return f"KernelTmaWarpSpecializedBlockwise{consumers}Sm120"
        if plan.sparse and scaling and plan.consumer_groups == 1:  # other sparse kernels have the dense tag
            return f"KernelSparseTmaWarpSpecialized{scaling}Sm120"
        # SM120's grouped tags leave the instruction open, so they cannot say that FP4 is to be unpacked.
        unpacked_fp4 = scaling == "Mxf8f6f4" and operand.bits == FORMATS[plan.b].bits == 4
        if scaling and (unpacked_fp4 or not plan.grouped):
            return f"KernelTmaWarpSpecialized{consumers.removeprefix('Cooperative')}{scaling}Sm120"
        return tag_stem(plan) + consumers

    def admits(self, space: SearchSpace, candidate: Candidate) -> bool:
        """With block scales, four warps to a tile of 128x128 spill."""
        return not (space.kind.startswith("mx") and candidate.values > 128 * 128)

    def tile_ks(self, draft: Plan, swizzle_k: int) -> tuple[int, ...]:
        return (swizzle_k // 2,) if draft.kind.startswith("mxf4") else super().tile_ks(draft, swizzle_k)

    def tile_k(self, space: SearchSpace, inputs: CostInputs, tiling: Tiling) -> int:
        """Narrow weights want lines of 128 bytes, as far as that leaves four stages."""
        if not any(inputs.converts):
            return tiling.tile[2]
        few, many = sorted(tiling.tile[:2])
        line = (1 if inputs.promotes else 2) * few + many * min(inputs.a_bytes, inputs.b_bytes)
        return next((k for k in (256, 128) if 5 * k * line < 1.1 * inputs.smem), tiling.tile[2])

    def smem_reads(self, a_bytes: float, b_bytes: float, rows: int) -> float:
        return 3 * (a_bytes + b_bytes)

    def conversion_clocks(self, inputs: CostInputs, tiling: Tiling, once: float) -> float:
        """In a large tile, several warps convert the same weights."""
        few, (of_a, of_b) = min(tiling.tile[:2]), inputs.converts
        return once * (2 if few > 32 else 1) + few * _ROW_CLOCKS * (0.6 if of_a > of_b else 1)
