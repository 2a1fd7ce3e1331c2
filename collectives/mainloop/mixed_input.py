"""The tcgen05 mainloop for narrow weights: four more warps convert each stage between its load and its MMAs.

A converted copy is up to four times as large as what was loaded, so the copies have a shorter pipeline.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from cutlass import Int32, cute

from cutebuild.collectives import flow, pipelines, ptx
from cutebuild.collectives.contracts import Context, Role, Sink, Work
from cutebuild.collectives.load.converter import StageConverter
from cutebuild.collectives.mainloop.tmem import TmemLoop
from cutebuild.collectives.mma.umma import Umma
from cutebuild.collectives.pipelines import Pipeline
from cutebuild.spec import widening


class _ConvertedState(NamedTuple):
    stage: Int32
    phase: Int32
    copy: Int32


@dataclass(frozen=True)
class _ConvertedPipeline(Pipeline):
    """The stages as the MMAs see them: one is full once its copy is."""

    copies: int

    @staticmethod
    def start() -> Any:
        return _ConvertedState(*Pipeline.start(), Int32(0))

    def after(self, pipe_state: Any) -> Any:
        return _ConvertedState(
            *Pipeline.after(self, pipe_state),
            ptx.select(pipe_state.copy == self.copies - 1, 0, pipe_state.copy + 1),
        )


class MixedInputUmma(Umma):
    def multiply_stage(self, work: Work, k: Int32, pipe_state: Any, acc: Int32) -> None:
        of_a, of_b = (
            pipe_state.copy if widening.converted_tile(self.ctx.plan, x) else pipe_state.stage for x in "ab"
        )
        self.issue_stages(work, k, of_a, of_b, acc)


class MixedInputTmemLoop(TmemLoop):
    ready: _ConvertedPipeline

    def __init__(self, ctx: Context, epilogue: Sink) -> None:
        super().__init__(ctx, epilogue)
        plan, self.converters = ctx.plan, ctx.roles["convert"]
        converted = ctx.barriers.add(plan.stages, len(self.converters) * plan.cta_group)
        self.ready = _ConvertedPipeline(
            plan.stages, converted, self.pipeline.empty_barriers, widening.converted_stages(plan)
        )

    def roles(self) -> dict[str, Role]:
        return super().roles() | {"convert": Role(self.ready.start, self.convert)}

    def convert(self, work: Work, pipe_state: Any) -> Any:
        ctx = self.ctx
        thread = 32 * (ctx.warp - self.converters.start) + ctx.lane
        converter = StageConverter(ctx, thread, 32 * len(self.converters))

        def stage(k: Int32, pipe_state: Any) -> None:
            self.wait_for_room(pipe_state)
            converter.convert(work, k, pipe_state.stage, pipe_state.copy)

        return self.convert_each(work, pipe_state, stage)

    def wait_for_room(self, pipe_state: Any) -> None:
        """Until the MMAs have read what this stage's copy replaces."""
        if self.ready.copies < self.pipeline.stages:
            self.pipeline.wait_released(self.pipeline.before(pipe_state, self.ready.copies))

    def convert_each(self, work: Work, pipe_state: Any, convert: Callable[[Int32, Any], None]) -> Any:
        """A CTA's copy is read by its own tensor core, so a pair's signal needs no more than the CTA's scope.

        A release to the cluster would put a fence for the whole GPU in every stage.
        """

        def stage(k: Int32, pipe_state: Any) -> Any:
            self.pipeline.wait_full(pipe_state)
            convert(k, pipe_state)
            cute.arch.sync_warp()
            pipelines.arrive(self.ready.full(pipe_state), self.ctx.lane == 0, self.leader)
            return self.ready.after(pipe_state)

        return flow.repeat(work.k_begin, work.k_end, pipe_state, stage)
