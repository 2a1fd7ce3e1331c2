"""Block-scaled output: find each block's scale, store it, and divide by it."""

from __future__ import annotations

from dataclasses import replace

from cutlass import Int32, Int64

from cutebuild.collectives import faults, ptx
from cutebuild.collectives.contracts import Context, result_extents
from cutebuild.collectives.epilogue.ops.base import Fragment, Op, Position
from cutebuild.collectives.epilogue.ops.scattering import destination
from cutebuild.collectives.epilogue.subtile import Pair
from cutebuild.collectives.scaling import block_scale
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.geometry import SCALE_ATOM_BYTES, place_in_scale_atom


def scale_offset(ctx: Context, line: Int32, block: Int32, blocks: Int32) -> Int64:
    if FORMATS[ctx.plan.d].is_blockwise:
        return Int64(line) * ctx.args["d_scales_pitch"] + Int64(block) * ctx.args["d_scales_block_pitch"]
    atom = Int64(line >> 7) * Int64(blocks + 3 >> 2) + Int64(block >> 2)
    return atom * SCALE_ATOM_BYTES + Int64(place_in_scale_atom(line) + (block & 3))


class ScaleBlocks(Op):
    """Blocks run along the fragment's lines, and are scaled as `quantize` does by default."""

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        ctx, subtile = self.region.ctx, args[0].subtile
        format, lane = FORMATS[ctx.plan.d], ctx.lane
        length = result_extents(ctx.plan, ctx.stored_args)[ctx.plan.layout_d == "row"]
        blocks = ptx.ceil_divide(length, format.block)
        scales = ctx.args["d_scales"] + Int64(self.region.work.batch) * ctx.args["d_scales_batch_pitch"]

        def one_block(offset: int, place: int, pairs: list[Pair]) -> list[Pair]:
            line = subtile.line + offset + (lane >> 2)
            if ctx.plan.scatter_d:
                line = destination(ctx, subtile, offset + (lane >> 2))
            values = [value for pair in pairs for value in pair]
            bits, reciprocal = block_scale(format, faults.nan_if_infinite(ptx.largest_magnitude(values, 4)))
            address = scales + scale_offset(
                ctx, line, ptx.divide(subtile.place + place, format.block)[0], blocks
            )
            size = 4 if format.is_blockwise else 1
            writes = (lane & 3 == 0) & subtile.holds(lane, offset, place)
            ptx.store(
                "global", address, size, (bits,), writes & (line >= 0) if ctx.plan.scatter_d else writes
            )
            return [(values[i] * reciprocal, values[i + 1] * reciprocal) for i in range(0, len(values), 2)]

        subtile = subtile.zeroed_outside(lane)  # or it would count towards a last block
        count = format.block // 8
        squares = [
            [pair for j in range(0, len(row), count) for pair in one_block(8 * i, 8 * j, row[j : j + count])]
            for i, row in enumerate(subtile.squares)
        ]
        return Fragment.of(position, replace(subtile, squares=squares))
