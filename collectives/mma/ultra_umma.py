"""SM103's FP4 MMA with K = 96, which reads 48 bytes of each row.

Eight such MMAs cover three stages of 128 bytes, and two of them straddle a pair of stages. What K has left
after its last three goes through the MMA with K = 64, so a ragged K costs no more than on SM100. Only MMAs of
one shape run in order, so those wait until the last with K = 96 is complete.
"""

from __future__ import annotations

from cutlass import Boolean, Int32, Int64, cute

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Work
from cutebuild.collectives.mma import descriptors, tensor_memory
from cutebuild.collectives.mma.descriptors import OperandDescriptors
from cutebuild.collectives.mma.umma import Release, Umma
from cutebuild.collectives.pipelines import Pipeline, PipelineState
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.geometry import ULTRA_K, ULTRA_SCALE_ATOMS, ULTRA_STAGES, ceil_div

_K96 = -(1 << 31)  # bit 31 of the instruction descriptor
_ABSOLUTE_LEADING = 1 << 20  # bit 52 of a matrix descriptor


def _straddling(operand: OperandDescriptors, stage: Int32, k: int, following: Int32) -> Int64:
    """A matrix from element `k` of a stage, whose rows go on at the start of the following stage."""
    first, step = operand.low & 0x3FFF, operand.tile.bytes >> 4
    start, rest = first + stage * step + k // 32, first + following * step
    return descriptors.descriptor(start | rest << 16, operand.high | _ABSOLUTE_LEADING)


class UltraUmma(Umma):
    """Scales arrive with their stage, and pass through three atoms' worth of tensor memory in turn."""

    step_k = 64  # of what is left after the last three stages

    def multiply(
        self, work: Work, pipeline: Pipeline, pipe_state: PipelineState, acc: Int32, release: Release
    ) -> PipelineState:
        def three_stages(index: Int32, pipe_state: PipelineState) -> PipelineState:
            pipe_states: list[PipelineState] = []
            for _ in range(ULTRA_STAGES):
                pipe_states.append(pipe_state)
                pipeline.wait_full(pipe_state)
                tensor_memory.fence_after_sync()
                with cute.arch.elect_one():
                    self.multiply_into_last(pipe_states, work, acc, index != 0, release)
                pipe_state = pipeline.after(pipe_state)
            return pipe_state

        count = ptx.divide(work.k_end - work.k_begin, ULTRA_STAGES)[0]
        pipe_state = flow.repeat(0, count, pipe_state, three_stages)
        rest = work.k_begin + count * ULTRA_STAGES
        flow.when(
            (count > 0) & (rest < work.k_end), lambda: pipeline.wait_released(pipeline.before(pipe_state, 1))
        )
        return flow.repeat(rest, work.k_end, pipe_state, self.step(work, pipeline, acc, release))

    def multiply_into_last(
        self, pipe_states: list[PipelineState], work: Work, acc: Int32, keep: Boolean, release: Release
    ) -> None:
        """The MMAs that end in the last of these stages. Each stage is released after its last reader."""
        k_offset, atom_k = self.a.tile.k, 4 * FORMATS[self.ctx.plan.a].block
        arrived = len(pipe_states) * k_offset
        for start in range((arrived - k_offset) // ULTRA_K * ULTRA_K, arrived - ULTRA_K + 1, ULTRA_K):
            end = start + ULTRA_K
            for atom in range(ceil_div(start, atom_k), ceil_div(end, atom_k)):
                holder, k_atom = divmod(atom, k_offset // atom_k)
                self.copy_scales(pipe_states[holder].stage, k_atom, atom % ULTRA_SCALE_ATOMS)
            index, k = divmod(start, k_offset)
            a, b = (
                _straddling(x, pipe_states[index].stage, k, pipe_states[-1].stage) for x in (self.a, self.b)
            )
            self.issue(work, acc, (a, b), start % (ULTRA_SCALE_ATOMS * atom_k), start > 0 or keep, _K96)
            if k + ULTRA_K >= k_offset:
                release(pipe_states[index])
