"""Epilogues as expressions: compose one from these, and pass it to `build_gemm(epilogue=...)`.

    from cutebuild import epilogue as e

    fused = e.gelu(e.acc * e.row_vector("scales")) + e.tensor("residual", "bf16")

The kernel takes each named input and output as a keyword of its call. All arithmetic is in f32.
"""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from cutebuild.epilogue.gradients import activate as activate
from cutebuild.epilogue.gradients import gradient as gradient
from cutebuild.epilogue.reference import evaluate as evaluate
from cutebuild.epilogue.rotation import interleave_heads as interleave_heads
from cutebuild.epilogue.rotation import rotary_table as rotary_table
from cutebuild.schedules.type_names import format_name
from cutebuild.spec.expression import ACC, GATED_ACTIVATIONS, as_expression, call, check_activation, sides
from cutebuild.spec.expression import Expr as Expr
from cutebuild.spec.fingerprint import name_of
from cutebuild.spec.spelling import UnknownName

Value = Expr | float
Columns = tuple[int, int]  # a start and a stop

acc = ACC
"""The product, after the request's own `alpha`, global scales, `beta * c` and `bias`."""


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise TypeError(
            f"an epilogue names its inputs and takes them at the call: give a name, not {name!r:.60}"
        )
    return name


def _load(name: str, dtype: object, axes: str, **fields: Any) -> Expr:
    return Expr("load", name=_name(name), dtype=format_name(dtype), axes=axes, **fields)


def _range(columns: Columns | None) -> tuple[int, ...]:
    return () if columns is None else tuple([operator.index(x) for x in columns])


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


def tensor(name: str, dtype: object = "f32", *, align: int = 0, period: int | None = None) -> Expr:
    """A tensor [M, N] in the request's `layout_c`, or [M, `period`], whose columns then repeat along N.

    `align` promises that its address, strides and columns are multiples of so many elements, for wider loads.
    """
    columns = _range(None if period is None else (0, period))
    return _load(name, dtype, "mn", columns=columns, align=operator.index(align))


def _unary(op: str, doc: str | None = None) -> Callable[[Value], Expr]:
    def function(x: Value) -> Expr:
        return call(op, x)

    function.__name__, function.__qualname__, function.__doc__ = op, op, doc
    return function


relu = _unary("relu")
relu2 = _unary("relu2", "ReLU, squared.")
gelu = _unary("gelu", "The exact form, with erf.")
gelu_tanh = _unary("gelu_tanh")
silu = _unary("silu")
sigmoid = _unary("sigmoid")
tanh = _unary("tanh")
exp = _unary("exp")
sqrt = _unary("sqrt")
rsqrt = _unary("rsqrt")


def where(sign: Value, x: Value, y: Value) -> Expr:
    """x where `sign` is above zero, and y where it is not."""
    return call("where", sign, x, y)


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


def join(gate: Value, up: Value, *, interleaved: bool = False) -> Expr:
    """The inverse of `gate_and_up`: a value with twice as many columns. As the result, it gives D as many."""
    return call("join", gate, up, name="interleaved" if interleaved else "halves")


def pairs(x: Value = acc) -> tuple[Expr, Expr]:
    """For each column, x in the even and in the odd column of its pair. Both have all of x's columns."""
    return call("even", x), call("odd", x)


def interleave(even: Value, odd: Value) -> Expr:
    """The first value in the even columns, and the second in the odd ones."""
    return call("interleave", even, odd)


def in_columns(columns: Columns, x: Value, otherwise: Value) -> Expr:
    """x in the columns from a start up to a stop."""
    return call("in_columns", x, otherwise, columns=_range(columns))


def rotary(
    x: Value, name: str, head_dim: int, dtype: object = "f32", *, columns: Columns | None = None
) -> Expr:
    """Rotary embedding of neighbouring columns, by a `rotary_table` of [M, `head_dim`].

    Outside `columns` x is left as it is. For transformers' rotate-half, see `interleave_heads`.
    """
    if head_dim % 2:
        raise ValueError(f"head_dim is {head_dim}, and a rotation takes pairs: it must be even")
    align = max([each for each in (2, 4, 8) if head_dim % each == 0])
    (first, second), (cos, sin) = pairs(x), pairs(tensor(name, dtype, align=align, period=head_dim))
    rotated = interleave(first * cos - second * sin, second * cos + first * sin)
    return rotated if columns is None else in_columns(columns, rotated, x)


def store(x: Value, name: str, dtype: object, *, columns: Columns | None = None, align: int = 0) -> Expr:
    """x, which is also written to a tensor in the request's `layout_d`: all of it, or only those `columns`.

    `align` is as for `tensor`.
    """
    form = {"columns": _range(columns), "align": operator.index(align)}
    return call("store", x, name=_name(name), dtype=format_name(dtype), axes="mn", **form)


