"""Mixed-input wgmma with A from registers: each warp converts its own rows of weights, and makes no copy.

B is read from shared memory in the order of K, so a lane needs the pairs 2t and 2t + 8 of every 16 weights.
The four lanes of a row all read the same 16 bytes, and each picks its own.
"""

from __future__ import annotations

from functools import cache, partial

from cutlass import Int32

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Work
from cutebuild.collectives.mma.conversion import Converter, PreparedConverter
from cutebuild.collectives.mma.register_a import RegisterAWgmma
from cutebuild.collectives.pipelines import Consumer, PipelineState
from cutebuild.spec import widening

_CHUNK_BYTES = 16
_STEP = 16  # of K, in one MMA


class RegisterWgmma(RegisterAWgmma):
    @property
    def group_steps(self) -> int:
        return widening.converted_steps(self.ctx.plan)

    @property
    def source(self) -> Converter:
        return Converter(self.ctx, "a")

    def own_words(self, stage: Int32, row: int, steps: range) -> list[Int32]:
        """The elements of `own_pairs` as they are stored."""
        source, lane = self.source, self.ctx.lane
        format, below, found = source.format, row * source.tile.swizzle_bytes, []
        own = 0x40 + 0x11 * (lane & 3) if format.bits == 4 else 0x10 + 0x22 * (lane & 3)  # two bytes of eight
        for k_offset in range(_STEP * steps.start, _STEP * steps.stop, 8 * _CHUNK_BYTES // format.bits):
            address = source.address(stage, self.place.row + (lane >> 2), k_offset)
            words = ptx.load_shared(address + below, _CHUNK_BYTES)
            low, high = (ptx.permute(words[i], words[i + 1], own) for i in (0, 2))
            found.append(ptx.permute(low, high, 0x5410))
        return found

    def own_pairs(self, work: Work, k: Int32, stage: Int32, row: int, steps: range) -> list[Int32]:
        """Two for each step, of the lane's row that lies `row` below its first."""
        source, lane = self.source, self.ctx.lane
        format, first_row, t = source.format, self.place.row + (lane >> 2), lane & 3
        own_words = self.own_words(stage, row, steps)
        if format.scale == "ue4m3":
            count, read = min(len(steps), 4), partial(source.nvfp4_factors, work, k, stage, first_row + row)
            return source.pairs(own_words, [x for step in steps[::count] for x in read(_STEP * step, count)])
        if not format.scale:
            return source.pairs(own_words, ())
        eights, grain = range(_STEP * steps.start, _STEP * steps.stop, 8), source.grain
        scale = partial(source.scale, work, k, stage, first_row + row)
        if grain % 8:  # the lanes' pairs may lie in different groups
            scales = [scale(first, 2 * t + i) for first in eights for i in range(1 + grain % 2)]
        else:
            scales = list(map(cache(scale), (first // grain * grain for first in eights)))
        return source.pairs(own_words, scales)

    def fragments(self, work: Work, k: Int32, stage: Int32, mma_row: int, steps: range) -> list[list[Int32]]:
        halves = [self.own_pairs(work, k, stage, 64 * mma_row + half, steps) for half in (0, 8)]
        return [[pairs[2 * i + j] for j in (0, 1) for pairs in halves] for i in range(len(steps))]


class PreparedWgmma(RegisterWgmma):
    """Prepared weights have a word for each lane."""

    @property
    def source(self) -> PreparedConverter:
        return PreparedConverter(self.ctx, "a")

    def own_words(self, stage: Int32, row: int, steps: range) -> list[Int32]:
        lane, count = self.ctx.lane, len(steps) // 2
        first, along = self.place.row + (lane & 7), 2 * _STEP * (lane >> 3 & count - 1)
        address = self.source.address(stage, first, _STEP * steps.start, along)
        text = f"ldmatrix.sync.aligned.m8n8.x{count}.shared.b16 {ptx.vector('#', count)}, [$0];"
        return list(ptx.asm(text, address + row * self.source.tile.swizzle_bytes, out=[Int32] * count))

    def multiply(self, work: Work, stages: Consumer, pipe_state: PipelineState) -> PipelineState:
        pipe_state, acc = super().multiply(work, stages, pipe_state), self.acc
        if (factor := self.source.shrinking) > 1:
            acc.scale(factor)
        return pipe_state
