"""What the builders share whose accumulator is in registers: which warps hold which part of the tile."""

from __future__ import annotations

from abc import abstractmethod

from cutebuild import rules
from cutebuild.schedules.builders.base import Builder
from cutebuild.schedules.report import Report, by_x
from cutebuild.schedules.request import Request
from cutebuild.schedules.tiles import gating_misfit, smaller_tiles, with_extent
from cutebuild.schedules.traits import traits
from cutebuild.spec import geometry, register_budget, store_tiles, terms
from cutebuild.spec.plan import Plan, amend

_SPLITTING_REGISTERS = 24


class RegisterBuilder(Builder):
    @abstractmethod
    def warp_counts(self, request: Request, plan: Plan) -> tuple[int, ...]:
        """The warps of a lone consumer warp group, in order of preference."""

    @abstractmethod
    def warp_policies(self, plan: Plan) -> tuple[str, ...]:
        """The ways to divide the tile among them, in order of preference."""

    @abstractmethod
    def partial_registers(self, plan: Plan, own: int) -> int:
        """A thread's registers for partial sums, beside the `own` of its accumulator."""

    @abstractmethod
    def register_budget(self, plan: Plan) -> int:
        """The most that `accumulator_registers` can be without spilling."""

    def accumulator_registers(self, plan: Plan) -> int:
        warp = geometry.warp_tile(plan)
        own = warp.mma_rows * warp.columns // (4 if plan.acc == "f16" else 2)
        if plan.operands == "terms":
            return own * terms.parts(plan) * (1 + plan.fast_fp32) + (
                _SPLITTING_REGISTERS if plan.is_split else 0
            )
        return own + self.partial_registers(plan, own) + register_budget.scale_registers(plan)

    def misfit(self, plan: Plan, warps: int) -> str | None:
        """Why the plan's grid of warps cannot compute its tile, if it cannot."""
        (rows, columns, _), (down, across) = plan.tile, plan.warp_grid
        if down * across != warps or rows % (16 * down) or columns % (8 * across):
            return f"{warps} warps as {down}x{across} do not divide it into whole MMAs of 16x8"
        return gating_misfit(plan)

    def fixed_members(self, request: Request) -> int | None:
        return traits(request.schedule).consumer_groups

    def place_accumulator(self, request: Request, plan: Plan, shape_is_legal: bool, report: Report) -> Plan:
        """The plan with the first grid of warps that fits its tile, its registers and D's blocks."""
        if not shape_is_legal:
            return plan
        misfits: list[str] = []
        fitting: list[Plan] = []
        one_warpgroup = plan.consumer_groups == 2 or traits(request.schedule).one_warpgroup
        for warps in (4,) if one_warpgroup else self.warp_counts(request, plan):
            for policy in (request.warp_policy,) if request.warp_policy else self.warp_policies(plan):
                try:
                    grid = rules.compute_warp_partition(*plan.tile[:2], warps, policy, self.in_warpgroups)
                except rules.StaticAssertError as error:
                    misfits.append(error.message)
                    continue
                divided, tag = amend(plan, warp_grid=grid, warp_policy=policy), request.schedule
                if "Acc2x4" in tag.__name__ and grid != (2, 4):
                    misfits.append(f"{tag} has its warps as 2x4, and {policy} gives {by_x(grid)}")
                elif misfit := self.misfit(divided, warps):
                    misfits.append(misfit)
                elif not self._spills(divided) and store_tiles.subtiles(divided):
                    return divided
                else:
                    fitting.append(divided)
        others: list[dict] = [{"warp_policy": None}, {"schedule": None, "a": plan.a}]
        if not fitting:
            rounded = [with_extent(plan, axis, geometry.round_up(plan.tile[axis], 32)) for axis in (1, 0)]
            message = f"tile {by_x(plan.tile)}: {misfits[0]}"
            report.refuse("warp_partition", message, others[0], *rounded, others[1], {"tile": None})
            return plan
        plan = min(fitting, key=self._spills)
        if self._spills(plan):
            promoted = ", with those for promotion" if register_budget.sums_by_stage(plan) else ""
            message = (
                f"tile {by_x(plan.tile)} over {by_x(plan.warp_grid)} warps needs "
                f"{self.accumulator_registers(plan)} accumulator registers a thread{promoted}, and "
                f"{self.register_budget(plan)} fit without spilling"
            )
            longer_first = (0, 1) if plan.tile[0] > plan.tile[1] else (1, 0)
            report.refuse("registers", message, *others, *smaller_tiles(plan, longer_first))
        return plan

    def _spills(self, plan: Plan) -> bool:
        return self.accumulator_registers(plan) > self.register_budget(plan)

    def mainloop(self, plan: Plan) -> tuple[str, str]:
        if plan.consumer_groups == 2:
            how = (
                "two consumer warp groups take tiles in turn, so one's epilogue runs as the other multiplies"
            )
            return f"{self.name}_pingpong", how
        return f"{self.name}_cooperative", "all math warps share each tile"

    def epilogue_suffix(self, plan: Plan, store: str) -> str:
        """Of the Pingpong epilogues, only the grouped one has a tag of its own."""
        return tag_consumers(plan) if store == "tma" and (plan.consumer_groups == 1 or plan.grouped) else ""

    def note_accumulator(self, plan: Plan, report: Report) -> None:
        registers = f"{self.accumulator_registers(plan)} accumulator registers a thread"
        report.note("warps", by_x(plan.warp_grid), f"the {plan.warp_policy} partition, {registers}")


def tag_consumers(plan: Plan) -> str:
    return "Pingpong" if plan.consumer_groups == 2 else "Cooperative"


def ptx_types(plan: Plan) -> str:
    """The types of the accumulator, A and B, as an MMA's name ends."""
    return ".".join(
        (plan.acc, *("tf32" if plan.kind == "tf32" else plan.multiplied(x).element for x in "ab"))
    )
