"""cvt: between integers, floats and the narrow floats that travel in pairs."""

from functools import partial

import numpy as np

from ptxsim import numbers
from ptxsim.errors import Unsupported, require
from ptxsim.instructions.elementwise import elementwise, lane_by_lane
from ptxsim.instructions.floating import F32, flushed, reader
from ptxsim.instructions.table import Execute, any_of, arithmetic
from ptxsim.lanes import U32, Value, ones, resized, signed, spread, storage
from ptxsim.parser import Instruction

_INTEGER = r"([su])(8|16|32|64)"
_FLOAT = r"(f16|bf16|f32|f64)"
_PAIRED = r"f16|bf16|e4m3|e5m2|e3m2|e2m3|e2m1|ue8m0"
_TO_INTEGRAL = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
_MODIFIERS = any_of("rn", "rna", "rz", "rm", "rp", *_TO_INTEGRAL, "ftz", "sat", "satfinite", "relu")


def _limits(kind: str, bits: int) -> tuple[int, int]:
    return (-(1 << bits - 1), ones(bits - 1)) if kind == "s" else (0, ones(bits))


def _integer(value: Value, kind: str, bits: int) -> Value:
    return signed(value, bits) if kind == "s" else resized(value, bits)


def _rounding(given: list[str]) -> str:
    return next((mode for mode in ("rna", "rz", "rm", "rp") if mode in given), "rn")


def _spacing(element: str) -> int:
    """How far apart the two elements of a pair lie."""
    return 8 if numbers.BITS[element] == 6 else numbers.BITS[element]


@arithmetic(rf"cvt(\.sat)?\.{_INTEGER}\.{_INTEGER}")
def _(ins: Instruction, saturate, to_kind, to_bits, kind, bits) -> Execute:
    to_bits, bits, held = int(to_bits), int(bits), ins.operands[0].bits
    low, high = _limits(to_kind, to_bits)

    def convert(a: Value) -> Value:
        a = _integer(a, kind, bits)
        if saturate:
            a = min(max(a, low), high)
        return resized(_integer(a, to_kind, to_bits) if held > to_bits else a, held)

    return elementwise(ins, bits, lane_by_lane(convert, held) if saturate else convert)


@arithmetic(r"cvt\.pack\.sat\.([su])(2|4|8|16)\.s32(?:\.b32)?")
def _(ins: Instruction, kind: str, bits: str) -> Execute:
    width, limits = int(bits), _limits(kind, int(bits))

    def pack(a: Value, b: Value, rest: Value = 0) -> Value:
        high, low = (resized(signed(spread(x), 32).clip(*limits), width) for x in (a, b))
        return (spread(rest) << width | high) << width | low

    return elementwise(ins, 32, pack)


@arithmetic(rf"cvt\.(r[nzmp]i){any_of('ftz', 'sat')}\.{_INTEGER}\.{_FLOAT}")
def _(ins: Instruction, rounding, modifiers, kind, bits, element) -> Execute:
    read, held, (low, high) = (
        reader(element, "ftz" in modifiers),
        ins.operands[0].bits,
        _limits(kind, int(bits)),
    )
    nan = 1 << int(bits) - 1 if bits == "64" or element == "f64" else 0

    def convert(a: Value) -> Value:
        x = _TO_INTEGRAL[rounding](read(a))
        whole = x.clip(low, high).astype(np.int64 if kind == "s" else np.uint64)
        return np.where(np.isnan(x), nan, resized(np.where(x >= high, high, whole), held)).astype(
            storage(held)
        )

    return elementwise(ins, numbers.BITS[element], convert)


@arithmetic(rf"cvt\.(r[nzmp])(?:\.ftz)?\.{_FLOAT}\.{_INTEGER}")
def _(ins: Instruction, rounding, element, kind, bits) -> Execute:
    dtype = storage(int(bits))

    def convert(a: Value) -> Value:
        return numbers.encode(_integer(spread(a, dtype), kind, int(bits)).astype(float), element, rounding)

    return elementwise(ins, int(bits), convert)


