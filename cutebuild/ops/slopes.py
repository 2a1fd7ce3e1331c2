"""A named activation's derivative: in the epilogue of the product that computes its input again, or in torch.

The second form is for whatever differentiates or transforms the backward pass itself.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch
from torch import Tensor
from torch._C._functorch import is_legacy_batchedtensor
from torch.autograd import forward_ad

from cutebuild import epilogue as e
from cutebuild.derivatives.operators import Named
from cutebuild.ops.expressions import Fused, describe
from cutebuild.spec.expression import GATED_ACTIVATIONS

aten = torch.ops.aten

_ORDINARY = ("Tensor", "Parameter", "FakeTensor", "FunctionalTensor")


def can_fuse(named: Named, grad: Tensor) -> bool:
    """Whether this is a first derivative of rows against one matrix, or against one for each group."""
    a, b, bias = named["a"], named["b"], named["bias"]
    if (
        torch.is_grad_enabled()
        or forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
    ):
        return False
    if is_legacy_batchedtensor(grad) or grad._is_zerotensor() or 0 in (grad.numel(), a.numel()):
        return False
    is_grouped = named.get("offs") is not None
    return (
        all(type(x).__name__ in _ORDINARY for x in (a, b, bias, grad) if x is not None)
        and a.ndim >= 2
        and b.ndim == 2 + is_grouped
        and (bias is None or bias.shape[-1:] == b.shape[-1:])
        and (bias is None or bias.ndim <= 1 + is_grouped)
    )


def fused(named: Named, grad: Tensor, dtype: torch.dtype, sums: bool) -> tuple[Tensor, Tensor | None]:
    """The gradient of the activation's input, and with `sums` its f32 sums over the rows of each group."""
    from cutebuild.ops.dispatch import run  # which imports the operators whose gradients these are

    a, b = named["a"], named["b"]
    given = {"a": a.flatten(0, -2), "b": b, "bias": named["bias"], "offs": named.get("offs")}
    given["grad"] = grad.flatten(0, -2)
    if sums:
        given["sums"] = grad.new_zeros((*b.shape[:-2], b.shape[-1]), dtype=torch.float32)
    epilogue = _epilogue(named["activation"], grad.dtype, 0 if grad.shape[-1] % 8 else 8, sums)
    result = run(given, (epilogue, dtype, False, False, True))
    return result.unflatten(0, a.shape[:-1]), given.get("sums")


@lru_cache(maxsize=256)
def _epilogue(activation: str, dtype: torch.dtype, align: int, sums: bool) -> Fused:
    result = e.gradient(activation, e.acc, e.tensor("grad", dtype, align=align))
    return describe(e.sum(result, "sums", per_column=True) if sums else result)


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


def back_through(activation: str, grad: Tensor, x: Tensor) -> Tensor:
    if activation not in GATED_ACTIVATIONS:
        return _SLOPES[activation](grad, x)
    name, interleaved = GATED_ACTIVATIONS[activation]
    gate, up = _halves(x, interleaved)
    grads = [_SLOPES[name](grad * up, gate), grad * getattr(aten, name)(gate)]
    return torch.stack(grads, -1).reshape(x.shape) if interleaved else torch.cat(grads, -1)


def forward_through(activation: str, tangent: Tensor, x: Tensor) -> Tensor:
    if activation not in GATED_ACTIVATIONS:
        return _SLOPES[activation](tangent, x)
    name, interleaved = GATED_ACTIVATIONS[activation]
    (gate, up), (of_gate, of_up) = _halves(x, interleaved), _halves(tangent, interleaved)
    return _SLOPES[name](of_gate * up, gate) + of_up * getattr(aten, name)(gate)
