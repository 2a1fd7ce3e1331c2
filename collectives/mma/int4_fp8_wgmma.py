"""int4 weights as A against e4m3, on the FP8 MMA. The codes are e4m3 numbers, so no weight is rounded.

Each warp converts its own rows in registers. A group's products are summed apart, and scaled in f32.
"""

from __future__ import annotations

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from cutlass import Float32, Int32

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.collectives.mma.conversion import E4m3Converter
from cutebuild.collectives.mma.wgmma import PromotingWgmma, Wgmma
from cutebuild.collectives.pipelines import Consumer, PipelineState

_STEP = 32  # of K, in one MMA: 16 bytes of a row, of which lane t needs halfwords t and t + 4
_LONGEST_RUN = 128  # as for any FP8 product


class Run(NamedTuple):
    """Steps of K whose weights, in one row of MMAs, share their scales."""

    mma_row: int
    k_offsets: range


@dataclass(frozen=True)
class Int4Fp8Wgmma(PromotingWgmma):
    @classmethod
    def create(cls, ctx: Context, warp: Int32) -> Wgmma:
        return cls(**vars(Wgmma.create(ctx, warp)))

    @property
    def source(self) -> E4m3Converter:
        return E4m3Converter(self.ctx, "a")

    def rows(self, run: Run) -> list[Int32]:
        return [self.place.row + (self.ctx.lane >> 2) + 64 * run.mma_row + half for half in (0, 8)]

    def fragments(self, stage: Int32, run: Run) -> list[Int32]:
        """Four registers for each step."""
        first_row, pitch = self.place.row + (self.ctx.lane >> 2), self.source.tile.swizzle_bytes
        found: list[Int32] = []
        for k_offset in run.k_offsets:
            start = self.source.address(stage, first_row, k_offset)
            rows = [ptx.load_shared(start + (64 * run.mma_row + below) * pitch, 16) for below in (0, 8)]
            found += (self.source.fragment(words, half) for half in (0, 1) for words in rows)
        return found

    def scales(self, work: Work, k: Int32, stage: Int32, run: Run) -> list[Float32]:
        return [self.source.f32_scale(work, k, stage, row, run.k_offsets.start) for row in self.rows(run)]

    def issue_run(self, stage: Int32, run: Run, column: int, fragments: list[Int32]) -> None:
        """One block of text, so that no work on a fragment can be moved past the fence."""
        width, lines = self.partial.columns, ["wgmma.fence.sync.aligned;"]
        opcode = f"wgmma.mma_async.sync.aligned.m64n{width}k{_STEP}.f32.e4m3.e4m3"
        for i in range(len(run.k_offsets)):
            into, a = self.partial.operand(0, 0, width), ptx.vector("$", 4, 4 * i)
            lines.append(f"{opcode} {into}, {a}, ${len(fragments) + i}, {int(i > 0)}, 1, 1;")
        descriptors = (self.b.at(stage, k_offset, column) for k_offset in run.k_offsets)
        ptx.asm("\n".join([*lines, "wgmma.commit_group.sync.aligned;"]), *fragments, *descriptors)

    def add_scaled(self, run: Run, column: int, scales: list[Float32]) -> None:
        width = self.partial.columns
        sums = zip(self.acc.names(run.mma_row, column, width), self.partial.names(0, 0, width), strict=True)
        lines = (
            f"fma.rn.f32 {total}, {part}, ${i >> 1 & 1}, {total};" for i, (total, part) in enumerate(sums)
        )
        ptx.asm("\n".join(lines), *scales)

    def multiply(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        """The next run is converted among this one's additions. Doing it under the MMAs gained nothing."""
        stages, plan, columns = (
            stages.after_reads(),
            self.ctx.plan,
            range(0, self.acc.columns, self.partial.columns),
        )
        length = gcd(self.source.grain if self.source.format.scale else 0, _LONGEST_RUN)
        runs = [
            Run(mma_row, range(first, first + length, _STEP))
            for first in range(0, plan.tile[2], length)
            for mma_row in range(self.acc.mma_rows)
        ]

        def stage(k: Int32, state: tuple[PipelineState, list[Int32]]) -> tuple[PipelineState, list[Int32]]:
            pipe_state, fragments = state
            after, has_more = stages.pipeline.after(pipe_state), k + 1 < work.k_end
            for run, following in zip(runs, [*runs[1:], None], strict=True):
                for column in columns:
                    self.issue_run(pipe_state.stage, run, column, fragments)
                    if column == 0:
                        scales = self.scales(work, k, pipe_state.stage, run)
                    ptx.asm("wgmma.wait_group.sync.aligned 0;")
                    if column == columns[-1] and following:
                        fragments = self.fragments(pipe_state.stage, following)
                    elif column == columns[-1]:
                        flow.when(has_more, lambda: stages.pipeline.wait_full(after))
                        fragments = self.fragments(
                            ptx.select(has_more, after.stage, pipe_state.stage), runs[0]
                        )
                        stages.release(pipe_state, None)
                    self.add_scaled(run, column, scales)
            return after, fragments

        self.acc.clear()
        stages.pipeline.wait_full(pipe_state)
        first = pipe_state, self.fragments(pipe_state.stage, runs[0])
        pipe_state, _ = flow.repeat(work.k_begin, work.k_end, first, stage)
        stages.issued()
        return pipe_state
