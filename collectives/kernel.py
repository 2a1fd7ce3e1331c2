"""The one kernel: it binds the parts, starts the cluster, and gives every role the same loop over tiles.

Annotations here are evaluated, not postponed: the DSL finds its grid-constant marker in them.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import cutlass
from cutlass import Int32, Int64, cute

from cutebuild.collectives import flow, ptx, tensor_maps
from cutebuild.collectives.contracts import (
    Arguments,
    Context,
    Order,
    Role,
    Scheduler,
    Sink,
    State,
    Work,
    listed,
)
from cutebuild.collectives.epilogue.collective import Epilogue
from cutebuild.collectives.epilogue.rest import Rest
from cutebuild.collectives.load import edges
from cutebuild.collectives.load.feeds import feeds
from cutebuild.collectives.pipelines import Barriers
from cutebuild.collectives.reduce.across_ranks import AllReduce
from cutebuild.collectives.scheduler.split_k import SplitK
from cutebuild.spec import abi, geometry, swap
from cutebuild.spec.plan import Plan, amend


@dataclass(frozen=True)
class Kernel:
    plan: Plan
    mainloop: Any
    reduction: Callable[[Context, Sink], Sink] | None
    store: Any
    order: Any
    scheduler: Callable[[Context, Order, int], Scheduler]

    @cute.jit
    def __call__(self, *values: Any) -> None:
        self.launch(swap.arguments_as_run(self.plan, abi.arguments(self.plan), values[:-1]), values[-1])

    def launch(self, args: Arguments, stream: Any) -> None:
        plan, fallback = swap.as_run(self.plan), self.plan.fallback_cluster
        maps, size = self.encode_maps(plan, args), geometry.cluster_size(plan)
        self.entry.set_name_prefix(f"cutebuild_{plan.mainloop}", keep_mangled_name=False)
        self.entry(tuple(maps.values()), args, self.order.parameters(plan, args), tuple(maps)).launch(
            grid=(args["clusters"] * size, 1, 1),
            block=(32 * self.mainloop.warps(plan), 1, 1),
            cluster=(size, 1, 1) if size > 1 else None,
            fallback_cluster=fallback and (fallback[0] * fallback[1], 1, 1),
            smem=geometry.smem_map(plan).total,
            min_blocks_per_mp=1,
            use_pdl=not plan.all_reduce,  # CTAs that start early could hold SMs that another rank needs
            stream=stream,
        )

    def encode_maps(self, plan: Plan, args: Arguments) -> dict[str, Any]:
        def of(args: Arguments) -> dict[str, Any]:
            loads = {name: map for feed in feeds(plan) for name, map in edges.maps(feed, args).items()}
            return loads | self.store.maps(plan, args)

        if plan.group_by != "list":
            return of(args)
        return {f"{x}.{i}": map for i in range(abi.LIST_PROBLEMS) for x, map in of(listed(args, i)).items()}

    @cute.kernel
    def entry(
        self, maps: tensor_maps.GridConstantMaps, args: Any, order: Any, names: cutlass.Constexpr
    ) -> None:
        self.run_as_launched(args, dict(zip(names, maps, strict=True)), order)

    def run_as_launched(self, args: Arguments, maps: dict[str, Any], order: State) -> None:
        """With a fallback cluster the kernel holds its code twice, so neither shape pays for the other."""
        plan = swap.as_run(self.plan)

        def run(cluster: Any) -> None:
            self.run(self.context(amend(plan, cluster=cluster), args, maps), order)

        preferred = not plan.fallback_cluster or cute.arch.cluster_size() == geometry.cluster_size(plan)
        flow.when(preferred, lambda: run(plan.cluster), lambda: run(plan.fallback_cluster))

    def context(self, plan: Plan, args: Arguments, maps: dict[str, Any]) -> Context:
        layout = geometry.smem_map(plan)
        # Through a shuffle, or ptxas would rebuild the address from a slow special register in every loop.
        smem = cute.arch.make_warp_uniform(Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint()))
        thread = cute.arch.thread_idx()[0]
        rank = cute.arch.block_idx_in_cluster() if geometry.cluster_size(plan) > 1 else Int32(0)
        layer, in_layer = Int32(0), rank
        if geometry.cluster_layers(plan) > 1:
            layer, in_layer = ptx.divide(rank, plan.cluster[0] * plan.cluster[1])
        cta_n, cta_m = ptx.divide(in_layer, plan.cluster[0])
        return Context(
            self.plan,
            plan,
            args,
            {name: Int64(map.get_ptr().toint()) for name, map in maps.items()},
            smem,
            Barriers(smem + layout.barriers, layout.used - layout.barriers),
            cute.arch.make_warp_uniform(thread >> 5),
            thread & 31,
            rank,
            (cta_m, cta_n),
            layer,
        )

    def run(self, ctx: Context, parameters: State) -> None:
        sink: Sink = Epilogue(ctx, self.store(ctx))
        if ctx.plan.all_reduce:
            sink = AllReduce(ctx, sink)
        mainloop = self.mainloop(ctx, self.reduction(ctx, sink) if self.reduction else sink)
        roles, order = mainloop.roles(), self.order(ctx, parameters)
        if ctx.plan.split_k > 1:
            order = SplitK(ctx, order)
        scheduler = self.scheduler(ctx, order, sum(role.warps for role in roles))
        _start(ctx)
        _dispatch(ctx, roles, scheduler, 0)
        mainloop.finish()


def _start(ctx: Context) -> None:
    def set_up() -> None:
        with cute.arch.elect_one():
            for map in ctx.maps.values() if ctx.plan.group_by != "list" else ():
                tensor_maps.prefetch(map)
            ctx.barriers.initialise()

    flow.when(ctx.warp == 0, set_up)
    cute.arch.sync_threads()
    if ctx.cluster_size > 1:
        ptx.sync_cluster(relaxed=True)


def _dispatch(ctx: Context, roles: list[Role], scheduler: Scheduler, first_warp: int) -> None:
    """One chain of branches, which is the shape that ptxas needs to give each role its own registers."""
    role, end = roles[0], first_warp + roles[0].warps

    def enter() -> None:
        if role.registers:
            ptx.asm(f"setmaxnreg.{'dec' if role.idle_warps else 'inc'}.sync.aligned.u32 {role.registers};")
        rest = Rest(ctx) if ctx.plan.counts and first_warp == 0 else None  # the first role drains
        flow.when(
            not role.idle_warps or ctx.warp < end,
            lambda: _work(role, scheduler, rest, not ctx.plan.all_reduce),
        )

    after = end + role.idle_warps
    flow.when(len(roles) == 1 or ctx.warp < after, enter, lambda: _dispatch(ctx, roles[1:], scheduler, after))


def _work(role: Role, scheduler: Scheduler, rest: Rest | None, lets_next_kernel_in: bool) -> None:
    """The next kernel's CTAs take the free SMs to wait on, so it is let in late, and never where this one may
    be waiting for another stream."""

    def step(loop: tuple[Work, State, State]) -> tuple[Work, State, State]:
        work, position, state = loop
        if role.leads:
            scheduler.look_ahead(position)
        state = role.step(work, state)
        work, position = scheduler.next(position)
        if rest and work.adopted:
            flow.when(work.adopted[0] >= 0, lambda: rest.fill(work.adopted[0]))
        return work, position, state

    # All before the wait overlaps the end of the stream's previous kernel, and must not touch its memory.
    if scheduler.order.reads_device:
        cute.arch.griddepcontrol_wait()
        work, position = scheduler.first()
    else:
        work, position = scheduler.first()
        role.warm_up(work)
        cute.arch.griddepcontrol_wait()
    if rest:
        rest.fill(cute.arch.block_idx()[0])
    _, position, state = flow.repeat_while(lambda loop: loop[0].valid, (work, position, role.begin()), step)
    if role.leads and lets_next_kernel_in:
        cute.arch.griddepcontrol_launch_dependents()
    role.end(state)
    if role.leads:
        scheduler.end(position)
