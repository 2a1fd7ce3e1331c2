"""The builder for tcgen05, which one thread issues for a CTA or a pair, into tensor memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cutebuild import rules
from cutebuild.rules.hardware import tcgen05_m, tcgen05_n
from cutebuild.schedules.builders.base import Builder, ptx_scaling, tag_scaling, tag_stem
from cutebuild.schedules.catalog import TAGS
from cutebuild.schedules.heuristics.candidates import FEW_ROWS, Candidate, Tiling
from cutebuild.schedules.operands import ULTRA_TILE_N
from cutebuild.schedules.report import Report, by_x
from cutebuild.schedules.request import Request
from cutebuild.schedules.tiles import gating_misfit, require, smaller_tiles, with_extent
from cutebuild.schedules.traits import traits
from cutebuild.spec import geometry
from cutebuild.spec.plan import Plan, amend

if TYPE_CHECKING:
    from cutebuild.schedules.heuristics.inputs import CostInputs
    from cutebuild.schedules.heuristics.search_space import SearchSpace

PROMOTED_REGISTERS = 160


class Tcgen05Builder(Builder):
    name = "tcgen05"
    absence = "has no tcgen05 MMA and no tensor memory"
    pairs_ctas = True
    conversion = "in shared memory, by four more warps"
    converted_stages = geometry.CONVERTED_STAGES
    candidates = mixed_input_candidates = (
        *(Candidate(128 * ctas, n, ctas) for n in (256, 192, 128, 64, 32) for ctas in (2, 1)),
        *(Candidate(64 * ctas, n, ctas) for n in (256, 128, 64, 32) for ctas in (2, 1)),
        *(Candidate(128 * ctas, n, ctas, split_k=2) for n in (128, 64) for ctas in (2, 1)),
        *(Candidate(128, n, split_k=k, swap_ab=True) for n in FEW_ROWS for k in (2, 1, 4)),
    )

    def check_request(self, request: Request, report: Report) -> None:
        if policy := request.warp_policy:
            message = f"warp_policy={policy!r}: one thread issues a tcgen05 MMA, so no warps divide it"
            report.refuse("warp_policy", message, {"warp_policy": None})

    def fixed_members(self, request: Request) -> int | None:
        return traits(request.schedule).ctas or traits(request.epilogue_schedule).ctas

    def member_counts(self, request: Request, draft: Plan) -> tuple[int, ...]:
        """With a tile, CUTLASS's choice between one CTA and a pair comes first."""
        if fixed := self.fixed_members(request):
            return (fixed,)
        if not (tile := request.tile):
            return (1,) if request.cluster and request.cluster[0] % 2 else (2, 1)
        cluster = request.cluster or (2 if tile[0] > 128 else 1, 1, 1)
        if not draft.multiplied("a").mma_scale:
            # CUTLASS's unscaled builder, unlike `is_2sm`, also pairs CTAs for a tile M of 128.
            pair = cluster[0] % 2 == 0 and tile[0] % 128 == 0
        else:
            pair = tile[0] in (128, 256) and rules.is_2sm(tile, cluster, request.schedule)
        return (2, 1) if pair or tile[0] > 128 else (1, 2)

    def check_tile_mn(self, plan: Plan, report: Report) -> None:
        form = plan.kind, plan.cta_group, plan.sparse
        reason = f"a {plan.cta_group}SM {'sparse ' if plan.sparse else ''}{plan.kind} kernel has no other"
        require(plan, 0, tcgen05_m(*form), reason, report, {"schedule": None, "a": plan.a})
        if plan.instruction_k == geometry.ULTRA_K:
            reason = "the MMA with K = 96 takes B's scales in units of 128 rows"
            require(plan, 1, ULTRA_TILE_N, reason, report)
        else:
            require(plan, 1, tcgen05_n(*form), reason, report)

    def tile_grid(self, draft: Plan, members: int) -> tuple[Sequence[int], Sequence[int]]:
        return tcgen05_m(draft.kind, members), tcgen05_n(draft.kind, members)

    def place_accumulator(self, request: Request, plan: Plan, shape_is_legal: bool, report: Report) -> Plan:
        used, warp = geometry.tmem_map(plan).used, geometry.warp_tile(plan)
        if used > geometry.TMEM_COLUMNS and plan.tile[1] <= 256:
            message = (
                f"tile {by_x(plan.tile)} needs {used} columns of tensor memory for its accumulator and "
                f"one stage's scales, and an SM has {geometry.TMEM_COLUMNS}"
            )
            report.refuse("tmem_capacity", message, *smaller_tiles(plan, (2, 1)))
        needed = warp.mma_rows * warp.columns // 2
        if plan.operands == "blockwise" and needed > PROMOTED_REGISTERS:
            message = (
                f"tile {by_x(plan.tile)} is scaled and summed in {needed} registers of each epilogue thread, "
                f"and {PROMOTED_REGISTERS} fit without spilling"
            )
            report.refuse("registers", message, *smaller_tiles(plan, (1,)))
        misfit = shape_is_legal and gating_misfit(plan)
        if geometry.in_halves(plan, "b") and plan.multiplied("b").mma_scale and plan.tile[1] != 256:
            misfit = (
                "gate and up in halves each need a whole atom of 128 of B's scales, so tile N must be 256"
            )
        if shape_is_legal and misfit:
            widths = [min(256, geometry.round_up(plan.tile[1], step)) for step in (32, 128, 256)]
            wider = [with_extent(plan, 1, width) for width in widths]
            report.refuse("tile_gated", f"tile {by_x(plan.tile)}: {misfit}", *wider, {"tile": None})
        return amend(plan, tmem_columns=rules.tmem_allocation(used))

    def instruction(self, plan: Plan) -> str:
        opcode = "tcgen05.mma.sp" if plan.sparse else "tcgen05.mma"
        shape = f"m{plan.tile[0]}n{plan.tile[1]}k{plan.instruction_k}"
        return f"{opcode}.cta_group::{plan.cta_group}.kind::{plan.tcgen05_kind}{ptx_scaling(plan)} {shape}"

    def mainloop(self, plan: Plan) -> tuple[str, str]:
        who = ("each CTA issues its own MMAs", "a pair of CTAs shares each MMA and its B")[plan.cta_group - 1]
        return f"tcgen05_{plan.cta_group}sm", f"{who}; the epilogue reads one accumulator as the next fills"

    def schedule(self, plan: Plan) -> str:
        operand, stem, ctas = plan.multiplied("a"), tag_stem(plan), f"{plan.cta_group}Sm"
        if operand.is_blockwise:
            return f"{stem}Blockwise{ctas}Sm100"
        if plan.widened and not plan.grouped:
            return f"{stem}{ctas}MixedInputSm100"
        if plan.instruction_k == geometry.ULTRA_K:
            return str(TAGS[f"{stem}{ctas}BlockScaledMxNvf4UltraVs{operand.block}Sm103"])
        return f"{'KernelSparseTmaWarpSpecialized' if plan.sparse else stem}{ctas}{tag_scaling(plan)}Sm100"

    def epilogue_suffix(self, plan: Plan, store: str) -> str:
        return f"{plan.cta_group}Sm"

    def note_accumulator(self, plan: Plan, report: Report) -> None:
        contents = "two accumulators"
        if overlap := geometry.tmem_map(plan).overlap:
            contents += f", which share {overlap} columns"
        if plan.multiplied("a").mma_scale:
            contents += ", and one stage's scales"
        report.note("tmem", f"{plan.tmem_columns} columns", contents)

    def large_tiles(self, inputs: CostInputs) -> Sequence[tuple[int, int, int]]:
        return (256, 256, 2), (256, 192, 2), (256, 128, 2), (128, 256, 1), (128, 128, 1)

    def admits(self, space: SearchSpace, candidate: Candidate) -> bool:
        rows, columns, ctas = candidate[:3]
        if space.inputs.split_stage_k and columns < ULTRA_TILE_N[0]:
            if not (candidate.swap_ab and space.swaps):
                return False
        return rows in tcgen05_m(space.kind, ctas) and columns in tcgen05_n(space.kind, ctas)

    def tile_k(self, space: SearchSpace, inputs: CostInputs, tiling: Tiling) -> int:
        """For converted weights, twice the K means fewer barriers and longer lines."""
        rows, columns, k = tiling.tile
        if not any(inputs.converts):
            return k
        stages = inputs.stages(tiling._replace(tile=(rows, columns, 2 * k)))
        return 2 * k if stages > geometry.CONVERTED_STAGES else k

    def mma_stretch(self, inputs: CostInputs, tiling: Tiling) -> float:
        """64 rows idle half of a lone CTA's tensor core."""
        return 128 / tiling.tile[0] if tiling.ctas == 1 else 1

    def smem_reads(self, a_bytes: float, b_bytes: float, rows: int) -> float:
        return a_bytes + b_bytes

    def overlaps_epilogue(self, tiling: Tiling) -> bool:
        return True
