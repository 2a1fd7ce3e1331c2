"""The one place where a plan's parts are chosen."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from cutebuild.spec import geometry, register_budget, store_tiles, widening
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.parts import epilogues, loaders, mainloops, mmas, reductions, schedulers
from cutebuild.spec.parts.base import Loader, Mainloop, Order, Part, Reduction, Scheduler, Store, Warps
from cutebuild.spec.plan import Plan
from cutebuild.spec.swap import as_run


class Parts(NamedTuple):
    """Their launch arguments, and their buffers of each alignment, follow each other in this order."""

    epilogue: Part
    order: Order
    loader: Loader
    mma: mmas.Mma
    mainloop: Mainloop
    store: Store
    reduction: Reduction | None
    all_reduce: Reduction | None
    scheduler: Scheduler

    def present(self) -> Iterator[Part]:
        return filter(None, self)


_REGISTER, _TMEM = mainloops.RegisterMainloop(), mainloops.TmemMainloop()
_TMEM_MAINLOOPS = {
    "blockwise": mainloops.PromotingTmemMainloop(),
    "weight_only": mainloops.MixedInputTmemMainloop(),
    "tmem_a": mainloops.TmemAMainloop(),
    "int4_as_fp8": mainloops.Int4Fp8TmemMainloop(),
    "planar": mainloops.PlanarTmemMainloop(),
    "c64": mainloops.SplittingTmemMainloop(),
    "fast_fp32": mainloops.FastFp32TmemMainloop(),
}
GROUPS = {"m": schedulers.RowGroups(), "k": schedulers.KGroups(), "list": schedulers.ProblemList()}
SCHEDULERS: dict[str, Scheduler] = {
    "data_parallel": schedulers.DataParallelScheduler(),
    "persistent": schedulers.PersistentScheduler(),
    "clc": schedulers.ClcScheduler(),
    "stream_k": schedulers.StreamKScheduler(),
}
_STORES = {
    "tma": epilogues.TmaStore(),
    "late": epilogues.LateTmaStore(),
    "staged": epilogues.StagedStore(),
    "direct": epilogues.DirectStore(),
}
_SCATTERS = {True: epilogues.ScatterStore(), False: epilogues.DirectScatterStore()}  # by whether it is staged
_COPYING = {"ab": loaders.CpAsyncLoader, "b": loaders.MixedLoader}
_REDUCTIONS = {None: None, "global": reductions.GlobalReduction(), "cluster": reductions.ClusterReduction()}
_EPILOGUE, _LOADER, _ALL_REDUCE = epilogues.Epilogue(), loaders.TmaLoader(), reductions.AllReduce()
_BLOCKWISE_LOADER, _WEIGHT_SCALES_LOADER = loaders.BlockwiseLoader(), loaders.WeightScalesLoader()
_COMPLEX_EPILOGUE = epilogues.ComplexEpilogue()
_BATCHES, _VALID_ROWS = schedulers.Batches(), schedulers.ValidRows()


def built_in(plan: Plan) -> Parts:
    """What the builder would choose. A draft, which has no shared memory yet, holds no stores back."""
    operands = "k96" if plan.instruction_k == geometry.ULTRA_K else plan.operands
    if plan.widened == "e4m3" and (plan.mma != "tcgen05" or geometry.scales_int4_sums(plan)):
        operands = "int4_as_fp8"
    elif widening.converted_steps(plan):
        operands = "prepared_a" if FORMATS[as_run(plan).a].is_prepared else "register_a"
    elif widening.converted_columns(plan):
        operands = "tmem_a"
    elif register_budget.transposed_steps(plan):
        operands = "transposed_a"
    elif register_budget.promotes_warp_mma(plan):
        operands = "promoting"
    elif (plan.mma, operands) == ("wgmma", "blockwise"):
        operands = "fetching" if plan.metadata == "global" or plan.gathers or plan.cp_async else operands
    loader: Loader = _WEIGHT_SCALES_LOADER if geometry.blockwise_weight(plan) else _LOADER
    loader = _BLOCKWISE_LOADER if (plan.mma, operands) == ("wgmma", "blockwise") else loader
    loader = _COPYING[plan.cp_async](loader, plan) if plan.cp_async else loader
    store = "late" if plan.smem_bytes and store_tiles.held_subtiles(plan) else plan.store
    form = (
        "fast_fp32" if plan.fast_fp32 else "planar" if plan.planar else "c64" if plan.is_complex else operands
    )
    return Parts(
        _COMPLEX_EPILOGUE if plan.is_complex else _EPILOGUE,
        GROUPS[plan.group_by] if plan.group_by else _VALID_ROWS if plan.valid_rows else _BATCHES,
        loaders.GatherLoader(loader, plan) if plan.gathers else loader,
        mmas.FAMILIES[plan.mma][operands],
        _TMEM_MAINLOOPS.get(form, _TMEM) if plan.mma == "tcgen05" else _REGISTER,
        _SCATTERS[plan.is_staged] if plan.scatter_d else _STORES[store],
        _REDUCTIONS[plan.reduction],
        _ALL_REDUCE if plan.all_reduce else None,
        SCHEDULERS.get(plan.scheduler, SCHEDULERS["persistent"]),
    )


def parts_of(plan: Plan) -> Parts:
    """The request's own, and ours for the rest."""
    own: dict[str, Any] = {part.kind: part for part in plan.own_parts}
    parts = built_in(plan)
    if parts.loader is _BLOCKWISE_LOADER and not isinstance(
        own.get("loader", parts.loader), type(parts.loader)
    ):
        own["mma"] = mmas.WGMMA["fetching"]  # the user's loader puts no scales in the stages
    return parts._replace(**own) if own else parts


def scheduler_of(plan: Plan) -> Scheduler:
    """`parts_of(plan).scheduler` without choosing the other parts: each new shape of a call asks for it."""
    return parts_of(plan).scheduler if plan.own_parts else SCHEDULERS[plan.scheduler]


def roles_of(plan: Plan) -> list[Warps]:
    """From warp 0 up. The first are those that run the epilogue."""
    parts, run = parts_of(plan), as_run(plan)
    others = [part for part in parts.present() if part is not parts.mainloop]
    roles = [role for part in (parts.mainloop, *others) for role in part.warps(run)]
    return sorted(roles, key=lambda role: role.after_loader)


def threads(plan: Plan) -> int:
    """Registers move between whole warpgroups, so where they move, idle warps fill the last."""
    warps = sum(role.count for role in roles_of(plan))
    return 32 * geometry.round_up(warps, 4 if parts_of(plan).mainloop.register_limits(as_run(plan)) else 1)
