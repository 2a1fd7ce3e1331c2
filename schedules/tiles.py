"""Whether the hardware can run a tile and a cluster."""

from __future__ import annotations

from collections.abc import Sequence

from cutebuild import rules
from cutebuild.rules.alignment import UNPACK_ELEMENTS
from cutebuild.schedules import mixed_input
from cutebuild.schedules.operands import ULTRA_TILE_K
from cutebuild.schedules.report import Report, by_x, one_of
from cutebuild.schedules.type_names import CPP_LAYOUTS, CPP_NAMES
from cutebuild.spec import geometry, register_budget, sparsity
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan

TMA_BOX = 256  # the most elements along one mode of a TMA copy
MAX_TILE_M = 2 * TMA_BOX
MAX_STAGE_INSTRUCTIONS = 32  # a stage's MMAs are unrolled


def with_extent(plan: Plan, axis: int, extent: int) -> dict[str, tuple[int, ...]]:
    """The repair that changes one extent of the tile."""
    return {"tile": (*plan.tile[:axis], extent, *plan.tile[axis + 1 :])}


def smaller_tiles(plan: Plan, axes: Sequence[int]) -> list[dict]:
    halved = [with_extent(plan, axis, plan.tile[axis] // 2) for axis in axes if plan.tile[axis] >= 32]
    return [*halved, {"tile": None}]


def require(
    plan: Plan, axis: int, legal: Sequence[int], reason: str, report: Report, *others: dict, rule: str = ""
) -> bool:
    extent = plan.tile[axis]
    if extent in legal:
        return True
    nearest = sorted(legal, key=lambda each: (abs(each - extent), -each))[:2]
    report.refuse(
        rule or f"tile_{'mnk'[axis]}",
        f"tile {'MNK'[axis]} is {extent}, but must be {one_of(legal)}: {reason}",
        with_extent(plan, axis, nearest[0]),
        *others,
        *(with_extent(plan, axis, each) for each in nearest[1:]),
        {"tile": None},
    )
    return False


def multiples(step: int, most: int) -> range:
    return range(step, most + 1, step)


def check_k(plan: Plan, report: Report) -> None:
    operand, step = FORMATS[plan.a], plan.instruction_k
    if step == geometry.ULTRA_K:
        reason = "that is where MMAs of K = 96 and 128-byte swizzles end together"
        require(plan, 2, (ULTRA_TILE_K,), reason, report)
        return
    reason, most = f"one {plan.kind} MMA takes {step} of K", MAX_STAGE_INSTRUCTIONS * step
    if plan.widened:
        reason = f"weights are converted in runs of {mixed_input.stage_unit(plan)}"
        require(plan, 2, multiples(mixed_input.stage_unit(plan), most), reason, report)
        return
    if operand.is_blockwise:
        step, most, reason = operand.block, operand.block, "a stage is the one block of K that shares a scale"
    elif operand.scale and 4 * operand.block > step:
        step, reason = 4 * operand.block, f"scales travel in fours, each for {operand.block} elements"
    elif register_budget.transposed_steps(plan):
        step, reason = 2 * step, f"{reason}, and one MMA's transposed A is read while another runs"
    if (plan.layout_a, plan.layout_b) != ("row", "col") and most > TMA_BOX:
        most, reason = TMA_BOX, f"{reason}, and a transposed operand's TMA box has at most {TMA_BOX} lines"
    legal: Sequence[int] = multiples(step, most)
    if plan.sparse and not operand.is_blockwise:
        atom = sparsity.atom_k(sparsity.pattern_of(plan))
        legal = [k for k in legal if k % atom == 0 or 2 * k == atom]
        reason = (
            f"{reason}, and a stage takes whole atoms of metadata, each for {atom} elements, or half of one"
        )
    require(plan, 2, legal, reason, report)


def check_lines(plan: Plan, operand: str, report: Report) -> None:
    """What TMA and the swizzles demand of the contiguous extent of one operand's tile."""
    format, tile, ctas = FORMATS[getattr(plan, operand)], geometry.operand_tile(plan, operand), plan.cta_group
    axis = "ab".index(operand)
    k_major = {f"layout_{operand}": ("row", "col")[axis]}
    if tile.smem_bits > tile.bits:
        elements = ["float_e4m3_t"] * 2
        elements[axis] = rules.sm1xx_kernel_input_element_to_mma_input_element(CPP_NAMES[format.element])
        layouts = CPP_LAYOUTS[plan.layout_a], CPP_LAYOUTS[plan.layout_b]
        if not rules.sm1xx_gemm_check_for_f8f6f4_mix8bit_requirement(
            elements[0], elements[1], plan.tile, plan.cluster, *layouts, plan.sparse, ctas == 2
        ):
            reason = f"TMA converts each CTA's {format.name} {operand.upper()} only in contiguous runs of 128"
            if tile.k_major:
                run = UNPACK_ELEMENTS * (2 if plan.sparse and operand == "a" else 1)
                require(plan, 2, multiples(run, 1024), reason, report, rule="tile_unpacking")
            else:
                legal = multiples(UNPACK_ELEMENTS * ctas, 256)
                require(plan, axis, legal, reason, report, k_major, rule="tile_unpacking")
    elif not tile.k_major and tile.rows % 8 == 0:
        line_bytes = 128 if plan.kind == "tf32" and not plan.is_split else 16
        if tile.line_bytes % line_bytes:
            reason = (
                f"each CTA's lines of a transposed {format.name} operand come in units of {line_bytes} bytes"
            )
            legal = multiples(line_bytes * 8 // tile.smem_bits * ctas, 256)
            require(plan, axis, legal, reason, report, k_major, rule="tile_transposed")


def gating_misfit(plan: Plan) -> str | None:
    """Why a warp cannot hold a run of B's first half beside the matching run of its second, if it cannot."""
    tile, columns = geometry.operand_tile(plan, "b"), geometry.warp_tile(plan).columns
    if geometry.halving(plan)[1] and columns % 16:
        return f"a gated epilogue needs a warp's columns in pairs of 8, and it has {columns}"
    unit = 128 if plan.kind == "tf32" or tile.smem_bits > tile.bits else 16
    if not tile.k_major and tile.run * tile.smem_bits // 8 % unit:
        return f"runs of {tile.run} gate or up columns of a row-major B are not whole units of {unit} bytes"
    return None


def check_cluster(plan: Plan, report: Report) -> None:
    (down, across, along_k), ctas, most = plan.cluster, plan.cta_group, CHIPS[plan.arch].max_cluster
    shown = f"cluster {by_x(plan.cluster)}"
    if along_k != 1:
        report.refuse(
            "cluster_k", f"{shown}: a cluster spans M and N, so its K is 1", {"cluster": (down, across, 1)}
        )
    if down % ctas:
        evens = [{"cluster": (each, across, 1)} for each in (down - 1, down + 1) if each]
        message = f"{shown}: a 2SM MMA pairs neighbouring CTAs along M, so cluster M must be even"
        report.refuse("cluster_pair", message, *evens, {"schedule": None, "a": plan.a})
    if down * across > most:
        reason = (
            "has no TMA multicast, so its clusters are 1x1" if most == 1 else f"takes at most {most} CTAs"
        )
        narrow, short = min(across, most), min(down, most)
        shapes = [(short, min(across, most // short), 1), (min(down, most // narrow), narrow, 1), None]
        message = f"{shown} has {down * across} CTAs, but {plan.arch} {reason}"
        report.refuse("cluster_size", message, *({"cluster": shape} for shape in shapes))
    elif (size := geometry.cluster_size(plan)) > most:
        message = (
            f"reduction='cluster' makes {plan.split_k} layers of {shown}, {size} CTAs in all, but "
            f"{plan.arch} takes at most {most}"
        )
        report.refuse("cluster_size", message, {"reduction": "global"}, {"cluster": (ctas, 1, 1)})
    if plan.fallback_cluster:
        _check_fallback(plan, plan.fallback_cluster, report)


def _check_fallback(plan: Plan, fallback: tuple[int, int, int], report: Report) -> None:
    supported = CHIPS[plan.arch].has(Capability.FALLBACK_CLUSTERS)
    if not supported:
        reason = f"{plan.arch} launches clusters of one size only"
    elif fallback[0] % plan.cta_group:
        reason = "a 2SM MMA pairs CTAs along M, so its M must be even"
    elif fallback == plan.cluster or any(x % y for x, y in zip(plan.cluster, fallback, strict=True)):
        reason = f"it must be smaller than cluster {by_x(plan.cluster)}, and divide it along M and N"
    else:
        return
    repairs = {"cluster": (2 * fallback[0], fallback[1], 1)}, {"fallback_cluster": (plan.cta_group, 1, 1)}
    message = f"fallback_cluster {by_x(fallback)}: {reason}"
    report.refuse("fallback_cluster", message, *(repairs if supported else ()), {"fallback_cluster": None})
