"""Hopper's warpgroup MMA, with both operands in shared memory."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Boolean, Int32

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context, Place, Work
from cutebuild.collectives.math.descriptors import OperandDescriptors
from cutebuild.collectives.math.registers import RegisterTile
from cutebuild.collectives.pipelines import Ring, Slot
from cutebuild.spec import geometry
from cutebuild.spec.plan import Plan

Release = Callable[[Slot, Boolean | None], None]
Metadata = tuple[Int32, int]  # a sparse MMA's word and selector


def mma_elements(plan: Plan) -> str:
    """A's and B's, as an opcode has them."""
    return ".".join("tf32" if plan.kind == "tf32" else plan.multiplied(x).element for x in "ab")


def _commit_and_wait(in_flight: int) -> None:
    ptx.asm(f"wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned {in_flight};")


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
        plan, tile = ctx.plan, geometry.warp_tile(ctx.plan)
        group_n, group_m = ptx.divide(warp >> 2, plan.warp_grid[0] // 4)
        row, column = group_m * tile.strips * 64, group_n * tile.columns
        parts = (
            ctx,
            RegisterTile("acc", tile.strips, tile.columns, plan.acc).declare(),
            Place(row + (warp & 3) * 16, column),
            OperandDescriptors.create(ctx, "a", row),
            OperandDescriptors.create(ctx, "b", column),
        )
        if width := geometry.promotion_columns(plan):
            return PromotingWgmma(*parts, RegisterTile("partial", 1, width, "f32").declare())
        return Wgmma(*parts)

    def multiply(
        self, work: Work, ring: Ring, slot: Slot, release: Release, issued: Callable[[], None]
    ) -> Slot:
        groups = self.groups

        def stage(k: Int32, slots: tuple[Slot, Slot]) -> tuple[Slot, Slot]:
            previous, slot = slots
            self.await_stage(work, k, ring, slot)
            for group in groups:
                self.issue_group(work, k, slot, group)
                _commit_and_wait(self.groups_in_flight)
                if group is groups[0]:
                    release(previous, k != work.k_begin)
            return slot, ring.after(slot)

        last, slot = flow.repeat(work.k_begin, work.k_end, (slot, slot), stage)
        issued()
        ptx.asm("wgmma.wait_group.sync.aligned 0;")
        release(last, None)
        return slot

    def await_stage(self, work: Work, k: Int32, ring: Ring, slot: Slot) -> None:
        ring.wait_full(slot)

    @property
    def depths(self) -> range:
        return range(0, self.ctx.plan.tile[2], self.ctx.plan.instruction_k)

    @property
    def groups(self) -> list[range]:
        """A stage's steps, in the runs that are committed together."""
        return [range(len(self.depths))]

    @property
    def groups_in_flight(self) -> int:
        return 1

    def metadata(self, work: Work, k: Int32, slot: Slot, strip: int, steps: range) -> dict[int, Metadata]:
        """That of each step, for a sparse MMA."""
        return {}

    def issue_group(self, work: Work, k: Int32, slot: Slot, steps: range) -> None:
        width = self.acc.columns
        metadata = [self.metadata(work, k, slot, strip, steps) for strip in range(self.acc.strips)]
        ptx.asm("wgmma.fence.sync.aligned;")
        for step in steps:
            keep = True if step else k != work.k_begin
            for strip, own in enumerate(metadata):
                into = self.acc.operand(strip, 0, width)
                self.issue(into, slot, self.depths[step], strip, 0, width, keep, own.get(step))

    def issue(
        self,
        into: str,
        slot: Slot,
        depth: int,
        strip: int,
        column: int,
        width: int,
        keep: Boolean | bool,
        metadata: Metadata | None,
    ) -> None:
        plan = self.ctx.plan
        types = f"{plan.acc}.{mma_elements(plan)}"
        options = {"i8": "", "f16": f", 1, 1, {int(not self.a.tile.k_major)}, {int(not self.b.tile.k_major)}"}
        sp, sparsity = (".sp", f"$3, {metadata[1]}, ") if metadata else ("", "")
        ptx.asm(
            "{\n.reg .pred keep;\nsetp.ne.b32 keep, $2, 0;\n"
            f"wgmma.mma_async{sp}.sync.aligned.m64n{width}k{plan.instruction_k}.{types} "
            f"{into}, $0, $1, {sparsity}keep{options.get(plan.kind, ', 1, 1')};\n}}",
            self.a.at(slot.stage, depth >> plan.sparse, 64 * strip),
            self.b.at(slot.stage, depth, column),
            Int32(keep),
            *(metadata or ())[:1],
        )


@dataclass(frozen=True)
class PromotingWgmma(Wgmma):
    """FP8 wgmma keeps about 14 bits of its sum, so each stage's part is added up in true f32."""

    partial: RegisterTile

    def multiply(
        self, work: Work, ring: Ring, slot: Slot, release: Release, issued: Callable[[], None]
    ) -> Slot:
        width = self.partial.columns
        pieces = [(s, c) for s in range(self.acc.strips) for c in range(0, self.acc.columns, width)]

        def stage(k: Int32, slot: Slot) -> Slot:
            ring.wait_full(slot)
            for strip, column in pieces:
                self.issue_piece(work, k, slot, strip, column)
                _commit_and_wait(0)
                if (strip, column) == pieces[-1]:
                    release(slot, None)
                self.promote(strip, column)
            return ring.after(slot)

        self.acc.clear()
        slot = flow.repeat(work.k_begin, work.k_end, slot, stage)
        issued()
        return slot

    def issue_piece(self, work: Work, k: Int32, slot: Slot, strip: int, column: int) -> None:
        width, into = self.partial.columns, self.partial.operand(0, 0, self.partial.columns)
        metadata = self.metadata(work, k, slot, strip, range(len(self.depths)))
        ptx.asm("wgmma.fence.sync.aligned;")
        for step, depth in enumerate(self.depths):
            self.issue(into, slot, depth, strip, column, width, depth > 0, metadata.get(step))

    def promote(self, strip: int, column: int) -> None:
        width = self.partial.columns
        sums = zip(self.acc.names(strip, column, width), self.partial.names(0, 0, width), strict=True)
        ptx.asm("\n".join(f"add.f32 {total}, {total}, {part};" for total, part in sums))
