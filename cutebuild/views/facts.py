"""What there is to show of a plan, whatever it is drawn with."""

from __future__ import annotations

from typing import NamedTuple

from cutebuild.rules.trail import trail_of
from cutebuild.schedules.report import by_x
from cutebuild.schedules.resolve import resolve
from cutebuild.spec import geometry
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.plan import Plan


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
    stages, wide = plan.stages, geometry.converted_stages(plan)
    scales = sum(geometry.scale_tile(plan, x).bytes for x in "ab")
    segments = [
        Segment("A", stages * geometry.operand_tile(plan, "a").bytes, "a", stages),
        Segment("B", stages * geometry.operand_tile(plan, "b").bytes, "b", stages),
        Segment("wide", wide * sum(geometry.converted_bytes(plan, x) for x in "ab"), "d2", wide),
        Segment("scales", stages * scales, "scales"),
        Segment("metadata", stages * geometry.metadata_bytes(plan), "metadata"),
        Segment("epilogue", geometry.staging_bytes(plan), "d"),
        Segment("partial sums", geometry.inbox_bytes(plan), "shared"),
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
    loader = Role("1 warp", "loads by TMA", f"{plan.stages} stages of K = {geometry.stage_k(plan)}")
    if plan.widened and plan.mma == "tcgen05":
        loader = loader._replace(warps="1 + 4 warps", does="load by TMA; convert")
    store = "stores by TMA" if plan.store == "tma" else "stores directly"
    if plan.mma == "tcgen05":
        issuer = "1 warp" + " of the leader" * (plan.cta_group == 2)
        return [
            loader,
            Role(issuer, "issues tcgen05", "2 accumulators"),
            Role("4 warps", f"drain; {store}", ""),
        ]
    warps = f"{geometry.consumer_group_warps(plan)} warps"
    mma = "wgmma" if plan.mma == "wgmma" else "mma.sync"
    consumer_group = f"2 consumer warp groups of {warps}, in turn" if plan.consumer_groups == 2 else warps
    return [
        loader,
        Role(consumer_group, f"{'widen; ' if plan.widened else 'multiply with '}{mma}", "registers"),
        Role("the same warps", f"drain; {store}", ""),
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
    lines.append(f"{by_x(plan.warp_grid)} warps drain it, {16 * warp.mma_rows}x{warp.columns} each.")
    sharers = {"A": plan.cluster[1], "B": plan.cluster[0] // plan.cta_group}
    lines += [
        f"Each load of {name} is multicast to {count} CTAs." for name, count in sharers.items() if count > 1
    ]
    return lines
