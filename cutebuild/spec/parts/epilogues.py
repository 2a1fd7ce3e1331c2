"""The epilogue and its stores."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cutebuild.spec import faults, geometry
from cutebuild.spec.arch import Capability
from cutebuild.spec.fusion import aux_tensors, fusion, is_integral
from cutebuild.spec.parts.base import SWIZZLE_ALIGNMENT, Argument, Buffer, Derived, Part, Store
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
        if faults.can_report(plan):
            yield Derived("fault_word", "i64")


class DirectStore(Store):
    """From registers straight to global memory."""

    device: Any = f"{_HOME}.direct:DirectWrite"


class TmaStore(Store):
    """Each warp stages its subtiles in shared memory, and TMA sends them."""

    device: Any = f"{_HOME}.tma_store:TmaWrite"
    needs = Capability.TMA
    staged = True

    def shared_memory(self, plan: Plan) -> Iterator[Buffer]:
        yield Buffer("staging", geometry.staging_bytes(plan), SWIZZLE_ALIGNMENT)


class LateTmaStore(TmaStore):
    """By TMA, with a tile's last subtiles held in registers and sent under the next tile's MMAs."""

    device = f"{_HOME}.late_store:LateTmaWrite"
