"""int4 weights, as A or as B, against e4m3 on the FP8 warp MMA. No weight is rounded.

The activations are read as any FP8 operand is. A group's products are summed apart, and scaled in f32.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from cutlass import Int32

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Context, Place, Work
from cutebuild.collectives.mma.conversion import E4m3Converter, spread
from cutebuild.collectives.mma.registers import RegisterTile
from cutebuild.collectives.mma.warp_mma import Fragment, FragmentReader, WarpMma
from cutebuild.collectives.pipelines import Consumer, PipelineState
from cutebuild.spec import geometry


class CodeReader(FragmentReader):
    """Weights become e4m3 fragments. A run's last has the scales too, each lane those of every 32nd row."""

    def read(self, work: Work, k: Int32, stage: Int32, step: int, previous: Fragment | None) -> Fragment:
        source, lane, plan = E4m3Converter(self.ctx, self.operand), self.ctx.lane, self.ctx.plan
        if source.format.bits == 8:
            return super().read(work, k, stage, step, previous)
        k_offset, rows, is_a = step * plan.instruction_k, range(0, self.rows, 8), self.operand == "a"
        first = source.address(stage, self.first_row + (lane >> 2), k_offset)
        stored = [ptx.load_shared(first + row * source.tile.swizzle_bytes, 16) for row in rows]
        blocks = zip(stored[::2], stored[1::2], strict=True) if is_a else zip(stored)
        registers = tuple(source.fragment(x, half) for block in blocks for half in (0, 1) for x in block)
        if not source.format.scale or (k_offset + plan.instruction_k) % geometry.int4_run(plan):
            return Fragment(registers, ())
        own = (self.first_row + ptx.minimum(row + lane, self.rows - 1) for row in range(0, self.rows, 32))
        return Fragment(registers, tuple(source.scale_word(work, k, stage, row, k_offset) for row in own))


@dataclass(frozen=True)
class _Runs(WarpMma):
    """Sums each run in its own accumulator, which it then scales and adds to the `total`."""

    total: RegisterTile
    readers = CodeReader, CodeReader

    def issue(self, step: int, a: Fragment, b: Fragment) -> None:
        plan, partial = self.ctx.plan, self.acc
        if step * plan.instruction_k % geometry.int4_run(plan) == 0:
            partial.clear()
        super().issue(step, a._replace(scales=()), b._replace(scales=()))
        if a.scales or b.scales:
            self.promote(a.scales, b.scales)

    def promote(self, of_rows: Sequence[Int32], of_columns: Sequence[Int32]) -> None:
        lane, partial = self.ctx.lane, self.acc
        if of_rows:
            scales = [spread(of_rows, row, lane >> 2) for row in range(0, 16 * partial.mma_rows, 8)]
        else:
            columns = range(0, partial.columns, 8)
            scales = [spread(of_columns, at, 2 * (lane & 3) + odd) for at in columns for odd in (0, 1)]
        lines = []
        for mma_row in range(partial.mma_rows):
            totals, parts = (x.names(mma_row, 0, partial.columns) for x in (self.total, partial))
            for i, (total, part) in enumerate(zip(totals, parts, strict=True)):
                which = 2 * mma_row + (i >> 1 & 1) if of_rows else i // 4 * 2 + (i & 1)
                lines.append(f"fma.rn.f32 {total}, {part}, ${which}, {total};")
        ptx.asm("\n".join(lines), *scales)


class _Unscaled(WarpMma):
    readers = CodeReader, CodeReader


@dataclass(frozen=True)
class Int4Fp8WarpMma:
    """Weights with no scales need no second accumulator."""

    math: WarpMma
    acc: RegisterTile
    place: Place

    @staticmethod
    def create(ctx: Context, warp: Int32) -> Int4Fp8WarpMma:
        plain = _Unscaled.create(ctx, warp)
        if not geometry.scales_int4_sums(ctx.plan):
            return Int4Fp8WarpMma(plain, plain.acc, plain.place)
        part = RegisterTile.of_warp(ctx, "part")
        return Int4Fp8WarpMma(_Runs(ctx, part, plain.place, plain.acc), plain.acc, plain.place)

    def multiply(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        self.acc.clear()
        return self.math.multiply(work, stages, pipe_state)
