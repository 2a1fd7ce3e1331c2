"""The ops that take each value by itself, and their functions. NaN passes through all of them."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

from cutlass import Float32

from cutebuild.collectives import convert, faults, ptx
from cutebuild.collectives.epilogue.ops.base import Fragment, NodeOp, Position
from cutebuild.collectives.ptx import f32
from cutebuild.spec.expression import Expr
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import epilogue_of
from cutebuild.spec.plan import Plan

LOG2_E = math.log2(math.e)

# log2 of the normal distribution's tail beyond x, for x in [0, 6], the constant term first. A weighted
# least-squares fit that keeps GELU within 1.3e-6 of its true value, and its negative side within 0.02%.
_LOG2_TAIL = (
    -1.0000004,
    -1.15110473,
    -0.459106487,
    -0.0529746773,
    7.84029986e-3,
    -7.15211631e-4,
    2.91688238e-5,
)
_TAIL_END = 6.0

maximum = partial(f32, "max.NaN")
minimum = partial(f32, "min.NaN")
magnitude = partial(f32, "abs")
_exp2 = partial(f32, "ex2.approx.ftz")
_reciprocal = partial(f32, "rcp.approx.ftz")
_fma = partial(f32, "fma.rn")


def relu(x: Float32) -> Float32:
    return maximum(x, 0.0)


def _logistic2(x: Float32) -> Float32:
    """1 / (1 + 2^x)."""
    return _reciprocal(_exp2(x) + 1.0)


def _log2_tail(size: Float32) -> Float32:
    exponent = Float32(_LOG2_TAIL[-1])
    for coefficient in _LOG2_TAIL[-2::-1]:
        exponent = _fma(exponent, size, coefficient)
    return exponent


def gelu(x: Float32) -> Float32:
    """x·Φ(x) = max(x, 0) - |x|·Φ(-|x|), which takes one special-function operation where erf takes two."""
    size = minimum(magnitude(x), _TAIL_END)
    exponent = _log2_tail(size)
    return relu(x) - size * _exp2(exponent)


def gelu_tanh(x: Float32) -> Float32:
    """(1 + tanh u) / 2 is the logistic function of 2u, which stays accurate where tanh nears -1."""
    slope = -2 * math.sqrt(2 / math.pi) * LOG2_E
    return x * _logistic2(x * _fma(x * x, 0.044715 * slope, slope))


def quick_gelu_tanh(x: Float32) -> Float32:
    """With the hardware's tanh, at half the cost. It is within |x| / 4096, as the formula is of GELU."""
    slope, half = math.sqrt(2 / math.pi), 0.5 * x
    return _fma(half, f32("tanh.approx", x * _fma(x * x, 0.044715 * slope, slope)), half)


def gelu_slope(x: Float32) -> Float32:
    """Φ(x) + x·φ(x), which is 1 less its own value at -x."""
    size = minimum(magnitude(x), _TAIL_END)
    at_left = _exp2(_log2_tail(size)) - size * _exp2(
        _fma(size * size, -LOG2_E / 2, -math.log2(2 * math.pi) / 2)
    )
    return ptx.select(x > 0.0, 1.0 - at_left, at_left, Float32)


def where(condition: Float32, x: Float32, y: Float32) -> Float32:
    return ptx.select(condition > 0.0, x, ptx.select(condition <= 0.0, y, condition, Float32), Float32)


def tanh(x: Float32) -> Float32:
    """Near 0 the logistic form would cancel, and the series takes over."""
    square = x * x
    series = x * _fma(square, _fma(square, _fma(square, -17 / 315, 2 / 15), -1 / 3), 1.0)
    return ptx.select(square < 0.0625, series, _fma(_logistic2(x * (2 * LOG2_E)), -2.0, 1.0), Float32)


def cast(x: Float32, element: str) -> Float32:
    """Rounded as if it had been stored and loaded again. A saturating type makes NaN of an infinity."""
    rounded = Float32(convert.decode(convert.encode_pair(x, Float32(0), element)[0], element))
    return rounded if element in ("f32", "f16", "bf16") else _fma(x, 0.0, rounded)


class Scalar(NodeOp):
    """A constant, or a number of the call."""

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        node = self.step.node
        value = self.number(self.region.ctx.args[node.name] if node.name else node.value)
        return Fragment(position, lambda line, place: value)


class Elementwise(NodeOp):
    def visit(self, position: Position, *args: Fragment) -> Fragment:
        function = _function(self.region.ctx.plan, self.step.node)
        return Fragment(position, lambda line, place: function(*[x.at(line, place) for x in args]))


def _function(plan: Plan, node: Expr) -> Callable[..., Any]:
    if node.op == "cast":
        return partial(cast, element=node.dtype)
    if node.op == "function":  # from the plan itself: the node may be an equal, stored one that has lost it
        own: Any = next(x.function for x in epilogue_of(plan).find("function") if x.name == node.name)
        return partial(_keeping_nan, own) if plan.all_reduce else lambda *args: Float32(own(*args))
    return quick_gelu_tanh if node.op == "gelu_tanh" and FORMATS[plan.d].bits <= 16 else FUNCTIONS[node.op]


def _keeping_nan(function: Any, *args: Float32) -> Float32:
    """After an all-reduce, NaN is also the mark of a rank that never came."""
    result = Float32(function(*args))
    for x in args:
        result = ptx.select(faults.is_nan(Float32(x)), x, result, Float32)
    return result


FUNCTIONS: dict[str, Callable[..., Any]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": lambda x, y: x * f32("rcp.rn", y),
    "max": maximum,
    "min": minimum,
    "abs": magnitude,
    "exp": lambda x: _exp2(x * LOG2_E),
    "sqrt": partial(f32, "sqrt.approx"),
    "rsqrt": partial(f32, "rsqrt.approx"),
    "where": where,
    "gelu_slope": gelu_slope,
    "tanh": tanh,
    "relu": relu,
    "relu2": lambda x: relu(x) * relu(x),
    "gelu": gelu,
    "gelu_tanh": gelu_tanh,
    "sigmoid": lambda x: _logistic2(x * -LOG2_E),
    "silu": lambda x: x * _logistic2(x * -LOG2_E),
}
