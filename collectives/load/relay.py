"""How lanes that copy by cp.async tell the MMAs that a stage is full.

cp.async writes through the generic proxy, and wgmma and tcgen05 read through the async one. So a relay warp
waits for each stage's copies, fences, and only then arrives on the stage's barrier, which in a pair is the
leader's. That warp has nothing in flight for its fence to wait for, and the mainloops need not know.
Warp MMA needs no relay, and there the copies arrive on the stage's barrier themselves.
"""

from __future__ import annotations

from cutlass import Int32, cute

from cutebuild.collectives import flow, pipelines, ptx
from cutebuild.collectives.contracts import Context, Role, Work
from cutebuild.collectives.load.tma import loads_as_pair
from cutebuild.collectives.pipelines import Pipeline, PipelineState

_ROUND_BYTES = 32 * 16


class Relay:
    def __init__(self, ctx: Context, pipeline: Pipeline, copiers: range) -> None:
        self.ctx, self.pipeline, self.copied = ctx, pipeline, pipeline
        if "relay" in ctx.roles:
            barriers = ctx.barriers.add(pipeline.stages, 32 * len(copiers))
            self.copied = Pipeline(pipeline.stages, barriers, pipeline.empty_barriers)

    def roles(self) -> dict[str, Role]:
        return {"relay": Role(Pipeline.start, self.pass_on)} if "relay" in self.ctx.roles else {}

    def commit(self, pipe_state: PipelineState) -> None:
        """Run by every lane that copies. It arrives once its copies so far are complete."""
        ptx.asm("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$0];", self.copied.full(pipe_state))

    def pass_on(self, work: Work, pipe_state: PipelineState) -> PipelineState:
        ctx = self.ctx
        leader = ctx.rank & ~1 if loads_as_pair(ctx.plan) else None

        def stage(_: Int32, pipe_state: PipelineState) -> PipelineState:
            self.copied.wait_full(pipe_state)
            for operand in ctx.plan.cp_async if ctx.plan.kind == "tf32" and not ctx.plan.is_split else "":
                self.round_to_tf32(operand, pipe_state.stage)
            ptx.fence_async_shared()
            cute.arch.sync_warp()
            pipelines.arrive(self.pipeline.full(pipe_state), ctx.lane == 0, leader)
            return self.pipeline.after(pipe_state)

        return flow.repeat(work.k_begin, work.k_end, pipe_state, stage)

    def round_to_tf32(self, operand: str, stage: Int32) -> None:
        """In place, as TMA would have on the way."""
        size = self.ctx.layout.regions[operand].bytes
        first = self.ctx.start_of(operand) + stage * size + 16 * self.ctx.lane
        together = next((count for count in (4, 2) if size % (count * _ROUND_BYTES) == 0), 1)

        def some(address: Int32) -> Int32:
            places = [address + i * _ROUND_BYTES for i in range(together)]
            for place, words in [(x, ptx.load_shared(x, 16)) for x in places]:
                ptx.store("shared", place, 16, [*map(ptx.rounded_to_tf32, words)])
            return address + together * _ROUND_BYTES

        end = first - 16 * self.ctx.lane + size
        flow.repeat_while(lambda address: address < end, first, some)
