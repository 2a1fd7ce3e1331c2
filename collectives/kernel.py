"""The one kernel: it binds the parts, starts the cluster, and gives every role the same loop over tiles.

Annotations here are evaluated, not postponed: the DSL finds its grid-constant marker in them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, cute

from cutebuild.collectives import flow, ptx, tensor_maps
from cutebuild.collectives.contracts import Arguments, Context, Role, Scheduler, State, Work
from cutebuild.collectives.epilogue.drain import Epilogue
from cutebuild.collectives.load.feeds import feeds
from cutebuild.collectives.pipelines import Barriers
from cutebuild.collectives.scheduler.order import TileOrder
from cutebuild.spec import abi
from cutebuild.spec.geometry import smem_map
from cutebuild.spec.plan import Plan


@dataclass(frozen=True)
class Kernel:
    plan: Plan
    mainloop: Any
    store: Any
    scheduler: Callable[[Context, TileOrder], Scheduler]

    @cute.jit
    def __call__(self, *values: Any) -> None:
        self.launch(dict(zip(abi.arguments(self.plan), values[:-1], strict=True)), values[-1])

    def launch(self, args: Arguments, stream: Any) -> None:
        plan = self.plan
        maps = {feed.name: feed.tensor_map(args) for feed in feeds(plan)} | self.store.tensor_maps(plan, args)
        size = plan.cluster[0] * plan.cluster[1]
        self.entry.set_name_prefix(f"cutebuild_{plan.mainloop}", keep_mangled_name=False)
        self.entry(tuple(maps.values()), args, TileOrder.of(plan, args), tuple(maps)).launch(
            grid=(args["clusters"] * size, 1, 1),
            block=(32 * self.mainloop.warps(plan), 1, 1),
            cluster=(size, 1, 1) if size > 1 else None,
            smem=smem_map(plan).total,
            min_blocks_per_mp=1,
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def entry(self, maps: tensor_maps.GridConstantMaps, args: Any, order: Any, names: cutlass.Constexpr) -> None:
        self.run(self.context(args, dict(zip(names, maps, strict=True))), order)

    def context(self, args: Arguments, maps: dict[str, Any]) -> Context:
        plan, layout = self.plan, smem_map(self.plan)
        # Through a shuffle, or ptxas would rebuild the address from a slow special register in every loop.
        smem = cute.arch.make_warp_uniform(Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint()))
        thread = cute.arch.thread_idx()[0]
        rank = cute.arch.block_idx_in_cluster() if plan.cluster[:2] != (1, 1) else Int32(0)
        cta_n, cta_m = ptx.divide(rank, plan.cluster[0])
        return Context(
            plan,
            args,
            {name: map.get_ptr() for name, map in maps.items()},
            smem,
            Barriers(smem + layout.barriers, layout.total - layout.barriers),
            cute.arch.make_warp_uniform(thread >> 5),
            thread & 31,
            rank,
            (cta_m, cta_n),
        )

    def run(self, ctx: Context, order: TileOrder) -> None:
        mainloop = self.mainloop(ctx, Epilogue(ctx, self.store(ctx)))
        scheduler = self.scheduler(ctx, order)
        _start(ctx)
        _dispatch(ctx, mainloop.roles(), scheduler, 0)
        mainloop.finish()


def _start(ctx: Context) -> None:
    def set_up() -> None:
        with cute.arch.elect_one():
            for map in ctx.maps.values():
                tensor_maps.prefetch(map)
            ctx.barriers.initialise()

    flow.when(ctx.warp == 0, set_up)
    cute.arch.sync_threads()
    if ctx.cluster_size > 1:
        ptx.sync_cluster(relaxed=True)
    # All that came before overlaps the end of the stream's previous kernel; global memory must wait for it.
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()


def _dispatch(ctx: Context, roles: list[Role], scheduler: Scheduler, first_warp: int) -> None:
    """One chain of branches, which is the shape that ptxas needs to give each role its own registers."""
    role, end = roles[0], first_warp + roles[0].warps

    def enter() -> None:
        if role.registers:
            ptx.asm(f"setmaxnreg.{'dec' if role.idle_warps else 'inc'}.sync.aligned.u32 {role.registers};")
        flow.when(not role.idle_warps or ctx.warp < end, lambda: _work(role, scheduler))

    after = end + role.idle_warps
    flow.when(len(roles) == 1 or ctx.warp < after, enter, lambda: _dispatch(ctx, roles[1:], scheduler, after))


def _work(role: Role, scheduler: Scheduler) -> None:
    def step(loop: tuple[Work, State, State]) -> tuple[Work, State, State]:
        work, position, state = loop
        state = role.step(work, state)
        return *scheduler.next(position), state

    role.end(flow.repeat_while(lambda loop: loop[0].valid, (*scheduler.first(), role.begin()), step)[2])