@arithmetic(rf"cvt\.(rna|rn|rz){any_of('satfinite', 'relu')}\.tf32\.f32")
def _(ins: Instruction, rounding: str, modifiers: str) -> Execute:
    if modifiers:
        raise Unsupported("satfinite or relu on a conversion to tf32")
    return elementwise(ins, 32, lambda a: numbers.round_to_tf32(spread(a), rounding))


def _encoder(element: str, given: list[str]):
    rounding, saturate = _rounding(given), "satfinite" in given
    integral = next((function for name, function in _TO_INTEGRAL.items() if name in given), None)
    require(saturate or element[0] != "e", f"a conversion to {element} needs .satfinite")

    def encode(x: np.ndarray) -> np.ndarray:
        if integral:
            x = integral(x)
        if "relu" in given:
            x = np.maximum(x, 0) + 0.0
        if "sat" in given:
            x = np.fmin(np.fmax(x, 0), 1) + 0.0
        if "ftz" in given and element == "f32":
            x = flushed(x, element)
        return numbers.encode(x, element, rounding, saturate)

    return encode


@arithmetic(rf"cvt{_MODIFIERS}\.{_FLOAT}\.{_FLOAT}")
def _(ins: Instruction, modifiers: str, to: str, element: str) -> Execute:
    given = modifiers.split(".")
    read, encode = reader(element, "ftz" in given and element == "f32"), _encoder(to, given)
    return elementwise(ins, numbers.BITS[element], lambda a: encode(read(a)))


def _nearest_16_bits(element: str, value: Value) -> np.ndarray:
    """The common case, without the tables."""
    words = spread(value)
    if element == "f16":
        codes = words.view(F32).astype(np.float16).view(np.uint16).astype(U32)
    else:
        codes = words + (words >> 16 & 1) + 0x7FFF >> 16
    return np.where(np.isnan(words.view(F32)), 0x7FFF, codes)


@arithmetic(rf"cvt{_MODIFIERS}\.({_PAIRED})x2\.f32")
def _(ins: Instruction, modifiers: str, to: str) -> Execute:
    encode, spacing = _encoder(to, modifiers.split(".")), _spacing(to)
    read = reader("f32")
    narrow = (
        partial(_nearest_16_bits, to) if (modifiers, spacing) == (".rn", 16) else lambda x: encode(read(x))
    )
    return elementwise(ins, 32, lambda high, low: narrow(high) << spacing | narrow(low))


@arithmetic(rf"cvt{_MODIFIERS}\.({_PAIRED})x2\.({_PAIRED})x2")
def _(ins: Instruction, modifiers: str, to: str, element: str) -> Execute:
    encode, apart, spacing = _encoder(to, modifiers.split(".")), _spacing(element), _spacing(to)

    def convert(a: Value) -> Value:
        high, low = (encode(numbers.decode(spread(a) >> shift, element)) for shift in (apart, 0))
        return high << spacing | low

    return elementwise(ins, 32, convert)


@arithmetic(r"cvt\.rn(\.satfinite)?(?:\.scaled::n2::ue8m0)?\.bf16x2\.s2f6x2")
def _(ins: Instruction, saturate: str | None) -> Execute:
    """From bytes in fixed point, 6 bits after it, each with a scale of its own."""

    def convert(a: Value, scales: Value = 0x7F7F) -> Value:
        pairs = ((spread(a) >> shift, spread(scales) >> shift) for shift in (8, 0))
        products = (numbers.decode(x, "s8") / 64 * numbers.decode(scale, "ue8m0") for x, scale in pairs)
        high, low = (numbers.encode(x, "bf16", "rn", bool(saturate)) for x in products)
        return high << 16 | low

    return elementwise(ins, 16, convert)
