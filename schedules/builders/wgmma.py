"""The builder for wgmma, with which a warpgroup multiplies from shared memory into its registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cutebuild import rules
from cutebuild.rules.hardware import wgmma_n
from cutebuild.schedules.builders import wgmma_candidates as tilings
from cutebuild.schedules.builders.base import Builder, tag_stem
from cutebuild.schedules.builders.registers import RegisterBuilder, ptx_types, tag_consumers
from cutebuild.schedules.heuristics.candidates import Candidate, Tiling
from cutebuild.schedules.mixed_input import FP8_STAGE_UNIT
from cutebuild.schedules.report import Report, one_of
from cutebuild.schedules.request import Request
from cutebuild.schedules.tiles import MAX_TILE_M, TMA_BOX, multiples, require
from cutebuild.schedules.traits import traits
from cutebuild.schedules.type_names import CPP_NAMES
from cutebuild.spec import geometry, register_budget
from cutebuild.spec.arch import Capability, Chip
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan, amend

if TYPE_CHECKING:
    from cutebuild.schedules.heuristics.inputs import CostInputs
    from cutebuild.schedules.heuristics.search_space import SearchSpace

WIDEST_OF_THREE_WARPGROUPS = 192
_ROOMY_STAGE = 56 << 10  # a larger one is halved, to leave room for four
_TRANSPOSING_COLUMNS = 40  # fitted: a warpgroup that multiplies alone waits for a transposed A's fragments
_TWO_MMA_ROWS = 1.35  # fitted: a sparse MMA's time in a warpgroup with 128 rows, and twice the metadata
# Fitted to int4 runs: the time to convert in registers, against the count of instructions.
_STRETCH, _STAGE_START = 1.3, 34  # and a stage's fixed part of it, in elements of K
_LEAST_ROWS = 87  # one warpgroup waits for its own instructions, as if it had this many
_COLUMN_CLOCKS = 0.0078  # each column of B holds it up


class WgmmaBuilder(RegisterBuilder):
    name = "wgmma"
    absence = "has no wgmma, which only Hopper has"
    in_warpgroups = True
    conversion = "in shared memory, by the math warps"
    clusters: Sequence[tuple[int, int]] = (tilings.ALONG_M, tilings.ALONE, tilings.ALONG_N)
    staging_bytes = 32 << 10
    candidates = tilings.ANY_SIZE
    mixed_input_candidates = tilings.CONVERTED_IN_SMEM
    terms_candidates = (
        Candidate(128, 128, cluster=tilings.ALONG_M),
        *(
            Candidate(m, n, split_k=k)
            for m, n in ((128, 128), (128, 64), (64, 64), (64, 32))
            for k in (1, 2, 4)
        ),
        *(Candidate(64, n, 2) for n in (128, 64)),
    )

    def family_for(self, request: Request, draft: Plan) -> str:
        """TileLang's choice, leaving aside K and the layouts: if they rule out wgmma, they rule out both."""
        if request.mma or not request.tile or Capability.WGMMA in traits(request.schedule).needs:
            return self.name
        a, b, acc = (CPP_NAMES[x.element] for x in (*map(draft.multiplied, "ab"), FORMATS[draft.acc]))
        rows, k = request.tile[0], draft.instruction_k
        return rules.get_gemm_inst(draft.arch, rows, k, 4, a, b, acc, "K", "K").value

    def int4_as_fp8(self, request: Request, chip: Chip, operand: str) -> str | None:
        rows, columns, k = request.tile or (64, 8, FP8_STAGE_UNIT)
        warpgroups = 1 if traits(request.schedule).consumer_groups == 2 or rows == 64 else 2
        fits = rows * columns <= 64 * 256 * warpgroups and (rows != 192 or columns <= 96 or columns == 128)
        suits = fits and rows % 64 == 0 == k % FP8_STAGE_UNIT and columns % 16 * (columns > 128) == 0
        return "f8f6f4" if suits and operand == "a" else None

    def check_tile_mn(self, plan: Plan, report: Report) -> None:
        require(plan, 0, multiples(64, MAX_TILE_M), "a wgmma has 64 rows", report, {"mma": "warp"})
        require(plan, 1, multiples(8, TMA_BOX), "a wgmma has no other N", report)

    def tile_grid(self, draft: Plan, members: int) -> tuple[Sequence[int], Sequence[int]]:
        return multiples(64, 256), multiples(8, 256)

    def warp_counts(self, request: Request, plan: Plan) -> tuple[int, ...]:
        if (rows := plan.tile[0]) == 64:
            return (4, 8) if request.warp_policy in (None, "full_row") else (8, 4)
        return (12, 8, 4) if rows % 192 == 0 and rows % 128 else (8, 12, 4)

    def warp_policies(self, plan: Plan) -> tuple[str, ...]:
        return "full_row", "square", "full_col"

    def misfit(self, plan: Plan, warps: int) -> str | None:
        if misfit := super().misfit(plan, warps):
            return misfit
        across = plan.warp_grid[1]
        share = plan.tile[1] // across
        if share not in wgmma_n(plan.kind):
            return f"the N of an {plan.kind} wgmma is {one_of(wgmma_n(plan.kind))}, not {share}"
        if across > 1 and plan.layout_b == "row" and not plan.is_split:
            if share * 2 % geometry.operand_tile(plan, "b").swizzle_bytes:
                return f"{share} columns of a row-major B would split a swizzle between warpgroups"
        if warps == 12 and plan.acc != "f16" and share > WIDEST_OF_THREE_WARPGROUPS:
            return f"three warpgroups start with 128 registers a thread, too few for one wgmma of N = {share}"
        if register_budget.promotion_columns(plan) % 8:
            return (
                f"FP8 promotion halves a warpgroup's {share} columns, and each half must be a multiple of 8"
            )
        return None

    def place_accumulator(self, request: Request, plan: Plan, shape_is_legal: bool, report: Report) -> Plan:
        """A warp that copies f32 scales takes registers, so a tile that needs those fetches its own."""
        if request.tile and plan.operands == "blockwise" and not plan.cp_async:
            super().place_accumulator(request, plan, shape_is_legal, trial := Report())
            plan = amend(plan, metadata="global") if trial.violations else plan
        return super().place_accumulator(request, plan, shape_is_legal, report)

    def partial_registers(self, plan: Plan, own: int) -> int:
        return register_budget.promotion_columns(plan) // 2

    def register_budget(self, plan: Plan) -> int:
        return (
            register_budget.register_limits(plan)[1]
            - register_budget.OTHER_REGISTERS
            - register_budget.transposing_registers(plan)
        )

    def instruction(self, plan: Plan) -> str:
        opcode = "wgmma.mma_async.sp" if plan.sparse else "wgmma.mma_async"
        return f"{opcode}.m64n{geometry.warp_tile(plan).columns}k{plan.instruction_k}.{ptx_types(plan)}"

    def schedule(self, plan: Plan) -> str:
        if plan.cp_async:
            return f"KernelCpAsyncWarpSpecialized{tag_consumers(plan)}"
        name = tag_stem(plan) + tag_consumers(plan)
        if plan.multiplied("a").is_blockwise:
            return f"{name}FP8Blockwise"
        return (
            f"{name}FP8FastAccum" if plan.fast_accum and plan.kind == "f8f6f4" and not plan.widened else name
        )

    def for_operands(self, converts: tuple[float, float]) -> Builder:
        return _FROM_REGISTERS if converts[0] and not converts[1] else WGMMA

    def candidates_for(self, space: SearchSpace) -> Sequence[Candidate]:
        if space.swaps and (swapped := space.inputs.variant(True, None)).builder is _FROM_REGISTERS:
            others = () if swapped.promotes else tilings.WARP_MMA
            return *(x._replace(swap_ab=True) for x in tilings.CONVERTED_IN_REGISTERS), *others
        if space.knows_size and not any(space.inputs.converts):
            return tilings.KNOWN_SIZE + tilings.DEEP * space.deepens
        return super().candidates_for(space)

    def admits(self, space: SearchSpace, candidate: Candidate) -> bool:
        if space.all_reduces and candidate.values > 128 * 256:
            return False  # the all-reduce of such a tile spills
        if space.gates_a_bias and candidate.values >= 192 * 256 and not (candidate.swap_ab and space.swaps):
            return False  # the biases of gate and up spill
        if candidate.rows == candidate.columns == 192 and (space.inputs.promotes or space.inputs.sparse):
            return False  # it is slow beside a second accumulator or metadata
        b = 0 if candidate.swap_ab and space.swaps else 1
        if not space.inputs.k_major[b] and candidate.columns * space.inputs.pitches[b] % 64:
            return False  # lines along N would be cut to a narrow swizzle, which is slow
        if candidate.mma and space.swaps and not (space.inputs.group_by or any(space.inputs.converts)):
            return False  # a swap is faster
        return space.other_mma or not candidate.mma

    def tile_k(self, space: SearchSpace, inputs: CostInputs, tiling: Tiling) -> int:
        is_uneven = inputs.a_bytes != inputs.b_bytes
        if is_uneven and space.inputs.stage_bytes(tiling) > _ROOMY_STAGE:
            return space.tile_ks[-1]
        return tiling.tile[2]

    def promotes(self, plan: Plan) -> bool:
        return plan.kind == "f8f6f4" and (not plan.fast_accum or bool(plan.widened))

    def mma_stretch(self, inputs: CostInputs, tiling: Tiling) -> float:
        """Warpgroups that promote only fill each other's gaps."""
        rows, groups = tiling.tile[0], tiling.consumer_groups
        if groups == 2 and inputs.pitches[0] == 4 and not inputs.k_major[0]:
            return 1 + _TRANSPOSING_COLUMNS / tiling.tile[1]
        if not inputs.promotes:
            return _TWO_MMA_ROWS if inputs.sparse and rows * groups == 256 else 1
        return 1.64 if groups == 2 or rows == 64 else 1 if rows == 192 else 1.06

    def smem_reads(self, a_bytes: float, b_bytes: float, rows: int) -> float:
        """Each 64 rows read all of B. Two warpgroups share 320 rows by columns, so each reads all of A."""
        return a_bytes * (1 + (rows == 320)) + b_bytes * rows / 64


