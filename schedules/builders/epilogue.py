"""The builder for epilogues: how D is stored, and how shared memory is split between that and the stages."""

from __future__ import annotations

from cutebuild.schedules.builders import BUILDERS
from cutebuild.schedules.heuristics.candidates import Tiling
from cutebuild.schedules.operands import elements_in
from cutebuild.schedules.report import ASKED, Report, by_x
from cutebuild.schedules.request import Request
from cutebuild.schedules.stages import MIN_STAGES, most_stages
from cutebuild.schedules.tiles import smaller_tiles, with_extent
from cutebuild.schedules.traits import traits
from cutebuild.spec import geometry, memory, store_tiles
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.parts.loaders import BlockwiseLoader
from cutebuild.spec.plan import Plan, amend

_STORES = {"tma": "a TMA store", "staged": "a staged store"}
SECTOR_BITS = 256  # a shorter line of a subtile wastes part of each write to L2


def _direct_store(plan: Plan) -> dict[str, str]:
    """The repair that stores D from registers."""
    return {"epilogue_schedule": BUILDERS[plan.mma].epilogue_schedule(plan, "direct")}


def _leanest_staging(plan: Plan, subtiles: list[tuple[int, int]]) -> Plan:
    """The least staging worth having, with all the stages that fit beside it."""
    by_size = sorted(subtiles, key=lambda subtile: subtile[0] * subtile[1])
    line, bits = int(plan.layout_d == "row"), FORMATS[plan.d].bits
    whole_sectors = next((subtile for subtile in by_size if subtile[line] * bits >= SECTOR_BITS), by_size[-1])
    lean = amend(plan, subtile=whole_sectors, store_buffers=1)
    stages = most_stages(lean)
    if stages <= MIN_STAGES and by_size[0] != whole_sectors:  # a third stage is worth more than whole sectors
        lean = amend(lean, subtile=by_size[0])
        stages = most_stages(lean)
    return amend(lean, stages=stages)


def _grow_staging(plan: Plan, subtiles: list[tuple[int, int]]) -> Plan:
    """Spend what the stages leave: on the best subtile first, and then on more buffers."""
    room = CHIPS[plan.arch].smem_bytes - memory.smem_map(plan).used + store_tiles.staging_bytes(plan)
    for subtile in subtiles:
        grown = amend(plan, subtile=subtile)
        if buffers := room // store_tiles.staging_bytes(grown):
            useful = (
                1 if plan.scatter_d or plan.store == "staged" else max(2, store_tiles.subtile_count(grown))
            )
            return amend(grown, store_buffers=min(buffers, useful, 8))
    return plan


def _refuse_subtiles(plan: Plan, report: Report) -> None:
    d, axis = FORMATS[plan.d], int(plan.layout_d == "row")
    rows = geometry.adjacent_output_rows(plan)
    units = [f"blocks of {d.block}"] if d.scale else []
    repairs: list[dict] = []
    if plan.is_staged:
        units.append("units of 16 bytes")
        repairs.append(_direct_store(plan))
    message = (
        f"each warp finishes {rows} adjacent rows by {geometry.output_columns(plan)} columns of tile "
        f"{by_x(plan.tile)}, but a {plan.store} store of {plan.layout_d}-major {d.name} needs its lines in "
        f"whole {' and '.join(units) or 'units of 8 elements'}"
    )
    report.refuse(
        "store_shape",
        message,
        *repairs,
        {"warp_policy": None},
        *(with_extent(plan, axis, geometry.round_up(plan.tile[axis], step)) for step in (64, 128)),
        {"tile": None},
        {"layout_d": "row"},
    )


def _choose_store(request: Request, plan: Plan, shape_is_legal: bool, report: Report) -> tuple[Plan, str]:
    """The plan with its leanest store and its most stages, and the reason for that store."""
    # CUTLASS has one epilogue tag for SM120's sparse kernels, and uses it where no TMA store can work too.
    tag = request.epilogue_schedule
    asked = None if "Sparse" in tag.__name__ else traits(tag).store
    if plan.is_complex:
        return amend(
            plan, stages=most_stages(plan)
        ), "complex results are stored from registers, under any tag"
    staged = "tma" if CHIPS[plan.arch].has(Capability.TMA) and asked != "staged" else "staged"
    if (own := plan.parts.store) in plan.own_parts:
        asked = staged if own.staged else "direct"
    tma_alignment, reason = elements_in(128, plan.d), ASKED
    tma_aligned = (request.align_d or tma_alignment) % tma_alignment == 0
    if asked == staged and not tma_aligned:
        message = (
            f"align_d={request.align_d}: {_STORES[staged]} needs addresses and pitches that are multiples "
            f"of 16 bytes, so {plan.d} needs a multiple of {tma_alignment} elements"
        )
        report.refuse("align_d", message, _direct_store(plan), {"align_d": tma_alignment})
    elif (request.align_d or 8) % elements_in(8, plan.d):
        message = f"align_d={request.align_d}: each line of {plan.d} must start on a byte"
        report.refuse("align_d", message, {"align_d": elements_in(8, plan.d)})
    if asked == staged or (asked is None and tma_aligned):
        tma = amend(plan, store=staged)
        if subtiles := store_tiles.subtiles(tma):
            tma = _leanest_staging(tma, subtiles)
            if asked or tma.stages >= MIN_STAGES:
                by_tma = staged == "tma" and not plan.scatter_d
                gain = "TMA, which stores while the warps go on" if by_tma else "units of 16 bytes"
                return tma, ASKED if asked else f"D is aligned for {gain}"
        elif asked and shape_is_legal:
            _refuse_subtiles(tma, report)
        reason = "no staging fits beside two stages" if subtiles else "no warp has whole 16-byte lines of D"
    elif asked is None:
        reason = f"align_d={request.align_d} is not a multiple of the 16 bytes that {_STORES[staged]} needs"
    subtiles = store_tiles.subtiles(plan)
    if subtiles:
        plan = amend(plan, subtile=next((subtile for subtile in subtiles if subtile[1] <= 32), subtiles[-1]))
    elif shape_is_legal and asked != staged:
        _refuse_subtiles(plan, report)
    return amend(plan, stages=most_stages(plan)), reason


