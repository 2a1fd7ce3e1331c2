"""What a call of any kernel must compute, in float64, and how far f32 arithmetic may stray from that."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from itertools import pairwise, product
from typing import Any, NamedTuple

import torch

from cutebuild.epilogue.reference import evaluate, in_full, value_of
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.sparse import Compressed
from cutebuild.spec import exchange, indexing
from cutebuild.spec.expression import ACC, ACTIVATIONS, OUTPUTS, Expr
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import aux_tensors, epilogue_of, is_integral, linear_part
from cutebuild.spec.plan import Plan

_LAST_BIT = 2.0**-23  # of an f32, at most, as a share of its value
_APPROXIMATE = {*ACTIVATIONS, "sigmoid", "tanh", "exp", "function", "sqrt", "rsqrt"} - {"relu"}
_SUM_ERROR = 64 * _LAST_BIT  # of the sum of magnitudes, for the longest chain of additions in a tree
_SLOPE_ERROR = 2e-5


class Answer(NamedTuple):
    """A result before it is rounded to its type. An amax or a sum has the terms that it is yet to combine."""

    value: torch.Tensor
    error: torch.Tensor


def double(x: Any) -> torch.Tensor:
    x = x.decompress() if isinstance(x, Compressed) else x
    return x.dequantize(torch.float64) if isinstance(x, Quantized) else x.detach().double()


def exact(plan: Plan, call: Mapping[str, Any]) -> torch.Tensor:
    """D before any scatter, as a matrix or a batch. For groups of rows, those that the kernel writes."""
    parts = [evaluate(_expression(plan), acc, **inputs)["d"] for acc, inputs in _products(plan, call)]
    return torch.cat(parts) if plan.group_by == "m" else parts[0]


def answers(plan: Plan, call: Mapping[str, Any]) -> dict[str, Answer]:
    """`exact` under "out", and the epilogue's other outputs under their names."""
    parts = [_with_errors(plan, acc, inputs) for acc, inputs in _products(plan, call)]
    return {name: Answer(*map(torch.cat, zip(*(x[name] for x in parts), strict=True))) for name in parts[0]}


def _expression(plan: Plan) -> Expr:
    """Not the cached `fusion`, which may be that of an equal plan that has lost a user's functions."""
    return epilogue_of(plan).replace(ACC, linear_part(plan))


def _gathered(plan: Plan, call: Mapping[str, Any]) -> dict[str, Any]:
    """The call with each gathered tensor as the product sees it. What names no row reads as zeros."""
    found = dict(call)

    def take(x: torch.Tensor, axis: int, index: torch.Tensor) -> torch.Tensor:
        x, exists = x.movedim(axis, -1), (index >= 0) & (index < x.shape[axis])
        return x[..., index.where(exists, 0)].where(exists, 0).movedim(-1, axis)

    for name in indexing.gathered(plan).values():
        axis = -1 if (name, plan.group_by) == ("gather_a", "k") else -2
        found[name[-1]] = take(double(call[name[-1]]), axis, call[name])
    for name, aux in aux_tensors(plan).items():
        if (aux.op, aux.axes) == ("load", "m") and indexing.scales_rows_of_a(plan, name) and name in call:
            x, rows = double(call[name]), call["a"].shape[-2]
            x = x.squeeze(-1) if x.shape[-2:] == (rows, 1) else x
            found[name] = take(x.expand(*x.shape[:-1], rows), -1, call["gather_a"])
    return found


