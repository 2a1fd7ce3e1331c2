"""Float arithmetic. The approximate instructions give the nearest float, which is within their bounds."""

import operator
from collections.abc import Callable

import numpy as np

from ptxsim import numbers
from ptxsim.errors import Unsupported
from ptxsim.instructions.elementwise import elementwise
from ptxsim.instructions.integer import comparison
from ptxsim.instructions.table import Execute, any_of, arithmetic
from ptxsim.lanes import U32, U64, Value, ones, spread, storage
from ptxsim.parser import Instruction

F32 = np.dtype(np.float32)
TYPES = r"(f16|bf16|f32|f64)(x2)?"
SMALLEST_NORMAL = {"f16": 2.0**-14, "bf16": 2.0**-126, "f32": 2.0**-126}


def _signed_zero_aware(choose: np.ufunc, join: np.ufunc) -> Callable[..., np.ndarray]:
    """The ISA puts -0 below +0."""

    def function(a: np.ndarray, b: np.ndarray, *more: np.ndarray) -> np.ndarray:
        result = np.where(a == b, join(a.view(U64), b.view(U64)).view(float), choose(a, b))
        return function(result, *more) if more else result

    return function


def _sum_to_odd(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """An inexact sum gets an odd last bit, so that rounding it to a narrower type rounds only once."""
    total = a + b
    part = total - a
    error = (a - (total - part)) + (b - part)
    nudge = (np.abs(error) > 0) & (total.view(U64) & 1 == 0)
    return np.where(nudge, np.nextafter(total, error * np.inf), total) if nudge.any() else total


_SUMS = {"add": _sum_to_odd, "sub": lambda a, b: _sum_to_odd(a, -b)}
_SUMS |= dict.fromkeys(("fma", "mad"), lambda a, b, c: _sum_to_odd(a * b, c))
_FUNCTIONS = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "rcp": np.reciprocal},
    **{"fma": lambda a, b, c: a * b + c, "mad": lambda a, b, c: a * b + c},
    **{"sqrt": np.sqrt, "rsqrt": lambda a: 1 / np.sqrt(a), "ex2": np.exp2, "lg2": np.log2},
    **{"sin": np.sin, "cos": np.cos, "tanh": np.tanh, "neg": np.negative, "abs": np.abs},
    "copysign": lambda a, b: np.copysign(b, a),
    "min": _signed_zero_aware(np.fmin, np.bitwise_or),
    "max": _signed_zero_aware(np.fmax, np.bitwise_and),
    "min.NaN": _signed_zero_aware(np.minimum, np.bitwise_or),
    "max.NaN": _signed_zero_aware(np.maximum, np.bitwise_and),
}
_MODIFIERS = any_of("rn", "rz", "rm", "rp", "ftz", "sat", "relu", "approx", "full", "NaN", "xorsign", "abs")


def flushed(x: np.ndarray, element: str) -> np.ndarray:
    return np.where(np.abs(x) < SMALLEST_NORMAL[element], x * 0, x)


def reader(element: str, flush: bool = False) -> Callable[[Value], np.ndarray]:
    """From the low bits of a register to float64."""
    if element == "f32" and not flush:
        return lambda x: spread(x).view(F32).astype(float)
    dtype = storage(numbers.BITS[element])
    if flush:
        return lambda x: flushed(numbers.decode(spread(x, dtype), element), element)
    return lambda x: numbers.decode(spread(x, dtype), element)


def _in_pairs(function: Callable[..., np.ndarray], bits: int) -> Callable[..., np.ndarray]:
    wide, mask = storage(2 * bits), ones(bits)

    def both(*values: Value) -> np.ndarray:
        values = [spread(x, wide) for x in values]
        low, high = (function(*[(x >> shift & mask).astype(U32) for x in values]) for shift in (0, bits))
        return high.astype(wide) << bits | low

    return both


@arithmetic(rf"({'|'.join(name for name in _FUNCTIONS if '.' not in name)}){_MODIFIERS}\.{TYPES}")
def _(ins: Instruction, name: str, modifiers: str, element: str, pair: str | None) -> Execute:
    given = set(modifiers.split("."))
    if element == "f32" and not pair and name in ("add", "sub", "mul") and given <= {"", "rn"}:
        native = _FUNCTIONS[name]
        return elementwise(ins, 32, lambda a, b: native(spread(a).view(F32), spread(b).view(F32)).view(U32))
    rounding = next((mode for mode in ("rz", "rm", "rp") if mode in given), "rn")
    if element == "f64" and rounding != "rn":
        raise Unsupported("directed rounding of f64")
    function, read = _FUNCTIONS[name + ".NaN" * ("NaN" in given)], reader(element, "ftz" in given)
    if element != "f64":
        function = _SUMS.get(name, function)

    def compute(*values: Value) -> np.ndarray:
        inputs = [read(x) for x in values]
        result = function(*map(np.abs, inputs)) if "abs" in given else function(*inputs)
        if "xorsign" in given:
            result = np.where(np.signbit(inputs[0]) ^ np.signbit(inputs[1]), -result, result)
        if "sat" in given:
            result = np.fmin(np.fmax(result, 0), 1) + 0.0
        if "relu" in given:
            result = np.maximum(result, 0) + 0.0
        return numbers.encode(flushed(result, element) if "ftz" in given else result, element, rounding)

    bits = numbers.BITS[element]
    return elementwise(ins, bits * (2 if pair else 1), _in_pairs(compute, bits) if pair else compute)


@arithmetic(r"setp\.(?:(eq|ne|lt|le|gt|ge)(u)?|(num|nan))(?:\.(and|or|xor))?(\.ftz)?\.(f16|bf16|f32|f64)")
def _(ins: Instruction, name, unordered, only_nan, combine, flush, element) -> Execute:
    read = reader(element, bool(flush))

    def test(a: Value, b: Value) -> np.ndarray:
        a, b = read(a), read(b)
        nan = np.isnan(a) | np.isnan(b)
        if only_nan:
            return nan == (only_nan == "nan")
        return np.where(nan, bool(unordered), getattr(operator, name)(a, b))

    return comparison(ins, numbers.BITS[element], combine, test)
