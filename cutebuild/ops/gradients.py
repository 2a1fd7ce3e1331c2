"""The operators' gradients. Their products run on our kernels too.

A fused activation's input is never stored: the backward pass computes it again. A column-major b gets its
gradient in the same layout, which spares autograd a copy.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutebuild.quantization.parts import is_column_major
from cutebuild.spec.expression import GATED_ACTIVATIONS

ops, aten = torch.ops.cutebuild, torch.ops.aten

_DIFFERENTIABLE = (torch.bfloat16, torch.float16, torch.float32)
_SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, x: aten.threshold_backward(grad, x, 0),
    "relu2": lambda grad, x: 2 * grad * x.relu(),
    "gelu": aten.gelu_backward,
    "gelu_tanh": lambda grad, x: aten.gelu_backward(grad, x, approximate="tanh"),
    "silu": aten.silu_backward,
}


def _through(activation: str, grad: Tensor, x: Tensor) -> Tensor:
    if activation not in GATED_ACTIVATIONS:
        return _SLOPES[activation](grad, x)
    name, interleaved = GATED_ACTIVATIONS[activation]
    gate, up = (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
    grads = [_SLOPES[name](grad * up, gate), grad * getattr(aten, name)(gate)]
    return torch.stack(grads, -1).flatten(-2) if interleaved else torch.cat(grads, -1)


def _check(ctx: Any, a: Tensor) -> None:
    if ctx.scaled or a.dtype not in _DIFFERENTIABLE:
        raise RuntimeError("only products of bf16, f16 or f32 with no scale_a or scale_b have gradients")


def _padded(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    return (*grads, *[None] * len(ctx.needs_input_grad))[: len(ctx.needs_input_grad)]


def keep_matmul(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    a, b, bias, ctx.activation, scale_a, scale_b, *_ = inputs
    ctx.scaled = scale_a is not None or scale_b is not None
    ctx.again = ops.matmul
    ctx.save_for_backward(a, b, bias)


def of_matmul(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    a, b, bias = ctx.saved_tensors
    _check(ctx, a)
    grad, (wants_a, wants_b, wants_bias) = grad.to(a.dtype), (*ctx.needs_input_grad, False)[:3]
    if ctx.activation:
        grad = _through(ctx.activation, grad, ctx.again(a, b, bias))
    grad, y = (grad, b) if b.ndim > 1 else (grad.unsqueeze(-1), b.unsqueeze(-1))
    grad, x = (grad, a) if a.ndim > 1 else (grad.unsqueeze(-2), a.unsqueeze(-2))
    grad_bias = grad.sum_to_size(bias.shape).to(bias.dtype) if wants_bias else None
    grad_a = ops.matmul(grad, y.mT).sum_to_size(x.shape).reshape(a.shape) if wants_a else None
    if not wants_b:
        return _padded(ctx, grad_a, None, grad_bias)
    if y.ndim == 2:  # the sum over the batch is then part of the product
        x, grad = x.flatten(0, -2), grad.flatten(0, -2)
    grad_b = ops.matmul(grad.mT, x).mT if is_column_major(y) else ops.matmul(x.mT, grad)
    return _padded(ctx, grad_a, grad_b.sum_to_size(y.shape).reshape(b.shape), grad_bias)


def keep_grouped_matmul(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    a, b, offs, bias, ctx.activation, scale_a, scale_b, *_ = inputs
    ctx.scaled = scale_a is not None or scale_b is not None
    ctx.save_for_backward(a, b, offs, bias)


def of_grouped_matmul(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """What lies past the last group takes no part, and has a gradient of zero."""
    a, b, offs, bias = ctx.saved_tensors
    _check(ctx, a)
    grad, (wants_a, wants_b, _, wants_bias) = grad.to(a.dtype), (*ctx.needs_input_grad, False)[:4]
    if ctx.activation:
        grad = _through(ctx.activation, grad, ops.grouped_matmul(a, b, offs, bias))

    def grouped(x: Tensor, y: Tensor) -> Tensor:
        return ops.grouped_matmul(x, y, offs, zero_rest=y.ndim == 3)

    grad_a = grad_b = grad_bias = None
    if wants_a:
        grad_a = grouped(grad, b.mT) if b.ndim == 3 else grouped(b, grad.mT).mT
    if wants_b:
        grad_b = grouped(grad.mT, a).mT if b.ndim == 3 and is_column_major(b) else grouped(a.mT, grad)
    if wants_bias:
        sums = grouped(grad.new_ones(1, grad.shape[0]), grad) if b.ndim == 3 else grad.sum(-2, keepdim=True)
        grad_bias = (sums if bias.ndim == 3 else sums.squeeze(-2)).sum_to_size(bias.shape).to(bias.dtype)
    return _padded(ctx, grad_a, grad_b, None, grad_bias)


def keep_list_matmul(ctx: Any, inputs: Sequence[Any], output: Sequence[Tensor]) -> None:
    ctx.scaled = False
    ctx.save_for_backward(*inputs[0], *inputs[1])


def of_list_matmul(ctx: Any, grads: Sequence[Tensor]) -> tuple[Any, ...]:
    a, b = ctx.saved_tensors[: len(grads)], ctx.saved_tensors[len(grads) :]
    _check(ctx, a[0])
    grads = [grad.to(a[0].dtype) for grad in grads]
    return _padded(ctx, ops.list_matmul(grads, [y.mT for y in b]), ops.list_matmul([x.mT for x in a], grads))
