"""How many clusters a call launches, and the workspace that they need."""

from __future__ import annotations

from collections.abc import Sequence

from cutebuild.runtime import machine
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.machine import Gpu
from cutebuild.runtime.problem import check_extent
from cutebuild.spec import abi
from cutebuild.spec.geometry import cluster_size
from cutebuild.spec.plan import Plan


def resident_clusters(plan: Plan, kernel: Kernel, gpu: Gpu, max_sms: int | None) -> int:
    size = cluster_size(plan)
    resident = (
        max(gpu.sms // size, 1)
        if plan.fallback_cluster
        else machine.current().max_clusters(kernel, gpu, size)
    )
    if max_sms is None:
        return resident
    if not plan.parts.scheduler.persistent:
        raise ValueError(
            f"max_sms was given, and the {plan.scheduler} scheduler launches a CTA for every tile: build "
            "with scheduler='persistent'"
        )
    if max_sms < size:
        raise ValueError(
            f"max_sms is {max_sms}, and one of this kernel's clusters takes {size}: allow that many"
        )
    return min(resident, max_sms // size)


def size(
    plan: Plan, shapes: Sequence[tuple[int, int]], batches: int, resident: int
) -> tuple[dict[str, int], abi.Workspace | None]:
    """The arguments that order the tiles. `shapes` has one (M, N), or one for each problem of a list."""
    (m, n), others = shapes[0], shapes[1:]
    tiles = sum(abi.cluster_tiles(plan, *shape, batches) for shape in shapes)
    check_extent("the number of tiles", tiles * cluster_size(plan) * plan.split_k)
    order = abi.tile_order(plan, m, n, batches, resident, others)
    if plan.reduction != "global":
        return order, None
    return order, abi.workspace(plan, m, n, batches, order["clusters"], others)
