"""One product, from tensors as they come to a launch. All that depends only on their form is done once."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from cutebuild.ops import kernel_cache, operands
from cutebuild.ops.request import Options, in_place, infer, problem_of, reads_once, typical_size
from cutebuild.runtime import machine
from cutebuild.runtime.arguments import Call
from cutebuild.runtime.gemm import Gemm
from cutebuild.runtime.launch import Key, Repeat, call_key, reordered
from cutebuild.runtime.machine import Gpu, Machine
from cutebuild.runtime.problem import Problem
from cutebuild.runtime.tensors import Operand
from cutebuild.spec.geometry import round_up
from cutebuild.spec.indexing import INDICES

_SCALARS = {"alpha": 1.0, "beta": 0.0}
_OF_F32 = (torch.float32, torch.complex64)


Caller = tuple[Any, Sequence[Any]]  # the options and operands of a public call, as it gave them to `repeat`


@dataclass(slots=True)
class Route:
    """How the operands of one form reach a kernel."""

    machine: Machine
    query: kernel_cache.KernelQuery
    gemm: Gemm
    copiers: Mapping[str, Callable[[Operand], Operand]]
    fills_out: bool  # the caller's `out` is one that the kernel can write
    call: Call | None  # if the kernel takes the operands as they are
    repeat: Repeat | None = None  # under a public call's own key


def product(
    given: dict[str, Any],
    options: Options,
    caller: Caller | None = None,
    scalars: Mapping[str, float] | None = None,
) -> Any:
    """`given` has a, b, and any of bias, scale_a, scale_b, offs, out, out_global_scale and index vectors.

    It also has the epilogue's tensors, and is used up.
    """
    if getattr(given["a"], "dtype", None) in _OF_F32:
        options, caller = for_operands(given, options), None  # torch's setting may change
    (key, tensors), routes = route_key(given, options), kernel_cache.routes
    route = routes.get(key)
    if route is None or route.machine is not machine.current():
        route = routes.keep(key, _route(given, options))
    if route.call is None:
        return _through_copies(route, given, options, scalars or {})
    if kernel_cache.watchers:
        _show(route, given | dict(scalars or {}))
        caller = None
    call, zero_rest = route.call, _zeroes(given, options)
    result = route.gemm._run(
        given, {**_SCALARS, **scalars} if scalars else _SCALARS, zero_rest, None, None, (call, tensors)
    )
    if caller and call.repeat and not (zero_rest and call.host_zeroes):
        key, own = call_key(*caller)  # the caller's next call of this form goes straight to the launch
        if repeat := reordered(call.repeat, tensors, own, zero_rest):
            routes.keep(key, replace(route, repeat=repeat))
    return result


def _through_copies(
    route: Route, given: dict[str, Any], options: Options, scalars: Mapping[str, float]
) -> Any:
    written = {name: given[name] for name in route.copiers if name in route.gemm._interface.writes}
    for name, copy in route.copiers.items():
        given[name] = copy(given[name])
    _show(route, {**given, **scalars})
    out = None if route.fills_out else given.pop("out")
    result = route.gemm._run(given, {**_SCALARS, **scalars}, _zeroes(given, options))
    for name, x in written.items():
        x.copy_(given[name])
    return result if out is None else out.copy_(result)


def _zeroes(given: Mapping[str, Any], options: Options) -> bool:
    """Whether there may be rows that no tile writes, and they are to be zero."""
    return options.zero_rest and ("offs" in given or "scatter_d" in given) and "out" not in given


def _show(route: Route, keywords: dict[str, Any]) -> None:
    if watcher := kernel_cache.watchers.get(threading.get_ident()):
        watcher(route.query, route.gemm, keywords)


def route_key(given: Mapping[str, Any], options: Options) -> tuple[Key, list[torch.Tensor]]:
    """A route also depends on whether addresses are aligned."""
    key, tensors = call_key((options, *given), given.values())
    for x in tensors:
        key += (x.data_ptr() & 31,)
    return key, tensors


def _route(given: Mapping[str, Any], options: Options) -> Route:
    a, b = given["a"], given["b"]
    gpu, problem = gpu_of(a), problem_of(a, b, options.activation, given.get("offs"), given)
    size = typical_size(problem, shares_b=math.prod(b.shape[:-2]) == 1)
    (query,) = queries_for(gpu, given, problem, options, [size])
    gemm = kernel_cache.gemm_for(query)
    fills_out = True
    if (out := given.get("out")) is not None:
        if tuple(out.shape) != problem.result and "scatter_d" not in given:
            raise ValueError(f"out has shape {tuple(out.shape)}, and the product has shape {problem.result}")
        fills_out = not problem.squeezed and operands.fits(gemm._interface.specs["out"], out)
        if "scatter_d" in given and not fills_out:
            raise ValueError(
                f"out has strides {out.stride()}, and scatter_d writes its rows in place: pass a contiguous "
                "matrix that starts on a 16-byte boundary"
            )
    copies = copiers(gemm, given, problem.k)
    copies |= {x: copy for x in INDICES if x in given and (copy := operands.index_copier(x, given[x]))}
    for name, aux in gemm._interface.aux.items():
        if aux.axes == "mn" and (copy := operands.aux_copier(aux, given[name], problem)):
            copies[name] = copy
    call = gemm._call_for(given, None)[0] if fills_out and not copies else None
    return Route(machine.current(), query, gemm, copies, fills_out, call)


def queries_for(
    gpu: Gpu, given: Mapping[str, Any], problem: Problem, options: Options, sizes: Iterable[tuple[int, ...]]
) -> Iterator[kernel_cache.KernelQuery]:
    """One for each size. Misaligned operands are copied or read in place, as a bundle has it or as pays."""
    request = infer(gpu.arch, given, problem, options)
    unaligned = _may_be_misaligned(given["a"], given["b"]) and in_place(request, given, problem)
    for size in sizes:
        query = kernel_cache.KernelQuery(gpu, request, size)
        if unaligned:
            both = [query, replace(query, request=unaligned)][:: -1 if reads_once(unaligned, size) else 1]
            query = next(filter(kernel_cache.is_bundled, both), both[0])
        yield query


def _may_be_misaligned(*both: Operand) -> bool:
    """A quick look, as every new shape comes here."""
    return any(
        isinstance(x, torch.Tensor)
        and (x.data_ptr() % 16 or any(step > 1 and step * x.itemsize % 16 for step in x.stride()))
        for x in both
    )


def copiers(gemm: Gemm, given: Mapping[str, Any], k: int) -> dict[str, Callable[[Operand], Operand]]:
    specs = {name: gemm._interface.specs[name] for name in "ab"}
    runs = (spec.granule for name, spec in specs.items() if spec.layout == operands.K_MAJOR[name])
    k = k if gemm.plan.sparse else round_up(k, math.lcm(*runs))  # what is compressed cannot be padded
    ks = {"a": given["a"].shape[-1], "b": given["b"].shape[0]} if gemm.plan.group_by == "k" else {}
    return {x: copy for x, spec in specs.items() if (copy := operands.copier(spec, given[x], ks.get(x, k)))}


def list_product(
    a: Sequence[torch.Tensor], b: Sequence[torch.Tensor], options: Options
) -> list[torch.Tensor]:
    """Matrices of different sizes. The largest decides the layouts, and those in others are copied."""
    pairs: list[dict[str, Any]] = [{"a": x, "b": y} for x, y in zip(a, b, strict=True)]
    problems = [replace(problem_of(x["a"], x["b"], None, None), group_by="list") for x in pairs]
    pair, largest = max(zip(pairs, problems, strict=True), key=lambda each: each[1].m * each[1].n * each[1].k)
    gpu = gpu_of(a[0])
    options = options._replace(fast_fp32=a[0].dtype in _OF_F32 and not _allows_tf32())
    common = replace(largest, columns=math.gcd(*(problem.columns for problem in problems)))
    size = typical_size(replace(largest, batch=(len(a),)), shares_b=False)
    gemm = kernel_cache.gemm_for(kernel_cache.KernelQuery(gpu, infer(gpu.arch, pair, common, options), size))
    for pair, problem in zip(pairs, problems, strict=True):
        pair.update({name: copy(pair[name]) for name, copy in copiers(gemm, pair, problem.k).items()})
    return gemm([pair["a"] for pair in pairs], [pair["b"] for pair in pairs])


def gpu_of(a: Operand) -> Gpu:
    gpu = machine.current().gpu_of(a if isinstance(a, torch.Tensor) else a.data)
    if gpu is None:
        raise ValueError(f"a is on {a.device}, and kernels run only on a GPU: use .to('cuda')")
    return gpu


def for_operands(given: dict[str, Any], options: Options) -> Options:
    """The options that f32 and complex64 imply. The kernel conjugates a lazily conjugated a or b itself."""
    conjugated = "".join(x for x in "ab" if isinstance(given[x], torch.Tensor) and given[x].is_conj())
    for name, x in given.items():
        if isinstance(x, torch.Tensor) and x.is_conj() and name != "out":
            given[name] = x.conj() if name in ("a", "b") else x.resolve_conj()
    dtypes = {getattr(given[x], "dtype", None) for x in "ab"}
    if _allows_tf32() or not dtypes <= {*_OF_F32}:
        return options._replace(conjugated=conjugated)
    if not all(isinstance(given[x], torch.Tensor) for x in "ab"):
        raise TypeError(
            "sparse tensor cores multiply f32 as TF32, with 10 bits of mantissa: allow that with "
            "torch.set_float32_matmul_precision('high'), or convert the operands to bf16 or f16"
        )
    return options._replace(fast_fp32=True, conjugated=conjugated)


def _allows_tf32() -> bool:
    return torch.backends.cuda.matmul.fp32_precision == "tf32"
