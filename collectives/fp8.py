"""Conversions of FP8, by Ada's instructions or, on Ampere, by arithmetic that gives the same bits."""

from __future__ import annotations

from cutlass import Float32, Int32

from cutebuild.collectives import ptx, target
from cutebuild.collectives.ptx import f32
from cutebuild.spec.arch import Capability
from cutebuild.spec.formats import LARGEST

_NAN = 0x7F
_TWICE_256, _TWICE_140 = 0x5C005C00, 0x58605860  # in f16


def as_f16_pair(word: Int32, half: int, element: str) -> Int32:
    """The two elements in one half of a word."""
    if target.has(Capability.FP8):
        text = f"{{\n.reg .b16 h<2>;\nmov.b32 {{ h0, h1 }}, $0;\ncvt.rn.f16x2.{element}x2 #0, h{half};\n}}"
        return ptx.pure(Int32, text, word)
    high = ptx.permute(word, 0, 0x1404 + 0x2020 * half)
    if element == "e5m2":
        return high
    # e4m3's bias is 8 less than f16's. Its NaN then reads as 480, and only that overflows at 140 times.
    size = ptx.pure(Int32, "mul.rn.f16x2 #0, $0, $1;", (high & 0x7F007F00) >> 1, Int32(_TWICE_256))
    probe = ptx.pure(Int32, "mul.rn.f16x2 #0, $0, $1;", size, Int32(_TWICE_140))
    return ptx.pure(Int32, "fma.rn.f16x2 #0, $0, $1, $2;", probe, Int32(0), size) | high & ~0x7FFF7FFF


def pair_of(first: Float32, second: Float32, element: str) -> Int32:
    """In the low half of a word. Ties go to even, and large values saturate."""
    if target.has(Capability.FP8):
        text = f"{{\n.reg .b16 x;\ncvt.rn.satfinite.{element}x2.f32 x, $1, $0;\ncvt.u32.u16 #0, x;\n}}"
        return ptx.pure(Int32, text, first, second)
    return _code(Float32(first), element) | _code(Float32(second), element) << 8


def _code(value: Float32, element: str) -> Int32:
    """Adding a number whose last bit is worth one step of the value's binade makes the adder round it."""
    mantissa_bits, least = int(element[3]), 2 - 2 ** (int(element[1]) - 1)
    bits, size = Int32(value.bitcast(Int32)), f32("min", f32("abs", value), LARGEST[element])
    binade = Int32(f32("max", size, 2.0**least).bitcast(Int32)) & 0x7F800000
    steps = f32("fma.rn", binade.bitcast(Float32), 2.0 ** (23 - mantissa_bits), size)
    code = (Int32(steps.bitcast(Int32)) & 0xFF) + (binade - (127 + least << 23) >> 23 - mantissa_bits)
    return ptx.select(bits & 0x7FFFFFFF > 0x7F800000, _NAN, code | bits >> 24 & 0x80)
