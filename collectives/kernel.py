"""The one kernel: it binds the parts, starts the cluster, and gives every role the same loop over tiles.

Annotations here are evaluated, not postponed: the DSL finds its grid-constant marker in them.
"""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import cutlass
from cutlass import cute

from cutebuild.collectives import dependent_launch, flow, ptx, roles, target, tensor_maps
from cutebuild.collectives.contracts import Arguments, Context, Role, State, TileScheduler, Work, listed
from cutebuild.collectives.epilogue.rest import fill_rest
from cutebuild.collectives.scheduler.split_k import SplitK
from cutebuild.spec import abi, geometry, memory, swap
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.parts.choose import threads
from cutebuild.spec.plan import Plan, amend


def entry(plan: Plan) -> tuple["Kernel", tuple[Any, ...]]:
    """The kernel's host function, and an example of each of its arguments but the last, the stream."""
    for part in plan.own_parts:
        part.device_class()  # so that an error in finding it is not buried in the compiler's
    return Kernel(plan), ptx.example_arguments(abi.arguments(plan))


@dataclass(frozen=True)
class Kernel:
    plan: Plan

    @cute.jit
    def __call__(self, *values: Any) -> None:
        with target.tracing_for(CHIPS[self.plan.arch]):
            self.launch(swap.arguments_as_run(self.plan, abi.arguments(self.plan), values[:-1]), values[-1])

    def launch(self, args: Arguments, stream: Any) -> None:
        plan, fallback = swap.as_run(self.plan), self.plan.fallback_cluster
        maps, size = self.encode_maps(plan, args), geometry.cluster_size(plan)
        self.entry.set_name_prefix(
            "cutebuild_" + re.sub(r"\W", "_", plan.mainloop, flags=re.ASCII), keep_mangled_name=False
        )
        order = plan.parts.order.device_class().parameters(plan, args)
        self.entry(tuple(maps.values()), args, order, tuple(maps)).launch(
            grid=(args["clusters"] * size, 1, 1),
            block=(threads(plan), 1, 1),
            cluster=(size, 1, 1) if size > 1 else None,
            fallback_cluster=fallback and (fallback[0] * fallback[1], 1, 1),
            smem=memory.smem_map(plan).total,
            min_blocks_per_mp=1,
            # In an all-reduce, CTAs that start early could hold SMs that another rank needs.
            use_pdl=dependent_launch.is_available() and not plan.all_reduce,
            stream=stream,
        )

    def encode_maps(self, plan: Plan, args: Arguments) -> dict[str, Any]:
        def of(args: Arguments) -> dict[str, Any]:
            loader, store = plan.parts.loader.device_class(), plan.parts.store.device_class()
            return loader.maps(plan, args) | store.maps(plan, args)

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
            own, smem = amend(plan, cluster=cluster), cute.arch.get_dyn_smem(cutlass.Uint8, 1024)
            self.run(Context.create(self.plan, own, args, maps, smem, memory.smem_map(own)), order)

        preferred = not plan.fallback_cluster or cute.arch.cluster_size() == geometry.cluster_size(plan)
        flow.when(preferred, lambda: run(plan.cluster), lambda: run(plan.fallback_cluster))

    def run(self, ctx: Context, parameters: State) -> None:
        parts = ctx.parts
        store = parts.store.device_class()(ctx)
        sink = parts.epilogue.device_class()(ctx, store)
        for reduction in filter(None, (parts.all_reduce, parts.reduction)):
            sink = reduction.device_class()(ctx, sink)
        mainloop = parts.mainloop.device_class()(ctx, sink)
        loader = parts.loader.device_class()(ctx, mainloop.pipeline)
        order = parts.order.device_class()(ctx, parameters)
        scheduler = parts.scheduler.device_class()(ctx, SplitK(ctx, order) if ctx.plan.split_k > 1 else order)
        made = (
            (parts.mainloop, mainloop),
            (parts.loader, loader),
            (parts.store, store),
            (parts.scheduler, scheduler),
        )
        own = {
            name: x for part, device in made if [*part.warps(ctx.plan)] for name, x in device.roles().items()
        }
        roles.set_up(ctx)
        cute.arch.sync_threads()
        if ctx.cluster_size > 1:
            ptx.sync_cluster(relaxed=True)
        roles.dispatch(ctx, own, partial(_work, ctx, scheduler), parts.mainloop.register_limits(ctx.plan))
        mainloop.finish()


def _work(ctx: Context, scheduler: TileScheduler, warps: range, role: Role) -> None:
    """The next kernel's CTAs take the free SMs to wait on, so it is let in late, and never where this one may
    be waiting for another stream."""
    fills = ctx.plan.counts and warps.start == 0  # those warps run the epilogue

    def as_leader(action: Any) -> None:
        if warps == ctx.roles["load"]:
            flow.when(len(warps) == 1 or ctx.warp == warps.start, action)

    def step(loop: tuple[Work, State, State]) -> tuple[Work, State, State]:
        work, position, state = loop
        as_leader(partial(scheduler.look_ahead, position))
        state = role.step(work, state)
        work, position = scheduler.next(position)
        if fills and work.adopted:
            flow.when(work.adopted[0] >= 0, lambda: fill_rest(ctx.as_asked(), work.adopted[0]))
        return work, position, state

    # All before the wait overlaps the end of the stream's previous kernel, and must not touch its memory.
    if scheduler.order.reads_device or ctx.parts.scheduler.touches_memory:
        dependent_launch.wait()
        work, position = scheduler.first()
    else:
        work, position = scheduler.first()
        role.warm_up(work)
        dependent_launch.wait()
    if fills:
        fill_rest(ctx.as_asked(), cute.arch.block_idx()[0])
    _, position, state = flow.repeat_while(lambda loop: loop[0].valid, (work, position, role.begin()), step)
    if not ctx.plan.all_reduce:
        as_leader(dependent_launch.admit_next)
    role.end(state)
    as_leader(partial(scheduler.end, position))
