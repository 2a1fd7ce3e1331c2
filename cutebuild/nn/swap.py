"""Which of a model's linear layers would really run on our kernels, and swapping those."""

from __future__ import annotations

import dis
import importlib
import inspect
import itertools
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache
from types import CodeType, MethodType
from typing import Any, TypeVar

from torch import nn
from torch.nn.utils import parametrize

from cutebuild.nn import coverage, layers, quantize
from cutebuild.nn.linear import Linear, log, why_not_a_parameter
from cutebuild.nn.quantize import Formats
from cutebuild.nn.quantized import QuantizedModule
from cutebuild.quantization import from_torchao
from cutebuild.quantization.frozen import Frozen
from cutebuild.runtime.launch import PLAIN

Model = TypeVar("Model", bound=nn.Module)
Only = Callable[[str, Any], bool] | None


def swap_linear_layers(
    model: Model, only: Only = None, *, weights: Any = None, activations: Any = None, arch: Any = None
) -> Model:
    """Put the model's layers, or those for which `only(name, layer)` is true, on our kernels, and return it.

    They are `nn.Linear`, and transformers' `Conv1D` and expert modules. Each stays the same object, so its
    hooks hold. With `weights`, a format, they are quantised in place, one at a time. With `activations` too,
    each call quantises its input. `arch` is the chip that will run them, by default the local GPU. A layer
    that would not run on our kernels is left alone, and logged with the reason.
    """
    chosen = [*candidates(model, only)]
    # Asking for the local GPU starts CUDA, which a process that will fork must not do.
    has_torchaos = any(map(from_torchao.is_torchaos, model.parameters()))
    formats = Formats.of(weights, activations, arch, needs_a_chip=weights is not None or has_torchaos)
    formats.check()
    left: dict[str, list[str]] = defaultdict(list)
    wide = quantize.left_in_16_bits(model, only is not None) if formats.weights else {}
    for name, layer, reason in chosen:
        if reason or (reason := _take_torchaos(layer, formats.arch)):
            left[reason].append(name or "the model")
        elif isinstance(layer, QuantizedModule):
            continue
        elif formats.weights and not wide.setdefault(layer, why_not_quantized(layer)):
            matrices = layers.matrices(layer)
            frozen = [Frozen(quantize.quantized(x, formats.weights), formats.activations) for x in matrices]
            quantize.install(layer, frozen, formats.arch, matrices[0].dtype)
            del matrices, frozen
        else:
            _swap(layer)
    for reason, names in left.items():
        log.warning("swap_linear_layers left alone %s: %s", ", ".join(names), reason)
    coverage.report(model, wide, formats.arch)
    return model


def candidates(model: nn.Module, only: Only) -> Iterator[tuple[str, Any, str | None]]:
    """Each chosen layer that is not quantised yet, with its name and any reason to leave it alone."""
    modules = dict(model.named_modules())
    for name, layer in modules.items():
        if layers.is_layer(layer) and not isinstance(layer, QuantizedModule):
            if only is None or only(name, layer):
                path, _, attribute = name.rpartition(".")
                yield (
                    name,
                    layer,
                    _why_not(layer) or (name and _why_not_called(modules[path], attribute)) or None,
                )


def _classes(layer: nn.Module) -> tuple[Any, Any]:
    """The one that it must have, and ours."""
    if layers.is_experts(layer):
        return type(layer), type(layer)
    ours = importlib.import_module("cutebuild.nn.conv1d").Conv1D if layers.is_conv1d(layer) else Linear
    return ours.__base__, ours


def _swap(layer: nn.Module) -> None:
    theirs, ours = _classes(layer)
    if layers.is_experts(layer):
        layers.experts().swap(layer)
    elif not isinstance(layer, ours):
        if name := _bound_forward(layer, theirs):
            setattr(layer, name, MethodType(ours.forward, layer))
        if parametrize.is_parametrized(layer):  # its class holds the properties, and its copies share that
            ours = type(type(layer).__name__, (ours,), dict(vars(type(layer))))
        layer.__class__ = ours


def _take_torchaos(layer: nn.Module, arch: str) -> str | None:
    """A layer that torchao has quantised keeps its values. It gives the reason if that cannot be."""
    if parametrize.is_parametrized(layer):
        return None
    held = [getattr(layer, name) for name in layers.weight_names(layer)]
    if not any(map(from_torchao.is_torchaos, held)):
        return None
    try:
        frozen = [*map(from_torchao.frozen, held)]
        if layers.is_transposed(layer) or any(x.weight.block_axis != -1 for x in frozen):
            raise ValueError("its blocks do not run along the input")
        if layers.is_experts(layer) and frozen[1].input_factors is not None:
            raise ValueError("its second product has an act_pre_scale")
        quantize.activations_for(layer, frozen, arch)
    except (TypeError, ValueError) as error:
        return f"its weight is a {type(held[0]).__name__}: {error}"
    quantize.install(layer, frozen, arch, held[0].dtype)
    return None


def _bound_forward(layer: nn.Module, kind: Any) -> str | None:
    """Where the layer itself holds its class's `forward`: accelerate's hook calls it as `_old_forward`."""
    name = "_old_forward" if "_hf_hook" in vars(layer) else "forward"
    return name if vars(layer).get(name) == MethodType(kind.forward, layer) else None


def _why_not(layer: nn.Module) -> str | None:
    kind = parametrize.type_before_parametrizations(layer)
    if layers.is_experts(layer):
        if reason := layers.experts().why_not(layer):
            return reason
    elif kind not in _classes(layer):
        return f"{kind.__name__} is a subclass, which may have its own arithmetic"
    if "forward" in vars(layer) and not _bound_forward(layer, kind):
        return "its forward was replaced"
    # Computing a parametrized tensor may change the layer's state, as in spectral_norm.
    stored = getattr(layer, "parametrizations", {})
    for name in (*layers.weight_names(layer), "bias"):
        for x in stored[name].parameters(recurse=False) if name in stored else [getattr(layer, name, None)]:
            if layers.is_experts(layer) and type(x).__name__ == "DTensor":
                return f"its {name} is a DTensor"
            is_taken = from_torchao.is_torchaos(x) and name != "bias" and not stored
            if not is_taken and (reason := why_not_a_parameter(x)):
                return f"its {name} {reason}"
    return None


def why_not_quantized(layer: Any) -> str:
    """Why a layer that we can run keeps its weights as they are, or nothing."""
    for name in layers.weight_names(layer):
        if name not in layer._parameters:
            return f"its {name} is computed"
        if type(x := layer._parameters[name]) not in PLAIN:
            return f"its {name} is a {type(x).__name__}"
        if x.is_meta and "_hf_hook" in vars(layer):
            return f"its {name} is offloaded"
        if not x.numel():
            return f"its {name} is empty"
    return ""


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
