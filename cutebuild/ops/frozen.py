"""Layers whose quantised weights are constants, and the operators that pass a gradient through them.

A backward pass dequantises the layer's weights. It takes the rounding of an input to be the identity.
"""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from cutebuild.derivatives import origins
from cutebuild.derivatives.operators import Named, define
from cutebuild.ops import autocast, functional, library
from cutebuild.ops import moe as experts
from cutebuild.ops.experts import Layer, has_global_scale
from cutebuild.ops.expressions import describe, from_text, is_expression, parse
from cutebuild.ops.narrow import as_arguments, from_arguments, schema_of
from cutebuild.quantization.frozen import Frozen
from cutebuild.quantization.quantized import Quantized
from cutebuild.spec.expression import Expr

_HALVES = (torch.bfloat16, torch.float16)


_dequantize = define(
    f"dequantize({schema_of('w')}, ScalarType dtype) -> Tensor",
    lambda dtype, **named: from_arguments("w", named).dequantize(dtype).contiguous(),
    lambda dtype, **named: named["w"][0].new_empty(from_arguments("w", named).shape, dtype=dtype),
    lambda **_: origins.ROUNDING,
)


def _dequantized(weight: Quantized, dtype: torch.dtype) -> Tensor:
    return _dequantize(**as_arguments("w", weight), dtype=dtype)


def as_matrix(w: Frozen, dtype: torch.dtype) -> Tensor:
    """The weight of an ordinary layer that computes the same."""
    matrix = _dequantized(w.weight, dtype)
    if w.input_order is not None:
        matrix = matrix.index_select(-1, w.input_order.argsort())
    return matrix if w.input_factors is None else (matrix * w.input_factors).to(dtype)


def _input(x: Tensor, w: Frozen) -> tuple[Tensor, torch.dtype]:
    """As the weight takes it, in 16 bits; and the result's type."""
    if not isinstance(x, Tensor) or x.dtype not in (*_HALVES, torch.float32):
        raise TypeError(f"a quantised layer takes bf16, f16 or f32, not {getattr(x, 'dtype', type(x))}")
    if x.ndim == 0 or x.shape[-1] != w.weight.shape[-1]:
        raise ValueError(
            f"the input has shape {tuple(x.shape)}, and the layer takes [..., {w.weight.shape[-1]}]"
        )
    if torch._C._is_any_autocast_enabled():
        x = autocast.cast(x, None, None)[0]
    dtype = x.dtype
    if w.input_factors is not None:
        x = x * w.input_factors
    if w.input_order is not None:
        x = x.index_select(-1, w.input_order)
    half = dtype if dtype in _HALVES else torch.bfloat16
    return x if x.dtype == half else x.to(half), dtype


def _needs_a_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any([x is not None and x.requires_grad for x in tensors])


def _quantized(x: Tensor, format: str, scale: Tensor | None) -> Quantized:
    """With no calibrated scale each token has its own, so none affects another."""
    if scale is not None:
        return functional.quantize(x, format, global_scale=scale)
    return functional.quantize(x, format, per="row" if has_global_scale(format) else "tensor")


def linear(x: Tensor, w: Frozen, bias: Tensor | None) -> Tensor:
    x, dtype = _input(x, w)
    if _needs_a_gradient(x, bias):
        y = _linear(x, bias, **as_arguments("w", w.weight), activations=w.activations, scale=w.input_scale)
    else:
        y = _product(x, bias, w.weight, w.activations, w.input_scale)
    return y if y.dtype == dtype else y.to(dtype)


def _product(x: Tensor, bias: Any, weight: Quantized, activations: str | None, scale: Any) -> Tensor:
    if activations is None:
        return functional.linear(x, weight, bias)
    rows = _quantized(x.reshape(math.prod(x.shape[:-1]), x.shape[-1]), activations, scale)
    return functional.linear(rows, weight, bias, out_dtype=x.dtype).view(*x.shape[:-1], weight.shape[0])


