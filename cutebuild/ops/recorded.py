"""An eager product that records its gradient, without torch's dispatcher, which would take most of the time.

It has the operator's formula and saves the same tensors, so a checkpoint may be recomputed by either.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from cutebuild.ops.autograd import DIFFERENTIABLE, of_matmul
from cutebuild.runtime.launch import PLAIN


def applies(a: Any, b: Any, bias: Any) -> bool:
    """Whether plain tensors need a gradient, and nothing else of autograd."""
    return (
        type(a) in PLAIN
        and type(b) in PLAIN
        and (bias is None or type(bias) in PLAIN)
        and (a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad))
        and a.dtype is b.dtype in DIFFERENTIABLE
        and torch.is_grad_enabled()
        and forward_ad._current_level < 0
    )


class Matmul(torch.autograd.Function):
    """Its first argument is the public `matmul`, which takes each product on whatever way it then needs."""

    @staticmethod
    def forward(
        ctx: Any, matmul: Callable[..., Tensor], a: Tensor, b: Tensor, bias: Tensor | None, activation: Any
    ) -> Tensor:
        result = matmul(a, b, bias=bias, activation=activation)
        ctx.matmul, ctx.activation = matmul, activation and activation.lower()
        ctx.save_for_backward(a, b, bias)
        return result.detach() if result._is_view() else result  # or it could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        def times(a: Tensor, b: Tensor, bias: Tensor | None = None, dtype: Any = None) -> Tensor:
            return ctx.matmul(a, b, bias=bias, out_dtype=dtype)

        (grad,), arguments = grads, [*ctx.saved_tensors, ctx.activation, False]
        has_memory = not (is_legacy_batchedtensor(grad) or grad._is_zerotensor())
        with torch._C._DisableAutocast():  # the forward pass has settled the types
            found = of_matmul(arguments, grad, ctx.needs_input_grad[1:], times=times if has_memory else None)
        return None, *found, None
