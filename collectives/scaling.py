"""A block's scale, for the quantiser and for a block-scaled D. It follows `spec.scaling`."""

from __future__ import annotations

from cutlass import Float32, Int32

from cutebuild.collectives import convert, ptx
from cutebuild.collectives.ptx import f32
from cutebuild.spec import scaling
from cutebuild.spec.formats import LARGEST, Format

INFINITY = 0x7F800000


def block_scale(
    format: Format, largest: Float32, carry: Int32 | None = None, overall: Float32 | None = None
) -> tuple[Int32, Float32]:
    """The scale's bits, and what the block's values are multiplied by, from their largest magnitude.

    A ue8m0 scale is rounded by `scaling.carry`, or else down. `overall` is a global scale that the values
    have yet to be divided by. NaN gives a NaN scale, but with a carry the caller must see to that.
    """
    if format.is_blockwise:
        scale = f32("max.NaN", f32("div.rn", largest, LARGEST[format.element]), scaling.LEAST_F32_SCALE)
        return convert.bits_of(scale), f32("rcp.rn", scale)
    if format.scale == "ue8m0":
        bits = convert.bits_of(largest)
        exponent = bits >> 23 & 0xFF if carry is None else ptx.minimum(bits, INFINITY) + carry >> 23
        byte = exponent - ptx.minimum(exponent, scaling.top_exponent(format.element))
        stored = ptx.select(exponent == 0xFF, 0xFF, byte) if carry is None else byte
        return stored, (254 - byte << 23).bitcast(Float32)
    if overall is None:
        wanted = largest * (1 / LARGEST[format.element])
    else:  # it rounds as `quantization.reference` does
        wanted = f32("div.rn", f32("div.rn", largest, LARGEST[format.element]), overall)
    wanted = f32("max.NaN", wanted, scaling.LEAST_UE4M3_SCALE)
    byte = convert.encode_pair(wanted, wanted, "e4m3")[0] & 0xFF
    if overall is None:
        return byte, f32("rcp.rn", convert.decode(byte, "e4m3"))
    return byte, f32("div.rn", f32("rcp.rn", overall), convert.decode(byte, "e4m3"))
