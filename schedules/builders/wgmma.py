"""The builder for wgmma, with which a warpgroup multiplies from shared memory into its registers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cutebuild import rules
from cutebuild.rules.hardware import wgmma_n
from cutebuild.schedules.builders.base import Builder, tag_stem
from cutebuild.schedules.builders.registers import RegisterBuilder, ptx_types, tag_consumers
from cutebuild.schedules.builders.warp import MIXED_INPUT_TILES
from cutebuild.schedules.heuristics.candidates import FEW_ROWS, Candidate, Tiling
from cutebuild.schedules.report import Report, one_of
from cutebuild.schedules.request import Request
from cutebuild.schedules.tiles import MAX_TILE_M, TMA_BOX, multiples, require
from cutebuild.schedules.traits import traits
from cutebuild.schedules.type_names import CPP_NAMES
from cutebuild.spec import geometry
from cutebuild.spec.arch import Capability
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan

if TYPE_CHECKING:
    from cutebuild.schedules.heuristics.inputs import CostInputs
    from cutebuild.schedules.heuristics.search_space import SearchSpace

OTHER_REGISTERS = 26  # with fewer, ptxas spills the accumulator in the mainloop: 16 times as slow
WIDEST_OF_THREE_WARPGROUPS = 192
_ROOMY_STAGE = 56 << 10  # a larger one is halved, to leave room for four
_TWO_MMA_ROWS = 1.35  # fitted: a sparse MMA's time in a warpgroup with 128 rows, and twice the metadata
_ALONG_M, _ALONG_N = (2, 1), (1, 2)
_WARP_MMA = tuple(x._replace(split_k=k, mma="warp") for x in MIXED_INPUT_TILES[1:] for k in (1, 2, 4))
_REGISTER_A = (  # with the weights as A
    *(Candidate(128, n) for n in (256, 208, 160)),
    *(Candidate(128, 256, split_k=k) for k in (2, 3)),
    *(Candidate(m, n) for m in (192, 256) for n in (128, 96)),
    *(Candidate(m, n, split_k=k) for m in (192, 128, 64) for n in (128, 64, 32, 16) for k in (1, 2, 3, 4)),
    *(Candidate(256, n, split_k=k) for n in (64, 32, 16) for k in (1, 2)),
    *(Candidate(64, n, 2) for n in (128, 64)),
)
# Fitted to int4 runs: the time to convert in registers, against the count of instructions.
_STRETCH, _STAGE_START = 1.3, 34  # and a stage's fixed part of it, in elements of K
_LEAST_ROWS = 87  # one warpgroup waits for its own instructions, as if it had this many
_COLUMN_CLOCKS = 0.0078  # each column of B holds it up


class WgmmaBuilder(RegisterBuilder):
    name = "wgmma"
    absence = "has no wgmma, which only Hopper has"
    in_warpgroups = True
    conversion = "in shared memory, by the math warps"
    clusters: Sequence[tuple[int, int]] = (_ALONG_M, (1, 1), _ALONG_N)
    staging_bytes = 32 << 10
    candidates = (
        *(
            Candidate(128, n, groups, cluster)
            for n, groups in ((256, 1), (192, 1), (128, 2), (192, 2), (224, 1), (160, 1), (128, 1))
            for cluster in (_ALONG_M, (1, 1), _ALONG_N)
        ),
        *(Candidate(m, 128, 1, cluster) for m in (192, 256) for cluster in ((1, 1), _ALONG_N)),
        *(Candidate(192, 192, 1, cluster) for cluster in (_ALONG_N, _ALONG_M)),
        *(Candidate(128, n, 2) for n in (208, 160)),
        *(Candidate(128, n) for n in (208, 176, 144, 112, 96, 80, 64, 32)),
        Candidate(128, 64, 1, _ALONG_M),
        *(Candidate(128, n, 1, (2, 2)) for n in (256, 192, 128)),  # for lines that are costly to ask for
        *(Candidate(64, n) for n in (256, 192, 128, 96, 64, 48, 32, 16)),
        *(Candidate(64, n, 1, _ALONG_M) for n in (128, 64)),
        *(Candidate(m, n, 2) for m, n in ((128, 64), (64, 256), (64, 128), (64, 64), (64, 32))),
        *(Candidate(128, n, split_k=2) for n in (192, 128, 96, 64)),
        *(Candidate(64, n, split_k=2) for n in (128, 64)),
        *(Candidate(128, 128, split_k=k) for k in (3, 4)),
        *(Candidate(m, 64, split_k=4) for m in (128, 64)),
        *(Candidate(m, n, 1, _ALONG_M, 2) for m, n in ((128, 128), (128, 96), (64, 128))),
        Candidate(128, 128, 1, _ALONG_N, 2),
        *(Candidate(64, n, split_k=k, swap_ab=True) for n in FEW_ROWS for k in (2, 1, 4)),
        *(Candidate(128, n, split_k=2, swap_ab=True) for n in (96, 160)),
        *(  # the caller's M in fine steps
            Candidate(m, n, 1, cluster, swap_ab=True)
            for m, n in (*((128, n) for n in (112, 144, 160, 176, 208, 224, 240)), (256, 96), (256, 112))
            for cluster in ((1, 1), _ALONG_M)
        ),
        *(Candidate(64, n, split_k=8) for n in (64, 32)),  # for a tiny D with a long K
        *(Candidate(m, 64, split_k=k, mma="warp") for m in (16, 32) for k in (2, 1)),  # in place of a swap
    )
    mixed_input_candidates = (
        *(Candidate(m, n) for m, n in ((256, 128), (128, 192), (128, 128), (128, 64))),
        *(Candidate(m, 128, 2) for m in (128, 64)),
        *(Candidate(64, n) for n in (128, 64)),
        *(Candidate(128, 128, split_k=k) for k in (2, 4)),
        *_WARP_MMA,
    )

    def family_for(self, request: Request, draft: Plan) -> str:
        """TileLang's choice, leaving aside K and the layouts: if they rule out wgmma, they rule out both."""
        if request.mma or not request.tile or Capability.WGMMA in traits(request.schedule).needs:
            return self.name
        a, b, acc = (CPP_NAMES[x.element] for x in (*map(draft.multiplied, "ab"), FORMATS[draft.acc]))
        rows, k = request.tile[0], draft.instruction_k
        return rules.get_gemm_inst(draft.arch, rows, k, 4, a, b, acc, "K", "K").value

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
        if across > 1 and plan.layout_b == "row":
            if share * 2 % geometry.operand_tile(plan, "b").swizzle_bytes:
                return f"{share} columns of a row-major B would split a swizzle between warpgroups"
        if warps == 12 and plan.acc != "f16" and share > WIDEST_OF_THREE_WARPGROUPS:
            return f"three warpgroups start with 128 registers a thread, too few for one wgmma of N = {share}"
        if geometry.promotion_columns(plan) % 8:
            return (
                f"FP8 promotion halves a warpgroup's {share} columns, and each half must be a multiple of 8"
            )
        return None

    def partial_registers(self, plan: Plan, own: int) -> int:
        return geometry.promotion_columns(plan) // 2

    def register_budget(self, plan: Plan) -> int:
        return geometry.register_limits(plan)[1] - OTHER_REGISTERS

    def instruction(self, plan: Plan) -> str:
        opcode = "wgmma.mma_async.sp" if plan.sparse else "wgmma.mma_async"
        return f"{opcode}.m64n{geometry.warp_tile(plan).columns}k{plan.instruction_k}.{ptx_types(plan)}"

    def schedule(self, plan: Plan) -> str:
        name = tag_stem(plan) + tag_consumers(plan)
        if plan.multiplied("a").is_blockwise:
            return f"{name}FP8Blockwise"
        return f"{name}FP8FastAccum" if plan.fast_accum and plan.kind == "f8f6f4" else name

    def for_operands(self, converts: tuple[float, float]) -> Builder:
        return _FROM_REGISTERS if converts[0] and not converts[1] else WGMMA

    def candidates_for(self, space: SearchSpace) -> Sequence[Candidate]:
        if space.swaps and space.inputs.variant(True, None).builder is _FROM_REGISTERS:
            return *(x._replace(swap_ab=True) for x in _REGISTER_A), *_WARP_MMA
        return super().candidates_for(space)

    def large_tiles(self, inputs: CostInputs) -> Sequence[tuple[int, int, int]]:
        if any(inputs.converts):
            return (256, 128, 1), (128, 192, 1), (128, 128, 1)
        if inputs.promotes:
            return (128, 256, 1), (192, 128, 1), (128, 192, 1), (128, 224, 1), (128, 128, 1)
        if inputs.sparse:
            return (256, 128, 1), (128, 256, 1), (192, 128, 1), (128, 192, 1), (128, 128, 1)
        return (128, 256, 1), (128, 192, 2), (128, 224, 1), (128, 160, 1), (128, 128, 2)

    def admits(self, space: SearchSpace, candidate: Candidate) -> bool:
        if space.all_reduces and candidate.values > 128 * 256:
            return False  # the all-reduce of such a tile spills
        if candidate.rows == candidate.columns == 192 and (space.inputs.promotes or space.inputs.sparse):
            return False  # it is slow beside a second accumulator or metadata
        return space.other_mma or not candidate.mma

    def tile_k(self, space: SearchSpace, inputs: CostInputs, tiling: Tiling) -> int:
        is_uneven = inputs.a_bytes != inputs.b_bytes
        if is_uneven and space.inputs.stage_bytes(tiling) > _ROOMY_STAGE:
            return space.tile_ks[-1]
        return tiling.tile[2]

    def promotes(self, plan: Plan) -> bool:
        return plan.kind == "f8f6f4" and not plan.fast_accum

    def mma_stretch(self, inputs: CostInputs, tiling: Tiling) -> float:
        """Warpgroups that promote only fill each other's gaps."""
        rows, groups = tiling.tile[0], tiling.consumer_groups
        if not inputs.promotes:
            return _TWO_MMA_ROWS if inputs.sparse and rows * groups == 256 else 1
        return 1.64 if groups == 2 or rows == 64 else 1 if rows == 192 else 1.06

    def smem_reads(self, a_bytes: float, b_bytes: float, rows: int) -> float:
        """Each 64 rows read all of B."""
        return a_bytes + b_bytes * rows / 64


