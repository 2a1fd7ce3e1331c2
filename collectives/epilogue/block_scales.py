"""Block-scaled output: find each block's scale, store it, and divide by it."""

from __future__ import annotations

from dataclasses import replace

from cutlass import Float32, Int32, Int64

from cutebuild.collectives import convert, faults, ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.collectives.epilogue.functions import maximum
from cutebuild.collectives.epilogue.subtile import Pair, Subtile
from cutebuild.spec.formats import FORMATS, LARGEST, Format
from cutebuild.spec.geometry import SCALE_ATOM_BYTES, place_in_scale_atom
from cutebuild.spec.scaling import LEAST_F32_SCALE, LEAST_UE4M3_SCALE, top_exponent


def _scale(largest: Float32, format: Format) -> tuple[Int32, Float32]:
    """The scale's bits and its reciprocal, by the rules that `quantize` follows by default."""
    largest = faults.nan_if_infinite(largest)
    if format.is_blockwise:
        scale = ptx.f32("div.rn", largest, LARGEST[format.element])
        scale = maximum(scale, LEAST_F32_SCALE)
        return convert.bits_of(scale), ptx.f32("rcp.rn", scale)
    if format.scale == "ue4m3":
        wanted = maximum(largest * (1 / LARGEST[format.element]), Float32(LEAST_UE4M3_SCALE))
        byte = convert.encode_pair(wanted, wanted, "e4m3")[0] & 0xFF
        return byte, ptx.f32("rcp.rn", convert.decode(byte, "e4m3"))
    exponent = convert.bits_of(largest) >> 23 & 0xFF
    byte = exponent - ptx.minimum(exponent, top_exponent(format.element))
    return ptx.select(exponent == 0xFF, 0xFF, byte), (254 - byte << 23).bitcast(Float32)


def scale_offset(ctx: Context, line: Int32, block: Int32, blocks: Int32) -> Int64:
    if FORMATS[ctx.plan.d].is_blockwise:
        return Int64(line) * ctx.args["d_scales_pitch"] + Int64(block) * ctx.args["d_scales_block_pitch"]
    atom = Int64(line >> 7) * Int64(blocks + 3 >> 2) + Int64(block >> 2)
    return atom * SCALE_ATOM_BYTES + Int64(place_in_scale_atom(line) + (block & 3))


def scale_blocks(ctx: Context, work: Work, subtile: Subtile) -> Subtile:
    format, lane, args = FORMATS[ctx.plan.d], ctx.lane, ctx.args
    blocks = ptx.ceil_divide(subtile.places, format.block)
    scales = args["d_scales"] + Int64(work.batch) * args["d_scales_batch_pitch"]

    def one_block(offset: int, place: int, pairs: list[Pair]) -> list[Pair]:
        line = subtile.line + offset + (lane >> 2)
        values = [value for pair in pairs for value in pair]
        bits, reciprocal = _scale(ptx.largest_magnitude(values, 4), format)
        address = scales + scale_offset(ctx, line, ptx.divide(subtile.place + place, format.block)[0], blocks)
        size = 4 if format.is_blockwise else 1
        ptx.store("global", address, size, (bits,), (lane & 3 == 0) & subtile.holds(lane, offset, place))
        return [(values[i] * reciprocal, values[i + 1] * reciprocal) for i in range(0, len(values), 2)]

    count, subtile = format.block // 8, subtile.zeroed_outside(lane)  # or it would count towards a last block
    squares = [
        [pair for j in range(0, len(row), count) for pair in one_block(8 * i, 8 * j, row[j : j + count])]
        for i, row in enumerate(subtile.squares)
    ]
    return replace(subtile, squares=squares)
