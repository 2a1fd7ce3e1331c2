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

from cutebuild.derivatives.operators import Named
from cutebuild.ops import slopes
from cutebuild.quantization.parts import is_column_major
from cutebuild.runtime.guards import NO_DERIVATIVE

ops = torch.ops.cutebuild

DIFFERENTIABLE = (torch.bfloat16, torch.float16, torch.float32, torch.complex64)

Product = Callable[..., Tensor]  # of a, b, a bias and the result's dtype, with no activation


def refusal(a: Tensor, b: Tensor, out_dtype: torch.dtype | None, **named: Any) -> str | None:
    wide = all(dtype in DIFFERENTIABLE for dtype in (a.dtype, b.dtype, out_dtype or a.dtype))
    return None if wide and named.get("scale_a") is None is named.get("scale_b") else NO_DERIVATIVE


def _before_activation(
    product: Product, named: Named, grad: Tensor, wants_bias: bool, may_fuse: bool = True
) -> tuple[Tensor, bool, Tensor | None]:
    """The gradient of `a @ b + bias`, whether its products are `as_f16`, and the bias's if that came with it.

    It is in f32 if they are, and may be if the result is not of the operands' type.
    """
    dtype = named["a"].dtype
    as_f16 = named.get("as_f16", False) or (dtype == torch.float16 and grad.dtype != dtype)
    if named["activation"] and may_fuse and slopes.can_fuse(named, grad):
        grad, sums = slopes.fused(named, grad, torch.float32 if as_f16 else dtype, wants_bias)
        return grad, as_f16, None if sums is None else sum_to(sums, named["bias"])
    if as_f16 or grad.dtype != dtype:
        grad = grad.float()
    if named["activation"]:
        x = product(named["a"], named["b"], named["bias"], torch.float32 if as_f16 else None)
        grad = slopes.back_through(named["activation"], grad, _to(x, grad.dtype))
    return grad, as_f16, None


def _to(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Even a `to` that does nothing takes a tenth of a launch's host time."""
    return x if x.dtype == dtype else x.to(dtype)


def _conjugates(x: Tensor, y: Tensor) -> tuple[Tensor, Tensor]:
    return (x.conj(), y.conj()) if x.dtype is torch.complex64 else (x, y)


def sum_to(grad: Tensor, like: Tensor) -> Tensor:
    """A gradient summed to a tensor's shape, in the wider of their types."""
    if grad.dtype != like.dtype:
        grad = grad.to(torch.promote_types(grad.dtype, like.dtype))
    return _to(grad.sum_to_size(like.shape), like.dtype)


def along_matmul(named: Named, tangents: Named, product: Product | None = None) -> Tensor:
    product = product or _product(named.get("as_f16", False), named.get("offs"))
    a, b, activation, out_dtype = named["a"], named["b"], named.get("activation"), named["out_dtype"]
    of_a, of_b = tangents["a"], tangents["b"]
    pairs = [] if of_b is None else [(a, of_b.to(b.dtype))]
    if of_a is not None or not pairs:
        pairs.append((torch.zeros_like(a) if of_a is None else of_a.to(a.dtype), b))
    dtype = None if out_dtype in (None, a.dtype) else torch.float32
    total = product(*pairs[0], tangents.get("bias"), dtype or out_dtype)
    if len(pairs) > 1:
        total = total + product(*pairs[1], None, dtype or out_dtype)
    if activation:
        total = slopes.forward_through(activation, total, product(a, b, named["bias"], dtype))
    return total.to(out_dtype or a.dtype)


def _product(as_f16: bool, offs: Tensor | None = None, direct: Product | None = None) -> Product:
    """`direct` takes the operator's place where it can."""

    def product(a: Tensor, b: Tensor, bias: Tensor | None = None, dtype: torch.dtype | None = None) -> Tensor:
        dtype = torch.float32 if as_f16 else dtype
        if offs is None:
            return ops.matmul(a, b, bias, out_dtype=dtype, as_f16=as_f16)
        return ops.grouped_matmul(a, b, offs, bias, out_dtype=dtype, zero_rest=b.ndim == 3, as_f16=as_f16)

    return direct if direct and not as_f16 else product


def of_matmul(
    named: Named,
    grad: Tensor,
    wanted: Named,
    direct: Product | None = None,
    product: Product | None = None,
    shared: Callable[[Tensor], Tensor] = lambda grad: grad,
) -> Named:
    """For a sum over ranks, `product` is that sum, and `shared` passes its gradient to this rank."""
    a, b = named["a"], named["b"]
    own = _product(named.get("as_f16", False), None, direct)
    grad, as_f16, of_bias = _before_activation(product or own, named, grad, wanted["bias"], not product)
    grad, y = (grad, b) if b.ndim > 1 else (grad.unsqueeze(-1), b.unsqueeze(-1))
    grad, x = (grad, a) if a.ndim > 1 else (grad.unsqueeze(-2), a.unsqueeze(-2))
    found = {"bias": sum_to(grad, named["bias"]) if wanted["bias"] and of_bias is None else of_bias}
    grad, times = shared(grad if as_f16 else _to(grad, a.dtype)), _product(as_f16, None, direct)
    x, y = _conjugates(x, y)
    is_usual = b.ndim == 2 <= a.ndim  # so each product has its operand's shape already
    if wanted["a"]:
        of_a = times(grad, y.mT)
        found["a"] = _to(of_a, a.dtype) if is_usual else sum_to(of_a, x).reshape(a.shape)
    if wanted["b"]:
        if y.ndim == 2 < x.ndim:  # the sum over the batch is then part of the product
            x, grad = x.flatten(0, -2), grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1])
        of_b = times(grad.mT, x).mT if is_column_major(y) else times(x.mT, grad)
        found["b"] = _to(of_b, b.dtype) if is_usual else sum_to(of_b, y).reshape(b.shape)
    return found


