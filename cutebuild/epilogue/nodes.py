"""The inputs, functions and outputs that an epilogue is made of."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cutebuild.schedules.type_names import format_name
from cutebuild.spec.expression import ACC, Expr, as_expression, call, sides
from cutebuild.spec.fingerprint import name_of

Value = Expr | float

acc = ACC
"""The product, after the request's own `alpha`, global scales, `beta * c` and `bias`."""


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(
            f"an epilogue names its inputs and takes them at the call: give a name, not {name!r:.60}"
        )
    return name


def _load(name: str, dtype: object, axes: str) -> Expr:
    return Expr("load", name=_name(name), dtype=format_name(dtype), axes=axes)


def scalar(name: str) -> Expr:
    """A Python number."""
    return Expr("scalar", name=_name(name))


def device_scalar(name: str, dtype: object = "f32") -> Expr:
    """A tensor with one value, or one for each batch or group."""
    return _load(name, dtype, "")


def row_vector(name: str, dtype: object = "f32") -> Expr:
    """A tensor [N], added or applied to every row: one value for each output channel."""
    return _load(name, dtype, "n")


def column_vector(name: str, dtype: object = "f32") -> Expr:
    """A tensor [M]: one value for each token."""
    return _load(name, dtype, "m")


def tensor(name: str, dtype: object = "f32") -> Expr:
    """A tensor [M, N] in the request's `layout_c`."""
    return _load(name, dtype, "mn")


def relu(x: Value) -> Expr:
    return call("relu", x)


def relu2(x: Value) -> Expr:
    """ReLU, squared."""
    return call("relu2", x)


def gelu(x: Value) -> Expr:
    """The exact form, with erf."""
    return call("gelu", x)


def gelu_tanh(x: Value) -> Expr:
    return call("gelu_tanh", x)


def silu(x: Value) -> Expr:
    return call("silu", x)


def sigmoid(x: Value) -> Expr:
    return call("sigmoid", x)


def tanh(x: Value) -> Expr:
    return call("tanh", x)


def exp(x: Value) -> Expr:
    return call("exp", x)


def maximum(x: Value, y: Value) -> Expr:
    return call("max", x, y)


def minimum(x: Value, y: Value) -> Expr:
    return call("min", x, y)


def clamp(x: Value, min: Value | None = None, max: Value | None = None) -> Expr:
    above = as_expression(x) if min is None else maximum(x, min)
    return above if max is None else minimum(above, max)


def cast(x: Value, dtype: object) -> Expr:
    """The value as it would be after a store in that type. Narrow floats and integers saturate."""
    return call("cast", x, dtype=format_name(dtype))


def gate_and_up(x: Value = acc, *, interleaved: bool = False) -> tuple[Expr, Expr]:
    """The first and the second half of x's columns, or its even and its odd ones. D gets half as many."""
    return sides(as_expression(x), interleaved)


def store(x: Value, name: str, dtype: object) -> Expr:
    """x, which is also written to a tensor in the request's `layout_d`."""
    return call("store", x, name=_name(name), dtype=format_name(dtype), axes="mn")


def amax(x: Value, name: str, *, per_row: bool = False) -> Expr:
    """x, whose largest magnitude an f32 tensor is raised to. Zero that tensor to start afresh."""
    return call("amax", x, name=_name(name), dtype="f32", axes="m" if per_row else "")


def function(device: Callable[..., Any], reference: Callable[..., Any] | None = None) -> Callable[..., Expr]:
    """Make a CuTe DSL function of `Float32` values usable in expressions. Also works as a decorator.

    `reference` is the same function on torch tensors, for `evaluate`. Plain arithmetic needs none. What the
    function refers to is read when a request is made of the expression.
    """

    def use(*args: Expr | float) -> Expr:
        if not args:
            raise TypeError("a function in an epilogue takes at least one value")
        return call("function", *args, name=name_of(device), function=device, reference=reference or device)

    return use
