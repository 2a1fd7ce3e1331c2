"""The second step of a selection: the types, layouts and alignments, and the instruction for them."""

from __future__ import annotations

from cutebuild.rules.hardware import INSTRUCTION_K_BITS
from cutebuild.schedules import mixed_input
from cutebuild.schedules.kinds import choose_kind
from cutebuild.schedules.loads import alignment, check_layouts
from cutebuild.schedules.pairs import both, check_chip, check_pair, formats_of
from cutebuild.schedules.report import Report
from cutebuild.schedules.request import AUTO, Request
from cutebuild.schedules.results import accumulator, addend, output
from cutebuild.schedules.traits import traits
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.geometry import ULTRA_K
from cutebuild.spec.plan import Plan

ULTRA_TILE_K = 768
ULTRA_TILE_N = (128, 192, 256)


def draft_plan(request: Request, arch: str, report: Report) -> tuple[Plan, str]:
    """A plan with everything settled that does not depend on the tile, and the reason for its instruction."""
    chip, wanted = CHIPS[arch], traits(request.schedule)
    a, b = formats_of(request, report)
    given_b, converts = b, mixed_input.applies(request, a, b, chip)
    if converts:
        mixed_input.check_layouts(request, report)
        kind, reason = "f16", f"no MMA takes {a.name} x {b.name}, so the mainloop converts them to 16 bits"
    else:
        check_chip(a, b, chip, report)
        check_layouts(request, a, b, chip, report)
        if not check_pair(a, b, chip, report):
            a = b = FORMATS["bf16"] if a.element == "s4" else a
        kind, reason = choose_kind(request, a, b, chip, report)
    align_a = alignment(request, "align_a", a, kind, report)
    align_b = alignment(request, "align_b", given_b, kind if b is given_b else "mxf4", report)
    _check_promotion(request, a, report)
    packed = kind.startswith("mxf4")
    bits = 4 if packed else 16 if converts else max(a.bits, 8)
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
        c=addend("c", request.c, report),
        d=output(request, b if converts and b.bits == 16 else a, chip, report),
        acc=accumulator(request, kind, a, converts, report),
        fast_accum=bool(request.fast_accum or wanted.fast_accum),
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
        bias=addend("bias", request.bias, report),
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
        store="direct",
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
            "no_kernel", f"there is no kernel yet for sparse {a.name}", {"sparse": False}, both("e4m3")
        )
