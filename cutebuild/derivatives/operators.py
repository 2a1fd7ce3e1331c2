"""Defining an operator in `torch.ops.cutebuild`.

`torch.library.custom_op` has only reverse mode: it drops a tangent in silence, and `torch.func` refuses it.
So these operators have an autograd kernel of their own, which serves every mode as ATen's kernels do.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import cache
from itertools import zip_longest
from typing import Any

import torch
from torch import Tensor
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd.forward_ad import _set_fwd_grad_enabled
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.utils._pytree import tree_map

# An operator's arguments by name. A gradient is also given the result's gradient and which arguments want
# theirs, and a tangent the arguments' tangents. Those, and the gradients, are named and nested likewise.
Named = dict[str, Any]
Gradient = Callable[[Named, Any, Named], Named]
Tangent = Callable[[Named, Named], Any]

_library = torch.library.Library("cutebuild", "FRAGMENT")


def define(
    schema: str,
    kernel: Callable[..., Any],
    fake: Callable[..., Any],
    refusal: Callable[..., str | None],
    gradient: Gradient | None = None,
    tangent: Tangent | None = None,
    batched: Callable[..., Any] | None = None,
    keeps: bool = False,
) -> Any:
    """The operator. `kernel`, `fake` and `refusal` are given all of its arguments, as keywords.

    `refusal` says why a call has no derivative, and then only the last of a list of results has a history.
    `batched` is a rule for `torch.vmap`, which may return None to have each sample run on its own.
    With `keeps`, the results before the last are only for `gradient`, which finds them under "kept".
    """
    name = _library.define(schema, tags=torch.Tag.pt2_compliant_tag)
    operator = getattr(torch.ops.cutebuild, name).default

    def run(*arguments: Any) -> Any:
        reverse, forward = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
        torch._C._set_grad_enabled(False)  # as `untracked` does, at a tenth of its cost
        torch._C._set_fwd_grad_enabled(False)
        try:
            return kernel(**by_name(operator, arguments))
        finally:
            torch._C._set_grad_enabled(reverse)
            torch._C._set_fwd_grad_enabled(forward)

    def differentiate(keys: Any, *given: Any) -> Any:
        # Most calls, such as a compiled graph's, need no derivative, which would triple their host time.
        if not (is_traced() or _any_is_followed(given, torch.is_grad_enabled())):
            with torch._C._AutoDispatchBelowAutograd():
                return operator.redispatch(keys & torch._C._after_autograd_keyset, *given)
        named = by_name(operator, given)
        modes = torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled()
        call = _Call(operator, keys, named, modes, refusal(**named), gradient, tangent, keeps)
        # Under torch.func this kernel is entered once for each transform, so the function is for one level.
        with enable_single_level_autograd_function() if _are_functorch_transforms_active() else nullcontext():
            result = _Derivative.apply(call, *call.take_tensors())  # type: ignore[attr-defined]
        return list(result) if isinstance(result, tuple) else result

    def map_over(info: Any, dims: Any, *given: Any) -> Any:
        result = batched(dims, *given) if batched else None
        return (_one_by_one(operator, info.batch_size, dims, given) if result is None else result), 0

    _library.impl(name, torch._disable_dynamo(run), "CompositeExplicitAutograd")
    _library.impl(name, torch._disable_dynamo(differentiate), "Autograd", with_keyset=True)
    torch.library.register_fake(operator, lambda *given: fake(**by_name(operator, given)), lib=_library)
    torch.library.register_vmap(operator, map_over, lib=_library)
    return operator


def by_name(operator: Any, arguments: Sequence[Any]) -> Named:
    """The dispatcher passes arguments by position, and leaves out the last if they have their defaults."""
    defaults = _defaults(operator)
    return defaults | dict(zip(defaults, arguments, strict=False))


@cache
def _defaults(operator: Any) -> Named:
    return {each.name: each.default_value for each in operator._schema.arguments}


def is_eager() -> bool:
    """Every repeated call asks this. Any tracer but Dynamo has a dispatch mode while it runs a program."""
    return not (
        is_dynamo_compiling()
        or _len_torch_dispatch_stack()
        or _are_functorch_transforms_active()
        or _is_tracing()
    )


def is_traced() -> bool:
    return is_compiling() or not is_eager()


def _any_is_followed(values: Sequence[Any], in_reverse: bool) -> bool:
    """Each tensor is asked for its tangent: a graph enters a dual level without telling `forward_ad`."""
    for x in values:
        if isinstance(x, Tensor):
            if type(x) not in (Tensor, torch.nn.Parameter) or (in_reverse and x.requires_grad):
                return True
            if torch._unpack_dual(x, 0)[1] is not None:
                return True
        elif isinstance(x, (list, tuple)) and _any_is_followed(x, in_reverse):
            return True
    return False


@contextmanager
def untracked() -> Iterator[None]:
    """`torch.no_grad`, for both modes."""
    with torch.no_grad(), _set_fwd_grad_enabled(False):
        yield


def _one_by_one(operator: Any, size: int, dims: Any, given: Sequence[Any]) -> Any:
    def sample(x: Any, dim: Any, index: int) -> Any:
        if isinstance(x, list | tuple):
            return [sample(each, at, index) for each, at in zip(x, dim or [None] * len(x), strict=True)]
        return x if dim is None else x.select(dim, index)

    results = [operator(*sample(given, dims, index)) for index in range(size)]
    return tree_map(lambda *samples: torch.stack(samples), *results)


@dataclass
class _Call:
    """One call, with its tensors taken out: autograd sees only those that are not inside lists."""

    operator: Any
    keys: Any
    arguments: Named
    modes: tuple[bool, bool]  # whether reverse mode and forward mode are on
    refusal: str | None
    gradient: Gradient | None
    tangent: Tangent | None
    keeps: bool

    def take_tensors(self) -> list[Tensor]:
        tensors = [x for values in self.arguments.values() for x in _listed(values) if isinstance(x, Tensor)]
        self.arguments = _mapped(lambda x: Tensor if isinstance(x, Tensor) else x, self.arguments)
        return tensors

    def nested(self, values: Sequence[Any], with_constants: bool = False) -> Named:
        """One value for each tensor, in the arguments' places."""
        rest = iter(values)
        return _mapped(lambda x: next(rest) if x is Tensor else x if with_constants else None, self.arguments)

    def flat(self, values: Named) -> list[Any]:
        """The inverse of `nested`. Any argument may be left out."""
        pairs = (zip_longest(_listed(x), _listed(values.get(name))) for name, x in self.arguments.items())
        return [value for each in pairs for x, value in each if x is Tensor]


