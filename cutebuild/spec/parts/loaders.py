"""The loader."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cutebuild.spec import geometry
from cutebuild.spec.arch import Capability
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.parts.base import SWIZZLE_ALIGNMENT, Argument, Buffer, Derived, Loader, Warps
from cutebuild.spec.plan import Plan

TMA_ALIGNMENT = 128


class TmaLoader(Loader):
    """One warp keeps the stages full by TMA."""

    device: Any = "cutebuild.collectives.load.tma:TmaLoad"
    needs = Capability.TMA

    def shared_memory(self, plan: Plan) -> Iterator[Buffer]:
        for name in "ab":
            yield Buffer(name, geometry.operand_tile(plan, name).bytes, SWIZZLE_ALIGNMENT, per_stage=True)
            if FORMATS[getattr(plan, name)].scale_bytes:
                yield Buffer(f"{name}_scales", geometry.scale_tile(plan, name).bytes, TMA_ALIGNMENT, True)
        if plan.metadata == "smem":
            yield Buffer("a_metadata", geometry.metadata_bytes(plan), TMA_ALIGNMENT, per_stage=True)

    def warps(self, plan: Plan) -> Iterator[Warps]:
        yield Warps("load", 1, "loads by TMA")

    def arguments(self, plan: Plan) -> Iterator[Argument]:
        if geometry.in_halves(plan, "b") and FORMATS[plan.b].scale_bytes:
            yield Derived("up_scale_row", "i32")


class BlockwiseLoader(TmaLoader):
    """One warp keeps the stages full by TMA, and another copies each stage's f32 scales."""

    device = "cutebuild.collectives.load.blockwise:BlockwiseLoad"
    arrivals = 1 + 32

    def shared_memory(self, plan: Plan) -> Iterator[Buffer]:
        yield from super().shared_memory(plan)
        slot = geometry.round_up(4 * sum(geometry.staged_scales(plan)) - 32, 128) + 32  # on different banks
        yield Buffer("f32_scales", 2 * slot, per_stage=True)

    def warps(self, plan: Plan) -> Iterator[Warps]:
        yield from super().warps(plan)
        yield Warps("scales", 1, "copies scales")
