"""An eager product, without torch's dispatcher, which would take most of its host time.

A gradient that it records has the operator's formula and saves the same tensors, so a checkpoint may be
recomputed by either.
"""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from cutebuild.derivatives.operators import is_traced
from cutebuild.ops import autocast, autograd
from cutebuild.ops.dispatch import Flags, run
from cutebuild.ops.kernel_cache import routes
from cutebuild.quantization.parts import is_column_major
from cutebuild.runtime.launch import PLAIN, repeat

WIDE = (None, *autograd.DIFFERENTIABLE, "bf16", "f16", "f32")  # as an `out_dtype`


def product(
    flags: Flags, a: Any, b: Any, offs: Any, bias: Any, scale_a: Any = None, scale_b: Any = None
) -> Any:
    if _is_any_autocast_enabled():
        a, b, bias = autocast.cast(a, b, bias)
    if (result := repeat(routes, flags, operands := (a, b, offs, bias, scale_a, scale_b))) is not None:
        return result
    if scale_a is None is scale_b and flags[1] in WIDE and needs_recording(a, b, bias):
        return record(flags, a, b, offs, bias)
    given = {"a": a, "b": b, "offs": offs, "bias": bias, "scale_a": scale_a, "scale_b": scale_b}
    return run(given, flags, caller=(flags, operands))


def needs_recording(a: Any, b: Any, bias: Any) -> bool:
    """Whether plain tensors need a gradient, and nothing else of autograd."""
    return (
        type(a) in PLAIN
        and type(b) in PLAIN
        and (bias is None or type(bias) in PLAIN)
        and (a.requires_grad or b.requires_grad or (bias is not None and bias.requires_grad))
        and a.dtype is b.dtype in autograd.DIFFERENTIABLE
        and torch.is_grad_enabled()
        and forward_ad._current_level < 0
    )


class Product(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flags: Flags, a: Tensor, b: Tensor, offs: Tensor | None, bias: Any) -> Tensor:
        result = product(flags, a, b, offs, bias)
        ctx.activation = flags[0] and flags[0].lower()
        ctx.save_for_backward(a, b, offs, bias)
        return result.detach() if result._is_view() else result  # or it could not be changed in place

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> Any:
        if _is_any_autocast_enabled():
            with torch._C._DisableAutocast():  # the forward pass has settled the types
                return _gradients(ctx, *grads)
        return _gradients(ctx, *grads)


# `Function.apply` only adds what `torch.func` needs, and no transform is active in an eager call.
record = super(torch.autograd.Function, Product).apply  # type: ignore[attr-defined]


def _gradients(ctx: Any, grad: Tensor) -> Any:
    a, b, offs, bias = ctx.saved_tensors
    _, of_a, of_b, _, of_bias = ctx.needs_input_grad
    needs_dispatcher = is_traced() or is_legacy_batchedtensor(grad) or grad._is_zerotensor()
    is_usual = a.ndim == 2 and (b.ndim == 2 if offs is None else b.ndim == 3 and not of_bias)
    if is_usual and grad.dtype is a.dtype is not torch.complex64 and not (needs_dispatcher or ctx.activation):
        # The formulas below, cut short: Python is several times slower on a thread that has just woken.
        return (
            None,
            _times(offs, grad, b.mT) if of_a else None,
            (_times(offs, grad.mT, a).mT if is_column_major(b) else _times(offs, a.mT, grad))
            if of_b
            else None,
            None,
            autograd.sum_to(grad, bias) if of_bias else None,
        )
    named = {"a": a, "b": b, "offs": offs, "bias": bias, "activation": ctx.activation}
    formula = autograd.of_matmul if offs is None else autograd.of_grouped_matmul
    wanted = {"a": of_a, "b": of_b, "bias": of_bias}
    found = formula(named, grad, wanted, None if needs_dispatcher else partial(_times, offs))
    return None, found.get("a"), found.get("b"), None, found.get("bias")


def _times(
    offs: Tensor | None, a: Tensor, b: Tensor, bias: Tensor | None = None, dtype: Any = None
) -> Tensor:
    return product((None, dtype, False, False, offs is None or b.ndim == 3), a, b, offs, bias)
