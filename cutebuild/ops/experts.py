"""An expert layer's forward and backward passes, as launches. Autograd sees none of this.

Every matrix between the products has a row for each pair of a token and an expert, sorted by expert. The
rows of other ranks' experts come last, and are never written.
"""

from __future__ import annotations

from collections.abc import Collection
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutebuild import epilogue as e
from cutebuild.ops import operands
from cutebuild.ops.dispatch import operands_of
from cutebuild.ops.expressions import Activation, Fused, describe, parse
from cutebuild.ops.product import gpu_of, product
from cutebuild.ops.request import Options, is_legal
from cutebuild.quantization.parts import is_column_major
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.recipe import Recipe
from cutebuild.runtime import quantizer, routing
from cutebuild.runtime.routing import Routing
from cutebuild.runtime.tensors import FORMAT_OF
from cutebuild.runtime.workspace import constant
from cutebuild.spec.expression import Expr, named
from cutebuild.spec.formats import FORMATS

DIFFERENTIATED = ("x", "w1", "w2", "weights", "bias1", "bias2")


class Layer(NamedTuple):
    """A call of `moe` that has been checked, with its tokens as the rows of a matrix."""

    x: Any
    w1: Any
    w2: Any
    experts: Tensor
    weights: Tensor
    bias1: Tensor | None
    bias2: Tensor | None
    hidden_scale: Tensor | None
    activation: Activation
    narrow: str | None  # the format that both products take their rows in
    out_dtype: torch.dtype
    fast_accum: bool
    batch_invariant: bool

    @property
    def is_empty(self) -> bool:
        return self.experts.numel() == 0 or self.x.shape[1] == 0

    def times(
        self, a: Any, b: Any, epilogue: Activation = None, d: str | None = None, /, **others: Any
    ) -> Any:
        given, _ = operands_of({"a": a, "b": b, **others}, epilogue)
        d = d or FORMAT_OF[self.out_dtype]
        return product(given, Options(epilogue, d, self.fast_accum, self.batch_invariant, zero_rest=False))

    def empty_rows(self, columns: int) -> Tensor:
        return self.experts.new_empty((self.experts.numel(), columns), dtype=self.out_dtype)

    @property
    def align(self) -> int:
        """What an epilogue is promised of the matrices between the products."""
        return 0 if self.w2.shape[2] % 8 else 8


def forward(layer: Layer, before: Tensor | None = None) -> tuple[Routing, Tensor]:
    """`before` is filled with the activation's input."""
    if layer.is_empty:
        zeros = layer.experts.new_zeros((len(layer.experts), layer.x.shape[1]), dtype=layer.out_dtype)
        return Routing.empty(layer.experts, layer.w1.shape[0]), zeros
    gpu = gpu_of(layer.x)
    order = routing.sort(layer.experts, layer.w1.shape[0], gpu)
    hidden = _hidden(layer, order, before)
    if layer.hidden_scale is None:
        rows = layer.times(hidden, layer.w2.mT, offs=order.offs, bias=layer.bias2)
    else:
        epilogue = _rescaled(None if layer.bias2 is None else operands.format_name("bias2", layer.bias2))
        inputs = {"hidden_scale": layer.hidden_scale, "bias2": layer.bias2}
        rows = layer.times(hidden, layer.w2.mT, epilogue, offs=order.offs, **inputs)
    return order, routing.combine(rows, order.places, layer.weights, gpu)


def _hidden(layer: Layer, order: Routing, before: Tensor | None) -> Any:
    """The second product's input. With a `hidden_scale`, it has been divided by that."""
    x, narrow, epilogue = layer.x, layer.narrow, layer.activation
    given = {"offs": order.offs, "gather_a": order.rows, "bias": layer.bias1}
    if before is not None:
        epilogue = _keeping(epilogue, FORMAT_OF[before.dtype], layer.align)
        return layer.times(x, layer.w1.mT, epilogue, **given, before=before)
    if narrow is None:
        return layer.times(x, layer.w1.mT, epilogue, **given)
    x = _quantized(x, narrow) if isinstance(x, Tensor) and x.itemsize > 1 else x
    if layer.hidden_scale is not None:
        given["hidden_scale"] = layer.hidden_scale
        if FORMATS[narrow].has_global_scale:
            given["out_global_scale"] = constant(1.0, x.device)
        return layer.times(x, layer.w1.mT, _calibrated(epilogue), narrow, **given)
    formats = operands.format_name("x", x), operands.format_name("w1", layer.w1), narrow
    if _writes_blocks(gpu_of(x).arch, *formats, epilogue):
        return layer.times(x, layer.w1.mT, epilogue, narrow, **given)
    return _quantized(layer.times(x, layer.w1.mT, epilogue, **given), narrow)


def has_global_scale(format: str) -> bool:
    return FORMATS[format].has_global_scale or FORMATS[format].is_unscaled_narrow


def _quantized(x: Tensor, format: str) -> Quantized:
    """A global scale is each row's own, so neither other tokens nor unwritten rows affect it."""
    return quantizer.run(x, Recipe(FORMATS[format], per="row" if has_global_scale(format) else None))


@lru_cache(maxsize=256)
def _writes_blocks(arch: str, a: str, b: str, d: str, activation: Activation) -> bool:
    """Whether the first product can find its result's scales: a tile must hold whole blocks."""
    request = {"arch": arch, "a": a, "b": b, "d": d, "group_by": "m", "gather_a": True}
    return not has_global_scale(d) and is_legal(**request, epilogue=_expression(activation))


