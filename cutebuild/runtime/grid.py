"""How many clusters a call launches, and the workspace that they need."""

from __future__ import annotations

from collections.abc import Sequence

from cutebuild.runtime import machine
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.machine import Gpu
from cutebuild.runtime.problem import check_extent
from cutebuild.spec import abi, sums
from cutebuild.spec.geometry import cluster_size
from cutebuild.spec.plan import Plan


def resident_clusters(plan: Plan, kernel: Kernel, gpu: Gpu, max_sms: int | None) -> int:
    size = cluster_size(plan)
    resident = max(gpu.sms // size, 1)
    if not plan.fallback_cluster:
        resident = machine.current().max_clusters(kernel, gpu, size)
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


def with_sums(plan: Plan, problems: Sequence[dict[str, int]], needed: abi.Workspace | None) -> abi.Workspace:
    """The workspace with room for the epilogue's sums. Each problem's arguments are given its place there."""
    partial_bytes, counters = needed or (0, 0)
    for each in problems:
        size = each["m"], each["n"], each["batches"]
        places, partial_bytes, counters = sums.lay_out(plan, *size, partial_bytes, counters)
        each |= places
    check_extent("the number of partial sums", counters)
    return abi.Workspace(partial_bytes, counters)


def size(
    plan: Plan, shapes: Sequence[tuple[int, int]], batches: int, resident: int
) -> tuple[dict[str, int], abi.Workspace | None]:
    """The arguments that order the tiles. `shapes` has one (M, N), or one for each problem of a list."""
    tiles = sum([abi.cluster_tiles(plan, m, n, batches) for m, n in shapes])
    check_extent("the number of tiles", tiles * cluster_size(plan) * plan.split_k)
    order = abi.tile_order(plan, *shapes[0], tiles, resident)
    return order, abi.workspace(plan, tiles, order["clusters"]) if plan.reduction == "global" else None
