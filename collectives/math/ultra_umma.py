"""SM103's FP4 MMA with K = 96, which reads 48 bytes of each row.

Eight such MMAs cover three stages of 128 bytes, and two of them straddle a pair of stages. What K has left
after its last three goes through the MMA with K = 64, so a ragged K costs no more than on SM100. Only MMAs of
one shape run in order, so those wait until the last with K = 96 is complete.
"""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, cute

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Work
from cutebuild.collectives.math import descriptors, tensor_memory
from cutebuild.collectives.math.descriptors import OperandDescriptors
from cutebuild.collectives.math.umma import Release, Umma
from cutebuild.collectives.pipelines import Ring, Slot
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.geometry import ULTRA_K, ULTRA_SCALE_ATOMS, ULTRA_STAGES, ceil_div

_K96 = -(1 << 31)  # bit 31 of the instruction descriptor
_ABSOLUTE_LEADING = 1 << 20  # bit 52 of a matrix descriptor


def _straddling(operand: OperandDescriptors, stage: Int32, k: int, following: Int32) -> Int64:
    """A matrix from element `k` of a stage, whose rows go on at the start of the following stage."""
    first, step = operand.low & 0x3FFF, operand.tile.bytes >> 4
    start, rest = first + stage * step + k // 32, first + following * step
    return descriptors.descriptor(start | rest << 16, operand.high | _ABSOLUTE_LEADING)


@dataclass(frozen=True)
class UltraUmma(Umma):
    """Scales arrive with their stage, and pass through three atoms' worth of tensor memory in turn."""

    def multiply(self, work: Work, ring: Ring, slot: Slot, acc: Int32, release: Release) -> Slot:
        def three_stages(index: Int32, slot: Slot) -> Slot:
            slots: list[Slot] = []
            for _ in range(ULTRA_STAGES):
                slots.append(slot)
                ring.wait_full(slot)
                tensor_memory.fence_after_sync()
                with cute.arch.elect_one():
                    self.multiply_into_last(slots, work, acc, index != 0, release)
                slot = ring.after(slot)
            return slot

        count = ptx.divide(work.k_end - work.k_begin, ULTRA_STAGES)[0]
        slot = flow.repeat(0, count, slot, three_stages)
        rest = work.k_begin + count * ULTRA_STAGES
        flow.when((count > 0) & (rest < work.k_end), lambda: ring.wait_released(ring.before(slot, 1)))
        return self.multiply_from(rest, work, ring, slot, acc, release)

    def multiply_into_last(
        self, slots: list[Slot], work: Work, acc: Int32, keep: Boolean, release: Release
    ) -> None:
        """The MMAs that end in the last of these stages. Each stage is released after its last reader."""
        depth, atom_depth = self.a.tile.depth, 4 * FORMATS[self.ctx.plan.a].block
        arrived = len(slots) * depth
        for start in range((arrived - depth) // ULTRA_K * ULTRA_K, arrived - ULTRA_K + 1, ULTRA_K):
            end = start + ULTRA_K
            for atom in range(ceil_div(start, atom_depth), ceil_div(end, atom_depth)):
                holder, k_atom = divmod(atom, depth // atom_depth)
                self.copy_scales(slots[holder].stage, k_atom, atom % ULTRA_SCALE_ATOMS)
            index, k = divmod(start, depth)
            a, b = (_straddling(x, slots[index].stage, k, slots[-1].stage) for x in (self.a, self.b))
            self.issue(work, acc, (a, b), start % (ULTRA_SCALE_ATOMS * atom_depth), start > 0 or keep, _K96)
            if k + ULTRA_K >= depth:
                release(slots[index])
