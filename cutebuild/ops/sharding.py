"""How the operators split over a mesh, for `DTensor`. Importing this module registers it."""

from __future__ import annotations

from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor._op_schema import RuntimeSchemaInfo
from torch.distributed.tensor.experimental import register_sharding

from cutebuild.derivatives.operators import by_name
from cutebuild.ops import library
from cutebuild.ops.autograd import DIFFERENTIABLE
from cutebuild.spec.expression import GATED_ACTIVATIONS

_WHOLE = Replicate()

Strategy = tuple[list[Any], list[Any]]  # the result's placement, and each tensor argument's


def _along(x: Any, axis: int) -> Any:
    """Split along an axis that is counted from the end, unless `x` is broadcast there."""
    return Shard(x.ndim + axis) if x is not None and x.ndim >= -axis and x.shape[axis] != 1 else _WHOLE


def _along_rows(scale: Any, axis: int) -> Any:
    """`scale_a` is [..., M, 1], or [..., M]."""
    is_column = scale is not None and scale.ndim > 1 and scale.shape[-1] == 1
    return _along(scale, axis if is_column else axis + 1)


def _strategy(result: Any, arguments: tuple[Any, ...], placements: tuple[Any, ...]) -> Strategy:
    return [result], [placement for x, placement in zip(arguments, placements, strict=True) if x is not None]


def _matmul(a: Any, b: Any, bias: Any, scale_a: Any, scale_b: Any, **rest: Any) -> list[Strategy]:
    batch = max(a.ndim, b.ndim, 2) - 2
    found: list[tuple[Any, ...]] = [(_WHOLE,) * 6]  # the result, a, b, bias, scale_a and scale_b
    for axis in range(-batch - 2, -2):
        placements = [_along(x, axis) for x in (a, b, bias)]
        placements += _along_rows(scale_a, axis), _along(scale_b, axis)
        if placements[:2] != [_WHOLE] * 2:
            found.append((Shard(axis + batch + 2), *placements))
    if _along(a, -2) != _WHOLE:
        found.append((Shard(batch), _along(a, -2), _WHOLE, _WHOLE, _along_rows(scale_a, -2), _WHOLE))
    if b.ndim > 1 and b.shape[-1] != 1 and rest["activation"] not in GATED_ACTIVATIONS:
        columns = Shard(batch + (a.ndim > 1))
        found.append((columns, _WHOLE, _along(b, -1), _along(bias, -1), _WHOLE, _along(scale_b, -1)))
    if _is_summable(a, **rest):  # as for addmm, each rank adds its share of the bias
        found.append((Partial(), Shard(a.ndim - 1), Shard(max(b.ndim - 2, 0)), Partial(), _WHOLE, _WHOLE))
    return [_strategy(result, (a, b, bias, scale_a, scale_b), tuple(own)) for result, *own in found]


def _grouped(a: Any, b: Any, offs: Any, bias: Any, scale_a: Any, scale_b: Any, **rest: Any) -> list[Strategy]:
    """The axis that `offs` divides stays whole."""
    found: list[tuple[Any, ...]] = [(_WHOLE,) * 7]  # the result, a, b, offs, bias, scale_a and scale_b
    if b.shape[-1] != 1 and rest["activation"] not in GATED_ACTIVATIONS:
        columns = Shard(1 if b.ndim == 3 else 2)
        found.append((columns, _WHOLE, _along(b, -1), _WHOLE, _along(bias, -1), _WHOLE, _along(scale_b, -1)))
    if b.ndim == 3 and _is_summable(a, **rest):
        found.append((Partial(), Shard(1), Shard(1), _WHOLE, Partial(), _WHOLE, _WHOLE))
    if b.ndim == 2 and scale_a is None:
        found.append((Shard(1), Shard(0), *(_WHOLE,) * 5))
    return [_strategy(result, (a, b, offs, bias, scale_a, scale_b), tuple(own)) for result, *own in found]


def _is_summable(a: Any, activation: str | None, out_dtype: torch.dtype | None, **_: Any) -> bool:
    return activation is None and (out_dtype or a.tensor_meta.dtype) in DIFFERENTIABLE


def _register(operator: Any, strategies: Any) -> None:
    register_sharding(operator)(lambda *given: strategies(**by_name(operator, given)))
    # Torch remembers a choice by the tensors and integers alone, and ours depends on the activation too.
    DTensor._op_dispatcher.sharding_propagator.op_to_schema_info[operator] = RuntimeSchemaInfo(0)


_register(library.matmul, _matmul)
_register(library.grouped_matmul, _grouped)
