"""Which of a model's linear layers would really run on our kernels, and swapping those."""

from __future__ import annotations

import dis
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, MethodType
from typing import TypeVar

from torch import nn
from torch.nn.utils import parametrize

from cutebuild.nn.linear import Linear, log, why_not_a_parameter

Model = TypeVar("Model", bound=nn.Module)


def swap_linear_layers(model: Model, only: Callable[[str, nn.Linear], bool] | None = None) -> Model:
    """Make the model's `nn.Linear` layers, or `only(name, layer)` ones, `cutebuild.Linear`, and return it.

    Each stays the same object, so its hooks, tied weights and optimiser state hold. A layer that would not
    run on our kernels is left alone, and logged with the reason.
    """
    left: dict[str, list[str]] = defaultdict(list)
    modules = dict(model.named_modules())
    for name, layer in modules.items():
        if (
            isinstance(layer, nn.Linear)
            and not isinstance(layer, Linear)
            and (only is None or only(name, layer))
        ):
            path, _, attribute = name.rpartition(".")
            if reason := _why_not(layer) or (name and _why_not_called(modules[path], attribute)):
                left[reason].append(name or "the model")
            else:
                _swap(layer)
    for reason, names in left.items():
        log.warning("swap_linear_layers left alone %s: %s", ", ".join(names), reason)
    return model


def _swap(layer: nn.Linear) -> None:
    if name := _bound_forward(layer):
        setattr(layer, name, MethodType(Linear.forward, layer))
    if parametrize.is_parametrized(layer):  # its class holds the properties, and its copies share that class
        layer.__class__ = type(type(layer).__name__, (Linear,), dict(vars(type(layer))))
    else:
        layer.__class__ = Linear


def _bound_forward(layer: nn.Linear) -> str | None:
    """Where the layer itself holds its class's `forward`: accelerate's hook calls it as `_old_forward`."""
    name = "_old_forward" if "_hf_hook" in vars(layer) else "forward"
    return name if vars(layer).get(name) == MethodType(nn.Linear.forward, layer) else None


def _why_not(layer: nn.Linear) -> str | None:
    kind = parametrize.type_before_parametrizations(layer)
    if kind is not nn.Linear:
        return f"{kind.__name__} is a subclass, which may have its own arithmetic"
    if "forward" in vars(layer) and not _bound_forward(layer):
        return "its forward was replaced"
    for name in ("weight", "bias"):
        # Computing a parametrized tensor may change the layer's state, as in spectral_norm.
        stored = getattr(layer, "parametrizations", {})
        for x in stored[name].parameters(recurse=False) if name in stored else [getattr(layer, name, None)]:
            if reason := why_not_a_parameter(x):
                return f"its {name} {reason}"
    return None


def _why_not_called(owner: nn.Module, name: str) -> str | None:
    kind = type(owner).__name__
    if isinstance(owner, nn.TransformerEncoderLayer) and name in ("linear1", "linear2"):
        attention = owner.self_attn
        if (
            type(owner).forward is nn.TransformerEncoderLayer.forward
            and owner.activation_relu_or_gelu
            and attention.batch_first
            and attention.in_proj_bias is not None
            and attention.num_heads % 2 == 0
        ):
            return f"in inference, {kind} multiplies by its weight in a fused kernel of torch's"
    only_read = _only_read(type(owner))  # type: ignore[arg-type]
    return f"{kind} reads its weight, and never calls it" if name in only_read else None


@cache
def _only_read(kind: type) -> set[str]:
    """The attributes that a module's `forward` uses only as `.name.weight` or `.name.bias`."""
    read: set[str] = set()
    used: set[str] = set()
    for code in _reached(kind, "forward", set()):
        steps = (step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG")
        for step, following in itertools.pairwise(steps):
            if step.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST") and isinstance(step.argval, str):
                is_read = following.opname == "LOAD_ATTR" and following.argval in ("weight", "bias")
                (read if is_read else used).add(step.argval)
    return read - used


def _reached(kind: type, name: str, seen: set[str]) -> Iterator[CodeType]:
    """The code of a method, as each base has it, and of the methods that it names."""
    seen.add(name)
    methods = [vars(base).get(name) for base in kind.__mro__ if base is not nn.Module]
    functions = [inspect.unwrap(each) for each in methods if inspect.isfunction(each)]
    codes = [each.__code__ for each in functions if inspect.isfunction(each)]
    for code in codes:
        codes += [inner for inner in code.co_consts if isinstance(inner, CodeType)]
        yield code
        for other in code.co_names:
            if other not in seen:
                yield from _reached(kind, other, seen)
