"""A run of f32 values -> packed FP8, FP6 or FP4. Ties go to even, and large values saturate."""

from __future__ import annotations

from cutlass import Float32, Int32

from cutebuild.collectives import convert, ptx, target
from cutebuild.collectives.ptx import f32
from cutebuild.spec.arch import Capability
from cutebuild.spec.formats import ELEMENT_BITS, LARGEST


def pack(values: list[Float32], element: str) -> list[Int32]:
    """Element i goes to bits `i * width` and up of the words."""
    bits = ELEMENT_BITS[element]
    if bits == 8 or target.has(Capability.FP4):
        pairs = [convert.encode_pair(values[i], values[i + 1], element)[0] for i in range(0, len(values), 2)]
        return _join(pairs, 2 * bits)
    if bits == 4:  # chips before Blackwell have no conversion to FP4 or FP6
        return [_eight_fp4(values[i : i + 8]) for i in range(0, len(values), 8)]
    return _join([_four_fp6(values[i : i + 4], element) for i in range(0, len(values), 4)], 24)


def _join(fields: list[Int32], width: int) -> list[Int32]:
    words = [Int32(0)] * (len(fields) * width // 32)
    for i, field in enumerate(fields):
        index, shift = divmod(i * width, 32)
        words[index] |= field << shift
        if shift + width > 32:
            words[index + 1] |= field >> (32 - shift)
    return words


def _eight_fp4(values: list[Float32]) -> Int32:
    """A code climbs by 4 from 0 to 2, by 2 up to 4 and by 1 up to 6. Adding the ramps to 2^23 rounds them.

    It is all floating-point work, which issues at twice the rate of comparisons and bit operations.
    """
    codes = signs = Int32(0)
    for value in values:
        size, total = f32("abs", value), Float32(2.0**23)
        for ramp, rise in enumerate((4.0, 2.0, 1.0)):
            total = f32("fma.rn", f32("fma.rn.sat", size, 0.5, -float(ramp)), rise, total)
        codes = ptx.pure(Int32, "shf.r.wrap.b32 #0, $0, $1, 4;", codes, convert.bits_of(total))
    for value in reversed(values):
        signs = _shift_in(signs, convert.bits_of(value), 4)
    return codes | signs & ~0x77777777


def _four_fp6(values: list[Float32], element: str) -> Int32:
    """Adding a number whose last bit is worth one step of the value's binade makes the adder round the value.

    That leaves the count of steps in the sum's low bits. The binade's exponent, added to it, is the code.
    """
    exponent_bits, mantissa_bits = int(element[1]), int(element[3])
    bits, least = exponent_bits + mantissa_bits, 2 - 2 ** (exponent_bits - 1)
    unbias = -((127 + least) << mantissa_bits) % (1 << bits)  # even, so it does not turn a tie
    shifter = Float32((2**23 + unbias) / 2**mantissa_bits)
    word = Int32(0)
    for value in reversed(values):
        size = f32("min", f32("abs", value), LARGEST[element])
        binade = convert.bits_of(f32("max", size, 2.0**least)) & 0x7F800000
        steps = f32("fma.rn", binade.bitcast(Float32), shifter, size)
        on_top = convert.bits_of(steps) * (1 << (32 - bits)) + (binade << (9 - exponent_bits))
        word = _shift_in(_shift_in(word, convert.bits_of(value), 1), on_top, bits)
    return word


def _shift_in(word: Int32, source: Int32, count: int) -> Int32:
    """The word, followed by the top `count` bits of the source."""
    return ptx.pure(Int32, f"shf.l.wrap.b32 #0, $0, $1, {count};", source, word)