def _of_linear(named: Named, grad: Tensor, wanted: Named) -> Named:
    found = {}
    if wanted["x"]:
        found["x"] = library.matmul(grad, _dequantized(from_arguments("w", named), grad.dtype))
    if wanted["bias"]:
        found["bias"] = grad.float().sum_to_size(named["bias"].shape).to(named["bias"].dtype)
    return found


def _along_linear(named: Named, tangents: Named) -> Tensor:
    x = torch.zeros_like(named["x"]) if tangents["x"] is None else tangents["x"]
    return library.matmul(x, _dequantized(from_arguments("w", named), x.dtype).mT, tangents["bias"])


_linear = define(
    f"frozen_linear(Tensor x, Tensor? bias, {schema_of('w')}, str? activations, Tensor? scale) -> Tensor",
    lambda x, bias, activations, scale, **w: _product(x, bias, from_arguments("w", w), activations, scale),
    lambda x, **named: x.new_empty((*x.shape[:-1], from_arguments("w", named).shape[0])),
    lambda **_: None,
    _of_linear,
    _along_linear,
)
library.count_flops(_linear, lambda x, **named: 2 * x.numel() * from_arguments("w", named).shape[0])


def moe(
    x: Tensor, w1: Frozen, w2: Frozen, ids: Tensor, weights: Tensor, activation: Expr | str, *biases: Any
) -> Tensor:
    """x is [T, H]. Both products take the first weight's `activations`."""
    x, dtype = _input(x, w1)
    given = {"x": x, "experts": ids, "weights": weights, "bias1": biases[0], "bias2": biases[1]}
    given |= {"activations": w1.activations, "scale": w1.input_scale, "hidden_scale": w2.input_scale}
    if _needs_a_gradient(x, weights, *biases):
        text = describe(activation).text if isinstance(activation, Expr) else activation
        y = _moe(**given, **as_arguments("w1", w1.weight), **as_arguments("w2", w2.weight), activation=text)
    else:
        y = _layer(**given, w1=w1.weight, w2=w2.weight, activation=activation)
    return y if y.dtype == dtype else y.to(dtype)


def _layer(x: Tensor, activations: str | None, scale: Tensor | None, **given: Any) -> Tensor:
    rows = x if activations is None else _quantized(x, activations, scale)
    return experts.moe(rows, **given, out_dtype=x.dtype)


def _run_moe(activation: str, **named: Any) -> Tensor:
    given = {name: x for name, x in named.items() if not name.startswith(("w1", "w2"))}
    given |= {name: from_arguments(name, named) for name in ("w1", "w2")}
    return _layer(**given, activation=parse(activation) if is_expression(activation) else activation)


def _of_moe(named: Named, grad: Tensor, wanted: Named) -> Named:
    x, text, names = named["x"], named["activation"], ("x", "weights", "bias1", "bias2")
    matrices = [_dequantized(from_arguments(name, named), x.dtype) for name in ("w1", "w2")]
    others = [named[name] for name in ("experts", "weights", "bias1", "bias2")]
    activation = from_text(text) if is_expression(text) else text
    layer = Layer(x, *matrices, *others, None, activation, None, x.dtype, False, False)  # type: ignore
    return experts.gradients(layer, grad, [name for name in names if wanted[name]])


def _fake_moe(x: Tensor, **_: Any) -> Tensor:
    return x.new_empty(x.shape)


_moe = define(
    f"frozen_moe(Tensor x, {schema_of('w1')}, {schema_of('w2')}, Tensor experts, Tensor weights, "
    "Tensor? bias1, Tensor? bias2, str activation, str? activations, Tensor? scale, Tensor? hidden_scale) "
    "-> Tensor",
    _run_moe,
    _fake_moe,
    lambda **_: None,
    _of_moe,
    lambda named, tangents: experts.no_tangents([named["x"]], tangents)[0],
)
library.count_flops(
    _moe,
    lambda **named: sum(
        2 * named["experts"].numel() * from_arguments(x, named).shape[1:].numel() for x in ("w1", "w2")
    ),
)