def of_grouped_matmul(named: Named, grad: Tensor, wanted: Named, direct: Product | None = None) -> Named:
    """What lies past the last group takes no part, and has a gradient of zero."""
    a, b, offs, bias = named["a"], named["b"], named["offs"], named["bias"]
    own = _product(named.get("as_f16", False), offs, direct)
    grad, as_f16, of_bias = _before_activation(own, named, grad, wanted["bias"])
    found, (a, b) = {"bias": of_bias}, _conjugates(a, b)
    grad, times = grad if as_f16 else _to(grad, a.dtype), _product(as_f16, offs, direct)
    if wanted["a"]:
        found["a"] = _to(times(grad, b.mT) if b.ndim == 3 else times(b, grad.mT).mT, a.dtype)
    if wanted["b"]:
        by_columns = b.ndim == 3 and is_column_major(b)
        found["b"] = _to(times(grad.mT, a).mT if by_columns else times(a.mT, grad), b.dtype)
    if wanted["bias"] and of_bias is None:
        dtype = torch.promote_types(grad.dtype, bias.dtype)
        if b.ndim == 3:
            sums = times(grad.new_ones(1, grad.shape[0]), grad, None, dtype)
        else:
            sums = grad.sum(-2, keepdim=True, dtype=dtype)
        found["bias"] = sum_to(sums if bias.ndim == 3 else sums.squeeze(-2), bias)
    return found


def of_list_matmul(named: Named, grads: list[Tensor], wanted: Named) -> Named:
    a, b = named["a"], named["b"]
    as_f16 = a[0].dtype == torch.float16 != grads[0].dtype

    def times(left: Sequence[Tensor], right: Sequence[Tensor]) -> list[Tensor]:
        if as_f16:
            return [_product(True)(x, y).half() for x, y in zip(left, right, strict=True)]
        return ops.list_matmul(left, right)

    grads = [grad.to(torch.float32 if as_f16 else a[0].dtype) for grad in grads]
    pairs = {"a": (grads, [y.mH for y in b]), "b": ([x.mH for x in a], grads)}
    return {name: times(*pair) for name, pair in pairs.items() if any(wanted[name])}


def along_list_matmul(named: Named, tangents: Named) -> list[Tensor]:
    return [
        along_matmul(named | {"a": a, "b": b}, {"a": of_a, "b": of_b})
        for a, b, of_a, of_b in zip(named["a"], named["b"], tangents["a"], tangents["b"], strict=True)
    ]
