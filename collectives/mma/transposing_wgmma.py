"""wgmma on a TF32 A that is contiguous along M, which it cannot read from shared memory itself.

Each warp reads its fragments from the stage and hands them over in registers. TMA has rounded them already.
"""

from __future__ import annotations

from cutlass import Int32

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Work
from cutebuild.collectives.mma.register_a import RegisterAWgmma
from cutebuild.spec import register_budget

_STEP = 8  # of K, in one MMA


class TransposingWgmma(RegisterAWgmma):
    @property
    def group_steps(self) -> int:
        return register_budget.transposed_steps(self.ctx.plan)

    def fragment(self, stage: Int32, mma_row: int, step: int) -> list[Int32]:
        """Lane 4g + t needs rows g and g + 8 of lines t and t + 4.

        The swizzle puts eight rows of lines 0 and 1 in the same banks, and likewise of lines 2 and 3. So the
        odd lanes take their later line first.
        """
        tile, lane = self.a.tile, self.ctx.lane
        panel, byte = ptx.divide(4 * (self.place.row + (lane >> 2)), tile.swizzle_bytes)
        start = self.ctx.start_of("a") + panel * tile.panel_bytes
        fixed = 64 * mma_row * 4 * tile.k + _STEP * step * tile.swizzle_bytes

        def read(turn: int, row: int) -> Int32:
            line = (lane & 3) + 4 * (lane & 1 ^ turn)
            own = start + ptx.swizzled(line, byte + 4 * row, tile.swizzle_bytes)
            return ptx.asm(f"ld.shared.b32 #0, [$0+{fixed}];", own + stage * tile.bytes, out=[Int32])[0]

        words = [[read(turn, row) for row in (0, 8)] for turn in (0, 1)]
        return [ptx.select(lane & 1 == 0, words[i][j], words[1 - i][j]) for i in (0, 1) for j in (0, 1)]

    def fragments(self, work: Work, k: Int32, stage: Int32, mma_row: int, steps: range) -> list[list[Int32]]:
        return [self.fragment(stage, mma_row, step) for step in steps]
