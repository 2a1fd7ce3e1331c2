"""What no tile writes: zeros in the rows past the last group, or NaN everywhere if the offsets are bad.

Every CTA of the grid has a share. Its epilogue warps see to it while they wait for their first stage.
"""

from __future__ import annotations

from collections.abc import Callable

from cutlass import Boolean, Int32, Int64, cute

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context, result_extents
from cutebuild.collectives.epilogue.ops.block_scales import scale_offset
from cutebuild.collectives.scheduler import counts
from cutebuild.spec import geometry
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import amend

_UNIT = 16  # bytes


def _strided(begin: Int32, end: Int32, step: ptx.Int, action: Callable[[Int32], object]) -> None:
    flow.for_each(ptx.ceil_divide(ptx.maximum(end - begin, 0), step), lambda i: action(begin + i * step))


def fill_rest(ctx: Context, block: Int32) -> None:
    """The share of that block of the grid."""
    plan, is_bad = ctx.plan, counts.are_bad(ctx)
    warps = geometry.epilogue_warps(plan)
    warp, everyone = block * warps + ctx.warp, cute.arch.grid_dim()[0] * warps
    matrices = Int32(1) if plan.group_by == "m" else ctx.args["batches"]
    flow.when(is_bad & (warp == 0), lambda: counts.report(ctx))

    def in_parts() -> None:
        sharers = ptx.maximum(ptx.divide(everyone, matrices)[0], 1)  # the warps to a matrix

        def take(place: Int32) -> None:
            batch, member = ptx.divide(place, sharers)
            end = counts.read(ctx, batch if plan.valid_rows else ctx.args["batches"] - 1)
            _fill_matrix(ctx, batch, ptx.select(is_bad, 0, end), is_bad, member, sharers)

        _strided(warp, matrices * sharers, everyone, take)

    flow.when(is_bad | (ctx.args.get("zero_rest", 0) != 0), in_parts)


def _fill_matrix(
    ctx: Context, batch: Int32, row: Int32, is_bad: Boolean, member: Int32, sharers: Int32
) -> None:
    """From that row on. Bytes of 0xFF are NaN in every type that has one."""
    plan, args, format = ctx.plan, ctx.args, FORMATS[ctx.plan.d]
    columns, nan = _columns(ctx), ptx.select(is_bad, -1, 0)
    rows = args["scatter_d_limit" if plan.scatter_d else "m"]
    line, lines, place, places = row, rows, Int32(0), columns
    if plan.layout_d == "col":
        line, lines, place, places = Int32(0), columns, row, rows

    def fill_line(line: Int32) -> None:
        first = place + (place & 1) if format.bits < 8 and plan.store == "direct" else place  # in pairs
        for d in ("d", "d_imag") if plan.planar else ("d",):
            start = args[d] + Int64(batch) * args[f"{d}_batch_pitch"] + Int64(line) * args[f"{d}_pitch"]
            begin, end = (start + (Int64(x) * format.bits + 7 >> 3) for x in (first, places))
            _fill_bytes(ctx.lane, begin, end, nan if format.has_nan and not format.scale else Int32(0))
        if format.scale:
            _fill_scales(ctx, batch, line, place, places, nan)

    flow.when(row < rows, lambda: _strided(line + member, lines, sharers, fill_line))


def _columns(ctx: Context) -> Int32:
    return result_extents(amend(ctx.plan, swap_ab=False), ctx.args)[1]


def _fill_bytes(lane: Int32, begin: Int64, end: Int64, word: Int32) -> None:
    """The lower half of the warp has the bytes before the whole units, and the upper those after."""
    first, last = begin + (_UNIT - 1) & -_UNIT, end & -_UNIT
    is_head = lane < _UNIT
    byte = ptx.select(is_head, begin, last, Int64) + Int64(lane & _UNIT - 1)
    is_ragged = (byte < end) & ((is_head & (byte < first)) | (~is_head & (last >= first)))
    ptx.store("global", byte, 1, (word,), is_ragged)

    def step(at: Int64) -> Int64:
        unit = at + Int64(lane * _UNIT)
        ptx.store("global", unit, _UNIT, (word,) * 4, unit < last)
        return at + 32 * _UNIT

    flow.repeat_while(lambda at: at < last, first, step)


def _fill_scales(ctx: Context, batch: Int32, line: Int32, place: Int32, places: Int32, word: Int32) -> None:
    format = FORMATS[ctx.plan.d]
    start = ctx.args["d_scales"] + Int64(batch) * ctx.args["d_scales_batch_pitch"]
    blocks, size = ptx.ceil_divide(places, format.block), 4 if format.is_blockwise else 1

    def store(first: Int32) -> None:
        block = first + ctx.lane
        ptx.store("global", start + scale_offset(ctx, line, block, blocks), size, (word,), block < blocks)

    _strided(ptx.ceil_divide(place, format.block), blocks, 32, store)
