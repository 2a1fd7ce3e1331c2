"""One product, from tensors as they come to a launch. All that depends only on their form is done once."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch

from cutebuild.ops import kernel_cache, operands
from cutebuild.ops.request import Options, infer, problem_of, typical_size
from cutebuild.runtime import machine
from cutebuild.runtime.arguments import Call
from cutebuild.runtime.gemm import Gemm
from cutebuild.runtime.launch import Key, Repeat, call_key, reordered
from cutebuild.runtime.machine import Gpu, Machine
from cutebuild.runtime.tensors import Operand
from cutebuild.spec.geometry import round_up

_SCALARS = {"alpha": 1.0, "beta": 0.0}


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
    """`given` has a, b, and any of bias, scale_a, scale_b, offs, out and out_global_scale.

    It also has the epilogue's tensors, and is used up.
    """
    (key, tensors), routes = route_key(given, options), kernel_cache.routes
    route = routes.get(key)
    if route is None or route.machine is not machine.current():
        route = routes.keep(key, _route(given, options))
    if route.gemm.plan.a == "f32":
        require_tf32()
        caller = None  # the setting may change
    if route.call is None:
        return _through_copies(route, given, options, scalars or {})
    if kernel_cache.watchers:
        _show(route, given | dict(scalars or {}))
        caller = None
    call, zero_rest = route.call, options.zero_rest and "offs" in given
    result = route.gemm._run(
        given, {**_SCALARS, **scalars} if scalars else _SCALARS, zero_rest, None, None, (call, tensors)
    )
    if caller and call.repeat:  # the caller's next call of this form then goes straight to the launch
        key, own = call_key(*caller)
        if repeat := reordered(call.repeat, tensors, own):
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
    result = route.gemm._run(given, {**_SCALARS, **scalars}, options.zero_rest and "offs" in given)
    for name, x in written.items():
        x.copy_(given[name])
    return result if out is None else out.copy_(result)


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
    gpu, problem = gpu_of(a), problem_of(a, b, options.activation, given.get("offs"))
    if isinstance(a, torch.Tensor) and a.dtype == torch.float32:
        require_tf32()
    request = infer(gpu.arch, given, problem, options)
    query = kernel_cache.KernelQuery(
        gpu, request, typical_size(problem, shares_b=math.prod(b.shape[:-2]) == 1)
    )
    gemm = kernel_cache.gemm_for(query)
    fills_out = True
    if (out := given.get("out")) is not None:
        if tuple(out.shape) != problem.result:
            raise ValueError(f"out has shape {tuple(out.shape)}, and the product has shape {problem.result}")
        fills_out = not problem.squeezed and operands.fits(gemm._interface.specs["out"], out)
    copies = copiers(gemm, given, problem.k)
    for name, aux in gemm._interface.aux.items():
        if aux.axes == "mn" and (copy := operands.aux_copier(aux, given[name], problem)):
            copies[name] = copy
    call = gemm._call_for(given, None)[0] if fills_out and not copies else None
    return Route(machine.current(), query, gemm, copies, fills_out, call)


def copiers(gemm: Gemm, given: Mapping[str, Any], k: int) -> dict[str, Callable[[Operand], Operand]]:
    specs = {name: gemm._interface.specs[name] for name in "ab"}
    runs = (spec.granule for name, spec in specs.items() if spec.layout == operands.K_MAJOR[name])
    k = k if gemm.plan.sparse else round_up(k, math.lcm(*runs))  # what is compressed cannot be padded
    return {name: copy for name, spec in specs.items() if (copy := operands.copier(spec, given[name], k))}


def list_product(
    a: Sequence[torch.Tensor], b: Sequence[torch.Tensor], options: Options
) -> list[torch.Tensor]:
    """Matrices of different sizes. The largest decides the layouts, and those in others are copied."""
    pairs: list[dict[str, Any]] = [{"a": x, "b": y} for x, y in zip(a, b, strict=True)]
    problems = [replace(problem_of(x["a"], x["b"], None, None), group_by="list") for x in pairs]
    pair, largest = max(zip(pairs, problems, strict=True), key=lambda each: each[1].m * each[1].n * each[1].k)
    gpu = gpu_of(a[0])
    if a[0].dtype == torch.float32:
        require_tf32()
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


def require_tf32() -> None:
    if torch.backends.cuda.matmul.fp32_precision != "tf32":
        raise TypeError(
            "tensor cores multiply f32 as TF32, with 10 bits of mantissa: allow that with "
            "torch.set_float32_matmul_precision('high'), or convert the operands to bf16 or f16"
        )
