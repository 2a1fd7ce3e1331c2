"""Where a value with no derivative came from, so that asking for one raises.

Packed bytes can have no `grad_fn`, so a quantised tensor carries origins beside them. An origin is a scalar
whose history is that of a tensor that was quantised. For a leaf it is a weak reference, so that a weight
can be freed, or frozen, after it was quantised.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils._python_dispatch import _disable_current_modes

from cutebuild.derivatives import operators
from cutebuild.derivatives.operators import is_traced


class _Leaf:
    """Torch 2.11 cannot trace `isinstance` of a bare weak reference."""

    def __init__(self, tensor: Tensor) -> None:
        self.reference = weakref.ref(tensor)


Origin = Tensor | _Leaf

ROUNDING = (
    "a quantised or compressed tensor has no gradient or tangent, and this one was made from a tensor that "
    "needs one: detach that tensor or make it under torch.no_grad(), or give the step a derivative of your "
    "own, such as a straight-through one, in a torch.autograd.Function"
)


def constant_in_a_trace(function: Any) -> Any:
    """`torch.compiler.assume_constant_result`, without importing the tracer: a trace runs it for real."""
    function._dynamo_marked_constant = True
    return function


def is_dual(x: Tensor) -> bool:
    is_on = forward_ad._current_level >= 0 and (is_compiling() or forward_ad._is_fwd_grad_enabled())
    return is_on and forward_ad.unpack_dual(x).tangent is not None


def is_tracked(x: Tensor) -> bool:
    """Outside a trace, whether either mode follows `x`."""
    return (x.requires_grad and torch.is_grad_enabled()) or is_dual(x)


def of(*values: Any) -> tuple[Origin, ...]:
    """The origins of what is made from these. A trace cannot tell which tensors will be followed."""
    tensors = [x for x in values if isinstance(x, Tensor) and x.is_floating_point()]
    if is_traced():
        return tuple(tensors)
    return tuple(_origin(x) for x in tensors if is_tracked(x))


def _origin(x: Tensor) -> Origin:
    if x.is_leaf and not is_dual(x):
        return _Leaf(x)
    return refuse(torch.empty((), device=x.device), [x], ROUNDING)


def alive(origins: Iterable[Origin]) -> list[Tensor]:
    found = [x if isinstance(x, Tensor) else x.reference() for x in origins]
    return [x for x in found if x is not None]


def refuse(result: Tensor, sources: Sequence[Tensor], why: str) -> Tensor:
    """`result`, with a history that raises `why` on the way to any of `sources`."""
    if not sources or not result.is_floating_point():
        return result
    if is_traced():
        return _refused_copy(result, sources, why)
    tracked = [x for x in sources if is_tracked(x)]
    return _Refused.apply(why, result, *(x for x in tracked if x is not result)) if tracked else result


def refused_alias(x: Tensor, sources: Sequence[Tensor]) -> Tensor:
    """As `refuse` for rounding, but `x` itself is left as it is."""
    if is_traced() and not _are_constants_of_a_trace([x, *sources]):
        return refuse(x, sources, ROUNDING)
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        tracked = [each for each in (x, *sources) if is_tracked(each)]
        return _Refused.apply(ROUNDING, x.data, *tracked) if tracked else x


def _are_constants_of_a_trace(tensors: Sequence[Tensor]) -> bool:
    """An export copies a module's attributes in fake mode and puts the copies back, so none may be fake."""
    if is_dynamo_compiling() or _are_functorch_transforms_active():
        return False
    is_faking = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None
    return is_faking and all(type(x) in (Tensor, torch.nn.Parameter) for x in tensors)


class _Refused(torch.autograd.Function):
    """A history that raises. It is given in place, so it also serves a tensor that the caller passed."""

    @staticmethod
    def forward(ctx: Any, why: str, result: Tensor, *sources: Tensor) -> Tensor:
        ctx.why, ctx.forms = why, [operators.form_of(x) for x in (result, *sources)]
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        return None, *operators.refused_gradients(ctx.why, grad, ctx.forms, ctx.needs_input_grad[1:])

    @staticmethod
    def jvp(ctx: Any, _: None, own: Tensor, *tangents: Tensor) -> Any:
        operators.refused_tangent(ctx.why, (own, *tangents), ctx.forms[0])
        return own.zero_()


def _copy(result: Tensor, sources: Sequence[Tensor], why: str) -> Tensor:
    return result.clone()


_SCHEMA = "without_derivative(Tensor result, Tensor[] sources, str why) -> Tensor"
_refused_copy = operators.define(_SCHEMA, _copy, fake=_copy, refusal=lambda why, **_: why)
