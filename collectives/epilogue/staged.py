"""The store through shared memory without TMA: neighbouring lanes write neighbouring units of 16 bytes."""

from __future__ import annotations

from typing import Any

from cutlass import Int32, Int64, cute

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context
from cutebuild.collectives.epilogue.direct import DirectWrite
from cutebuild.collectives.epilogue.region import Region
from cutebuild.collectives.epilogue.staging import shape, stage, transposes
from cutebuild.collectives.epilogue.subtile import Subtile
from cutebuild.spec import store_tiles
from cutebuild.spec.formats import FORMATS

_UNIT = 16  # bytes


class StagedWrite(DirectWrite):
    transposes = staticmethod(transposes)

    @staticmethod
    def destination(ctx: Context, subtile: Subtile, line: Int32, exists: Any = True) -> Int32:
        """The line of D that one of the subtile's goes to, or -1."""
        own = subtile.line + line
        inside = own < subtile.lines if exists is True else (own < subtile.lines) & exists
        return ptx.select(
            inside if subtile.first_line is None else inside & (own >= subtile.first_line), own, -1
        )

    def write(self, region: Region, subtile: Subtile, state: tuple[()]) -> tuple[()]:
        ctx, plan, window = region.ctx, region.ctx.plan, region.window(region.aux_tensor("d"))
        (height, width), bits = shape(plan), FORMATS[plan.d].bits
        line_bytes = width * bits // 8
        staging = ctx.start_of("staging") + ctx.warp * store_tiles.subtile_bytes(plan)
        firsts = range(0, height * line_bytes, 32 * _UNIT)
        units = [ptx.divide(first + ctx.lane * _UNIT, line_bytes) for first in firsts]
        exists: list[Any] = [
            first + 32 * _UNIT <= height * line_bytes or line < height
            for first, (line, _) in zip(firsts, units, strict=True)
        ]
        rows = [self.destination(ctx, subtile, line, x) for (line, _), x in zip(units, exists, strict=True)]
        cute.arch.sync_warp()
        stage(ctx, subtile, staging)
        cute.arch.sync_warp()
        filled = ptx.maximum(ptx.minimum(subtile.places - subtile.place, width), 0) * bits + 7 >> 3
        start = window.start + (Int64(subtile.place) * bits >> 3)
        sources = [staging + ptx.swizzled(line, byte, line_bytes) for line, byte in units]
        words = [
            ptx.load_shared(source, _UNIT, None if x is True else x)
            for source, x in zip(sources, exists, strict=True)
        ]
        for (_, byte), row, unit in zip(units, rows, words, strict=True):
            target = start + Int64(row) * window.pitch + Int64(byte)
            ptx.store("global", target, _UNIT, unit, (row >= 0) & (filled - byte >= _UNIT))

        def last_bytes(line: Int32) -> None:
            """Of the unit within which the lines end: a lane for each."""
            row, byte = self.destination(ctx, subtile, line), (filled & -_UNIT) + ctx.lane
            source, inside = staging + ptx.swizzled(line, byte, line_bytes), (row >= 0) & (byte < filled)
            target = start + Int64(row) * window.pitch + Int64(byte)
            ptx.store("global", target, 1, ptx.load_shared(source, 1, inside), inside)

        flow.when(filled & _UNIT - 1 != 0, lambda: flow.for_each(height, last_bytes))
        return state
