"""The kernel for a request and a size: a tuned winner if there is one, else the selection's."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

from cutebuild.ops import winners
from cutebuild.ops.winners import Size, Slot
from cutebuild.runtime.cache import cache_folder
from cutebuild.runtime.compile import CompilerMissing
from cutebuild.runtime.gemm import Gemm, build
from cutebuild.runtime.machine import Gpu
from cutebuild.schedules.select import select
from cutebuild.spec.errors import IllegalConfig
from cutebuild.spec.plan import Plan

edition = 0  # changes whenever an earlier choice may no longer be the best
watchers: list[Callable[[Gemm, dict[str, Any]], None]] = []  # the last is shown each kernel and its operands
bundled: dict[Slot, Gemm] = {}


@dataclass(frozen=True)
class Chosen:
    """How a kernel came to be picked."""

    gpu: Gpu
    request: Mapping[str, Any] = field(hash=False)
    size: Size


def reconsider() -> None:
    global edition
    edition += 1


def plan_for(gpu: Gpu, request: Mapping[str, Any], size: Size) -> Plan:
    if keywords := winners.find(Slot.of(gpu.name, request, size)):
        with suppress(IllegalConfig):  # another release's winner
            return select(**{**request, **keywords})
    return select(**request, problem=size)


def gemm_for(gpu: Gpu, request: Mapping[str, Any], size: Size) -> Gemm:
    slot = Slot.of(gpu.name, request, size)
    if slot in bundled:
        return bundled[slot]
    try:
        return _built(plan_for(gpu, request, size), cache_folder())
    except CompilerMissing:
        nearest = min(
            (each for each in bundled if each.request == slot.request), key=slot.distance, default=None
        )
        if nearest is None:
            raise
        return bundled[nearest]  # any kernel takes any size


@lru_cache(maxsize=1024)
def _built(plan: Plan, folder: object) -> Gemm:
    return build(plan)
