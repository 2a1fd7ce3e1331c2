"""What there is to show of a plan, whatever it is drawn with."""

from __future__ import annotations

from typing import NamedTuple

from cutebuild.rules.trail import trail_of
from cutebuild.schedules.report import by_x
from cutebuild.schedules.resolve import resolve
from cutebuild.spec import geometry, indexing, memory, tmem_layout
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.parts.choose import roles_of
from cutebuild.spec.plan import Plan
from cutebuild.spec.swap import letter

_KINDS = {name: name for name in ("a", "b", "scales", "metadata")}
_KINDS |= {"converted": "d2", "staging": "d", "inbox": "shared", "f32_scales": "scales"}
_KINDS |= {"weight_scales": "scales", "imag": "d2", "plane": "d2"}
_LOADING = {"gather": -3, "copy": -3, "relay": -2, "load": -1}  # the roles that come first


class Segment(NamedTuple):
    label: str
    size: int
    kind: str  # decides its colour
    parts: int = 1


class Bar(NamedTuple):
    title: str
    unit: str
    capacity: int
    segments: list[Segment]


class Role(NamedTuple):
    warps: str
    does: str
    hands_over: str  # what lies between it and the next role


def trail(plan: Plan) -> list[tuple[str, str, str]]:
    """Each rule, its inputs and its answer, as the selection consults them for this very plan."""

    def shown(value: object) -> str:
        if isinstance(value, range) and len(value) > 2:
            return f"{value[0]} to {value[-1]} in steps of {value.step}"
        if isinstance(value, tuple | range):
            return shown(value[0]) if len(value) == 1 else f"({', '.join(map(shown, value))})"
        return str(value)

    consulted = trail_of(lambda: resolve(plan.keywords()))
    return [
        (rule, ", ".join(map(shown, inputs)), shown(answer) + _remark(plan, rule, answer))
        for rule, inputs, answer in consulted
    ]


def _remark(plan: Plan, rule: str, answer: object) -> str:
    if rule == "compute_stage_count" and answer != plan.stages:
        return f" at most, beside the smallest epilogue; the plan takes {plan.stages}"
    return ""


def shared_memory(plan: Plan) -> Bar:
    *regions, _ = memory.smem_map(plan).regions.items()
    segments = []
    for name, region in regions:
        operand, joint, what = name.partition("_")
        name = letter(plan, operand) + joint + what
        kind = _KINDS.get(name) or _KINDS.get(what.rstrip("0123456789"), "own")
        segments.append(Segment(memory.label(name), region.size, kind, region.copies))
    rest = Segment("barriers and padding", plan.smem_bytes - sum(each.size for each in segments), "other")
    return Bar(
        "Shared memory", "bytes", CHIPS[plan.arch].smem_bytes, [x for x in (*segments, rest) if x.size]
    )


def tensor_memory(plan: Plan) -> Bar:
    columns = tmem_layout.tmem_map(plan)
    alone, (a, b) = columns.width - columns.overlap, (letter(plan, x) for x in "ab")
    segments = [
        Segment("accumulator 0", alone, "d"),
        Segment("shared by both", columns.overlap, "shared"),
        Segment("accumulator 1", alone, "d2"),
        Segment(f"{a.upper()}'s scales", columns.b_scales - columns.a_scales, a),
        Segment(f"{b.upper()}'s scales", columns.a_metadata - columns.b_scales, b),
        Segment("metadata", columns.a_converted - columns.a_metadata, "metadata"),
        Segment(f"{a.upper()}'s converted copies", columns.used - columns.a_converted, a),
        Segment("allocated, unused", plan.tmem_columns - columns.used, "other"),
    ]
    return Bar("Tensor memory", "columns", geometry.tmem_capacity(plan), [x for x in segments if x.size])


def budgets(plan: Plan) -> list[Bar]:
    return [shared_memory(plan), *([tensor_memory(plan)] if plan.tmem_columns else [])]


def roles(plan: Plan) -> list[Role]:
    """In the order in which a tile passes through them."""
    first, *others = roles_of(plan)
    stages, parts = f"{plan.stages} stages of K = {geometry.stage_k(plan)}", plan.parts
    ordered = [*sorted(others, key=lambda x: (_LOADING.get(x.role, 0), x.role == "mma")), first]
    hands_over = {"load": stages, "convert": "copies", "mma": parts.mainloop.hands_over}
    return [
        Role(f"{x.count} warps" if x.count > 1 else "1 warp", x.does or x.role, hands_over.get(x.role, ""))
        for x in ordered
    ]


def split(plan: Plan) -> list[str]:
    """Who holds which part of the tile, in words."""
    (rows, columns), warp = geometry.cta_tile(plan), geometry.warp_tile(plan)
    loaded = geometry.operand_tile(plan, "b").rows
    tall, wide = ("columns of B", "rows of A") if plan.swap_ab else ("rows of A", "columns of B")
    lines = [f"One CTA computes {rows}x{columns}, from {rows} {tall} and {loaded} {wide}."]
    if plan.cta_group == 2:
        lines = [
            f"Two CTAs share each {by_x(plan.tile[:2])} MMA, and each keeps {rows} of its rows.",
            f"Each loads its {rows} {tall}, and only {loaded} of the {columns} {wide}.",
        ]
    lines.append(f"{by_x(plan.warp_grid)} warps finish it, {16 * warp.mma_rows}x{warp.columns} each.")
    for operand in "ab":
        name, count = letter(plan, operand).upper(), indexing.sharers(plan, operand)
        if operand in indexing.gathered(plan):
            lines.append(f"Each CTA gathers its own copy of {name}.")
        elif count > 1:
            lines.append(f"Each load of {name} is multicast to {count} CTAs.")
    return lines
