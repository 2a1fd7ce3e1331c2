"""The fourth step, where the accumulator is in registers: which warps hold which part of the tile."""

from __future__ import annotations

from cutebuild import rules
from cutebuild.rules.hardware import wgmma_n
from cutebuild.schedules.report import Report, by_x, one_of
from cutebuild.schedules.request import Request
from cutebuild.schedules.tiles import gating_misfit, smaller_tiles, with_extent
from cutebuild.schedules.traits import traits
from cutebuild.schedules.type_names import CPP_NAMES
from cutebuild.spec import geometry
from cutebuild.spec.arch import Capability
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan, amend

WGMMA_OTHER_REGISTERS = 26  # with fewer, ptxas spills the accumulator in the mainloop: 16 times as slow
WIDEST_OF_THREE_WARPGROUPS = 192
WARP_MMA_ACCUMULATOR_REGISTERS = 160  # the rest hold fragments of A and B


def hopper_mma(request: Request, draft: Plan) -> str:
    """TileLang's choice, leaving aside K and the layouts: where they rule out wgmma, they rule out both."""
    if request.mma or not request.tile or Capability.WGMMA in traits(request.schedule).needs:
        return draft.mma
    a, b, acc = (CPP_NAMES[x.element] for x in (*map(draft.multiplied, "ab"), FORMATS[draft.acc]))
    return rules.get_gemm_inst(draft.arch, request.tile[0], draft.instruction_k, 4, a, b, acc, "K", "K").value


def accumulator_registers(plan: Plan) -> int:
    warp = geometry.warp_tile(plan)
    own = warp.mma_rows * warp.columns // (4 if plan.acc == "f16" else 2)
    if plan.operands != "blockwise":
        return own + geometry.promotion_columns(plan) // 2
    scales = 2 * warp.mma_rows + geometry.ceil_div(warp.columns, geometry.columns_per_scale(plan) or 32)
    return own + (own if plan.mma == "warp" else geometry.promotion_columns(plan) // 2) + 2 * scales


def register_budget(plan: Plan) -> int:
    if plan.mma == "warp" and plan.widened:  # two steps of 32 along K are held as they are stored
        warp = geometry.warp_tile(plan)
        bits = 16 * warp.mma_rows * FORMATS[plan.a].bits + warp.columns * FORMATS[plan.b].bits
        return WARP_MMA_ACCUMULATOR_REGISTERS - bits // 16
    if plan.mma == "warp":
        return WARP_MMA_ACCUMULATOR_REGISTERS - 32 * plan.sparse  # B's fragments are twice the size
    return geometry.register_limits(plan)[1] - WGMMA_OTHER_REGISTERS


def _warp_counts(request: Request, plan: Plan) -> tuple[int, ...]:
    """The warps of one consumer warp group, in order of preference."""
    rows = plan.tile[0]
    if plan.consumer_groups == 2 or traits(request.schedule).one_warpgroup:
        return (4,)
    if plan.mma == "warp":
        return (8,) if "Acc2x4" in request.schedule.__name__ else (8, 4)
    if rows == 64:
        return (4, 8) if request.warp_policy in (None, "full_row") else (8, 4)
    return (12, 8, 4) if rows % 192 == 0 and rows % 128 else (8, 12, 4)


def _misfit(plan: Plan, warps: int) -> str | None:
    """Why the plan's grid of warps cannot compute its tile, if it cannot."""
    (rows, columns, _), (down, across) = plan.tile, plan.warp_grid
    if down * across != warps or rows % (16 * down) or columns % (8 * across):
        return f"{warps} warps as {down}x{across} do not divide it into whole MMAs of 16x8"
    if (misfit := gating_misfit(plan)) or plan.mma == "warp":
        return misfit
    share = columns // across
    if share not in wgmma_n(plan.kind):
        return f"the N of an {plan.kind} wgmma is {one_of(wgmma_n(plan.kind))}, not {share}"
    if across > 1 and plan.layout_b == "row" and share * 2 % geometry.operand_tile(plan, "b").swizzle_bytes:
        return f"{share} columns of a row-major B would split a swizzle between warpgroups"
    if warps == 12 and plan.acc != "f16" and share > WIDEST_OF_THREE_WARPGROUPS:
        return f"three warpgroups start with 128 registers a thread, too few for one wgmma of N = {share}"
    if geometry.promotion_columns(plan) % 8:
        return f"FP8 promotion works on halves of a warpgroup's {share} columns, which must be multiples of 8"
    return None


def divide(request: Request, draft: Plan, report: Report) -> Plan:
    """The plan with the first grid of warps that fits its tile, its registers and D's blocks."""
    wgmma = draft.mma == "wgmma"
    usual: tuple[str, ...] = (
        ("full_row", "square", "full_col") if wgmma else ("square", "full_row", "full_col")
    )
    if draft.widened and not wgmma and min(draft.tile[:2]) <= 32:  # so that no weight is converted twice
        usual = ("full_row" if FORMATS[draft.a].bits < FORMATS[draft.b].bits else "full_col", *usual)
    misfits: list[str] = []
    fitting: list[Plan] = []
    for warps in _warp_counts(request, draft):
        for policy in (request.warp_policy,) if request.warp_policy else usual:
            try:
                grid = rules.compute_warp_partition(*draft.tile[:2], warps, policy, wgmma)
            except rules.StaticAssertError as error:
                misfits.append(error.message)
                continue
            plan = amend(draft, warp_grid=grid, warp_policy=policy)
            if "Acc2x4" in request.schedule.__name__ and grid != (2, 4):
                misfits.append(f"{request.schedule} has its warps as 2x4, and {policy} gives {by_x(grid)}")
            elif misfit := _misfit(plan, warps):
                misfits.append(misfit)
            elif accumulator_registers(plan) <= register_budget(plan) and geometry.subtiles(plan):
                return plan
            else:
                fitting.append(plan)
    others: list[dict] = [{"warp_policy": None}, {"schedule": None, "a": draft.a}]
    if not fitting:
        rounded = [with_extent(draft, axis, geometry.round_up(draft.tile[axis], 32)) for axis in (1, 0)]
        message = f"tile {by_x(draft.tile)}: {misfits[0]}"
        report.refuse("warp_partition", message, others[0], *rounded, others[1], {"tile": None})
        return draft
    plan = min(fitting, key=lambda each: accumulator_registers(each) > register_budget(each))
    if accumulator_registers(plan) > register_budget(plan):
        promoted = ", with those for FP8 promotion" if geometry.promotion_columns(plan) else ""
        message = (
            f"tile {by_x(plan.tile)} over {by_x(plan.warp_grid)} warps needs {accumulator_registers(plan)} "
            f"accumulator registers a thread{promoted}, and "
            f"{register_budget(plan)} fit without spilling"
        )
        longer_first = (0, 1) if plan.tile[0] > plan.tile[1] else (1, 0)
        report.refuse("registers", message, *others, *smaller_tiles(plan, longer_first))
    return plan
