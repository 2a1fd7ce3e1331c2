"""wgmma with A from registers. A subclass says how a warp gets its fragments out of the stage."""

from __future__ import annotations

from typing import Any

from cutlass import Int32

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.collectives.mma.wgmma import Wgmma, mma_elements
from cutebuild.collectives.pipelines import Consumer, PipelineState


class RegisterAWgmma(Wgmma):
    """One group of MMAs is in flight while the next group's fragments are made."""

    @classmethod
    def create(cls, ctx: Context, warp: Int32) -> Wgmma:
        return cls(**vars(Wgmma.create(ctx, warp)))

    @property
    def group_steps(self) -> int:
        raise NotImplementedError

    def fragments(self, work: Work, k: Int32, stage: Int32, mma_row: int, steps: range) -> list[list[Int32]]:
        """The lane's four registers for each step."""
        raise NotImplementedError

    @property
    def groups(self) -> list[range]:
        size = self.group_steps
        return [range(first, first + size) for first in range(0, len(self.k_offsets), size)]

    def multiply(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        return super().multiply(work, stages.after_reads(), pipe_state)

    def issue_group(self, work: Work, k: Int32, pipe_state: PipelineState, steps: range) -> None:
        """One block of text, so that no work on a fragment can be moved past the fence."""
        plan, width, stage = self.ctx.plan, self.acc.columns, pipe_state.stage
        rows = [self.fragments(work, k, stage, mma_row, steps) for mma_row in range(self.acc.mma_rows)]
        opcode = (
            f"wgmma.mma_async.sync.aligned.m64n{width}k{plan.instruction_k}.{plan.acc}.{mma_elements(plan)}"
        )
        options = "1, 1, 0" if plan.kind == "f16" else "1, 1"
        lines = ["{\n.reg .pred keep;\nsetp.ne.b32 keep, $0, 0;\nwgmma.fence.sync.aligned;"]
        inputs: list[Any] = [Int32(True if steps.start else k != work.k_begin)]
        for i, step in enumerate(steps):
            descriptor = f"${len(inputs)}"
            inputs.append(self.b.at(stage, self.k_offsets[step]))
            for mma_row, fragments in enumerate(rows):
                into, a = self.acc.operand(mma_row, 0, width), ptx.vector("$", 4, len(inputs))
                lines.append(f"{opcode} {into}, {a}, {descriptor}, {1 if i else 'keep'}, {options};")
                inputs += fragments[i]
        ptx.asm("\n".join([*lines, "}"]), *inputs)
