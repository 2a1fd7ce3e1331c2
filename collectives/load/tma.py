"""The loading warp: it keeps a ring of stages full."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32, cute

from cutebuild.collectives import flow, pipelines, ptx, tensor_maps
from cutebuild.collectives.contracts import Context, Role, Work
from cutebuild.collectives.load.feeds import Feed, sharers
from cutebuild.collectives.pipelines import Ring, Slot
from cutebuild.spec.geometry import smem_map


def multicast_mask(ctx: Context, operand: str) -> Int32:
    """The ranks of the CTAs that read this CTA's tile of an operand."""
    plan, (cta_m, cta_n) = ctx.plan, ctx.cta
    step = plan.cluster[0] if operand == "a" else plan.cta_group
    first = cta_m if operand == "a" else cta_n * plan.cluster[0] + (cta_m & plan.cta_group - 1)
    return Int32(sum(1 << i * step for i in range(sharers(plan, operand)))) << first


def readers(ctx: Context) -> int:
    """How many CTAs, or pairs, read what one CTA loads. It is also how many load what one reads."""
    return sharers(ctx.plan, "a") + sharers(ctx.plan, "b") - 1


@dataclass(frozen=True)
class Loader:
    ctx: Context
    feeds: list[Feed]
    ring: Ring

    def role(self, registers: int | None = None, idle_warps: int = 0) -> Role:
        return Role(1, Ring.start, self.load_tile, self.wait_for_readers, registers, idle_warps)

    def load_tile(self, work: Work, slot: Slot) -> Slot:
        return flow.repeat(work.k_begin, work.k_end, slot, lambda k, slot: self.load_stage(work, k, slot))

    def load_stage(self, work: Work, k: Int32, slot: Slot) -> Slot:
        group = self.ctx.plan.cta_group
        self.ring.wait_empty(slot)
        with cute.arch.elect_one():
            barrier = self.ring.full(slot)
            size = group * sum(feed.transaction_bytes for feed in self.feeds)
            pipelines.expect_bytes(barrier, size, self.ctx.rank & 1 == 0 if group == 2 else None)
            if group == 2:  # the leader multiplies for the pair, so its barrier counts the bytes of both
                barrier = ptx.in_cta(barrier, self.ctx.rank & ~1)
            for feed in self.feeds:
                self.fetch(feed, work, k, slot, barrier)
        return self.ring.after(slot)

    def fetch(self, feed: Feed, work: Work, k: Int32, slot: Slot, barrier: Int32) -> None:
        ctx, plan = self.ctx, self.ctx.plan
        count = sharers(plan, feed.operand)
        mine = 0 if count == 1 else ctx.cta[1] if feed.operand == "a" else ctx.cta[0] >> plan.cta_group - 1
        stage = ctx.smem + getattr(smem_map(plan), feed.name) + slot.stage * feed.stage_bytes
        mask = multicast_mask(ctx, feed.operand) if count > 1 else None

        def issue() -> None:
            for offset, at in feed.boxes(ctx, work, k, mine):
                tensor_maps.load(ctx.maps[feed.name], at, stage + offset, barrier, mask, plan.cta_group == 2)

        flow.when(feed.slices == count or mine < feed.slices, issue)

    def wait_for_readers(self, slot: Slot) -> None:
        """Other CTAs signal this one's barriers, so it must outlive their last reads."""

        def wait(_: Int32, slot: Slot) -> Slot:
            self.ring.wait_empty(slot)
            return self.ring.after(slot)

        if self.ctx.cluster_size > 1:
            flow.repeat(0, self.ring.stages, slot, wait)
