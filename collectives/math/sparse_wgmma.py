"""Hopper's sparse warpgroup MMA: the values come from shared memory, and the metadata from registers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cutlass import Boolean, Int32, cute

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.collectives.math.metadata import MetadataReader, steps_per_half
from cutebuild.collectives.math.wgmma import PromotingWgmma, Release, Wgmma
from cutebuild.collectives.pipelines import Ring, Slot


def create(ctx: Context, warp: Int32) -> Wgmma:
    dense = Wgmma.create(ctx, warp)
    return (SparsePromotingWgmma if isinstance(dense, PromotingWgmma) else SparseWgmma)(**vars(dense))


def _metadata(
    math: Wgmma, work: Work, k: Int32, slot: Slot, strip: int, steps: Sequence[int]
) -> dict[int, tuple[Int32, int]]:
    """Each step's word and selector."""
    reader, count = MetadataReader(math.ctx, math.place.row), steps_per_half(math.ctx.plan)
    halves = sorted({step // count for step in steps})
    words = {half: reader.word(work, k, slot.stage, 64 * strip, half * count) for half in halves}
    return {step: (words[step // count], step % count) for step in steps}


def _after_reads(release: Release) -> Release:
    def fenced(slot: Slot, only_if: Boolean | None) -> None:
        ptx.fence_async_shared()  # the metadata must have been read before TMA writes the stage again
        cute.arch.sync_warp()
        release(slot, only_if)

    return fenced


@dataclass(frozen=True)
class SparseWgmma(Wgmma):
    """An MMA in flight still reads its metadata register. So a stage goes in two groups, each with its own
    registers, and one group runs while the other's are loaded."""

    def multiply(
        self, work: Work, ring: Ring, slot: Slot, release: Release, issued: Callable[[], None]
    ) -> Slot:
        steps, release = range(len(self.depths)), _after_reads(release)
        groups = [group for group in (steps[: len(steps) // 2], steps[len(steps) // 2 :]) if group]

        def stage(k: Int32, slots: tuple[Slot, Slot]) -> tuple[Slot, Slot]:
            previous, slot = slots
            ring.wait_full(slot)
            for group in groups:
                self.issue_group(work, k, slot, group)
                ptx.asm(f"wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned {len(groups) - 1};")
                if group is groups[0]:
                    release(previous, k != work.k_begin)
            return slot, ring.after(slot)

        last, slot = flow.repeat(work.k_begin, work.k_end, (slot, slot), stage)
        issued()
        ptx.asm("wgmma.wait_group.sync.aligned 0;")
        release(last, None)
        return slot

    def issue_group(self, work: Work, k: Int32, slot: Slot, steps: range) -> None:
        width = self.acc.columns
        metadata = [_metadata(self, work, k, slot, strip, steps) for strip in range(self.acc.strips)]
        ptx.asm("wgmma.fence.sync.aligned;")
        for step in steps:
            keep = True if step else k != work.k_begin
            for strip, own in enumerate(metadata):
                into = self.acc.operand(strip, 0, width)
                self.issue(into, slot, self.depths[step], strip, 0, width, keep, own[step])


@dataclass(frozen=True)
class SparsePromotingWgmma(PromotingWgmma):
    def multiply(
        self, work: Work, ring: Ring, slot: Slot, release: Release, issued: Callable[[], None]
    ) -> Slot:
        return super().multiply(work, ring, slot, _after_reads(release), issued)

    def issue_piece(self, work: Work, k: Int32, slot: Slot, strip: int, column: int) -> None:
        width, metadata = self.partial.columns, _metadata(self, work, k, slot, strip, range(len(self.depths)))
        ptx.asm("wgmma.fence.sync.aligned;")
        for step, depth in enumerate(self.depths):
            into = self.partial.operand(0, 0, width)
            self.issue(into, slot, depth, strip, column, width, depth > 0, metadata[step])
