"""Building every kernel that a layer will need, before its first call."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

import torch

from cutebuild.ops import dispatch, functional, kernel_cache, narrow, operands
from cutebuild.ops.request import Options, infer, problem_of, rounded_rows
from cutebuild.runtime import machine, parallel
from cutebuild.runtime.machine import Gpu
from cutebuild.runtime.program import GemmProgram
from cutebuild.runtime.tensors import Operand
from cutebuild.schedules.select import select
from cutebuild.schedules.type_names import format_name
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan

_MOST_ROWS = 1 << 20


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

    `w` is a weight, or a model, which stands for its `nn.Linear` layers. `x` is the inputs' format, by
    default the weight's. With `arch` it needs no GPU, and the tensors may be on any device.
    """
    if not 1 <= operator.index(max_rows) <= _MOST_ROWS:
        raise ValueError(f"max_rows is {max_rows}: it must be from 1 to {_MOST_ROWS}")
    gpu = machine.Absent.like(select(arch=arch).arch).gpu if arch else machine.current().local_gpu()
    if gpu is None:
        raise ValueError("torch sees no GPU: name the chip to build for, as in arch='sm100'")
    layers: list[tuple[Any, Any]] = [(w, bias)]
    if isinstance(w, torch.nn.Module):
        layers = [(layer.weight, layer.bias) for layer in w.modules() if isinstance(layer, torch.nn.Linear)]
    options = dispatch.options_of(activation, out_dtype, fast_accum, batch_invariant)
    queries = {}
    for weight, own_bias in layers:
        extras = {"bias": own_bias, "scale_a": scale_a, "scale_b": scale_b}
        for query in _queries(gpu, weight, x, extras, options, max_rows):
            queries[query.tuning_key, query.size] = query
    plans = list(dict.fromkeys(map(kernel_cache.plan_for, queries.values())))
    parallel.fill_cache([GemmProgram(plan) for plan in plans])
    for query in queries.values():
        kernel_cache.gemm_for(query)
    return plans


def _queries(
    gpu: Gpu, w: Operand, x: Any, extras: dict[str, Any], options: Options, max_rows: int
) -> Iterator[kernel_cache.KernelQuery]:
    functional.check_weight(w)
    format = format_name(x) if x else operands.format_name("w", w)
    a = narrow.blank(format, (2, w.shape[-1]), torch.device("meta"))
    scales = [extras["scale_a"]]
    if FORMATS[format].is_unscaled_narrow and scales[0] is None and options.d != "s32":
        scales.append(1.0)  # an input from `quantize` has one
    for scale in scales:
        given, _ = dispatch.operands_of({"a": a, "b": w.t(), **extras, "scale_a": scale}, options.activation)
        problem = problem_of(a, given["b"], options.activation, None)
        request, rows = infer(gpu.arch, given, problem, options), 0
        while rows < max_rows:
            rows = rounded_rows(rows + 1)
            yield kernel_cache.KernelQuery(gpu, request, (rows, max(problem.n, 1), max(problem.k, 1)))
