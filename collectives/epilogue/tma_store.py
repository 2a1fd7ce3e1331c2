"""The store by TMA. Each warp stages and sends its own subtiles, and waits for no other.

TMA clips a store only at the tensor's edges, and there only to whole units of 16 bytes. The warp itself
copies out a subtile in which a group ends, or a line ends within such a unit.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cutlass import Boolean, Int32, Int64, cute

from cutebuild.collectives import flow, ptx, tensor_maps
from cutebuild.collectives.contracts import Arguments, Context, result_extents
from cutebuild.collectives.epilogue.region import Region
from cutebuild.collectives.epilogue.staging import line_bytes_of, shape, stage, transposes
from cutebuild.collectives.epilogue.subtile import Subtile
from cutebuild.spec import store_tiles
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan
from cutebuild.spec.widths import widths

_UNIT = 16  # bytes


def _coordinate(plan: Plan, places: Int32) -> Int32:
    """The map counts elements, or the bytes that narrow ones fill."""
    bits = FORMATS[plan.d].bits
    return places if bits >= 8 else ptx.ceil_divide(places * (bits // 2), 4)


def coordinates(region: Region, subtile: Subtile) -> tuple[Int32, Int32, Int32]:
    batch = tensor_maps.batch_coordinate(region.work.batch, region.ctx.args["d_batch_pitch"])
    return _coordinate(region.ctx.plan, subtile.place), subtile.line, batch


@dataclass(frozen=True)
class TmaWrite:
    ctx: Context

    @staticmethod
    def maps(plan: Plan, args: Arguments) -> dict[str, Any]:
        unit, (rows, columns) = max(8, FORMATS[plan.d].bits), result_extents(plan, args)
        places, lines = (columns, rows) if plan.layout_d == "row" else (rows, columns)
        tensor = tensor_maps.Tiled(
            args["d"],
            f"u{unit}",
            (_coordinate(plan, places), lines),
            (args["d_pitch"],),
            (line_bytes_of(plan) * 8 // unit, shape(plan)[0]),
            (args["batches"], args["d_batch_pitch"]),
            line_bytes_of(plan),
        )
        return {"d": tensor_maps.encode(tensor)}

    transposes = staticmethod(transposes)

    def begin(self) -> Int32:
        return Int32(0)

    def write(self, region: Region, subtile: Subtile, buffer: Int32) -> Int32:
        ctx, staging = region.ctx, self.acquire(buffer)
        stage(ctx, subtile, staging)
        whole = suits_tma(ctx.plan, subtile)
        buffer = self.send(ctx, coordinates(region, subtile), buffer, whole)
        flow.when(whole, lambda: None, lambda: _copy_out(region, subtile, staging))
        return buffer

    def address(self, buffer: Int32) -> Int32:
        plan, start = self.ctx.plan, self.ctx.start_of("staging")
        return start + (self.ctx.warp * plan.store_buffers + buffer) * store_tiles.subtile_bytes(plan)

    def acquire(self, buffer: Int32) -> Int32:
        """The buffer's address, once TMA has read what it held."""
        with cute.arch.elect_one():
            ptx.asm(f"cp.async.bulk.wait_group.read {self.ctx.plan.store_buffers - 1};")
        cute.arch.sync_warp()
        return self.address(buffer)

    def send(self, ctx: Context, at: tuple[Int32, ...], buffer: Int32, only_if: Boolean) -> Int32:
        """Gives the next buffer."""
        ptx.fence_async_shared()
        if ctx.plan.c:  # which may be D itself, and was read by ordinary loads
            ptx.asm("fence.proxy.async.global;")
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            tensor_maps.store(ctx.maps["d"], at, self.address(buffer), only_if)
            ptx.asm("cp.async.bulk.commit_group;")
        last = ctx.plan.store_buffers - 1
        return ptx.select(buffer == last, 0, buffer + 1) if last else buffer

    def catch_up(self) -> None:
        pass

    def end(self, _: Int32) -> None:
        with cute.arch.elect_one():
            ptx.asm("cp.async.bulk.wait_group.read 0;")


def suits_tma(plan: Plan, subtile: Subtile) -> Boolean:
    (height, width), ragged = shape(plan), plan.has_ragged_rows
    suits = subtile.places - subtile.place >= width
    if widths(plan.epilogue).joined and widths(plan.epilogue).pairing == "halves":  # the first ends early too
        suits &= subtile.lines - subtile.line >= height
        return suits if subtile.first_line is None else suits & (subtile.line >= subtile.first_line)
    if ragged and plan.layout_d == ("col", "row")[plan.m_axis]:  # then its lines are what ends early
        return suits
    suits |= subtile.places * FORMATS[plan.d].bits & 8 * _UNIT - 1 == 0
    if subtile.first_line is not None:
        suits &= subtile.line >= subtile.first_line
    return suits & (subtile.lines - subtile.line >= height) if ragged else suits


def _copy_out(region: Region, subtile: Subtile, staging: Int32) -> None:
    ctx, plan = region.ctx, region.ctx.plan
    (height, width), swizzle_bytes, bits = shape(plan), line_bytes_of(plan), FORMATS[plan.d].bits
    window = region.window(region.aux_tensor("d"))
    lines = ptx.maximum(ptx.minimum(subtile.lines - subtile.line, height), 0)
    line_bytes = ptx.maximum(ptx.minimum(subtile.places - subtile.place, width), 0) * bits + 7 >> 3

    def copy_units(round: Int32) -> None:
        line, byte = ptx.divide((32 * round + ctx.lane) * _UNIT, swizzle_bytes)
        inside = line < lines
        if subtile.first_line is not None:
            inside &= subtile.line + line >= subtile.first_line
        left = ptx.select(inside, line_bytes - byte, 0)
        source = staging + ptx.swizzled(line, byte, swizzle_bytes)
        target = window.start + Int64(subtile.line + line) * window.pitch
        target += (Int64(subtile.place) * bits >> 3) + Int64(byte)

        def copy_byte(i: Int32) -> None:
            ptx.store("global", target + Int64(i), 1, ptx.load_shared(source + i, 1))

        flow.when(
            left >= _UNIT,
            lambda: ptx.store("global", target, _UNIT, ptx.load_shared(source, _UNIT)),
            lambda: flow.for_each(left, copy_byte),
        )

    flow.for_each(ptx.ceil_divide(lines * swizzle_bytes, 32 * _UNIT), copy_units)
    cute.arch.sync_warp()
