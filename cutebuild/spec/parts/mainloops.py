"""The mainloops."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from cutebuild.spec import geometry, register_budget
from cutebuild.spec.arch import Capability
from cutebuild.spec.parts.base import Barriers, Mainloop, Warps
from cutebuild.spec.plan import Plan

_HOME = "cutebuild.collectives.mainloop"
_FULL_AND_EMPTY = Barriers(fixed=16, per_stage=2)  # the fixed ones pass turns, or accumulators
_FEW_COLUMNS = 64  # up to here, a weight's MMA takes fewer clocks than its conversion takes instructions


class RegisterMainloop(Mainloop):
    """The warps that multiply hold the accumulator, and run the epilogue too."""

    device: Any = f"{_HOME}.register:RegisterLoop"

    def barriers(self, plan: Plan) -> Barriers:
        return _FULL_AND_EMPTY

    def warps(self, plan: Plan) -> Iterator[Warps]:
        does = "multiply; epilogue" if plan.consumer_groups == 1 else "two groups, in turn"
        yield Warps("epilogue", geometry.epilogue_warps(plan), does)

    def register_limits(self, plan: Plan) -> tuple[int, int] | None:
        return register_budget.register_limits(plan) if register_budget.moves_registers(plan) else None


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

    def register_limits(self, plan: Plan) -> tuple[int, int] | None:
        """Copying warps make a third warpgroup, which would take a third of the epilogue's registers."""
        return (128, 248) if (plan.gathers or plan.cp_async) and not plan.converts else None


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


class PlanarTmemMainloop(TmemMainloop):
    """Each of the two accumulators has a real and an imaginary part."""

    device = f"{_HOME}.terms:TermsTmemLoop"


class SplittingTmemMainloop(MixedInputTmemMainloop):
    """Four more warps split each stage into planes between its load and its MMAs."""

    device = f"{_HOME}.terms:SplittingTmemLoop"

    def register_limits(self, plan: Plan) -> tuple[int, int] | None:
        """The other warps are two warpgroups, and a request's own parts may make them three."""
        return 88 if plan.own_parts else 136, 232


class FastFp32TmemMainloop(SplittingTmemMainloop):
    """Four more warps split each stage into planes, and four add up the stages' sums in registers."""

    device = f"{_HOME}.terms:FastFp32TmemLoop"


class TmemAMainloop(MixedInputTmemMainloop):
    """More warps convert each stage's A into tensor memory: four, or eight where the MMAs are short."""

    device = f"{_HOME}.tmem_a:TmemALoop"

    def warps(self, plan: Plan) -> Iterator[Warps]:
        for role in super().warps(plan):
            yield role._replace(count=8) if role.role == "convert" and plan.tile[1] <= _FEW_COLUMNS else role


class Int4Fp8TmemMainloop(TmemAMainloop):
    """int4's codes go into tensor memory as e4m3, and four warps scale each group's sum and add it up."""

    device = f"{_HOME}.int4_fp8:Int4Fp8TmemLoop"

    def register_limits(self, plan: Plan) -> tuple[int, int] | None:
        """The other warps are two warpgroups, and a request's own parts may make them three."""
        return (88 if plan.own_parts else 136, 232) if plan.tile[1] > _FEW_COLUMNS else None