def backward(
    layer: Layer, grad: Tensor, order: Routing | None, before: Tensor | None, wanted: Collection[str]
) -> dict[str, Tensor]:
    """The wanted gradients of a 16-bit layer. With no `order` or no `before`, it is computed again.

    The second product's result is not needed: a routing weight's gradient, `grad · (w2 @ hidden)`, is also
    `(grad @ w2) · hidden`, and the first product here has both of those in its epilogue.
    """
    if layer.is_empty:
        return {name: empty_gradient(name, getattr(layer, name)).zero_() for name in wanted}
    order = order or routing.sort(layer.experts, layer.w1.shape[0], gpu_of(grad))
    if before is None:
        _hidden(layer, order, before := layer.empty_rows(layer.w1.shape[1]))
    grad, (pairs,), (count, _, width) = grad.contiguous(), order.rows.shape, layer.w2.shape
    weights = grad.new_zeros(pairs + 2, dtype=torch.float32)  # places of no row index it from the end
    weights = weights.index_put_((order.places,), layer.weights.float())[:pairs]
    outputs = {
        "weighted": layer.empty_rows(width) if "w2" in wanted else None,
        "of_weights": weights.new_empty(pairs) if "weights" in wanted else None,
        "of_bias": weights.new_zeros(count, layer.w1.shape[1]) if "bias1" in wanted else None,
    }
    written = tuple(name for name, x in outputs.items() if x is not None)
    epilogue = _back_through(layer.activation, FORMAT_OF[before.dtype], written, layer.align)
    inputs = {"offs": order.offs, "gather_a": order.rows, "before": before, "weights": weights}
    of_before = layer.times(grad, layer.w2, epilogue, **inputs, **outputs)

    def by_expert(a: Any, b: Any, gathers_a: bool, like: Tensor | None, d: str | None = None) -> Tensor:
        """Each expert's `a.T @ b`, laid out as its weight is. One of the two has a row for each token."""
        if like is not None and is_column_major(like):
            return by_expert(b, a, not gathers_a, None, d).mT
        return layer.times(
            a.T, b, None, d, offs=order.offs, **{"gather_a" if gathers_a else "gather_b": order.rows}
        )

    found: dict[str, Any] = {"bias1": outputs["of_bias"]}
    if "w2" in wanted:
        found["w2"] = by_expert(grad, outputs.pop("weighted"), True, layer.w2)
    if "w1" in wanted:
        found["w1"] = by_expert(of_before, layer.x, False, layer.w1)
    if "x" in wanted:
        rows = layer.times(of_before, layer.w1, offs=order.offs)
        found["x"] = routing.combine(rows, order.places, None, gpu_of(grad))
    if "bias2" in wanted:
        found["bias2"] = by_expert(grad, weights.to(grad.dtype)[:, None], True, None, "f32").squeeze(-1)
    if (sums := outputs["of_weights"]) is not None:
        sums = sums[order.places.clamp(min=0)]
        if layer.bias2 is not None:
            of_each = layer.times(grad, layer.bias2.to(grad.dtype).T, None, "f32")
            sums += of_each.gather(1, layer.experts.long().clamp(0, count - 1))
        found["weights"] = sums.where(order.places >= 0, 0.0)
    return {name: found[name].to(getattr(layer, name).dtype) for name in wanted}


def empty_gradient(name: str, x: Tensor) -> Tensor:
    """One with the strides that `backward` gives."""
    return x.new_empty(x.mT.shape).mT if name in ("w1", "w2") and is_column_major(x) else x.new_empty(x.shape)


def _expression(activation: Activation) -> Expr:
    if isinstance(activation, Fused):
        return parse(activation.text)
    return named(activation) if activation else e.acc


@lru_cache(maxsize=256)
def _keeping(activation: Activation, dtype: str, align: int) -> Fused:
    return describe(_expression(activation).replace(e.acc, e.store(e.acc, "before", dtype, align=align)))


@lru_cache(maxsize=256)
def _calibrated(activation: Activation) -> Fused:
    return describe(_expression(activation) * (1 / e.device_scalar("hidden_scale")))


@lru_cache(maxsize=16)
def _rescaled(bias: str | None) -> Fused:
    scaled = e.acc * e.device_scalar("hidden_scale")
    return describe(scaled + e.row_vector("bias2", bias) if bias else scaled)


@lru_cache(maxsize=256)
def _back_through(activation: Activation, dtype: str, outputs: tuple[str, ...], align: int) -> Fused:
    """The epilogue of `grad @ w2`. Its result is the gradient of the activation's input."""
    before, weights = e.tensor("before", dtype, align=align), e.column_vector("weights")
    hidden = e.activate(_expression(activation), before)
    result = e.gradient(_expression(activation), before, e.acc * weights)
    others = {
        "weighted": e.store(hidden * weights, "weighted", dtype, align=align),
        "of_weights": e.sum(e.acc * hidden, "of_weights", per_row=True, overwrite=True),
    }
    result = e.sum(result, "of_bias", per_column=True) if "of_bias" in outputs else result
    return describe(e.also(result, *(x for name, x in others.items() if name in outputs)))