class RegisterAWgmmaBuilder(WgmmaBuilder):
    """The candidates and costs of the mainloop that converts a narrow A in registers."""

    converts_in_smem = False
    clusters = ((1, 1),)
    mixed_input_candidates = (*tilings.CONVERTED_IN_REGISTERS, *tilings.WARP_MMA)

    def tile_k(self, space: SearchSpace, inputs: CostInputs, tiling: Tiling) -> int:
        """The deepest stage of which enough fit: each one has a fixed cost."""
        rows, columns, least = *tiling.tile[:2], FP8_STAGE_UNIT if inputs.promotes else tiling.tile[2]
        stages = 3 if tiling.split_k == 1 else 4.5
        line = rows * inputs.a_bytes + columns * inputs.b_bytes
        deepest = 256 if columns * inputs.b_bytes <= 64 else 128
        return next((k for k in (deepest, 128) if stages * k * line < inputs.smem - (16 << 10)), least)

    def conversion_clocks(self, inputs: CostInputs, tiling: Tiling, once: float) -> float:
        rows, columns, k = tiling.tile
        return (
            once * max(1, _LEAST_ROWS / rows) * _STRETCH * (1 + _STAGE_START / k) + columns * _COLUMN_CLOCKS
        )


WGMMA, _FROM_REGISTERS = WgmmaBuilder(), RegisterAWgmmaBuilder()
