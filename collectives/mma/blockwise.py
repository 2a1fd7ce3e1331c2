"""FP8 with f32 scales, which no MMA applies: each stage's sum is scaled and added up in registers.

A stage is one block of K, and the scales may have any strides. wgmma finds them in the stage. The other MMAs
fetch them straight from global memory, one stage ahead. Like the accumulator, they live in named registers.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64

from cutebuild.collectives import indices, ptx
from cutebuild.collectives.contracts import Context, Place, Work, row_of_a, row_of_b, rows_of
from cutebuild.collectives.mma.registers import RegisterTile
from cutebuild.collectives.mma.warp_mma import WarpMma
from cutebuild.collectives.mma.wgmma import PromotingWgmma, Wgmma
from cutebuild.collectives.pipelines import Consumer, PipelineState
from cutebuild.spec import geometry, indexing
from cutebuild.spec.formats import FORMATS


@dataclass(frozen=True)
class Scales:
    """A lane's scales: one for each of its rows, and then those of B.

    Where runs of columns share a scale, every lane holds each run's. Otherwise lane i holds the scale of
    every 32nd column from i on, and shuffles bring them where they are used.
    """

    ctx: Context
    place: Place

    @property
    def names(self) -> tuple[str, str]:
        """Those of the present scales and the next."""
        return self.ctx.register_name("scale"), self.ctx.register_name("ahead")

    @property
    def rows(self) -> list[int]:
        return geometry.warp_tile(self.ctx.plan).row_offsets

    @property
    def run(self) -> int:
        return geometry.columns_per_scale(self.ctx.plan)

    @property
    def columns(self) -> range:
        return range(0, geometry.warp_tile(self.ctx.plan).columns, self.run or 32)

    def declare(self) -> Scales:
        """Call once, outside every branch and loop."""
        ptx.asm("\n".join(f".reg .b32 {name}<{len(self.rows) + len(self.columns)}>;" for name in self.names))
        return self

    def fetch(self, work: Work, k: Int32) -> None:
        """Start loading a K tile's scales."""
        ctx = self.ctx.within(work) if self.ctx.plan.group_by == "list" else self.ctx
        first_row = self.place.row + (ctx.lane >> 2)
        first_column = self.place.column + (0 if self.run else ctx.lane)
        places = [
            *(("a", row_of_a(ctx, work, first_row + row)) for row in self.rows),
            *(("b", row_of_b(ctx, work, first_column + column)) for column in self.columns),
        ]
        for i, (operand, row) in enumerate(places):
            load = f"ld.global.b32 {self.names[1]}{i}, [$0];"
            if name := indexing.gathered(ctx.plan).get(operand):
                entry = indices.read_once(ctx, name, row, row < rows_of(ctx.within(work).args, operand))
                row = indices.checked(ctx, name, entry)
                address = _line_address(ctx, work, operand, row, _block(ctx, operand, k))
                ptx.asm(f"mov.b32 {self.names[1]}{i}, 0;\n@$1 {load}", address, row >= 0)
            else:
                ptx.asm(load, scale_address(ctx, work, operand, row, k))

    def advance(self, work: Work, k: Int32) -> None:
        """Make those that were fetched last the present ones, and fetch the next."""
        (now, ahead), count = self.names, len(self.rows) + len(self.columns)
        ptx.asm("\n".join(f"mov.b32 {now}{i}, {ahead}{i};" for i in range(count)))
        self.fetch(work, k + 1)

    def read(self, work: Work, pipe_state: PipelineState) -> None:
        """Make a stage's the present ones, where a loader has put them there."""
        ctx, (rows, _) = self.ctx, geometry.staged_scales(self.ctx.plan)
        start = ctx.start_of("f32_scales") + scale_slot(ctx, pipe_state) * (
            ctx.layout.regions["f32_scales"].bytes // 2
        )
        of_a = start + 4 * (scale_skew(ctx, work) + self.place.row + (ctx.lane >> 2))
        first = ptx.divide(self.place.column, self.run)[0] if self.run else self.place.column
        last = geometry.warp_tile(ctx.plan).columns - 1
        places = [of_a + 4 * row for row in self.rows]
        for column in self.columns:
            index = column // self.run if self.run else ptx.minimum(column + ctx.lane, last)
            places.append(start + 4 * (rows + first + index))
        for i, place in enumerate(places):
            ptx.asm(f"ld.shared.b32 {self.names[0]}{i}, [$0];", place)

    def add(self, acc: RegisterTile, mma_row: int, column: int, parts: Sequence[str], *inputs: Any) -> None:
        """Add scaled partial sums, which are registers or the `inputs`, to an MMA row from `column` on."""
        lines, lane, totals = [], f"${len(inputs)}", acc.names(mma_row, column, 2 * len(parts))
        for i, (total, part) in enumerate(zip(totals, parts, strict=True)):
            at, half, odd = column + i // 4 * 8, i >> 1 & 1, i & 1
            of_row = f"{self.names[0]}{2 * mma_row + half}"
            of_column = f"{self.names[0]}{len(self.rows) + at // (self.run or 32)}"
            if self.run:
                if not odd and (at == column or at % self.run == 0):
                    lines.append(f"mul.f32 both{half}, {of_row}, {of_column};")
                lines.append(f"fma.rn.f32 {total}, {part}, both{half}, {total};")
                continue
            if not half:
                lines.append(f"add.s32 source, {lane}, {at % 32 + odd};")
                lines.append(f"shfl.sync.idx.b32 own{odd}, {of_column}, source, 31, 0xffffffff;")
            lines.append(f"mul.f32 both0, {of_row}, own{odd};\nfma.rn.f32 {total}, {part}, both0, {total};")
        text = "\n".join(["{", ".reg .b32 both<2>;", ".reg .b32 own<2>;", ".reg .b32 source;", *lines, "}"])
        ptx.asm(text, *inputs, *([] if self.run else [2 * (self.ctx.lane & 3)]))


