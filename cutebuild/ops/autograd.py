"""The operators' gradients and tangents. Their products run on our kernels too.

A fused activation's input is never stored: it is computed again. A column-major b gets its gradient in the
same layout, which spares autograd a copy. A gradient that is wider than f16 operands is never cast to f16,
where it could vanish or overflow: it stays f32, and its products are `as_f16`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from cutebuild.quantization.parts import is_column_major
from cutebuild.runtime.guards import NO_DERIVATIVE
from cutebuild.spec.expression import GATED_ACTIVATIONS

ops, aten = torch.ops.cutebuild, torch.ops.aten

DIFFERENTIABLE = (torch.bfloat16, torch.float16, torch.float32)

Product = Callable[..., Tensor]  # of a, b, a bias and the result's dtype, with no activation


def refusal(a: Tensor, b: Tensor, out_dtype: torch.dtype | None, *scales: Tensor | None) -> str | None:
    wide = all(dtype in DIFFERENTIABLE for dtype in (a.dtype, b.dtype, out_dtype or a.dtype))
    return None if wide and all(scale is None for scale in scales) else NO_DERIVATIVE


def _silu_slope(grad: Tensor, x: Tensor) -> Tensor:
    if not torch.is_grad_enabled():
        return aten.silu_backward(grad, x)  # which has no derivative of its own
    sigmoid = x.float().sigmoid()
    return (grad * sigmoid * (1 + x * (1 - sigmoid))).to(grad.dtype)


_SLOPES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "relu": lambda grad, x: aten.threshold_backward(grad, x, 0),
    "relu2": lambda grad, x: 2 * grad * x.relu(),
    "gelu": aten.gelu_backward,
    "gelu_tanh": lambda grad, x: aten.gelu_backward(grad, x, approximate="tanh"),
    "silu": _silu_slope,
}


def _halves(x: Tensor, interleaved: bool) -> Sequence[Tensor]:
    return (x[..., 0::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)


def _back_through(activation: str, grad: Tensor, x: Tensor) -> Tensor:
    if activation not in GATED_ACTIVATIONS:
        return _SLOPES[activation](grad, x)
    name, interleaved = GATED_ACTIVATIONS[activation]
    gate, up = _halves(x, interleaved)
    grads = [_SLOPES[name](grad * up, gate), grad * getattr(aten, name)(gate)]
    return torch.stack(grads, -1).reshape(x.shape) if interleaved else torch.cat(grads, -1)


def _forward_through(activation: str, tangent: Tensor, x: Tensor) -> Tensor:
    if activation not in GATED_ACTIVATIONS:
        return _SLOPES[activation](tangent, x)
    name, interleaved = GATED_ACTIVATIONS[activation]
    (gate, up), (of_gate, of_up) = _halves(x, interleaved), _halves(tangent, interleaved)
    return _SLOPES[name](of_gate * up, gate) + of_up * getattr(aten, name)(gate)


def _before_activation(
    product: Product, operands: Sequence[Any], activation: str | None, grad: Tensor, as_f16: bool
) -> Tensor:
    """The gradient of `a @ b + bias`: in f32 if it is `as_f16` or is not of the operands' type."""
    if as_f16 or grad.dtype != operands[0].dtype:
        grad = grad.float()
    if activation is None:
        return grad
    x = product(*operands, torch.float32 if as_f16 else None)
    return _back_through(activation, grad, x.to(grad.dtype))


def _needs_f16_range(a: Tensor, grad: Tensor) -> bool:
    return a.dtype == torch.float16 and grad.dtype != torch.float16


def _sum_to(grad: Tensor, like: Tensor) -> Tensor:
    """A gradient summed to a tensor's shape, in the wider of their types."""
    return grad.to(torch.promote_types(grad.dtype, like.dtype)).sum_to_size(like.shape).to(like.dtype)


def _tangent(
    product: Product,
    operands: Sequence[Any],
    tangents: Sequence[Any],
    activation: str | None,
    out_dtype: torch.dtype | None,
) -> Tensor:
    (a, b, _), (of_a, of_b, of_bias) = operands, tangents
    pairs = [] if of_b is None else [(a, of_b.to(b.dtype))]
    if of_a is not None or not pairs:
        pairs.append((torch.zeros_like(a) if of_a is None else of_a.to(a.dtype), b))
    dtype = None if out_dtype in (None, a.dtype) else torch.float32
    total = product(*pairs[0], of_bias, dtype or out_dtype)
    if len(pairs) > 1:
        total = total + product(*pairs[1], None, dtype or out_dtype)
    if activation:
        total = _forward_through(activation, total, product(*operands, dtype))
    return total.to(out_dtype or a.dtype)


