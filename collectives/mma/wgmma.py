"""Hopper's warpgroup MMA, with both operands in shared memory."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Boolean, Int32

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context, Place, Work
from cutebuild.collectives.mma.descriptors import OperandDescriptors
from cutebuild.collectives.mma.registers import RegisterTile
from cutebuild.collectives.pipelines import Consumer, PipelineState
from cutebuild.spec import geometry, register_budget
from cutebuild.spec.plan import Plan

Metadata = tuple[Int32, int]  # a sparse MMA's word and selector


def mma_elements(plan: Plan) -> str:
    """A's and B's, as an opcode has them."""
    return ".".join("tf32" if plan.kind == "tf32" else plan.multiplied(x).element for x in "ab")


def warpgroup_place(plan: Plan, warp: Int32) -> Place:
    """The first row and column of the warp's warpgroup."""
    tile, (group_n, group_m) = geometry.warp_tile(plan), ptx.divide(warp >> 2, plan.warp_grid[0] // 4)
    return Place(group_m * tile.mma_rows * 64, group_n * tile.columns)


@dataclass(frozen=True)
class Wgmma:
    """Keeps one stage's MMAs in flight while it waits for the next stage."""

    ctx: Context
    acc: RegisterTile
    place: Place
    a: OperandDescriptors
    b: OperandDescriptors

    @staticmethod
    def create(ctx: Context, warp: Int32) -> Wgmma:
        plan, (row, column) = ctx.plan, warpgroup_place(ctx.plan, warp)
        parts = (
            ctx,
            RegisterTile.of_warp(ctx, "acc", plan.acc),
            Place(row + (warp & 3) * 16, column),
            OperandDescriptors.create(ctx, "a", row),
            OperandDescriptors.create(ctx, "b", column),
        )
        if width := register_budget.promotion_columns(plan):
            return PromotingWgmma(
                *parts, RegisterTile(ctx.register_name("partial"), 1, width, "f32").declare()
            )
        return Wgmma(*parts)

    def multiply(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        groups, in_flight = self.groups, self.groups_in_flight

        def stage(k: Int32, states: tuple[PipelineState, ...]) -> tuple[PipelineState, PipelineState]:
            previous, pipe_state = states
            self.await_stage(work, k, stages, pipe_state)
            for group in groups:
                self.issue_group(work, k, pipe_state, group)
                ptx.asm(f"wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned {in_flight};")
                if group is groups[0]:
                    stages.release(previous, k != work.k_begin)
            return pipe_state, stages.pipeline.after(pipe_state)

        last, pipe_state = flow.repeat(work.k_begin, work.k_end, (pipe_state, pipe_state), stage)
        stages.issued()
        ptx.asm("wgmma.wait_group.sync.aligned 0;")
        stages.release(last, None)
        return pipe_state

    def await_stage(self, work: Work, k: Int32, stages: Consumer, pipe_state: PipelineState) -> None:
        stages.pipeline.wait_full(pipe_state)

    @property
    def k_offsets(self) -> range:
        return range(0, self.ctx.plan.tile[2], self.ctx.plan.instruction_k)

    @property
    def groups(self) -> list[range]:
        """A stage's steps, in the runs that are committed together."""
        return [range(len(self.k_offsets))]

    @property
    def groups_in_flight(self) -> int:
        return 1

    def metadata(
        self, work: Work, k: Int32, pipe_state: PipelineState, mma_row: int, steps: range
    ) -> dict[int, Metadata]:
        """That of each step, for a sparse MMA."""
        return {}

    def issue_group(self, work: Work, k: Int32, pipe_state: PipelineState, steps: range) -> None:
        width = self.acc.columns
        metadata = [
            self.metadata(work, k, pipe_state, mma_row, steps) for mma_row in range(self.acc.mma_rows)
        ]
        ptx.asm("wgmma.fence.sync.aligned;")
        for step in steps:
            keep = True if step else k != work.k_begin
            for mma_row, own in enumerate(metadata):
                into = self.acc.operand(mma_row, 0, width)
                self.issue(into, pipe_state, self.k_offsets[step], mma_row, 0, width, keep, own.get(step))

    def issue(
        self,
        into: str,
        pipe_state: PipelineState,
        k_offset: int,
        mma_row: int,
        column: int,
        width: int,
        keep: Boolean | bool,
        metadata: Metadata | None,
        sign: int = 1,
    ) -> None:
        plan = self.ctx.plan
        types = f"{plan.acc}.{mma_elements(plan)}"
        options = {
            "i8": "",
            "f16": f", {sign}, 1, {int(not self.a.tile.k_major)}, {int(not self.b.tile.k_major)}",
        }
        sp, sparsity = (".sp", f"$3, {metadata[1]}, ") if metadata else ("", "")
        ptx.asm(
            "{\n.reg .pred keep;\nsetp.ne.b32 keep, $2, 0;\n"
            f"wgmma.mma_async{sp}.sync.aligned.m64n{width}k{plan.instruction_k}.{types} "
            f"{into}, $0, $1, {sparsity}keep{options.get(plan.kind, f', {sign}, 1')};\n}}",
            self.a.at(pipe_state.stage, k_offset >> plan.sparse, 64 * mma_row),
            self.b.at(pipe_state.stage, k_offset, column),
            Int32(keep),
            *(metadata or ())[:1],
        )


@dataclass(frozen=True)
class PromotingWgmma(Wgmma):
    """FP8 wgmma keeps about 14 bits of its sum, so each stage's part is added up in true f32."""

    partial: RegisterTile

    def multiply(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        width = self.partial.columns
        pieces = [(s, c) for s in range(self.acc.mma_rows) for c in range(0, self.acc.columns, width)]

        def stage(k: Int32, state: tuple[PipelineState, Int32]) -> tuple[PipelineState, Int32]:
            """The next stage is looked at under the MMAs, as the time between them sets the pace."""
            pipe_state, is_full = state
            flow.when(is_full == 0, lambda: stages.pipeline.wait_full(pipe_state))
            after = stages.pipeline.after(pipe_state)
            for piece in pieces:
                self.issue_piece(work, k, pipe_state, *piece)
                ptx.asm("wgmma.commit_group.sync.aligned;")
                if piece == pieces[-1]:
                    is_full = stages.pipeline.test_full(after)
                ptx.asm("wgmma.wait_group.sync.aligned 0;")
                if piece == pieces[-1]:
                    stages.release(pipe_state, None)
                self.promote(*piece)
            return after, is_full

        self.acc.clear()
        pipe_state, _ = flow.repeat(work.k_begin, work.k_end, (pipe_state, Int32(0)), stage)
        stages.issued()
        return pipe_state

    def issue_piece(self, work: Work, k: Int32, pipe_state: PipelineState, mma_row: int, column: int) -> None:
        width, into = self.partial.columns, self.partial.operand(0, 0, self.partial.columns)
        metadata = self.metadata(work, k, pipe_state, mma_row, range(len(self.k_offsets)))
        ptx.asm("wgmma.fence.sync.aligned;")
        for step, k_offset in enumerate(self.k_offsets):
            self.issue(into, pipe_state, k_offset, mma_row, column, width, k_offset > 0, metadata.get(step))

    def promote(self, mma_row: int, column: int) -> None:
        width = self.partial.columns
        sums = zip(self.acc.names(mma_row, column, width), self.partial.names(0, 0, width), strict=True)
        ptx.asm("\n".join(f"add.f32 {total}, {total}, {part};" for total, part in sums))