def _products(plan: Plan, call: Mapping[str, Any]) -> Iterator[tuple[torch.Tensor, dict[str, Any]]]:
    """The product with its epilogue's inputs: one for each group of rows, or else just one."""
    call = _gathered(plan, call)
    a, b, auxiliary = double(call["a"]), call["b"], aux_tensors(plan)
    inputs: dict[str, Any] = {"alpha": 1.0, "beta": 0.0, "c": 0.0, "bias": 0.0}
    inputs |= {name: x for name, x in call.items() if isinstance(x, int | float)}
    for name, aux in auxiliary.items():
        if aux.op == "load" and isinstance(x := call.get(name), torch.Tensor):
            is_column = aux.axes == "m" and (a.shape[-2:-1] != (1,) or x.ndim >= max(a.ndim, b.ndim))
            inputs[name] = double(x.reshape(()) if x.numel() == 1 else x.squeeze(-1) if is_column else x)
    inputs |= {"a_global_scale": 1.0, "b_global_scale": 1.0}  # `double` applies them
    if plan.group_by not in ("m", "k"):
        b = double(b)
        yield (a if a.ndim > 1 else a[None]) @ (b if b.ndim > 1 else b[:, None]), inputs
        return
    groups = [slice(*ends) for ends in pairwise([0, *call["offs"].tolist()])]
    if plan.group_by == "k":
        b = double(b)
        yield torch.stack([a[:, group] @ b[group] for group in groups]), inputs
        return
    b = double(b) if isinstance(b, Compressed) else b
    for i, rows in enumerate(groups):
        own = dict(inputs)
        for name, aux in auxiliary.items():
            if isinstance(x := inputs.get(name), torch.Tensor) and x.ndim:
                own[name] = x[rows] if "m" in aux.axes else x[i] if x.ndim > len(aux.axes) else x
        yield a[rows] @ double(b[i]), own


def _with_errors(plan: Plan, acc: torch.Tensor, inputs: Mapping[str, Any]) -> dict[str, Answer]:
    """A running error bound. It is zero for as long as f32 holds every value, and the sums are exact."""
    expression, known, found = _expression(plan), dict[Expr, Answer](), {}
    for node in expression.walk():
        args = [known[arg].value for arg in node.args]
        value = value_of(expression, node, args, acc, inputs)
        error = torch.zeros_like(value)
        ranges = [
            (x - step, x + step) if step.any() else (x,) for x, step in map(known.__getitem__, node.args)
        ]
        if any(len(ends) > 1 for ends in ranges):
            for corner in product(*ranges):  # a product of two zeros errs only when both do
                error = error.maximum((value_of(expression, node, [*corner], acc, inputs) - value).abs())
        if not is_integral(plan):
            error = error + _own_error(plan, node, args, value, error)
        known[node] = Answer(value, error.nan_to_num(0.0))
        if node.op in OUTPUTS:
            found[node.name] = _as_written(node, *(in_full(expression, node, x, acc) for x in known[node]))
    return found | {"out": Answer(*(in_full(expression, expression, x, acc) for x in known[expression]))}


def _own_error(
    plan: Plan, node: Expr, args: list[torch.Tensor], value: torch.Tensor, inherited: torch.Tensor
) -> torch.Tensor | float:
    if node.op in _APPROXIMATE:
        error = 4e-6 * (1 + value.abs())
        if node.op == "exp":
            return error + _LAST_BIT * (args[0] * value).abs()
        with_hardware_tanh = node.op == "gelu_tanh" and FORMATS[plan.d].bits <= 16
        return error + args[0].abs() / 4096 if with_hardware_tanh else error
    if node.op == "acc" and plan.all_reduce:  # each rank's part is rounded to travel, and so is their sum
        return value.abs() * {"bf16": 2.0**-7, "f16": 2.0**-10, "f32": 2 * _LAST_BIT}[exchange.wire(plan)]
    if node.op == "gelu_slope":
        return _SLOPE_ERROR
    if node.op == "div":  # by way of the reciprocal
        return 2 * _LAST_BIT * value.abs()
    if node.op in ("add", "sub", "mul") or not args:
        return (_LAST_BIT * value.abs()).where((inherited > 0) | (value != value.float()), 0)
    return 0.0


def _as_written(node: Expr, value: torch.Tensor, error: torch.Tensor) -> Answer:
    if node.op == "store":
        return Answer(*(x[..., slice(*node.columns or [None])] for x in (value, error)))
    return (
        Answer(value.abs(), error) if node.op == "amax" else Answer(value, error + _SUM_ERROR * value.abs())
    )
