"""`tune`: time the most promising kernels for a product on the local GPU, and remember the fastest."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any, Unpack, overload

import torch

from cutebuild.bench import timing, trial
from cutebuild.ops import kernel_cache, tuning_results
from cutebuild.ops.functional import matmul
from cutebuild.ops.kernel_cache import KernelQuery
from cutebuild.ops.tuning_results import TuningKey
from cutebuild.runtime import machine, parallel
from cutebuild.runtime.gemm import Gemm, build
from cutebuild.runtime.program import GemmProgram
from cutebuild.runtime.progress import progress_bar
from cutebuild.schedules.resolve import ranked
from cutebuild.schedules.select import choose, select
from cutebuild.spec.plan import Plan
from cutebuild.spec.request import RequestKeywords, takes_request
from cutebuild.testing.reference import exact

CANDIDATES = 16
_WORTH_A_CHANGE = 0.99  # a smaller gain over the default is within the timing's noise
_KNOBS = (
    *("schedule", "epilogue_schedule", "tile", "cluster", "stages", "mma", "warp_policy", "swap_ab"),
    *("scheduler", "split_k", "reduction", "raster", "swizzle", "fallback_cluster"),
)
Product = tuple[KernelQuery, dict[str, Any]]


@dataclass(frozen=True)
class Tuned:
    """One product's result. `times` has each candidate's microseconds, the fastest first."""

    size: tuple[int, ...]
    plan: Plan
    us: float
    default_us: float
    times: dict[Plan, float]

    def __repr__(self) -> str:
        size, gain = "×".join(map(str, self.size)), self.default_us / self.us
        return f"{size}: {describe(self.plan)}, {self.us:.1f} µs, {gain:.2f} times the default's speed"


def describe(plan: Plan) -> str:
    words = ["×".join(map(str, plan.tile)), f"c{plan.cluster[0]}×{plan.cluster[1]}", f"s{plan.stages}"]
    words += (
        (["pingpong"] if plan.consumer_groups > 1 else [])
        + (["swapped"] if plan.swap_ab else [])
        + ([f"k/{plan.split_k}"] if plan.split_k > 1 else [])
    )
    return " ".join(words + ([plan.scheduler] if plan.scheduler != "persistent" else []))


@overload
def tune(*, candidates: int = CANDIDATES, **request: Unpack[RequestKeywords]) -> list[Tuned]: ...
@overload
def tune(first: Any, /, *arguments: Any, candidates: int = CANDIDATES, **keywords: Any) -> list[Tuned]: ...
@takes_request
def tune(*arguments: Any, candidates: int = CANDIDATES, **keywords: Any) -> list[Tuned]:
    """Find the fastest kernel for some products. `matmul`, `linear` and `grouped_matmul` use it from then on.

    - `tune(function, *arguments, **keywords)`: every product that the call makes. It may be a model.
    - `tune(a, b, **keywords)`: the same as `tune(matmul, a, b, **keywords)`.
    - `tune(problem=(M, N, K), **request)`: that product, on random operands, among the kernels that the
      request leaves open.

    Winners are stored with the kernel cache, for this GPU model and nearby values of M. Under
    `building_for`, it only compiles the candidates.
    """
    gpu = machine.current().local_gpu()
    if gpu is None:
        raise ValueError("tuning needs a GPU, and torch sees none")
    if type(candidates) is not int or candidates < 1:
        raise ValueError(f"candidates is {candidates!r}: it must be a positive integer")
    with torch.no_grad():
        fixed: dict[str, Any] = {}
        if not arguments:
            products, fixed = [_from_request(gpu, keywords)], keywords
        elif callable(arguments[0]):
            products = products_of(partial(arguments[0], *arguments[1:], **keywords))
        else:
            products = products_of(partial(matmul, *arguments, **keywords))
        plans = [_candidates(query, fixed, candidates) for query, _ in products]
        parallel.fill_cache([GemmProgram(plan) for each in plans for plan in each])
        if isinstance(machine.current(), machine.Absent):
            return []
        with progress_bar("Timing", iterable=products, unit="product") as counted:
            return [_race(query, call, each) for (query, call), each in zip(counted, plans, strict=True)]


def products_of(function: Callable[[], object]) -> list[Product]:
    """One for each range of sizes that the function multiplies."""
    found: dict[TuningKey, Product] = {}

    def keep(query: KernelQuery, gemm: Gemm, call: dict[str, Any]) -> None:
        if 0 not in (*call["a"].shape, *call["b"].shape):
            found.setdefault(
                query.tuning_key, (query, {name: x for name, x in call.items() if name != "out"})
            )

    with kernel_cache.watched(keep):
        function()
    if not found:
        raise ValueError(
            "that made no call of matmul, linear or grouped_matmul: swap_linear_layers makes a model's"
        )
    return list(found.values())


def _from_request(gpu: machine.Gpu, request: Mapping[str, Any]) -> Product:
    plan = select(**request)
    if not (plan.problem and all(plan.problem)):
        raise ValueError("tuning needs a size: give problem=(M, N, K), or tensors, or a function to call")
    if not gpu.runs(plan.target):
        raise ValueError(
            f"the request is for {plan.arch}, and the local {gpu.name} is {gpu.arch}: leave out arch"
        )
    call = trial.operands(plan, plan.problem)
    is_unusual = plan.c or plan.grouped or plan.valid_rows or plan.layout_d == "col"
    if is_unusual or plan.gathers or plan.scatter_d or not isinstance(plan.epilogue, str | None):
        # No call of `matmul` asks for this, so the winner is only returned.
        sizeless = {name: x for name, x in request.items() if name != "problem"}
        return KernelQuery(gpu, sizeless, plan.problem), call
    options: dict[str, Any] = {"activation": plan.epilogue, "out_dtype": plan.d, "bias": call.get("bias")}
    options |= {"fast_accum": plan.fast_accum, "batch_invariant": plan.batch_invariant}
    return products_of(lambda: matmul(call["a"], call["b"], **options))[0]


def _candidates(query: KernelQuery, fixed: Mapping[str, Any], count: int) -> list[Plan]:
    """The untuned choice comes first."""
    knobs = {name: value for name, value in fixed.items() if name in _KNOBS and value is not None}
    request = {name: tuple(x) if isinstance(x, list) else x for name, x in {**query.request, **knobs}.items()}
    default = choose(request, query.size)
    others = (plan for plan in ranked({**request, "problem": query.size}) if plan != default)
    if default.batch_invariant:  # a winner for some values of M must give the bits of the others' kernels
        others = (plan for plan in others if kernel_cache.sums_alike(plan, default))
    return [default, *itertools.islice(others, count - 1)]


def _race(query: KernelQuery, call: dict[str, Any], plans: list[Plan]) -> Tuned:
    wanted, contenders = exact(plans[0], call), {}
    for plan in plans:
        gemm = build(plan)
        try:
            failure = trial.failure(gemm, call, wanted)
        except ValueError:  # this GPU cannot hold its cluster, or it needs more of the operands
            if plan is plans[0]:
                raise
            continue
        if failure:
            raise RuntimeError(
                f"a kernel is wrong at {query.size}: {failure}. Its request is {plan.keywords()}"
            )
        contenders[plan] = partial(trial.run, gemm)
    del wanted
    times = timing.device_us(contenders, trial.rotation(call, query.gpu))
    times = dict(sorted(times.items(), key=lambda each: each[1]))
    best = next(iter(times))
    if times[best] > _WORTH_A_CHANGE * times[plans[0]]:
        best = plans[0]
    tuning_results.store(query.tuning_key, {name: getattr(best, name) for name in _KNOBS}, times[best])
    kernel_cache.bundled.pop(query.tuning_key, None)
    kernel_cache.reconsider()
    kernel_cache.gemm_for(query)
    return Tuned(query.size, best, times[best], times[plans[0]], times)
