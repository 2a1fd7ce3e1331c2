"""What there is to show of a plan, whatever it is drawn with."""

from __future__ import annotations

from typing import NamedTuple

from cutebuild.rules.trail import trail_of
from cutebuild.schedules.report import by_x
from cutebuild.schedules.resolve import resolve
from cutebuild.spec import geometry, memory
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.parts.choose import roles_of
from cutebuild.spec.plan import Plan

_KINDS = {name: name for name in ("a", "b", "scales", "metadata")}
_KINDS |= {"converted": "d2", "staging": "d", "inbox": "shared", "f32_scales": "scales"}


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
    return [(rule, ", ".join(map(shown, inputs)), shown(answer)) for rule, inputs, answer in consulted]


def shared_memory(plan: Plan) -> Bar:
    *regions, _ = memory.smem_map(plan).regions.items()
    segments = [
        Segment(memory.label(name), x.size, _KINDS.get(name) or _KINDS.get(name[2:], "own"), x.copies)
        for name, x in regions
    ]
    rest = Segment("barriers and padding", plan.smem_bytes - sum(each.size for each in segments), "other")
    return Bar(
        "Shared memory", "bytes", CHIPS[plan.arch].smem_bytes, [x for x in (*segments, rest) if x.size]
    )


def tensor_memory(plan: Plan) -> Bar:
    columns = geometry.tmem_map(plan)
    alone = columns.width - columns.overlap
    segments = [
        Segment("accumulator 0", alone, "d"),
        Segment("shared by both", columns.overlap, "shared"),
        Segment("accumulator 1", alone, "d2"),
        Segment("A's scales", columns.b_scales - columns.a_scales, "a"),
        Segment("B's scales", columns.a_metadata - columns.b_scales, "b"),
        Segment("metadata", columns.used - columns.a_metadata, "metadata"),
    ]
    return Bar("Tensor memory", "columns", geometry.TMEM_COLUMNS, [x for x in segments if x.size])


def budgets(plan: Plan) -> list[Bar]:
    return [shared_memory(plan), *([tensor_memory(plan)] if plan.tmem_columns else [])]


def roles(plan: Plan) -> list[Role]:
    """In the order in which a tile passes through them."""
    first, *others = roles_of(plan)
    stages, parts = f"{plan.stages} stages of K = {geometry.stage_k(plan)}", plan.parts
    ordered = [*sorted(others, key=lambda x: (x.role != "load", x.role == "mma")), first]
    hands_over = {"load": stages, "convert": "copies", "mma": parts.mainloop.hands_over}
    return [
        Role(f"{x.count} warps" if x.count > 1 else "1 warp", x.does or x.role, hands_over.get(x.role, ""))
        for x in ordered
    ]


def split(plan: Plan) -> list[str]:
    """Who holds which part of the tile, in words."""
    (rows, columns), warp = geometry.cta_tile(plan), geometry.warp_tile(plan)
    b = geometry.operand_tile(plan, "b").rows
    lines = [f"One CTA computes {rows}x{columns}, from {rows} rows of A and {b} columns of B."]
    if plan.cta_group == 2:
        lines = [
            f"Two CTAs share each {by_x(plan.tile[:2])} MMA, and each keeps {rows} of its rows.",
            f"Each loads its {rows} rows of A, and only {b} of B's {columns} columns.",
        ]
    lines.append(f"{by_x(plan.warp_grid)} warps finish it, {16 * warp.mma_rows}x{warp.columns} each.")
    sharers = {"A": plan.cluster[1], "B": plan.cluster[0] // plan.cta_group}
    lines += [
        f"Each load of {name} is multicast to {count} CTAs." for name, count in sharers.items() if count > 1
    ]
    return lines
