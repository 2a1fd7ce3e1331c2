"""Quantise one warp's share. Every step rounds as `quantization.reference` does, so the bytes are its own."""

from __future__ import annotations

from typing import Any

from cutlass import Float32, Int32, Int64

from cutebuild.collectives import convert, ptx
from cutebuild.collectives.ptx import f32
from cutebuild.collectives.quantize import narrow
from cutebuild.collectives.quantize.job import RUN
from cutebuild.collectives.quantize.share import Share
from cutebuild.spec import scaling
from cutebuild.spec.formats import FORMATS, LARGEST, Format
from cutebuild.spec.geometry import SCALE_ATOM_BYTES

INFINITY = 0x7F800000


def quantize(share: Share) -> None:
    format = FORMATS[str(share.job.format)]
    runs, scale_bytes = share.load(), Int32(0)
    overall = _global_scales(share) if format.has_global_scale else [None] * len(runs)
    starts = share.addresses("data", Int64(share.column >> 3) * format.bits)
    for i, (row, run, start) in enumerate(zip(share.rows, runs, starts, strict=True)):
        values = share.values(run)
        if format.scale:
            byte, words = _scaled(share, format, values, overall[i])
            if format.is_blockwise:
                _store_f32_scale(share, format, row, byte)
            else:
                scale_bytes |= ptx.select(share.has(row, share.column & -format.block), byte, 0) << 8 * i
        else:
            if format.bits < 8:  # these have no NaN: it becomes the largest value, whatever its sign
                values = [f32("min", value, LARGEST[format.element]) for value in values]
            words = narrow.pack(values, format.element, share.job.target)
        step = 1 if format.bits == 6 else len(words)
        for at in range(0, len(words), step):
            ptx.store("global", start + 4 * at, 4 * step, words[at : at + step], share.has(row, share.column))
    if format.mma_scale:
        _store_scales(share, format, scale_bytes)


def _global_scales(share: Share) -> list[Any]:
    places = zip(share.rows, share.addresses("global_scale"), strict=True)
    return [ptx.load_global(at, 4, share.has(row, share.column))[0].bitcast(Float32) for row, at in places]


def _scaled(
    share: Share, format: Format, values: list[Float32], overall: Float32 | None
) -> tuple[Int32, list[Int32]]:
    """The block's scale and the run's words. A block with a NaN has a NaN scale and zero elements."""
    largest = ptx.largest_magnitude(values, format.block // RUN)
    if format.is_blockwise:
        scale = f32("div.rn", f32("min", largest, scaling.LARGEST_F32), LARGEST[format.element])
        scale = f32("max", scale, scaling.LEAST_F32_SCALE)
        byte, factor, nan = convert.bits_of(scale), f32("rcp.rn", scale), 0x7FC00000
    elif overall is None:
        exponent = (ptx.minimum(convert.bits_of(largest), INFINITY) + share.args["carry"]) >> 23
        byte = exponent - ptx.minimum(exponent, scaling.top_exponent(format.element))
        factor, nan = ((254 - byte) << 23).bitcast(Float32), 0xFF
    else:
        overall = f32("max.NaN", overall, scaling.LEAST_GLOBAL_SCALE)
        wanted = f32("div.rn", f32("div.rn", largest, LARGEST[format.element]), overall)
        wanted = f32("max.NaN", wanted, scaling.LEAST_UE4M3_SCALE)
        byte = convert.encode_pair(wanted, wanted, "e4m3")[0] & 0xFF
        factor, nan = f32("div.rn", f32("rcp.rn", overall), convert.decode(byte, "e4m3")), 0x7F
    words = narrow.pack([f32("mul.rn", value, factor) for value in values], format.element, share.job.target)
    is_nan = convert.bits_of(largest) & 0x7FFFFFFF > INFINITY
    return ptx.select(is_nan, nan, byte), [ptx.select(is_nan, 0, word) for word in words]


def _store_f32_scale(share: Share, format: Format, row: Int32, bits: Int32) -> None:
    blocks = ptx.ceil_divide(share.args["columns"], format.block)
    line = Int64(share.batch) * Int64(share.args["rows"]) + Int64(row)
    index = line * Int64(blocks) + Int64(ptx.divide(share.column, format.block)[0])
    first_of_block = share.column & (format.block - 1) == 0
    ptx.store(
        "global", share.args["scales"] + 4 * index, 4, (bits,), share.has(row, share.column) & first_of_block
    )


def _store_scales(share: Share, format: Format, word: Int32) -> None:
    """Each lane has one block's scales in four rows, and the layout wants four blocks' in one row."""
    block, lanes = ptx.divide(share.column, format.block)[0], format.block // RUN
    for bit, (lower, upper) in enumerate(((0x6240, 0x3715), (0x5410, 0x3276))):
        other = ptx.shuffle(word, lanes << bit, "bfly")
        order = ptx.select(block >> bit & 1 == 0, lower, upper)
        word = ptx.permute(word, other, order)
    atoms = ptx.ceil_divide(share.args["columns"], 4 * format.block)
    atom = Int64(share.tile) * Int64(atoms) + Int64(block >> 2)
    address = (
        share.args["scales"] + atom * SCALE_ATOM_BYTES + Int64((share.rows[0] & 31) * 16 + (block & 3) * 4)
    )
    first_of_block = share.column & (format.block - 1) == 0
    ptx.store("global", address, 4, (word,), share.live & (block >> 2 < atoms) & first_of_block)
