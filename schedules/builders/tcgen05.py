"""The builder for tcgen05, which one thread issues for a CTA or a pair, into tensor memory."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from cutebuild import rules
from cutebuild.rules.hardware import tcgen05_m, tcgen05_n
from cutebuild.schedules.builders.base import Builder, ptx_scaling, tag_scaling, tag_stem
from cutebuild.schedules.catalog import TAGS
from cutebuild.schedules.heuristics.candidates import FEW_ROWS, Candidate, Tiling
from cutebuild.schedules.mixed_input import FP8_STAGE_UNIT
from cutebuild.schedules.operands import ULTRA_TILE_N
from cutebuild.schedules.report import Report, by_x
from cutebuild.schedules.request import Request
from cutebuild.schedules.tiles import gating_misfit, require, smaller_tiles, with_extent
from cutebuild.schedules.traits import traits
from cutebuild.spec import geometry, terms, tmem_layout, widening
from cutebuild.spec.arch import Chip
from cutebuild.spec.plan import Plan, amend
from cutebuild.spec.swap import letter

if TYPE_CHECKING:
    from cutebuild.schedules.heuristics.inputs import CostInputs
    from cutebuild.schedules.heuristics.search_space import SearchSpace

PROMOTED_REGISTERS = 160
_INT4_PROMOTED_REGISTERS = 128  # the converting warps take their share of the SM's
_TMEM_A = (
    *(Candidate(128 * ctas, n, ctas) for n in (192, 160, 128, 96) for ctas in (2, 1)),
    *(Candidate(128 * ctas, n, ctas, split_k=k) for n in (128, 96) for ctas in (2, 1) for k in (2, 4)),
    *(Candidate(128, n, split_k=k) for n in (*FEW_ROWS, 48) for k in (2, 1, 4)),
)


class Tcgen05Builder(Builder):
    name = "tcgen05"
    absence = "has no tcgen05 MMA and no tensor memory"
    pairs_ctas = True
    conversion = "in shared memory, by four more warps"
    converted_stages = widening.CONVERTED_STAGES
    candidates = mixed_input_candidates = (
        *(Candidate(128 * ctas, n, ctas) for n in (256, 192, 128, 64, 32) for ctas in (2, 1)),
        *(Candidate(64 * ctas, n, ctas) for n in (256, 128, 64, 32) for ctas in (2, 1)),
        *(Candidate(128 * ctas, n, ctas, split_k=2) for n in (128, 64) for ctas in (2, 1)),
        *(Candidate(128, n, split_k=k, swap_ab=True) for n in FEW_ROWS for k in (2, 1, 4)),
    )

    terms_candidates = tuple(Candidate(128 * ctas, n, ctas) for n in (128, 64, 32) for ctas in (2, 1))

    def check_request(self, request: Request, report: Report) -> None:
        if policy := request.warp_policy:
            message = f"warp_policy={policy!r}: one thread issues a tcgen05 MMA, so no warps divide it"
            report.refuse("warp_policy", message, {"warp_policy": None})

    def int4_as_fp8(self, request: Request, chip: Chip, operand: str) -> str | None:
        return "f8f6f4" if operand == "a" and "MixedInputSmem" not in request.schedule.__name__ else None

    def fixed_members(self, request: Request) -> int | None:
        return traits(request.schedule).ctas or traits(request.epilogue_schedule).ctas

    def member_counts(self, request: Request, draft: Plan) -> tuple[int, ...]:
        """With a tile, CUTLASS's choice between one CTA and a pair comes first."""
        if fixed := self.fixed_members(request):
            return (fixed,)
        if draft.cp_async:  # CUTLASS's only such kernel without TMA
            return (1,)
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
        tmem, warp = tmem_layout.tmem_map(plan), geometry.warp_tile(plan)
        used, capacity = tmem.used, geometry.tmem_capacity(plan)
        if used > capacity and plan.tile[1] <= 256:
            message = (
                f"tile {by_x(plan.tile)} needs {used} columns of tensor memory for its accumulator and "
                f"one stage's scales, and an SM has {capacity}"
            )
            report.refuse("tmem_capacity", message, *smaller_tiles(plan, (2, 1)))
        needed = terms.parts(plan) * warp.mma_rows * warp.columns // 2
        if terms.tmem_sums(plan) > 1 and tmem.overlap and used <= capacity:
            message = (
                f"tile {by_x(plan.tile)} needs {2 * tmem.width} columns of tensor memory "
                f"for two accumulators of {terms.tmem_sums(plan)} sums each, and an SM has {capacity}"
            )
            report.refuse("tmem_capacity", message, *smaller_tiles(plan, (1,)))
        if plan.widened == "e4m3" and shape_is_legal and not widening.converted_columns(plan):
            message = f"tile {by_x(plan.tile)} does not suit an A in tensor memory, where int4 becomes e4m3"
            report.refuse("tmem_capacity", message, {"tile": None})
        most = PROMOTED_REGISTERS if plan.operands == "blockwise" else _INT4_PROMOTED_REGISTERS
        if (
            plan.operands == "blockwise" or plan.fast_fp32 or geometry.scales_int4_sums(plan)
        ) and needed > most:
            message = (
                f"tile {by_x(plan.tile)} is scaled and summed in {needed} registers of each epilogue thread, "
                f"and {most} fit without spilling"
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
        (rows, columns), double_k = geometry.cta_tile(plan), 2 * plan.instruction_k
        if geometry.takes_double_k(plan) and rows == 128 and columns % 16 == plan.tile[2] % double_k == 0:
            plan = amend(plan, instruction_k=double_k)
        return amend(plan, tmem_columns=min(rules.tmem_allocation(used), capacity))

    def instruction(self, plan: Plan) -> str:
        opcode = "tcgen05.mma.sp" if plan.sparse else "tcgen05.mma"
        shape = f"m{plan.tile[0]}n{plan.tile[1]}k{plan.instruction_k}"
        return f"{opcode}.cta_group::{plan.cta_group}.kind::{plan.tcgen05_kind}{ptx_scaling(plan)} {shape}"

    def mainloop(self, plan: Plan) -> tuple[str, str]:
        who = ("each CTA issues its own MMAs", "a pair of CTAs shares each MMA and its B")[plan.cta_group - 1]
        return f"tcgen05_{plan.cta_group}sm", f"{who}; the epilogue reads one accumulator as the next fills"

    def schedule(self, plan: Plan) -> str:
        operand, stem, ctas = plan.multiplied("a"), tag_stem(plan), f"{plan.cta_group}Sm"
        if plan.cp_async:
            return "KernelWarpSpecialized1SmSm100"
        if operand.is_blockwise:
            return f"{stem}Blockwise{ctas}Sm100"
        if plan.operands == "terms":
            form = (
                "FastFP32Smem"
                if plan.fast_fp32
                else "PlanarComplex"
                if plan.planar
                else "InterleavedComplexTF32"
            )
            return f"{stem}{ctas}{form}Sm100"
        if plan.widened and not plan.grouped:
            return f"{stem}{ctas}MixedInputSm100"
        if plan.instruction_k == geometry.ULTRA_K:
            return str(TAGS[f"{stem}{ctas}BlockScaledMxNvf4UltraVs{operand.block}Sm103"])
        return f"{'KernelSparseTmaWarpSpecialized' if plan.sparse else stem}{ctas}{tag_scaling(plan)}Sm100"

    def epilogue_suffix(self, plan: Plan, store: str) -> str:
        return f"{plan.cta_group}Sm"

    def note_accumulator(self, plan: Plan, report: Report) -> None:
        contents = "two accumulators"
        if overlap := tmem_layout.tmem_map(plan).overlap:
            contents += f", which share {overlap} columns"
        if plan.multiplied("a").mma_scale:
            contents += ", and one stage's scales"
        if widening.converted_columns(plan):
            contents += f", and {letter(plan, 'a').upper()}'s converted copies" + (
                " and scales" if geometry.scales_int4_sums(plan) else ""
            )
        if (used := tmem_layout.tmem_map(plan).used) < plan.tmem_columns:
            contents += f"; they use {used}, and an allocation is a power of two or all that there is"
        report.note("tmem", f"{plan.tmem_columns} columns", contents)

    def for_operands(self, converts: tuple[float, float]) -> Builder:
        return _FROM_TMEM if converts[0] and not converts[1] else TCGEN05

    def candidates_for(self, space: SearchSpace) -> Sequence[Candidate]:
        if space.swaps and space.inputs.variant(True, None).builder is _FROM_TMEM:
            return [x._replace(swap_ab=True) for x in _TMEM_A]
        return super().candidates_for(space)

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
        return 2 * k if stages > widening.CONVERTED_STAGES else k

    def mma_stretch(self, inputs: CostInputs, tiling: Tiling) -> float:
        """64 rows idle half of a lone CTA's tensor core."""
        return 128 / tiling.tile[0] if tiling.ctas == 1 else 1

    def smem_reads(self, a_bytes: float, b_bytes: float, rows: int) -> float:
        return a_bytes + b_bytes

    def overlaps_epilogue(self, tiling: Tiling) -> bool:
        return True


class TmemATcgen05Builder(Tcgen05Builder):
    """The candidates and costs of the mainloop that converts a narrow A into tensor memory."""

    converts_in_smem = False
    mixed_input_candidates = _TMEM_A

    def tile_k(self, space: SearchSpace, inputs: CostInputs, tiling: Tiling) -> int:
        """The deepest stage that leaves room for all the copies, and for more stages than those."""
        rows, columns, least = tiling.tile
        copies, least = widening.CONVERTED_STAGES, FP8_STAGE_UNIT if inputs.promotes else least
        per_column = 4 if inputs.promotes else 2
        deep = (
            k for k in (256, 128) if 2 * columns + copies * k // per_column <= tmem_layout.SHARED_TMEM_COLUMNS
        )
        return next(
            (k for k in deep if inputs.stages(tiling._replace(tile=(rows, columns, k))) > copies), least
        )


TCGEN05, _FROM_TMEM = Tcgen05Builder(), TmemATcgen05Builder()