def _listed(x: Any) -> Sequence[Any]:
    return x if isinstance(x, (list, tuple)) else (x,)


def _mapped(function: Callable[[Any], Any], arguments: Named) -> Named:
    """`tree_map`, at a fraction of its host time."""
    return {
        name: [*map(function, x)] if isinstance(x, list) else function(x) for name, x in arguments.items()
    }


class _Derivative(torch.autograd.function._SingleLevelFunction):
    @staticmethod
    def forward(ctx: Any, call: _Call, *tensors: Tensor) -> Any:
        reverse, forward = call.modes  # which an outer transform must find as they were
        with (
            torch.set_grad_enabled(reverse),
            _set_fwd_grad_enabled(forward),
            torch._C._AutoDispatchBelowAutograd(),
        ):
            keys = call.keys & torch._C._after_autograd_keyset
            result = call.operator.redispatch(keys, *call.nested(tensors, with_constants=True).values())
        results = result if isinstance(result, list) else [result]
        ctx.call, ctx.is_list, ctx.result_forms = call, isinstance(result, list), list(map(form_of, results))
        ctx.set_materialize_grads(False)
        if call.refusal or call.keeps:
            ctx.mark_non_differentiable(*results[:-1])
        if call.refusal:
            ctx.forms = list(map(form_of, tensors))
        else:
            ctx.save_for_backward(*tensors, *(results[:-1] if call.keeps else ()))
            ctx.save_for_forward(*tensors)
        return tuple(result) if ctx.is_list else result

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        call, wanted = ctx.call, ctx.needs_input_grad[1:]
        some = next((grad for grad in grads if grad is not None), None)
        if some is None:
            return None, *[None] * len(wanted)
        if call.refusal:
            return None, *refused_gradients(call.refusal, some, ctx.forms, wanted)
        arguments = call.nested(saved := ctx.saved_tensors, with_constants=True)
        grad: Any = some
        if call.keeps:
            arguments["kept"] = saved[len(wanted) :]
        elif ctx.is_list:
            pairs = zip(grads, ctx.result_forms, strict=True)
            grad = [some.new_zeros(form[0]) if x is None else x for x, form in pairs]
        with torch._C._DisableAutocast():  # the forward pass has settled the types
            found = call.gradient(arguments, grad, call.nested(wanted))
        return None, *call.flat(found)

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> Any:
        call = ctx.call
        if call.refusal:
            last = refused_tangent(call.refusal, tangents, ctx.result_forms[-1])
            return (*[None] * (len(ctx.result_forms) - 1), last) if ctx.is_list else last
        # Autograd turns forward mode off here, which would hide this formula from an outer `torch.func.jvp`.
        with _set_fwd_grad_enabled(True), torch._C._DisableAutocast():
            primals = [torch._unpack_dual(x, 0).primal for x in ctx.saved_tensors]
            found = call.tangent(call.nested(primals, with_constants=True), call.nested(tangents))
        return tuple(found) if ctx.is_list else found


Form = tuple[Sequence[int], torch.dtype, torch.device]


def form_of(x: Tensor) -> Form:
    return x.shape, x.dtype, x.device


def refused_gradients(
    why: str, grad: Tensor, forms: Sequence[Form], wanted: Sequence[bool]
) -> list[Tensor | None]:
    return [
        _zeros_or_raise(grad, why, *form) if wants else None
        for form, wants in zip(forms, wanted, strict=True)
    ]


def refused_tangent(why: str, tangents: Sequence[Tensor | None], form: Form) -> Tensor | None:
    shape, dtype, device = form
    given = [x for x in tangents if x is not None and x.is_floating_point()]
    zeros = [_zeros_or_raise(x, why, shape, torch.float32, device) for x in given]
    return sum(zeros[1:], zeros[0]).to(dtype) if zeros and dtype.is_floating_point else None


def _raise_unless_zero(
    x: Tensor, why: str, shape: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Being an operator, it raises when a compiled backward pass runs, and not when that is traced.

    Such a pass gives zeros to every result that the loss does not use. Any derivative leaves them zeros.
    The zeros have their full shape: the gradient of a broadcast one would be a sum, which can cancel.
    """
    if (x.float() if x.itemsize == 1 else x).any():
        raise RuntimeError(why)
    return torch.zeros(shape, dtype=dtype, device=device)


_zeros_or_raise = define(
    "no_derivative(Tensor x, str why, SymInt[] shape, ScalarType dtype, Device device) -> Tensor",
    _raise_unless_zero,
    fake=lambda x, why, shape, dtype, device: x.new_empty(shape, dtype=dtype, device=device),
    refusal=lambda why, **_: why,
)
