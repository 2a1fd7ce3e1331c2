"""The loading warp: it keeps a pipeline of stages full."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

from cutlass import Int32, cute

from cutebuild.collectives import flow, pipelines, ptx, tensor_maps
from cutebuild.collectives.contracts import Arguments, Context, Role, Work
from cutebuild.collectives.load import edges
from cutebuild.collectives.load.feeds import Feed, feeds
from cutebuild.collectives.pipelines import Pipeline, PipelineState
from cutebuild.spec import abi
from cutebuild.spec.indexing import sharers
from cutebuild.spec.plan import Plan
from cutebuild.spec.swap import as_run

_WARM_UP_BYTES = 16 << 10  # of each operand: TMA takes as long over a prefetch as over a load


def multicast_mask(ctx: Context, operand: str) -> Int32:
    """The ranks of the CTAs that read this CTA's tile of an operand."""
    plan, (cta_m, cta_n) = ctx.plan, ctx.cta
    step = plan.cluster[0] if operand == "a" else plan.cta_group
    first = cta_m if operand == "a" else cta_n * plan.cluster[0] + (cta_m & plan.cta_group - 1)
    if sharers(plan, operand) == 1:
        first = cta_m + cta_n * plan.cluster[0]
    pattern = sum(1 << i * step for i in range(sharers(plan, operand)))
    return Int32(pattern) << first + ctx.layer * ctx.layer_size


def readers(ctx: Context) -> int:
    """How many CTAs, or pairs, read what one CTA loads. It is also how many load what one reads.

    Only they may release its stages. Any other could run a phase ahead, and count in a slow reader's place.
    """
    return sharers(ctx.plan, "a") + sharers(ctx.plan, "b") - 1


def loads_as_pair(plan: Plan) -> bool:
    """Where stages are converted, each CTA of a pair waits for its own."""
    return plan.cta_group == 2 and not plan.converts


@dataclass(frozen=True)
class TmaLoad:
    ctx: Context
    pipeline: Pipeline
    skipped: ClassVar[Collection[str]] = ()  # the feeds that a subclass brings in some other way

    @classmethod
    def maps(cls, plan: Plan, args: Arguments) -> dict[str, Any]:
        own = (feed for feed in feeds(plan) if feed.name not in cls.skipped)
        return {name: map for feed in own for name, map in edges.maps(feed, args).items()}

    @property
    def feeds(self) -> list[Feed]:
        """Those that the tensor maps were made for. In a fallback cluster each CTA takes several slices."""
        return [feed for feed in feeds(as_run(self.ctx.asked)) if feed.name not in self.skipped]

    def roles(self) -> dict[str, Role]:
        end = self.pipeline.wait_until_idle if self.ctx.layer_size > 1 else lambda _: None
        return {"load": Role(Pipeline.start, self.load_tile, end, self.warm_up)}

    def within(self, work: Work) -> Self:
        return replace(self, ctx=self.ctx.within(work)) if self.ctx.plan.group_by == "list" else self

    def load_tile(self, work: Work, pipe_state: PipelineState) -> PipelineState:
        own = self.within(work)
        return flow.repeat(
            work.k_begin, work.k_end, pipe_state, lambda k, pipe_state: own.load_stage(work, k, pipe_state)
        )

    def load_stage(self, work: Work, k: Int32, pipe_state: PipelineState) -> PipelineState:
        group = 2 if loads_as_pair(self.ctx.plan) else 1
        self.pipeline.wait_empty(pipe_state)
        with cute.arch.elect_one():
            barrier = self.pipeline.full(pipe_state)
            size = group * sum(feed.transaction_bytes for feed in self.feeds)
            pipelines.expect_bytes(barrier, size, self.ctx.rank & 1 == 0 if group == 2 else None)
            if group == 2:  # the leader multiplies for the pair, so its barrier counts the bytes of both
                barrier = ptx.in_cta(barrier, self.ctx.rank & ~1)
            for feed in self.feeds:
                self.fetch(feed, work, k, pipe_state, barrier)
        return self.pipeline.after(pipe_state)

    def fetch(self, feed: Feed, work: Work, k: Int32, pipe_state: PipelineState, barrier: Int32) -> None:
        ctx, plan = self.ctx, self.ctx.plan
        stage = ctx.start_of(feed.name) + pipe_state.stage * feed.stage_bytes
        mask = multicast_mask(ctx, feed.operand) if sharers(plan, feed.operand) > 1 else None

        def load(map: Any, offset: ptx.Int, at: Sequence[ptx.Int]) -> None:
            tensor_maps.load(map, at, stage + offset, barrier, mask, loads_as_pair(self.ctx.plan))

        self.for_own_boxes(feed, work, k, partial(edges.load_box, ctx, feed, load))

    def warm_up(self, work: Work) -> None:
        """Start memory on the first stages in the gap between two kernels.

        The tiles that read the same rows each ask for a different stage, so nothing is asked for twice.
        """
        own, end = self.within(work), ptx.minimum(work.k_end, work.k_begin + self.pipeline.stages)
        for feed in self.feeds:
            axis = int(feed.operand == "a")  # the one along which its readers lie
            extent, step = own.ctx.args["mn"[axis]], abi.cluster_tile(self.ctx.asked)[axis]
            readers, mine = ptx.ceil_divide(extent, step), ptx.divide(work[axis], step)[0]
            for i in range(max(1, _WARM_UP_BYTES // feed.transaction_bytes) if feed.name in "ab" else 1):
                k = work.k_begin + mine + i * readers
                flow.when(work.valid & (k < end), partial(own.prefetch, feed, work, k))

    def prefetch(self, feed: Feed, work: Work, k: Int32) -> None:
        with cute.arch.elect_one():
            self.for_own_boxes(
                feed, work, k, lambda _, at: tensor_maps.prefetch_box(self.ctx.maps[feed.name], at)
            )

    def for_own_boxes(self, feed: Feed, work: Work, k: Int32, action: Callable[..., None]) -> None:
        ctx, count = self.ctx, sharers(self.ctx.plan, feed.operand)
        mine: ptx.Int = 0
        if count > 1:
            mine = ctx.cta[1] if feed.operand == "a" else ctx.cta[0] >> ctx.plan.cta_group - 1

        def take(slice: ptx.Int) -> None:
            for box in feed.boxes(ctx, work, k, slice):
                action(*box)

        for first in range(0, feed.slices, count):
            flow.when(first + count <= feed.slices or mine < feed.slices - first, partial(take, first + mine))
