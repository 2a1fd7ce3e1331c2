"""The loaders."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from cutebuild.spec import geometry, indexing
from cutebuild.spec.arch import Capability
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.parts.base import (
    SWIZZLE_ALIGNMENT,
    Argument,
    Barriers,
    Buffer,
    Derived,
    Loader,
    Warps,
    index_arguments,
)
from cutebuild.spec.plan import Plan

TMA_ALIGNMENT = 128


class TmaLoader(Loader):
    """One warp keeps the stages full by TMA."""

    device: Any = "cutebuild.collectives.load.tma:TmaLoad"
    needs = Capability.TMA

    def shared_memory(self, plan: Plan) -> Iterator[Buffer]:
        for name in "ab":
            yield Buffer(name, geometry.operand_tile(plan, name).bytes, SWIZZLE_ALIGNMENT, per_stage=True)
            if plan.planar:
                yield Buffer(f"{name}_imag", geometry.operand_tile(plan, name).bytes, SWIZZLE_ALIGNMENT, True)
            if FORMATS[getattr(plan, name)].scale_bytes:
                yield Buffer(f"{name}_scales", geometry.scale_tile(plan, name).bytes, TMA_ALIGNMENT, True)
        if plan.metadata == "smem":
            yield Buffer("a_metadata", geometry.metadata_bytes(plan), TMA_ALIGNMENT, per_stage=True)

    def warps(self, plan: Plan) -> Iterator[Warps]:
        yield Warps("load", 1, "loads by TMA")

    def arguments(self, plan: Plan) -> Iterator[Argument]:
        if any(geometry.in_halves(plan, x) and FORMATS[getattr(plan, x)].scale_bytes for x in "ab"):
            yield Derived("up_scale_row", "i32")


class WeightScalesLoader(TmaLoader):
    """One warp keeps the stages full by TMA, and copies the f32 scales of the weights that are converted."""

    device = "cutebuild.collectives.load.weight_scales:WeightScalesLoad"
    arrivals = 1 + 32

    def shared_memory(self, plan: Plan) -> Iterator[Buffer]:
        yield from super().shared_memory(plan)
        if name := geometry.blockwise_weight(plan):
            runs = geometry.operand_tile(plan, name).rows // geometry.rows_per_weight_scale(plan, name)
            yield Buffer("weight_scales", 4 * runs * geometry.scale_atoms_along_k(plan, name), per_stage=True)


class BlockwiseLoader(TmaLoader):
    """One warp keeps the stages full by TMA, and another copies each stage's f32 scales."""

    device = "cutebuild.collectives.load.blockwise:BlockwiseLoad"
    arrivals = 2

    def shared_memory(self, plan: Plan) -> Iterator[Buffer]:
        yield from super().shared_memory(plan)
        slot = geometry.round_up(4 * sum(geometry.staged_scales(plan)) - 32, 128) + 32  # on different banks
        yield Buffer("f32_scales", 2 * slot, per_stage=True)

    def warps(self, plan: Plan) -> Iterator[Warps]:
        yield from super().warps(plan)
        yield Warps("scales", 1, "copies scales")


class _CopyingLoader(Loader):
    """Lanes copy by cp.async into the stages that `others` lays out. See `collectives.load.relay`."""

    role: tuple[str, str]  # of the warps that copy: its name, and what they do

    def __init__(self, others: Loader, plan: Plan, copiers: int) -> None:
        self.others, self.copiers, self.relays = others, copiers, plan.mma != "warp"
        self.arrivals = (1 if plan.converts else plan.cta_group) if self.relays else 32 * copiers

    def shared_memory(self, plan: Plan) -> Iterable[Buffer]:
        return self.others.shared_memory(plan)

    def barriers(self, plan: Plan) -> Barriers:
        return Barriers(per_stage=int(self.relays))

    def warps(self, plan: Plan) -> Iterator[Warps]:
        yield Warps(self.role[0], self.copiers, self.role[1])
        if self.relays:
            yield Warps("relay", 1, "fences the copies")

    def arguments(self, plan: Plan) -> Iterator[Argument]:
        yield from self.others.arguments(plan)


class CpAsyncLoader(_CopyingLoader):
    """Some warps keep the stages full by cp.async."""

    device = "cutebuild.collectives.load.cp_async:CpAsyncLoad"
    role = "load", "load by cp.async"

    def __init__(self, others: Loader, plan: Plan) -> None:
        """With a relay or with gathering warps, they fill one warpgroup."""
        super().__init__(others, plan, 2 if plan.mma == "wgmma" or plan.gathers else 4)


class _SharingLoader(_CopyingLoader):
    """Its warps work beside those of `others`."""

    def __init__(self, others: Loader, plan: Plan) -> None:
        """The warps fill a warpgroup that the kernel has anyway, unless tcgen05's pace needs more."""
        super().__init__(others, plan, 2 if plan.mma != "tcgen05" else 1 if plan.converts else 4)
        self.needs, self.arrivals = others.needs, self.arrivals + others.arrivals

    def warps(self, plan: Plan) -> Iterator[Warps]:
        yield from self.others.warps(plan)
        yield from super().warps(plan)


class MixedLoader(_SharingLoader):
    """One warp loads A by TMA, and others load B by cp.async."""

    device = "cutebuild.collectives.load.cp_async:MixedLoad"
    role = "copy", "load B by cp.async"


class GatherLoader(_SharingLoader):
    """Some warps copy the indexed lines by cp.async, and others load the rest."""

    device = "cutebuild.collectives.load.gather:GatherLoad"
    role = "gather", "gather by cp.async"

    def arguments(self, plan: Plan) -> Iterator[Argument]:
        yield from super().arguments(plan)
        for name in indexing.gathered(plan).values():
            yield from index_arguments(name, indexing.axis(name, plan.group_by))