def scale_slot(ctx: Context, pipe_state: PipelineState) -> Int32:
    """Scales in shared memory have two slots for each stage, so that the loader can run ahead."""
    return pipe_state.stage + pipe_state.phase * ctx.plan.stages


def scale_skew(ctx: Context, work: Work) -> ptx.Int:
    """A group may start at any row, and its slot starts at the multiple of four before that."""
    return work.m & 3 if geometry.staged_scales(ctx.plan)[0] > geometry.cta_tile(ctx.plan)[0] else 0


def scale_address(ctx: Context, work: Work, operand: str, row: Int32, k: Int32) -> Int64:
    """Past an end they are the last scales, and multiply zeros."""
    block, row = _block(ctx, operand, k), ptx.minimum(row, rows_of(ctx.args, operand) - 1)
    line = ptx.divide(row, FORMATS[getattr(ctx.plan, operand)].block_rows)[0]
    return _line_address(ctx, work, operand, line, block)


def _block(ctx: Context, operand: str, k: Int32) -> Int32:
    return ptx.minimum(k, ptx.divide(ctx.args["k"] - 1, FORMATS[getattr(ctx.plan, operand)].block)[0])


def _line_address(ctx: Context, work: Work, operand: str, line: Int32, block: Int32) -> Int64:
    args, name = ctx.args, f"{operand}_scales"
    start = args[name] + Int64(work.batch) * args[f"{name}_batch_pitch"] + Int64(line) * args[f"{name}_pitch"]
    return start + Int64(block) * args[f"{name}_block_pitch"]


@dataclass(frozen=True)
class BlockwiseWgmma(PromotingWgmma):
    scales: Scales

    @classmethod
    def create(cls, ctx: Context, warp: Int32) -> Wgmma:
        plain = Wgmma.create(ctx, warp)
        return cls(**vars(plain), scales=Scales(ctx, plain.place).declare())

    def issue_piece(self, work: Work, k: Int32, pipe_state: PipelineState, mma_row: int, column: int) -> None:
        super().issue_piece(work, k, pipe_state, mma_row, column)
        if mma_row == column == 0:  # under the MMAs
            self.take_scales(work, k, pipe_state)

    def take_scales(self, work: Work, k: Int32, pipe_state: PipelineState) -> None:
        self.scales.read(work, pipe_state)

    def promote(self, mma_row: int, column: int) -> None:
        self.scales.add(self.acc, mma_row, column, self.partial.names(0, 0, self.partial.columns))


class FetchingWgmma(BlockwiseWgmma):
    """Where the stages leave no room for the scales, or a gathering or a user's loader puts none there."""

    def multiply(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        self.scales.fetch(work, work.k_begin)
        return super().multiply(work, stages, pipe_state)

    def take_scales(self, work: Work, k: Int32, pipe_state: PipelineState) -> None:
        self.scales.advance(work, k)


@dataclass(frozen=True)
class BlockwiseWarpMma:
    """The plain MMAs sum one stage at a time, in a second accumulator."""

    plain: WarpMma
    acc: RegisterTile
    place: Place
    scales: Scales

    @staticmethod
    def create(ctx: Context, warp: Int32) -> BlockwiseWarpMma:
        plain = WarpMma.create(ctx, warp)
        total = RegisterTile.of_warp(ctx, "total")
        return BlockwiseWarpMma(plain, total, plain.place, Scales(ctx, plain.place).declare())

    def multiply(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        partial = self.plain.acc

        def promote(k: Int32) -> None:
            self.scales.advance(work, k)
            for mma_row in range(partial.mma_rows):
                self.scales.add(self.acc, mma_row, 0, partial.names(mma_row, 0, partial.columns))
            partial.clear()

        self.scales.fetch(work, work.k_begin)
        self.acc.clear()
        return self.plain.multiply(work, stages, pipe_state, promote)
