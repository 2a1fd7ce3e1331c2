"""Finding a global scale: the tensor's in a pass of its own, or a row's on the way to converting it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import cutlass
from cutlass import Float32, Int32, cute

from cutebuild.collectives import convert, faults, flow, ptx
from cutebuild.collectives.ptx import f32
from cutebuild.collectives.quantize import blocks
from cutebuild.collectives.quantize.job import RUN, WARPS, Job
from cutebuild.collectives.quantize.share import Share
from cutebuild.spec import scaling
from cutebuild.spec.formats import FORMATS

_RUNS_AT_ONCE = 4  # of one row, in each thread


def _maximum(job: Job) -> str:
    """Where the elements or their blocks can hold a NaN, the global scale is that of the finite values."""
    return "max" if FORMATS[job.format].has_nan else "max.NaN"


def _raised(job: Job, largest: Float32, shares: Iterable[Share]) -> Float32:
    for share, runs in [(share, share.load()) for share in shares]:
        for value in (value for run in runs for value in share.values(run)):
            largest = f32(_maximum(job), largest, f32("abs", faults.nan_if_infinite(value)))
    return largest


def _scale(job: Job, largest: Float32) -> Float32:
    scale = f32("div.rn", largest, scaling.full_range(FORMATS[job.format]))
    return f32("max.NaN", scale, scaling.LEAST_GLOBAL_SCALE)


def find_scale(job: Job, args: dict[str, Any], warp: Int32, lane: Int32) -> None:
    """Each warp raises the scale, which starts at zero, to what its shares need. NaN's bits are highest."""
    warps = args["ctas"] * WARPS

    def step(turn: Int32, largest: Float32) -> Float32:
        return _raised(job, largest, [Share.of(job, args, turn * warps + warp, lane)])

    largest = flow.repeat(0, ptx.ceil_divide(args["shares"], warps), Float32(0.0), step)
    bits = convert.bits_of(_scale(job, ptx.across_lanes(_maximum(job), largest, 32))) & 0x7FFFFFFF
    ptx.asm("red.relaxed.gpu.global.max.s32 [$0], $1;", args["global_scale"], bits, only_if=lane == 0)


def by_rows(job: Job, args: dict[str, Any], warp: Int32, lane: Int32) -> None:
    """One warp or all of a CTA's read a row twice, the second time from the cache."""
    index, member = ptx.divide(warp, args["row_warps"])
    (batch, row), stride = ptx.divide(index, args["rows"]), args["row_warps"] * 32 * RUN
    turns = ptx.ceil_divide(args["columns"], stride * _RUNS_AT_ONCE)

    def share_at(column: Int32) -> Share:
        return Share(job, args, batch, Int32(0), [row], column, index < args["shares"])

    def shares(turn: Int32) -> Iterator[Share]:
        first = turn * _RUNS_AT_ONCE * stride + (32 * member + lane) * RUN
        return (share_at(first + i * stride) for i in range(_RUNS_AT_ONCE))

    largest = flow.repeat(0, turns, Float32(0.0), lambda turn, so_far: _raised(job, so_far, shares(turn)))
    scale = _scale(job, _across_warps(job, args, warp, lane, largest))
    first = share_at(Int32(0))
    is_writer = first.live & (member == 0) & (lane == 0)
    ptx.store("global", first.addresses("global_scale")[0], 4, (convert.bits_of(scale),), is_writer)

    def convert_runs(turn: Int32) -> None:
        for share, (run,) in [(share, share.load()) for share in shares(turn)]:
            blocks.store_run(share, 0, blocks.unscaled(share, share.values(run), factor))

    if not FORMATS[job.format].scale:
        factor = f32("rcp.rn", scale)
        flow.for_each(turns, convert_runs)


def _across_warps(job: Job, args: dict[str, Any], warp: Int32, lane: Int32, largest: Float32) -> Float32:
    own = ptx.across_lanes(_maximum(job), largest, 32)
    smem = Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 16).toint())
    ptx.store("shared", smem + 4 * (warp & WARPS - 1), 4, (convert.bits_of(own),), lane == 0)
    cute.arch.sync_threads()
    everyone: Any = ptx.load_shared(smem + 4 * (lane & WARPS - 1))[0].bitcast(Float32)
    return ptx.select(args["row_warps"] == 1, own, ptx.across_lanes(_maximum(job), everyone, WARPS), Float32)
