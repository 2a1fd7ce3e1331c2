"""How a block's largest magnitude becomes its scale. The torch and the device quantisers both follow this."""

import math

from cutebuild.spec.formats import LARGEST, Format

ROUNDINGS = ("floor", "rceil", "ceil", "even")
PER = ("tensor", "row")

LEAST_UE4M3_SCALE = 2.0**-6
LEAST_GLOBAL_SCALE = 2.0**-120  # keeps 1 / (global scale × block scale) finite, so that zeros stay zeros
LEAST_F32_SCALE = LEAST_GLOBAL_SCALE
LARGEST_F32 = 3.4028234663852886e38


def full_range(format: Format) -> float:
    """The magnitude that a found global scale gives the largest value. int4's 16 steps span twice 7.5."""
    if format.has_global_scale:
        return LARGEST["e4m3"] * LARGEST[format.element]
    return {**LARGEST, "s8": 127.0, "s4": 7.5}[format.element]


def top_exponent(element: str) -> int:
    return math.floor(math.log2(LARGEST[element]))


def carry(element: str, rounding: str) -> int:
    """What to add to the bits of an f32 magnitude so that its exponent field is rounded that way.

    An MX scale is that exponent less `top_exponent`.
    """
    one = 1 << 23
    largest_fraction = int(LARGEST[element] / 2 ** top_exponent(element) * one) - one
    return {
        "floor": 0,
        "rceil": one - 1 - largest_fraction,  # up only if the largest element could not hold it
        "ceil": one - 1,
        "even": one >> (int(element[3]) + 1),  # up if rounding to the element's mantissa would
    }[rounding]
