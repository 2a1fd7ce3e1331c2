"""Quantise one warp's share. Every step rounds as `quantization.reference` does, so the bytes are its own."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Any

from cutlass import Boolean, Float32, Int32, Int64

from cutebuild.collectives import convert, faults, flow, ptx
from cutebuild.collectives.ptx import f32
from cutebuild.collectives.quantize import narrow
from cutebuild.collectives.quantize.job import RUN, Job
from cutebuild.collectives.quantize.share import Share
from cutebuild.collectives.scaling import INFINITY, block_scale
from cutebuild.spec import scaling
from cutebuild.spec.faults import Fault
from cutebuild.spec.formats import FORMATS, LARGEST, Format
from cutebuild.spec.geometry import SCALE_ATOM_BYTES

_NAN = {"f32": 0x7FC00000, "ue8m0": 0xFF, "ue4m3": 0x7F}  # as a scale


def quantize(job: Job, args: dict[str, Any], warp: Int32, lane: Int32) -> None:
    share, format = Share.of(job, args, warp, lane), FORMATS[job.format]
    runs, scale_bytes = share.load(), Int32(0)
    given: list[Any] = _global_scales(share) if job.has_global_scale else [None] * len(runs)
    rows_largest = []
    for i, (row, run) in enumerate(zip(share.rows, runs, strict=True)):
        values = share.values(run)
        rows_largest.append(largest := ptx.largest_magnitude(values, max(format.block // RUN, 1)))
        overall = None
        if given[i] is not None:
            usable = f32("max", given[i], scaling.LEAST_GLOBAL_SCALE)
            overall = ptx.select(_is_good(given[i], largest), usable, math.nan, Float32)
        if not format.has_nan:
            _report(share, row, Fault.INPUT_NOT_FINITE, ~(largest <= scaling.LARGEST_F32), largest)
        if not format.scale:
            words = unscaled(share, values, None if overall is None else f32("rcp.rn", overall))
        elif format.is_blockwise:
            bits, words = _scaled(share, format, values, largest, overall)
            _store_f32_scale(share, format, row, bits)
        else:
            byte, words = _scaled(share, format, values, largest, overall)
            scale_bytes |= ptx.select(share.has(row, share.column & -format.block), byte, 0) << 8 * i
        store_run(share, i, words)
    if format.mma_scale:
        _store_scales(share, format, scale_bytes)
    if job.has_global_scale:
        all_good = reduce(operator.and_, map(_is_good, given, rows_largest))
        flow.when(all_good, lambda: None, lambda: _report_scales(share, given, rows_largest))
        flow.when((share.column == 0) & (args["kept"] != 0), lambda: _keep(share, given))


def store_run(share: Share, index: int, words: list[Int32]) -> None:
    """In one of the thread's rows."""
    bits, inside = FORMATS[share.job.format].bits, share.has(share.rows[index], share.column)
    start = share.addresses("data", Int64(share.column >> 3) * bits)[index]
    step = 1 if bits == 6 else len(words)
    for at in range(0, len(words), step):
        ptx.store("global", start + 4 * at, 4 * step, words[at : at + step], inside)


def unscaled(share: Share, values: list[Float32], factor: Float32 | None) -> list[Int32]:
    """The run's words, in a format with no block scales."""
    format = FORMATS[share.job.format]
    if format.has_nan:
        values = [faults.nan_if_infinite(value) for value in values]
    if factor is not None:
        values = [f32("mul.rn", value, factor) for value in values]
    if format.bits < 8:  # NaN becomes the largest value, whatever its sign
        values = [f32("min", value, LARGEST[format.element]) for value in values]
    return narrow.pack(values, format.element)


def _global_scales(share: Share) -> list[Any]:
    in_memory = share.args["global_scale"] != 0
    words = [
        ptx.load_global(at, 4, share.has(row, Int32(0)) & in_memory)[0]
        for row, at in zip(share.rows, share.addresses("global_scale"), strict=True)
    ]
    return [ptx.select(in_memory, word.bitcast(Float32), share.args["number"], Float32) for word in words]


def _is_good(scale: Float32, largest: Float32) -> Boolean:
    """A scale of zero is right for zeros."""
    least = ptx.select(largest == 0.0, 0.0, scaling.LEAST_GLOBAL_SCALE, Float32)
    return (scale >= least) & (scale <= scaling.LARGEST_F32)


def _report_scales(share: Share, scales: list[Any], rows_largest: list[Float32]) -> None:
    for row, scale, largest in zip(share.rows, scales, rows_largest, strict=True):
        _report(share, row, Fault.GLOBAL_SCALE, ~_is_good(scale, largest), scale)


def _report(share: Share, row: Int32, fault: Fault, only_if: Boolean, value: Float32) -> None:
    word = share.args["fault_word"]
    faults.report(word, fault, only_if & share.has(row, share.column) & (word != 0), value)


def _keep(share: Share, scales: list[Any]) -> None:
    """The result gets a copy, so that it stays right when the caller changes the scale."""
    args = share.args
    by_row = args["global_scale_pitch"] | args["global_scale_batch_pitch"] != 0
    for row, scale in zip(share.rows, scales, strict=True):
        line = Int64(share.batch) * Int64(args["rows"]) + Int64(row)
        writes = share.has(row, share.column)
        ptx.store(
            "global", args["kept"] + 4 * line, 4, (convert.bits_of(scale),), writes & (by_row | (line == 0))
        )


def _scaled(
    share: Share, format: Format, values: list[Float32], largest: Float32, overall: Float32 | None
) -> tuple[Int32, list[Int32]]:
    """The block's scale and the run's words. A block that is not finite has a NaN scale and zero elements."""
    spoilt = convert.bits_of(largest) & 0x7FFFFFFF >= INFINITY
    byte, factor = block_scale(format, largest, share.args["carry"], overall)
    if overall is not None:
        spoilt |= faults.is_nan(overall)
    words = narrow.pack([f32("mul.rn", value, factor) for value in values], format.element)
    return ptx.select(spoilt, _NAN[str(format.scale)], byte), [ptx.select(spoilt, 0, word) for word in words]


def _store_f32_scale(share: Share, format: Format, row: Int32, bits: Int32) -> None:
    line = Int64(share.batch) * Int64(share.args["rows"]) + Int64(row)
    block = Int64(ptx.divide(share.column, format.block)[0])
    address = (
        share.args["scales"] + line * share.args["scales_pitch"] + block * share.args["scales_block_pitch"]
    )
    first_of_block = share.column & (format.block - 1) == 0
    ptx.store("global", address, 4, (bits,), share.has(row, share.column) & first_of_block)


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