def _refuse_smem(request: Request, plan: Plan, stages: int, report: Report) -> None:
    layout, capacity = memory.smem_map(amend(plan, stages=stages)), CHIPS[plan.arch].smem_bytes
    fit = f"at most {plan.stages} stages fit" if plan.stages >= MIN_STAGES else "the tile is too large"
    *regions, _ = layout.regions.items()
    others = [f", {x.size:,} for {memory.label(name)}" for name, x in regions if x.copies != stages]
    message = (
        f"{stages} stages of tile {by_x(plan.tile)} need {layout.total:,} bytes of shared memory "
        f"({layout.stage_bytes:,} a stage{''.join(others)}), and {plan.arch} has {capacity:,}: {fit}"
    )
    repairs: list[dict] = [{"stages": plan.stages}] if plan.stages >= MIN_STAGES else []
    if plan.reduction == "cluster":
        repairs.append({"reduction": "global"})
    if request.stages and most_stages(amend(plan, store_buffers=0)) >= stages:
        repairs.append(_direct_store(plan))
    report.refuse("smem_capacity", message, *repairs, *smaller_tiles(plan, (2, 1, 0)), {"stages": None})


def with_store_and_stages(request: Request, plan: Plan, tiling: Tiling, report: Report) -> Plan:
    """The plan with its store, its stages and its shared memory. Left open, stages stop at the tiling's."""
    if plan.sparse and BUILDERS[plan.mma].metadata_from_global and request.tile:
        crowded = _choose_store(request, plan, False, Report())[0].stages < MIN_STAGES
        plan = amend(plan, metadata="global" if crowded else "smem")
    if isinstance(plan.parts.loader, BlockwiseLoader) and request.tile:
        if _choose_store(request, plan, False, Report())[0].stages < (request.stages or MIN_STAGES):
            plan = amend(plan, metadata="global")
    plan, reason = _choose_store(request, plan, not report.violations, report)
    if request.stages == 1:
        message = (
            f"stages=1: one stage is filled while the MMA reads another, so it takes at least {MIN_STAGES}"
        )
        report.refuse("stages", message, {"stages": MIN_STAGES}, {"stages": None})
    enough = tiling.stages if plan.store == "tma" else None  # no other store needs room for several subtiles
    needed = request.stages or (tiling.stages if tiling.is_deep else None)
    stages = max(needed or min(plan.stages, enough or plan.stages), MIN_STAGES)
    if stages > plan.stages:
        _refuse_smem(request, plan, stages, report)
    if report.violations:
        return plan
    why = "as many as fit beside the epilogue"
    if stages < plan.stages:
        why = f"{plan.stages} would fit, but would leave the epilogue too few buffers to keep up"
    plan = amend(plan, stages=stages)
    if plan.is_staged:
        plan = _grow_staging(plan, store_tiles.subtiles(plan))
    staging = f"{plan.store_buffers} x {by_x(plan.subtile)} a warp" if plan.is_staged else "no shared memory"
    tagged = traits(request.epilogue_schedule).store
    is_named = tagged == plan.store or (tagged and plan.is_complex)
    name = plan.epilogue_schedule if is_named else BUILDERS[plan.mma].epilogue_schedule(plan, plan.store)
    store = "staged" if plan.scatter_d and plan.is_staged else plan.store
    report.note("epilogue", f"{name} ({store} store, {staging})", reason)
    layout = memory.smem_map(plan)
    each = f"{layout.stage_bytes:,} bytes each"
    report.note("stages", stages, f"{ASKED if request.stages else why}; {each}")
    unit = 128 if plan.is_staged else 8
    return amend(
        plan,
        epilogue_schedule=name,
        align_c=(request.align_c or elements_in(unit, plan.c)) if plan.c else request.align_c or 0,
        align_d=request.align_d or elements_in(unit, plan.d),
        smem_bytes=layout.total,
    )
