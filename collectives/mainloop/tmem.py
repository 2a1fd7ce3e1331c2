"""The mainloop of SM100: one warp loads, one issues MMAs, and four run the epilogue.

There are two accumulators, so a tile's epilogue runs under the next tile's MMAs.
"""

from __future__ import annotations

from typing import NamedTuple

from cutlass import Int32, cute

from cutebuild.collectives import flow, pipelines, ptx
from cutebuild.collectives.contracts import Context, Place, Role, Sink, State, Work
from cutebuild.collectives.load import tma
from cutebuild.collectives.mma import tensor_memory, umma
from cutebuild.collectives.pipelines import Pipeline, PipelineState
from cutebuild.spec import geometry, tmem_layout


class Turn(NamedTuple):
    """A role's view of the accumulators, and whatever else it carries."""

    tmem: Int32
    handover: PipelineState
    carried: State


class TmemLoop:
    def __init__(self, ctx: Context, epilogue: Sink) -> None:
        plan = ctx.plan
        self.ctx, self.epilogue, self.layout = ctx, epilogue, tmem_layout.tmem_map(plan)
        self.math, self.epilogue_warps = ctx.parts.mma.device_class(), len(ctx.roles["epilogue"])
        # A later allocation may not be larger than an earlier one, so a kernel with several takes it all.
        self.columns = plan.tmem_columns if ctx.owns_tmem else geometry.tmem_capacity(plan)
        self.exclusive = ".exclusive" if self.columns > tmem_layout.SHARED_TMEM_COLUMNS else ""
        self.leader = ctx.rank & ~1 if plan.cta_group == 2 else None
        self.pipeline = Pipeline.create(
            ctx.barriers, plan.stages, ctx.parts.loader.arrivals, tma.readers(ctx)
        )
        self.ready = self.pipeline  # as the MMAs see it
        # Accumulators that overlap are handed back one at a time, as soon as the shared part is saved.
        in_flight = 1 if self.layout.overlap else 2
        self.handovers = Pipeline.create(ctx.barriers, in_flight, 1, self.epilogue_warps * plan.cta_group)
        self.allocation = ctx.barriers.reserve(4)

    def roles(self) -> dict[str, Role]:
        return {
            "epilogue": Role(self.begin_epilogue, self.consume, lambda turn: self.epilogue.end(turn.carried)),
            "mma": Role(self.begin_multiply, self.multiply),
        }

    @property
    def users(self) -> int:
        """The warps that need the address of the tensor memory."""
        return self.epilogue_warps + 1

    def attach(self, carried: State) -> Turn:
        tensor_memory.fence_before_sync()
        ptx.asm(f"bar.sync {self.ctx.first_named_barrier}, {32 * self.users};")
        tensor_memory.fence_after_sync()
        return Turn(ptx.shuffle(ptx.load_shared(self.allocation)[0], 0), Pipeline.start(), carried)

    def accumulator(self, turn: Turn) -> Int32:
        which = turn.handover.phase if self.layout.overlap else turn.handover.stage
        return turn.tmem + which * self.layout.second

    def begin_multiply(self) -> Turn:
        group = self.ctx.plan.cta_group
        text = f"tcgen05.alloc{self.exclusive}.cta_group::{group}.sync.aligned.shared::cta.b32"
        text += f" [$0], {self.columns};"
        if self.ctx.owns_tmem:
            text += f"\ntcgen05.relinquish_alloc_permit.cta_group::{group}.sync.aligned;"
        ptx.asm(text, self.allocation)
        return self.attach(self.ready.start())

    def multiply(self, work: Work, turn: Turn) -> Turn:
        if self.leader is None:
            return self.multiply_tile(work, turn)
        return flow.either(
            self.ctx.rank == self.leader, turn, lambda t: self.multiply_tile(work, t), lambda t: t
        )

    def multiply_by_stage(self, work: Work, turn: Turn) -> Turn:
        """As `multiply_tile`, but each stage's sum is handed over by itself."""

        def stage(k: Int32, turn: Turn) -> Turn:
            return TmemLoop.multiply_tile(self, work._replace(k_begin=k, k_end=k + 1), turn)

        return flow.repeat(work.k_begin, work.k_end, turn, stage)

    def multiply_tile(self, work: Work, turn: Turn) -> Turn:
        math, release = self.math.create(self.ctx, turn.tmem), self.releaser()
        self.handovers.wait_empty(turn.handover)
        pipe_state = math.multiply(work, self.ready, turn.carried, self.accumulator(turn), release)
        with cute.arch.elect_one():
            self.hand_over(turn)
        return Turn(turn.tmem, self.handovers.after(turn.handover), pipe_state)

    @property
    def pair(self) -> int:
        """Times a mask of leaders, it adds their peers."""
        return 2 * self.ctx.plan.cta_group - 1

    def releaser(self) -> umma.Release:
        """What gives a stage back to its loaders, once the MMAs so far are complete."""
        loaders = (tma.multicast_mask(self.ctx, "a") | tma.multicast_mask(self.ctx, "b")) * self.pair
        return lambda pipe_state: umma.commit(self.ctx, self.pipeline.empty(pipe_state), loaders)

    def hand_over(self, turn: Turn) -> None:
        """Likewise the accumulator, to the epilogue."""
        umma.commit(self.ctx, self.handovers.full(turn.handover), Int32(self.pair) << self.ctx.rank)

    def begin_epilogue(self) -> Turn:
        return self.attach(self.epilogue.begin())

    @property
    def place(self) -> Place:
        return Place.of(self.ctx.plan, self.ctx.warp)

    def take_over(self, turn: Turn) -> tensor_memory.TmemTile:
        """Wait for the next accumulator. It goes back to the MMAs once it has been read."""

        def release() -> None:
            cute.arch.sync_warp()
            pipelines.arrive(self.handovers.empty(turn.handover), self.ctx.lane == 0, self.leader)

        self.handovers.wait_full(turn.handover)
        tensor_memory.fence_after_sync()
        return tensor_memory.TmemTile(
            self.ctx.plan, self.accumulator(turn) + (32 * self.ctx.warp << 16), release
        )

    def consume(self, work: Work, turn: Turn) -> Turn:
        consume = self.epilogue.prepare(work, self.place)
        return Turn(
            turn.tmem, self.handovers.after(turn.handover), consume(self.take_over(turn), turn.carried)
        )

    def finish(self) -> None:
        """Free the tensor memory once nobody, in either CTA of a pair, can still use it or signal here."""
        group = self.ctx.plan.cta_group
        tensor_memory.fence_before_sync()
        if group == 2:
            ptx.sync_cluster(relaxed=False)
        else:
            cute.arch.sync_threads()

        def free() -> None:
            tensor_memory.fence_after_sync()
            ptx.asm(
                f"tcgen05.dealloc{self.exclusive}.cta_group::{group}.sync.aligned.b32 $0, {self.columns};",
                ptx.load_shared(self.allocation)[0],
            )

        flow.when(self.ctx.warp == self.ctx.roles["mma"].start, free)
