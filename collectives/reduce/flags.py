"""How ranks tell each other that a slot's data has arrived. No wait is endless: see `spec.exchange`."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, cute

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context
from cutebuild.spec import exchange, geometry


def buffer_of(ctx: Context, rank: Int32 | int) -> Int64:
    if isinstance(rank, int):
        return ctx.args[f"peer_{rank}"]
    address = buffer_of(ctx, 0)
    for other in range(1, ctx.plan.ranks):
        address = ptx.select(rank == other, buffer_of(ctx, other), address, Int64)
    return address


def call_number(ctx: Context) -> Int32:
    return ptx.load_global(buffer_of(ctx, ctx.args["rank"]) + exchange.CALLS, 4)[0] + 1


def count_call(ctx: Context, call: Int32) -> None:
    """The launch's last warp to finish does it, when every other has long since read the count."""
    own = buffer_of(ctx, ctx.args["rank"])
    others = cute.arch.grid_dim()[0] * geometry.epilogue_warps(ctx.plan) - 1
    cute.arch.sync_warp()
    arrive = "mov.b32 #0, -1;\n@$2 atom.acq_rel.gpu.global.inc.u32 #0, [$0], $1;"
    (before,) = ptx.asm(arrive, own + exchange.FINISHED_WARPS, others, ctx.lane == 0, out=[Int32])
    ptx.store("global", own + exchange.CALLS, 4, (call,), before == others)


@dataclass(frozen=True)
class Flags:
    """One slot's, in one call. Lane r of the warp deals with rank r."""

    ctx: Context
    call: Int32
    offset: Int64  # of the first, in any rank's buffer

    @property
    def value(self) -> Int64:
        return Int64(self.ctx.args["signature"]) << 32 | Int64(self.call) & 0xFFFFFFFF

    def raise_at(self, ranks: Boolean) -> None:
        """After all that the warp has stored, anywhere."""
        ctx = self.ctx
        self.fence_aliases()
        cute.arch.sync_warp()
        address = buffer_of(ctx, ctx.lane) + self.offset + Int64(ctx.args["rank"] * exchange.FLAG_BYTES)
        value, tells = self.value, ranks & (ctx.lane < ctx.plan.ranks)
        ptx.asm("st.release.sys.global.u64 [$0], $1;", address, value, only_if=tells)

    def wait_for(self, ranks: Boolean) -> Boolean:
        """Whether they all came. Once one wait has failed, no later one lasts."""
        ctx, args, watches = self.ctx, self.ctx.args, ranks & (self.ctx.lane < self.ctx.plan.ranks)
        own, deadline = buffer_of(ctx, args["rank"]), _now() + args["timeout"]
        address = own + self.offset + Int64(ctx.lane * exchange.FLAG_BYTES)

        def poll() -> Int64:
            text = "mov.b64 #0, $1;\n@$2 ld.acquire.sys.global.u64 #0, [$0];"
            return ptx.asm(text, address, self.value, watches, out=[Int64])[0]

        def again(_: tuple[Int64, Boolean]) -> tuple[Int64, Boolean]:
            (failure,) = ptx.asm("ld.relaxed.gpu.global.u32 #0, [$0];", own + exchange.FAILURE, out=[Int32])
            gives_up = _any((failure != 0) | (_now() > deadline))
            flag = poll()
            return flag, _any(Int32(flag) != self.call) & ~gives_up

        first = poll()
        flag, _ = flow.repeat_while(lambda state: state[1], (first, _any(Int32(first) != self.call)), again)
        failed = flag != self.value
        code = ptx.select(Int32(flag) == self.call, exchange.DISAGREED, exchange.TIMED_OUT) + ctx.lane
        flow.when(failed, lambda: self.report(own, code))
        cute.arch.sync_warp()
        self.fence_aliases()
        return ~_any(failed)

    def report(self, own: Int64, code: Int32) -> None:
        """The first failure is the cause of the others."""
        (earlier,) = ptx.asm(
            "atom.relaxed.gpu.global.cas.b32 #0, [$0], 0, $1;", own + exchange.FAILURE, code, out=[Int32]
        )
        ptx.asm("st.relaxed.sys.global.u32 [$0], $1;", self.ctx.args["status"], code, only_if=earlier == 0)

    def fence_aliases(self) -> None:
        """A multimem address is a second name for the same memory."""
        if self.ctx.plan.multimem:
            ptx.asm("fence.proxy.alias;")


def _now() -> Int64:
    return Int64(cute.arch.globaltimer())


def _any(condition: Boolean) -> Boolean:
    return ptx.asm("vote.sync.ballot.b32 #0, $0, 0xffffffff;", condition, out=[Int32])[0] != 0