def _matmul(as_f16: bool) -> Product:
    def product(a: Tensor, b: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        return ops.matmul(a, b, bias, out_dtype=torch.float32 if as_f16 else dtype, as_f16=as_f16)

    return product


def of_matmul(
    arguments: list[Any],
    grad: Tensor,
    wanted: list[Any],
    product: Product | None = None,
    shared: Callable[[Tensor], Tensor] = lambda grad: grad,
    times: Product | None = None,
) -> Sequence[Tensor | None]:
    """For a sum over ranks, `product` is that sum, and `shared` passes its gradient to this rank.

    `times` takes the operator's place, where the gradient has the operands' type.
    """
    a, b, bias, activation = arguments[:4]
    was_f16 = product is None and arguments[-1]
    as_f16 = was_f16 or _needs_f16_range(a, grad)
    grad = _before_activation(product or times or _matmul(was_f16), (a, b, bias), activation, grad, as_f16)
    grad, y = (grad, b) if b.ndim > 1 else (grad.unsqueeze(-1), b.unsqueeze(-1))
    grad, x = (grad, a) if a.ndim > 1 else (grad.unsqueeze(-2), a.unsqueeze(-2))
    grad_bias = _sum_to(grad, bias) if wanted[2] else None
    grad, times = shared(grad if as_f16 else grad.to(a.dtype)), times or _matmul(as_f16)
    grad_a = _sum_to(times(grad, y.mT), x).reshape(a.shape) if wanted[0] else None
    if not wanted[1]:
        return grad_a, None, grad_bias
    if y.ndim == 2 < x.ndim:  # the sum over the batch is then part of the product
        x, grad = x.flatten(0, -2), grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
    grad_b = times(grad.mT, x).mT if is_column_major(y) else times(x.mT, grad)
    return grad_a, _sum_to(grad_b, y).reshape(b.shape), grad_bias


def along_matmul(arguments: list[Any], tangents: list[Any], product: Product | None = None) -> Tensor:
    return _tangent(
        product or _matmul(arguments[-1]), arguments[:3], tangents[:3], arguments[3], arguments[6]
    )


def _grouped_matmul(offs: Tensor, as_f16: bool) -> Product:
    def product(a: Tensor, b: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        dtype = torch.float32 if as_f16 else dtype
        return ops.grouped_matmul(a, b, offs, bias, out_dtype=dtype, zero_rest=b.ndim == 3, as_f16=as_f16)

    return product


def of_grouped_matmul(arguments: list[Any], grad: Tensor, wanted: list[Any]) -> Sequence[Tensor | None]:
    """What lies past the last group takes no part, and has a gradient of zero."""
    a, b, offs, bias, activation, *_, was_f16 = arguments
    as_f16 = was_f16 or _needs_f16_range(a, grad)
    grad = _before_activation(_grouped_matmul(offs, was_f16), (a, b, bias), activation, grad, as_f16)
    grad, times = grad if as_f16 else grad.to(a.dtype), _grouped_matmul(offs, as_f16)
    grad_a = grad_b = grad_bias = None
    if wanted[0]:
        grad_a = (times(grad, b.mT) if b.ndim == 3 else times(b, grad.mT).mT).to(a.dtype)
    if wanted[1]:
        grad_b = (times(grad.mT, a).mT if b.ndim == 3 and is_column_major(b) else times(a.mT, grad)).to(
            b.dtype
        )
    if wanted[3]:
        dtype = torch.promote_types(grad.dtype, bias.dtype)
        if b.ndim == 3:
            sums = times(grad.new_ones(1, grad.shape[0]), grad, None, dtype)
        else:
            sums = grad.sum(-2, keepdim=True, dtype=dtype)
        grad_bias = _sum_to(sums if bias.ndim == 3 else sums.squeeze(-2), bias)
    return grad_a, grad_b, None, grad_bias


def along_grouped_matmul(arguments: list[Any], tangents: list[Any]) -> Tensor:
    a, b, offs, bias, activation, _, _, out_dtype, *_, as_f16 = arguments
    own = tangents[0], tangents[1], tangents[3]
    return _tangent(_grouped_matmul(offs, as_f16), (a, b, bias), own, activation, out_dtype)


def of_list_matmul(arguments: list[Any], grads: list[Tensor], wanted: list[Any]) -> Sequence[Any]:
    a, b, _ = arguments
    as_f16 = _needs_f16_range(a[0], grads[0])

    def times(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
        if as_f16:
            return [_matmul(True)(x, y).half() for x, y in zip(left, right, strict=True)]
        return ops.list_matmul(left, right)

    grads = [grad.to(torch.float32 if as_f16 else a[0].dtype) for grad in grads]
    return (
        times(grads, [y.mT for y in b]) if any(wanted[0]) else None,
        times([x.mT for x in a], grads) if any(wanted[1]) else None,
    )


def along_list_matmul(arguments: list[Any], tangents: list[Any]) -> list[Tensor]:
    a, b, out_dtype = arguments
    return [
        _tangent(_matmul(False), (x, y, None), (of_x, of_y, None), None, out_dtype)
        for x, y, of_x, of_y in zip(a, b, tangents[0], tangents[1], strict=True)
    ]
