"""From a Plan's names to the parts, and from the parts to a function that the DSL can compile."""

from __future__ import annotations

from typing import Any

from cutebuild.collectives import ptx
from cutebuild.collectives.epilogue.direct import DirectStore
from cutebuild.collectives.epilogue.late_store import LateStore
from cutebuild.collectives.epilogue.tma_store import TmaStore
from cutebuild.collectives.kernel import Kernel
from cutebuild.collectives.mainloop.mixed_input import MixedInputTmemMainloop
from cutebuild.collectives.mainloop.promoting import PromotingTmemMainloop
from cutebuild.collectives.mainloop.register import RegisterMainloop
from cutebuild.collectives.mainloop.tmem import TmemMainloop
from cutebuild.collectives.reduce.in_cluster import ClusterReduction
from cutebuild.collectives.reduce.in_memory import GlobalReduction
from cutebuild.collectives.scheduler.clc import ClcScheduler
from cutebuild.collectives.scheduler.groups import KGroups, ProblemList, RowGroups
from cutebuild.collectives.scheduler.order import Batches
from cutebuild.collectives.scheduler.static import StaticScheduler
from cutebuild.collectives.scheduler.stream_k import StreamKScheduler
from cutebuild.spec import abi, geometry
from cutebuild.spec.plan import Plan

TMEM_MAINLOOPS = {"blockwise": PromotingTmemMainloop, "weight_only": MixedInputTmemMainloop}
STORES = {"tma": TmaStore, "direct": DirectStore}
REDUCTIONS = {None: None, "global": GlobalReduction, "cluster": ClusterReduction}
ORDERS = {None: Batches, "m": RowGroups, "k": KGroups, "list": ProblemList}
SCHEDULERS: dict[str, Any] = {
    "persistent": StaticScheduler,
    "data_parallel": StaticScheduler,
    "clc": ClcScheduler,
    "stream_k": StreamKScheduler,
}


def entry(plan: Plan) -> tuple[Kernel, tuple[Any, ...]]:
    """The kernel's host function, and an example of each of its arguments but the last, the stream."""
    kernel = Kernel(
        plan,
        TMEM_MAINLOOPS.get(plan.operands, TmemMainloop) if plan.mma == "tcgen05" else RegisterMainloop,
        REDUCTIONS[plan.reduction],
        LateStore if geometry.held_subtiles(plan) else STORES[plan.store],
        RowGroups if plan.valid_rows else ORDERS[plan.group_by],
        SCHEDULERS[plan.scheduler],
    )
    return kernel, ptx.example_arguments(abi.arguments(plan))
