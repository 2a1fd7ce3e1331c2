"""Between f32 and the bit patterns of the other elements. Narrow floats and integers saturate."""

from __future__ import annotations

from typing import Any

from cutlass import Float32, Int32

from cutebuild.collectives import fp8, ptx

_FP8 = ("e4m3", "e5m2")


def bits_of(value: Float32 | Int32) -> Int32:
    return value if isinstance(value, Int32) else Int32(value.bitcast(Int32))


def decode(word: Int32, element: str) -> Any:
    """The element in the low bits of a word, as an Int32 for integers and else as a Float32."""
    if element in ("s32", "u8", "s8"):
        return {"s32": lambda: word, "u8": lambda: word & 0xFF, "s8": lambda: word << 24 >> 24}[element]()
    if element in ("f32", "tf32", "bf16"):
        return (word << 16 if element == "bf16" else word).bitcast(Float32)
    if element in _FP8:
        word = fp8.as_f16_pair(word, 0, element)
    elif element != "f16":
        size = 8 if element == "e2m1" else 16
        text = f"{{\n.reg .b{size} x;\ncvt.u{size}.u32 x, $0;\ncvt.rn.f16x2.{element}x2 #0, x;\n}}"
        word = ptx.pure(Int32, text, word)
    return ptx.pure(Float32, "{\n.reg .b16 x;\ncvt.u16.u32 x, $0;\ncvt.f32.f16 #0, x;\n}", word)


def decode_pair(word: Int32, element: str) -> tuple[Float32, Float32]:
    """Both halves of a word of bf16 or f16, the low one first."""
    low = decode(word, element)
    return low, (word & -0x10000).bitcast(Float32) if element == "bf16" else decode(word >> 16, element)


def encode_pair(first: Any, second: Any, element: str) -> tuple[Int32, ...]:
    """Two values as they lie in memory, from the low bits up: two words if they have 32 bits each."""
    if element in ("f32", "tf32"):
        return bits_of(first), bits_of(second)
    if element == "s32":
        return tuple(
            x if isinstance(x, Int32) else ptx.pure(Int32, "cvt.rni.s32.f32 #0, $0;", x)
            for x in (first, second)
        )
    if element in ("s8", "u8"):
        low, high = (ptx.pure(Int32, f"cvt.rni.sat.{element}.f32 #0, $0;", x) & 0xFF for x in (first, second))
        return (low | high << 8,)
    if element in ("f16", "bf16"):
        return (ptx.pure(Int32, f"cvt.rn.{element}x2.f32 #0, $1, $0;", first, second),)
    if element in _FP8:
        return (fp8.pair_of(first, second, element),)
    size = 8 if element == "e2m1" else 16
    text = f"{{\n.reg .b{size} x;\ncvt.rn.satfinite.{element}x2.f32 x, $1, $0;\ncvt.u32.u{size} #0, x;\n}}"
    word = ptx.pure(Int32, text, first, second)
    return (word & 0x3F | word >> 2 & 0xFC0,) if element in ("e2m3", "e3m2") else (word,)
