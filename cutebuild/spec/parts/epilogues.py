"""The epilogue and its stores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cutebuild.spec import faults, store_tiles, sums
from cutebuild.spec.arch import Capability
from cutebuild.spec.fusion import aux_tensors, fusion, is_integral
from cutebuild.spec.parts.base import (
    SWIZZLE_ALIGNMENT,
    Argument,
    Buffer,
    Derived,
    Part,
    Store,
    index_arguments,
)
from cutebuild.spec.plan import Plan

_HOME = "cutebuild.collectives.epilogue"


class Epilogue(Part):
    """It takes each subtile through the plan's expression."""

    kind = "epilogue"
    device = f"{_HOME}.collective:Epilogue"

    def arguments(self, plan: Plan) -> Iterator[Argument]:
        """Its names are the caller's, so it alone is given the plan as it was asked for."""
        for node in fusion(plan).find("scalar"):
            yield Derived(node.name, "i32" if is_integral(plan) else "f32")
        for name in aux_tensors(plan):
            yield from (Derived(f"{name}{suffix}", "i64") for suffix in ("", "_pitch", "_batch_pitch"))
        for aux in sums.sums_of(plan):
            yield from (Derived(aux.name + suffix, kind) for suffix, kind in sums.ARGUMENTS.items())
            yield from (Derived("partials", "i64"), Derived("counters", "i64"))
        if faults.can_report(plan):
            yield Derived("fault_word", "i64")


class ComplexEpilogue(Epilogue):
    """It scales complex values, adds C and the bias, and stores them from registers."""

    device = f"{_HOME}.complex:ComplexEpilogue"

    def arguments(self, plan: Plan) -> Iterator[Argument]:
        yield from super().arguments(plan)
        yield from (Derived(f"{node.name}_imag", "f32") for node in fusion(plan).find("scalar"))


class DirectStore(Store):
    """From registers straight to global memory."""

    device: Any = f"{_HOME}.direct:DirectWrite"


class StagedStore(Store):
    """Each warp stages its subtiles in shared memory, and writes them 16 bytes to a lane."""

    device: Any = f"{_HOME}.staged:StagedWrite"
    staged = True

    def shared_memory(self, plan: Plan) -> Iterator[Buffer]:
        yield Buffer("staging", store_tiles.staging_bytes(plan), SWIZZLE_ALIGNMENT)


class TmaStore(StagedStore):
    """Each warp stages its subtiles in shared memory, and TMA sends them."""

    device = f"{_HOME}.tma_store:TmaWrite"
    needs = Capability.TMA


class LateTmaStore(TmaStore):
    """By TMA, with a tile's last subtiles held in registers and sent under the next tile's MMAs."""

    device = f"{_HOME}.late_store:LateTmaWrite"


class DirectScatterStore(Store):
    """From registers straight to the indexed rows."""

    device = f"{_HOME}.scatter:DirectScatter"

    def arguments(self, plan: Plan) -> Iterator[Argument]:
        yield from index_arguments("scatter_d", "m")


class ScatterStore(DirectScatterStore, StagedStore):
    """Each warp stages its subtiles in shared memory, and writes the indexed rows 16 bytes to a lane."""

    device = f"{_HOME}.scatter:StagedScatter"
