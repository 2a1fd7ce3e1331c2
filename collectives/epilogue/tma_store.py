"""The store through shared memory. Each warp stages and sends its own patches, and waits for no other."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cutlass import Int32, cute

from cutebuild.collectives import convert, ptx, tensor_maps
from cutebuild.collectives.contracts import Arguments, Context, Work
from cutebuild.collectives.epilogue.patch import Patch, pieces
from cutebuild.spec import geometry
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan


def _box(plan: Plan) -> tuple[int, int, int]:
    """A patch's lines, the bytes in each, and the bits that one step of the map's coordinates covers."""
    lines, places = plan.patch if plan.layout_d == "row" else plan.patch[::-1]
    bits = FORMATS[plan.d].bits
    return lines, places * bits // 8, max(8, bits)


def _units(plan: Plan, places: Int32) -> Int32:
    bits = FORMATS[plan.d].bits
    return places if bits >= 8 else ptx.ceil_divide(places * (bits // 2), 4)


@dataclass(frozen=True)
class TmaStore:
    ctx: Context

    @staticmethod
    def tensor_maps(plan: Plan, args: Arguments) -> dict[str, Any]:
        lines, line_bytes, unit = _box(plan)
        places, extent = (args["n"], args["m"]) if plan.layout_d == "row" else (args["m"], args["n"])
        map = tensor_maps.batched_map(
            args["d"],
            f"u{unit}",
            (_units(plan, places), extent),
            (args["d_pitch"],),
            (line_bytes * 8 // unit, lines),
            (args["batches"], args["d_batch_pitch"]),
            line_bytes,
        )
        return {"d": map}

    def begin(self) -> Int32:
        return Int32(0)

    def write(self, work: Work, patch: Patch, buffer: Int32) -> Int32:
        ctx, plan = self.ctx, self.ctx.plan
        first = ctx.smem + geometry.smem_map(plan).staging
        staging = first + (ctx.warp * plan.store_buffers + buffer) * geometry.patch_bytes(plan)
        with cute.arch.elect_one():
            ptx.asm(f"cp.async.bulk.wait_group.read {plan.store_buffers - 1};")
        cute.arch.sync_warp()
        (self.stage_matrices if FORMATS[plan.d].bits == 16 else self.stage_pieces)(patch, staging)
        ptx.fence_async_shared()
        cute.arch.sync_warp()
        with cute.arch.elect_one():
            batch = tensor_maps.batch_coordinate(work.batch, ctx.args["d_batch_pitch"])
            tensor_maps.store(ctx.maps["d"], (_units(plan, patch.place), patch.line, batch), staging)
            ptx.asm("cp.async.bulk.commit_group;")
        return (
            ptx.select(buffer == plan.store_buffers - 1, 0, buffer + 1) if plan.store_buffers > 1 else buffer
        )

    def end(self, _: Int32) -> None:
        with cute.arch.elect_one():
            ptx.asm("cp.async.bulk.wait_group.read 0;")

    def stage_matrices(self, patch: Patch, staging: Int32) -> None:
        """stmatrix takes up to four squares, and from each lane the address of one line of one."""
        lane, span, element = self.ctx.lane, _box(self.ctx.plan)[1], self.ctx.plan.d
        down, across = min(2, len(patch.squares)), min(2, len(patch.squares[0]))
        right, lower = ptx.divide(lane >> 3 & down * across - 1, down)
        for i in range(0, len(patch.squares), down):
            for j in range(0, len(patch.squares[0]), across):
                pairs = [patch.squares[i + di][j + dj] for dj in range(across) for di in range(down)]
                ptx.asm(
                    f"stmatrix.sync.aligned.m8n8.x{len(pairs)}.shared.b16 [$0+{8 * i * span}], "
                    f"{ptx.vector('$', len(pairs), 1)};",
                    staging + ptx.swizzled(8 * lower + (lane & 7), 16 * (j + right), span),
                    *(convert.encode_pair(*pair, element)[0] for pair in pairs),
                )

    def stage_pieces(self, patch: Patch, staging: Int32) -> None:
        lane, span, format = self.ctx.lane, _box(self.ctx.plan)[1], FORMATS[self.ctx.plan.d]
        for line, place, pair in patch:
            for piece in pieces(pair, format.element, lane):
                offset = ptx.swizzled(lane >> 2, place * format.bits // 8 + piece.offset, span) + line * span
                ptx.store("shared", staging + offset, piece.size, piece.words, piece.only_if)
