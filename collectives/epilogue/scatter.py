"""The stores that write each of the caller's rows where `scatter_d` says. A subtile's lines are such rows."""

from __future__ import annotations

from dataclasses import replace

from cutebuild.collectives import ptx
from cutebuild.collectives.epilogue.direct import DirectWrite, store_subtile
from cutebuild.collectives.epilogue.ops.scattering import destination
from cutebuild.collectives.epilogue.region import Region
from cutebuild.collectives.epilogue.staged import StagedWrite
from cutebuild.collectives.epilogue.subtile import Subtile
from cutebuild.spec.formats import FORMATS


class DirectScatter(DirectWrite):
    def write(self, region: Region, subtile: Subtile, state: tuple[()]) -> tuple[()]:
        ctx, window = region.ctx, region.window(region.aux_tensor("d"))
        for i, squares in enumerate(subtile.squares):
            row = destination(ctx, subtile, 8 * i + (ctx.lane >> 2))
            line, lines = row - (ctx.lane >> 2), ptx.select(row >= 0, row + 1, row)  # each lane's own
            moved = replace(subtile, squares=[squares], line=line, lines=lines, first_line=None)
            store_subtile(ctx.lane, window, FORMATS[ctx.plan.d], moved)
        return state


class StagedScatter(StagedWrite):
    destination = staticmethod(destination)