class RegisterAWgmmaBuilder(WgmmaBuilder):
    """The candidates and costs of the mainloop that converts a narrow A in registers."""

    converts_in_smem = False
    clusters = ((1, 1),)
    mixed_input_candidates = (*_REGISTER_A, *_WARP_MMA)

    def large_tiles(self, inputs: CostInputs) -> Sequence[tuple[int, int, int]]:
        return (128, 256, 1), (128, 208, 1), (192, 128, 1), (128, 128, 1)

    def tile_k(self, space: SearchSpace, inputs: CostInputs, tiling: Tiling) -> int:
        """The deepest stage of which enough fit: each one has a fixed cost."""
        rows, columns, least = tiling.tile
        stages = 3 if tiling.split_k == 1 else 4.5
        line = rows * inputs.a_bytes + columns * inputs.b_bytes
        deepest = 256 if columns <= 32 else 128
        return next((k for k in (deepest, 128) if stages * k * line < inputs.smem - (16 << 10)), least)

    def conversion_clocks(self, inputs: CostInputs, tiling: Tiling, once: float) -> float:
        rows, columns, k = tiling.tile
        return (
            once * max(1, _LEAST_ROWS / rows) * _STRETCH * (1 + _STAGE_START / k) + columns * _COLUMN_CLOCKS
        )


WGMMA, _FROM_REGISTERS = WgmmaBuilder(), RegisterAWgmmaBuilder()