def first_columns(x: Value, count: int) -> Expr:
    """As the last step of an epilogue, it gives D only so many columns."""
    return call("first_columns", x, columns=_range((0, count)))


def split(x: Value, first: int, dtype: object, /, *, align: int = 0, **others: int) -> Expr:
    """D gets x's `first` columns, and each tensor that `others` names gets so many of the next."""
    start = first
    for name, count in others.items():
        x, start = store(x, name, dtype, columns=(start, start + count), align=align), start + count
    return first_columns(x, first)


def _axes(per_row: bool, per_column: bool) -> str:
    if per_row and per_column:
        raise ValueError("per_row and per_column were both given: give one, or use store for every value")
    return "m" if per_row else "n" if per_column else ""


def amax(x: Value, name: str, *, per_row: bool = False, per_column: bool = False) -> Expr:
    """x, whose largest magnitude an f32 tensor is raised to. Zero that tensor to start afresh."""
    return call("amax", x, name=_name(name), dtype="f32", axes=_axes(per_row, per_column))


def sum(
    x: Value, name: str, per_row: bool = False, per_column: bool = False, *, overwrite: bool = False
) -> Expr:
    """x, whose sum is added to an f32 tensor, or with `overwrite` replaces it. It repeats bit for bit."""
    axes = _axes(per_row, per_column)
    return call("sum", x, name=_name(name), dtype="f32", axes=axes, overwrite=bool(overwrite))


def also(x: Value, *outputs: Expr) -> Expr:
    """x. The others are computed only for their stores, sums and amaxes."""
    result = as_expression(x)
    for output in outputs:
        result = call("also", result, output)
    return result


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


_BIASES = {"m": column_vector, "n": row_vector, "mn": tensor}
_amax = amax  # `standard` has a keyword of that name


def _limited(gate: Expr, up: Expr, limit: Value | None) -> tuple[Expr, Expr]:
    return (gate, up) if limit is None else (minimum(gate, limit), clamp(up, -limit, limit))


def swiglu(
    x: Value = ACC,
    *,
    interleaved: bool = False,
    alpha: Value | None = None,
    beta: Value | None = None,
    limit: Value | None = None,
) -> Expr:
    """gate * sigmoid(alpha * gate) * (up + beta), once gate is at most `limit` and up within ±`limit`.

    gpt-oss has `interleaved=True, alpha=1.702, beta=1, limit=7`.
    """
    gate, up = _limited(*gate_and_up(x, interleaved=interleaved), limit)
    activated = silu(gate) if alpha is None else gate * sigmoid(alpha * gate)
    return activated * (up if beta is None else up + beta)


def geglu(
    x: Value = ACC, *, interleaved: bool = False, tanh: bool = False, limit: Value | None = None
) -> Expr:
    """gelu(gate) * up."""
    gate, up = _limited(*gate_and_up(x, interleaved=interleaved), limit)
    return (gelu_tanh if tanh else gelu)(gate) * up


def standard(
    activation: str | None = None,
    *,
    token_scales: object = None,
    channel_scales: object = None,
    bias: object = None,
    bias_along: str = "n",
    pre_activation: object = None,
    activation_scale: bool = False,
    amax: bool = False,
    output_scale: bool = False,
) -> Expr:
    """An inference layer's usual steps, in the order of these keywords, each named as its tensor is.

    output_scale * activation(activation_scale * (acc * token_scales * channel_scales + bias))

    A dtype asks for a vector or a matrix, and True for an f32 device scalar. In a gated activation only the
    gate has `activation_scale`. `amax` is that of the result before `output_scale`.
    """
    if bias_along not in _BIASES:
        raise UnknownName("an axis for a bias", bias_along, _BIASES)
    check_activation(activation)
    x, up = ACC, None
    if token_scales:
        x *= column_vector("token_scales", token_scales)
    if channel_scales:
        x *= row_vector("channel_scales", channel_scales)
    if bias:
        x += _BIASES[bias_along]("bias", bias)
    if pre_activation:
        x = store(x, "pre_activation", pre_activation)
    if activation in GATED_ACTIVATIONS:
        activation, interleaved = GATED_ACTIVATIONS[activation]
        x, up = gate_and_up(x, interleaved=interleaved)
    if activation_scale:
        x *= device_scalar("activation_scale")
    x = call(activation, x) if activation else x
    x = x * up if up else x
    x = _amax(x, "amax") if amax else x
    return x * device_scalar("output_scale") if output_scale else x
