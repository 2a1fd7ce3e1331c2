"""Building every kernel that a layer will need, before its first call."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cutebuild.nn import layers
from cutebuild.nn.quantized import QuantizedModule
from cutebuild.ops import dispatch, functional, kernel_cache, narrow, operands
from cutebuild.ops.product import for_operands, queries_for
from cutebuild.ops.request import Options, problem_of
from cutebuild.runtime import machine, parallel
from cutebuild.runtime.machine import Gpu
from cutebuild.runtime.program import GemmProgram
from cutebuild.runtime.tensors import Operand
from cutebuild.schedules.heuristics.rows import rounded_rows
from cutebuild.schedules.select import select
from cutebuild.schedules.type_names import format_name
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan

_MOST_ROWS = 1 << 20
_USUAL_TOP = 8


def build_ahead(
    w: Operand | torch.nn.Module,
    bias: torch.Tensor | None = None,
    activation: str | None = None,
    *,
    max_rows: int = 8192,
    x: Any = None,
    arch: Any = None,
    scale_a: torch.Tensor | float | None = None,
    scale_b: torch.Tensor | float | None = None,
    out_dtype: Any = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> list[Plan]:
    """Compile in parallel all that `linear` would for inputs of up to `max_rows` rows, and return the plans.

    `w` is a weight, or a model, which stands for the layers that `swap_linear_layers` covers. `x` is the
    inputs' format, by default the weight's. With `arch` it needs no GPU, and the tensors may be anywhere.
    """
    if not 1 <= operator.index(max_rows) <= _MOST_ROWS:
        raise ValueError(f"max_rows is {max_rows}: it must be from 1 to {_MOST_ROWS}")
    gpu = machine.Absent.like(select(arch=arch).arch).gpu if arch else machine.current().local_gpu()
    if gpu is None:
        raise ValueError("torch sees no GPU: name the chip to build for, as in arch='sm100'")
    plain: list[tuple[Any, Any]] = [] if isinstance(w, torch.nn.Module) else [(w, bias)]
    others: dict[Any, Any] = {}
    for layer in w.modules() if isinstance(w, torch.nn.Module) else ():
        if isinstance(layer, QuantizedModule) or (
            layers.is_experts(layer) and not layers.experts().why_not(layer)
        ):
            others.setdefault(_form_of(layer), layer)
        elif isinstance(layer, torch.nn.Linear) or layers.is_conv1d(layer):
            plain.append((layers.matrices(layer)[0], layer.bias))
    options = dispatch.options_of(activation, out_dtype, fast_accum, batch_invariant)
    found = (query for layer in others.values() for query in _queries_of_a_call(gpu, layer, max_rows))
    queries = {(query.tuning_key, query.size): query for query in found}
    for weight, own_bias in plain:
        extras = {"bias": own_bias, "scale_a": scale_a, "scale_b": scale_b}
        for query in _queries(gpu, weight, x, extras, options, max_rows):
            queries[query.tuning_key, query.size] = query
    plans = list(dict.fromkeys(map(kernel_cache.plan_for, queries.values())))
    parallel.fill_cache([GemmProgram(plan) for plan in plans])
    for query in queries.values():
        kernel_cache.gemm_for(query)
    return plans


def _form_of(layer: Any) -> tuple[Any, ...]:
    """Layers of one form have the same kernels."""
    tensors = [*layer.named_parameters(recurse=False), *layer.named_buffers(recurse=False)]
    activation = (
        layers.experts().activation_of(layer) if layers.is_experts(layer) else vars(layer).get("activation")
    )
    return repr(layer), activation, *((name, x.shape, x.dtype) for name, x in tensors)


def _queries_of_a_call(gpu: Gpu, layer: Any, max_rows: int) -> Iterator[kernel_cache.KernelQuery]:
    """A call that launches nothing shows the layer's products, and builds the small kernels around them."""
    run, top, seen = layer.forward, 1, list[kernel_cache.KernelQuery]()
    if isinstance(layer, QuantizedModule):
        first, dtype = layer.frozen(next(iter(layer.headers))).weight, layer.compute_dtype
    else:
        first, run = layers.matrices(layer)[0], partial(layers.experts().forward, layer)  # type: ignore
        dtype = first.dtype  # type: ignore[attr-defined]
    calls = [[x := torch.zeros(2, first.shape[-1], dtype=dtype, device=first.device)]]
    if first.ndim == 3:  # routers differ in the type of their weights
        top = getattr(layer.config, "num_experts_per_tok", None) or min(first.shape[0], _USUAL_TOP)
        ids = x.new_zeros((2, top), dtype=torch.int64)
        calls = [[x, ids, ids.to(each)] for each in (dtype, torch.float32)]
    watching = kernel_cache.watched(lambda query, *_: seen.append(query))
    with machine.using(machine.Absent(gpu)), torch.no_grad(), watching:
        for arguments in calls:
            run(*arguments)
    for query in seen:
        for rows in _row_counts(max_rows * top):
            yield replace(query, size=(rows, *query.size[1:]))


def _row_counts(most: int) -> Iterator[int]:
    rows = 0
    while rows < most:
        yield (rows := rounded_rows(rows + 1))


def _queries(
    gpu: Gpu, w: Operand, x: Any, extras: dict[str, Any], options: Options, max_rows: int
) -> Iterator[kernel_cache.KernelQuery]:
    w = functional.as_weight(w)
    format = format_name(x) if x else operands.format_name("w", w)
    a = narrow.blank(format, (2, w.shape[-1]), torch.device("meta"))
    scales = [extras["scale_a"]]
    if FORMATS[format].is_unscaled_narrow and scales[0] is None and options.d != "s32":
        scales.append(1.0)  # an input from `quantize` has one
    for scale in scales:
        given, _ = dispatch.operands_of({"a": a, "b": w.t(), **extras, "scale_a": scale}, options.activation)
        problem = problem_of(a, given["b"], options.activation, None)
        sizes = ((rows, max(problem.n, 1), max(problem.k, 1)) for rows in _row_counts(max_rows))
        yield from queries_for(gpu, given, problem, for_operands(given, options), sizes)
