"""The kernel for a request and a size: a bundle's, else a tuned one, else one of the weight's shortlist."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any

import torch

from cutebuild.ops import tuning_results
from cutebuild.ops.tuning_results import Size, TuningKey
from cutebuild.runtime.cache import cache_folder
from cutebuild.runtime.compile import CompilerMissing
from cutebuild.runtime.gemm import Gemm, build
from cutebuild.runtime.launch import CallCache
from cutebuild.runtime.machine import Gpu
from cutebuild.schedules.select import choose, select
from cutebuild.spec import register_budget, sums
from cutebuild.spec.errors import IllegalConfig
from cutebuild.spec.plan import Plan


@dataclass(frozen=True)
class KernelQuery:
    """What an operator asks of the cache."""

    gpu: Gpu
    request: Mapping[str, Any]
    size: Size

    @cached_property
    def tuning_key(self) -> TuningKey:
        return TuningKey.of(self.gpu.name, self.request, self.size)


Watcher = Callable[[KernelQuery, Gemm, dict[str, Any]], None]

routes: CallCache[Any] = CallCache()  # of the operators' calls: see `product.Route`
watchers: dict[int, Watcher] = {}  # by thread. While there is any, no call is kept to be repeated
chosen: dict[TuningKey, Gemm] = {}  # by this process
bundled: dict[TuningKey, Gemm] = {}
_untuned = False  # the benchmark's, which has its process to itself


def reconsider() -> None:
    """Call this whenever an earlier choice may no longer be the best."""
    routes.clear()


def ignore_tuning(ignore: bool) -> None:
    global _untuned
    if ignore != _untuned:
        _untuned = ignore
        reconsider()


@contextmanager
def watched(watcher: Watcher) -> Iterator[None]:
    """In the block, `watcher` is shown each of this thread's products: its kernel, and its operands."""
    thread = threading.get_ident()
    outer, watchers[thread] = watchers.get(thread), watcher
    routes.clear()
    try:
        with torch.autograd.set_multithreading_enabled(False):  # so that a backward pass is this thread's
            yield
    finally:
        if outer:
            watchers[thread] = outer
        else:
            del watchers[thread]


def sums_alike(plan: Plan, other: Plan) -> bool:
    """Whether two plans add a row's products in the same order."""
    first, second = (
        (x.mma, x.kind, x.instruction_k, x.split_k, register_budget.sums_by_stage(x) and x.tile[2])
        for x in (plan, other)
    )
    cut_alike = all(getattr(plan, x) == getattr(other, x) for x in ("tile", "warp_grid", "cta_group"))
    return first == second and (cut_alike or not sums.sums_rows(plan.epilogue))


def plan_for(query: KernelQuery) -> Plan:
    request, size = query.request, query.size
    if not _untuned and (keywords := tuning_results.find(query.tuning_key, request)):
        with suppress(IllegalConfig):  # another release's tuning result
            tuned = select(**{**request, **keywords})
            if not tuned.batch_invariant or sums_alike(tuned, choose(request, size)):
                return tuned
    return choose(request, size)


def is_bundled(query: KernelQuery) -> bool:
    """Whether a bundle has the request, at any size."""
    return any(each.request == query.tuning_key.request for each in bundled)


def gemm_for(query: KernelQuery) -> Gemm:
    key = query.tuning_key
    gemm = None if _untuned else bundled.get(key) or bundled.get(key._replace(gpu=query.gpu.arch))
    try:
        chosen[key] = gemm or built(plan_for(query))
    except CompilerMissing:
        alike = [each for each in bundled if each.request == key.request]
        if not alike:
            raise
        return bundled[min(alike, key=key.distance)]  # any kernel takes any size
    return chosen[key]


def built(plan: Plan) -> Gemm:
    return _built(plan, cache_folder())


@lru_cache(maxsize=1024)
def _built(plan: Plan, folder: object) -> Gemm:
    return build(plan)
