"""A kernel's shared memory, laid out from what its parts declare.

The selection budgets with this map and the device code addresses with it, so the size that a plan reports is
the size that its kernel uses.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from cutebuild.spec.arch import CHIPS
from cutebuild.spec.geometry import BARRIER_BYTES, round_up
from cutebuild.spec.parts.base import Buffer, Part
from cutebuild.spec.parts.choose import parts_of
from cutebuild.spec.plan import Plan
from cutebuild.spec.swap import as_run

_SYSTEM_SMEM_BYTES = 1024  # what each CTA takes of an SM's beside its own


_LABELS = {"a": "A", "b": "B", "staging": "the epilogue", "inbox": "partial sums", "f32_scales": "f32 scales"}
_LABELS |= {"weight_scales": "the weights' f32 scales"}


def label(name: str) -> str:
    """A buffer's name in words."""
    operand, _, what = name.partition("_")
    return _LABELS.get(name) or (
        f"{operand.upper()}'s {what}".replace("converted", "converted copies")
        .replace("plane", "plane ")
        .replace("imag", "imaginary part")
        if operand in ("a", "b")
        else name
    )


class Region(NamedTuple):
    start: int  # from the start of the kernel's shared memory, which is 1024-aligned
    bytes: int  # of one copy
    copies: int

    @property
    def size(self) -> int:
        return self.bytes * self.copies


class SmemMap(NamedTuple):
    regions: dict[str, Region]  # the parts' buffers, and last "barriers"
    stage_bytes: int  # what one more stage costs
    used: int
    total: int  # what a CTA asks for


def smem_map(plan: Plan, parts: Iterable[Part] | None = None) -> SmemMap:
    """For some of the plan's parts, or for all."""
    plan, fixed, per_stage = as_run(plan), 0, 0
    buffers: list[Buffer] = []
    for part in parts or parts_of(plan).present():
        buffers += part.shared_memory(plan)
        barriers = part.barriers(plan)
        fixed, per_stage = fixed + barriers.fixed, per_stage + barriers.per_stage
    regions, end, stage_bytes = {}, 0, per_stage * BARRIER_BYTES
    for name, size, alignment, is_per_stage, count in sorted(buffers, key=lambda each: -each.alignment):
        start, copies = round_up(end, alignment), plan.stages if is_per_stage else count
        regions[name], end = Region(start, size, copies), start + size * copies
        stage_bytes += size if is_per_stage else 0
    last = regions["barriers"] = Region(
        round_up(end, 16), (fixed + plan.stages * per_stage) * BARRIER_BYTES, 1
    )
    used = last.start + last.bytes
    return SmemMap(regions, stage_bytes, used, max(used, _least_bytes(plan)))


def _least_bytes(plan: Plan) -> int:
    """As large a share of the SM's shared memory as the CTA takes of its tensor memory.

    CTAs are placed, and occupancy is counted, with no regard for tensor memory. One that found none free
    would wait for a neighbour, which may itself be waiting for that CTA's cluster or for its rank.
    """
    chip = CHIPS[plan.arch]
    share = (
        (chip.smem_bytes + _SYSTEM_SMEM_BYTES)
        * min(plan.tmem_columns, chip.tmem_columns)
        // chip.tmem_columns
    )
    return share // 16 * 16 - _SYSTEM_SMEM_BYTES
