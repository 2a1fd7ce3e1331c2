"""Mixed-input wgmma with A from registers: each warp converts its own rows of weights, and makes no copy.

B is read from shared memory in the order of K, so a lane needs the pairs 2t and 2t + 8 of every 16 weights.
The four lanes of a row all read the same 16 bytes, and each picks its own.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache
from typing import Any

from cutlass import Int32

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.collectives.mma.conversion import Converter
from cutebuild.collectives.mma.wgmma import Wgmma, mma_elements
from cutebuild.collectives.pipelines import Consumer, PipelineState
from cutebuild.spec import geometry

_CHUNK_BYTES = 16
_STEP = 16  # of K, in one MMA


@dataclass(frozen=True)
class RegisterWgmma(Wgmma):
    """One group of MMAs is in flight while the next group's weights are converted."""

    @staticmethod
    def create(ctx: Context, warp: Int32) -> Wgmma:
        return RegisterWgmma(**vars(Wgmma.create(ctx, warp)))

    @property
    def groups(self) -> list[range]:
        size = geometry.converted_steps(self.ctx.plan)
        return [range(first, first + size) for first in range(0, len(self.k_offsets), size)]

    def multiply(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        return super().multiply(work, stages.after_reads(), pipe_state)

    def own_pairs(self, work: Work, k: Int32, stage: Int32, row: int, steps: range) -> list[Int32]:
        """Two for each step, of the lane's row that lies `row` below its first."""
        source, lane = Converter(self.ctx, "a"), self.ctx.lane
        format, first_row, t = source.format, self.place.row + (lane >> 2), lane & 3
        pairs: list[Int32] = []
        for k_offset in range(_STEP * steps.start, _STEP * steps.stop, 8 * _CHUNK_BYTES // format.bits):
            address = source.address(stage, first_row, k_offset) + row * source.tile.swizzle_bytes
            words = ptx.load_shared(address, _CHUNK_BYTES)
            own = 0x40 + 0x11 * t if format.bits == 4 else 0x10 + 0x22 * t  # two bytes of each eight
            first, second = (ptx.permute(words[i], words[i + 1], own) for i in (0, 2))
            pairs += source.pairs(ptx.permute(first, second, 0x5410), None)
        if not format.scale:
            return pairs
        scale = cache(lambda block: source.scale(work, k, stage, first_row + row, block * format.block))
        blocks = ((steps.start + i // 2) * _STEP // format.block for i in range(len(pairs)))
        return [source.scaled(pair, scale(block)) for pair, block in zip(pairs, blocks, strict=True)]

    def issue_group(self, work: Work, k: Int32, pipe_state: PipelineState, steps: range) -> None:
        """One block of text, so that no conversion can be moved past the fence."""
        plan, width, stage = self.ctx.plan, self.acc.columns, pipe_state.stage
        rows = [
            [self.own_pairs(work, k, stage, 64 * mma_row + half, steps) for half in (0, 8)]
            for mma_row in range(self.acc.mma_rows)
        ]
        opcode = f"wgmma.mma_async.sync.aligned.m64n{width}k{_STEP}.{plan.acc}.{mma_elements(plan)}"
        lines = ["{\n.reg .pred keep;\nsetp.ne.b32 keep, $0, 0;\nwgmma.fence.sync.aligned;"]
        inputs: list[Any] = [Int32(True if steps.start else k != work.k_begin)]
        for i, step in enumerate(steps):
            descriptor = f"${len(inputs)}"
            inputs.append(self.b.at(stage, _STEP * step))
            for mma_row, halves in enumerate(rows):
                into, a = self.acc.operand(mma_row, 0, width), ptx.vector("$", 4, len(inputs))
                lines.append(f"{opcode} {into}, {a}, {descriptor}, {1 if i else 'keep'}, 1, 1, 0;")
                inputs += [pairs[2 * i + j] for j in (0, 1) for pairs in halves]
        ptx.asm("\n".join([*lines, "}"]), *inputs)
