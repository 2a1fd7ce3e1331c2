"""A request's drafts: one for each MMA, and each order of the operands, that a candidate tiling asks for."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from cutebuild.rules.hardware import INSTRUCTION_K_BITS
from cutebuild.schedules import epilogues, features, kinds, loading, mixed_input, operands, terms
from cutebuild.schedules.builders import BUILDERS
from cutebuild.schedules.builders.scheduler import check_scheduling, with_scheduling
from cutebuild.schedules.operands import ULTRA_TILE_K, ULTRA_TILE_N
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import AUTO, Request
from cutebuild.schedules.traits import traits
from cutebuild.spec import swap
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.errors import Violation
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.geometry import ULTRA_K
from cutebuild.spec.plan import Plan, amend

_TWINS = {"a": "b", "align_a": "align_b", "layout_a": "layout_b"}
_TWINS |= {twin: key for key, twin in _TWINS.items()}


class Draft(NamedTuple):
    """A plan whose tile is still unset. With `swap_ab`, it and its request are as the kernel sees them."""

    request: Request
    plan: Plan
    instruction_reason: str
    violations: list[Violation]
    allows_fp8: bool  # whether int4 may run on the FP8 MMA


def _untiled_plan(request: Request, arch: str, allows_fp8: bool, report: Report) -> tuple[Plan, str]:
    """A plan with everything settled that does not depend on the tile, and the reason for its instruction."""
    chip, wanted = CHIPS[arch], traits(request.schedule)
    a, b = operands.formats_of(request, report)
    request = terms.check_types(request, a, b, report)
    given_b, converts = b, mixed_input.applies(request, a, b, chip)
    if converts:
        operands.check_layouts(request, a, b, chip, converts, report)
        kind, reason = "f16", f"no MMA takes {a.name} x {b.name}, so the mainloop converts them to 16 bits"
        weight = mixed_input.fp8_operand(a, b) if allows_fp8 else None
        if weight and (fp8 := BUILDERS[request.mma or chip.mmas[0]].int4_as_fp8(request, chip, weight)):
            kind, reason = fp8, "int4's codes are e4m3 numbers, and each group's sum is scaled in f32"
    else:
        kinds.check_chip(a, b, chip, report)
        operands.check_layouts(request, a, b, chip, converts, report)
        if not kinds.check_pair(a, b, chip, report):
            a = b = FORMATS["bf16"] if a.is_weight_only else a
        kind, reason = kinds.choose_kind(request, a, b, chip, report)
    if request.fast_fp32:
        kind, reason = "f16", "each f32 is split into three bf16, and six of their nine products are summed"
    loaded_as = "f16" if converts else kind
    cp_async = loading.copied_operands(request, chip, a, b, converts)
    align_a = loading.alignment(request, "a", a, loaded_as, cp_async, report)
    align_b = loading.alignment(
        request, "b", given_b, loaded_as if b is given_b else "mxf4", cp_async, report
    )
    _check_promotion(request, FORMATS["bf16"] if converts else a, report)
    packed = kind.startswith("mxf4")
    bits = 4 if packed else 16 if kind == "f16" else min(max(a.bits, 8), 32)
    step = INSTRUCTION_K_BITS // bits * (2 if request.sparse else 1)
    ultra = (
        packed
        and not request.sparse
        and (wanted.ultra or (request.schedule is AUTO and _suits_ultra(request, arch)))
    )
    if ultra:
        reason = (
            f"packed FP4 with one {a.scale} scale for {a.block} elements, and half as much K again as SM100's"
        )
    plan = Plan(
        schedule=str(request.schedule),
        epilogue_schedule=str(request.epilogue_schedule),
        arch=arch,
        a=a.name,
        b=b.name,
        c=operands.addend("c", request.c, report),
        d=operands.output(request, b if converts and b.bits == 16 else a, chip, report),
        acc=operands.accumulator(request, kind, a, converts, report),
        fast_accum=bool(request.fast_accum or wanted.fast_accum),
        fast_fp32=bool(request.fast_fp32),
        planar=bool(request.planar),
        conj_a=request.conj_a,
        conj_b=request.conj_b,
        layout_a=request.layout_a,
        layout_b=request.layout_b,
        layout_c=request.layout_c or request.layout_d,
        layout_d=request.layout_d,
        align_a=align_a,
        align_b=align_b,
        align_c=0,
        align_d=0,
        tile=(0, 0, 0),
        cluster=(1, 1, 1),
        stages=0,
        mma=request.mma or chip.mmas[0],
        bias=operands.addend("bias", request.bias, report),
        epilogue=request.epilogue,
        problem=request.problem,
        target=chip.target,
        mainloop="",
        instruction="",
        kind=kind,
        instruction_k=ULTRA_K if ultra else step,
        sparse=bool(request.sparse),
        metadata="smem" if request.sparse else None,
        warp_grid=(4, 1),
        cp_async=cp_async,
        store="direct",
        is_transposed=bool(request.swap_ab),
    )
    return plan, reason


def _suits_ultra(request: Request, arch: str) -> bool:
    """Whether to take the MMA with K = 96. Only a problem with a small N or K is better without it."""
    if not CHIPS[arch].has(Capability.FP4_K96):
        return False
    if request.tile:
        return request.tile[2] == ULTRA_TILE_K
    n, k = request.problem[1:3] if request.problem else (ULTRA_TILE_N[0], ULTRA_TILE_K)
    return n >= ULTRA_TILE_N[0] and k >= ULTRA_TILE_K


def _check_promotion(request: Request, a: Format, report: Report) -> None:
    wanted = traits(request.schedule)
    if wanted.fast_accum and request.fast_accum is False:
        message = f"fast_accum=False, but {request.schedule} never promotes its partial sums"
        report.refuse("fast_accum", message, {"fast_accum": True}, {"schedule": None})
    if a.is_blockwise and (request.fast_accum or wanted.fast_accum):
        message = f"{a.name} is scaled as its partial sums are promoted, which fast_accum would skip"
        report.refuse("fast_accum", message, {"fast_accum": False}, {"fast_accum": False, "schedule": None})
    if a.is_blockwise and request.sparse:
        report.refuse(
            "no_kernel",
            f"there is no kernel yet for sparse {a.name}",
            {"sparse": False},
            operands.both("e4m3"),
        )


def draft(request: Request, arch: str, allows_fp8: bool = True) -> Draft:
    report = Report()
    if request.swap_ab is None and operands.needs_swap(request, CHIPS[arch]):
        request = replace(request, swap_ab=True)
    request = epilogues.check_epilogue(features.check_mma(request, arch, report), arch, report)
    before = len(report.violations)
    if request.swap_ab:
        a, b = operands.names_of(request)
        request = replace(request, **swap.exchanged(replace(request, a=a, b=b)))
    plan, reason = _untiled_plan(request, arch, allows_fp8, report)
    plan = amend(plan, mma=BUILDERS[plan.mma].family_for(request, plan))
    BUILDERS[plan.mma].check_types(plan, report)
    loading.check(plan, report)
    report.violations[before:] = as_asked(request, report.violations[before:])
    epilogues.check_swapped_halves(plan, report)
    plan = with_scheduling(request, plan)
    check_scheduling(request, plan, report)
    terms.check(request, plan, report)
    return Draft(request, plan, reason, report.violations, allows_fp8)


def _exchanged(repair: Mapping[str, Any]) -> dict[str, Any]:
    flipped = {"row": "col", "col": "row"}
    return {_TWINS.get(key, key): flipped.get(x) if "layout" in key else x for key, x in repair.items()}


def as_asked(request: Request, violations: list[Violation]) -> list[Violation]:
    """Violations with their rules and repairs in the caller's terms."""
    if not request.swap_ab:
        return violations
    return [
        Violation(
            _TWINS.get(each.rule, each.rule),
            f"with A and B exchanged and transposed by swap_ab, {each.message}",
            (*map(_exchanged, each.repairs), {"swap_ab": False}),
        )
        for each in violations
    ]
