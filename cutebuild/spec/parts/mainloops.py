"""The mainloops."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cutebuild.spec import geometry
from cutebuild.spec.arch import Capability
from cutebuild.spec.parts.base import Barriers, Mainloop, Warps
from cutebuild.spec.plan import Plan

_HOME = "cutebuild.collectives.mainloop"
_FULL_AND_EMPTY = Barriers(fixed=16, per_stage=2)  # the fixed ones pass turns, or accumulators


class RegisterMainloop(Mainloop):
    """The warps that multiply hold the accumulator, and run the epilogue too."""

    device: Any = f"{_HOME}.register:RegisterLoop"

    def barriers(self, plan: Plan) -> Barriers:
        return _FULL_AND_EMPTY

    def warps(self, plan: Plan) -> Iterator[Warps]:
        does = "multiply; epilogue" if plan.consumer_groups == 1 else "two groups, in turn"
        yield Warps("epilogue", geometry.epilogue_warps(plan), does)

    def register_limits(self, plan: Plan) -> tuple[int, int] | None:
        return geometry.register_limits(plan) if geometry.epilogue_warps(plan) > 4 else None


class TmemMainloop(Mainloop):
    """One warp issues MMAs into one accumulator, while four run the epilogue on the other."""

    device: Any = f"{_HOME}.tmem:TmemLoop"
    needs = Capability.TCGEN05
    hands_over = "2 accumulators"

    def barriers(self, plan: Plan) -> Barriers:
        return _FULL_AND_EMPTY

    def warps(self, plan: Plan) -> Iterator[Warps]:
        yield Warps("epilogue", geometry.epilogue_warps(plan), "run the epilogue")
        yield Warps("mma", 1, "issues tcgen05" if plan.cta_group == 1 else "issues for the pair")


class PromotingTmemMainloop(TmemMainloop):
    """Two accumulators take turns stage by stage, and four warps scale and sum them in registers."""

    device = f"{_HOME}.promoting:PromotingTmemLoop"


class MixedInputTmemMainloop(TmemMainloop):
    """Four more warps convert each stage between its load and its MMAs."""

    device = f"{_HOME}.mixed_input:MixedInputTmemLoop"

    def barriers(self, plan: Plan) -> Barriers:
        return _FULL_AND_EMPTY._replace(per_stage=3)

    def warps(self, plan: Plan) -> Iterator[Warps]:
        yield from super().warps(plan)
        yield Warps("convert", 4, "convert", after_loader=True)
