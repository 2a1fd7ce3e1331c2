"""mbarrier instructions, and how asynchronous work completes on one."""

from ptxsim import ordering
from ptxsim.barriers import MAX_COUNT, MBarrier, Signal
from ptxsim.cluster import Cta
from ptxsim.errors import BadAddress, Unsupported, require
from ptxsim.instructions import places
from ptxsim.instructions.table import SHARED, Execute, any_of, instruction
from ptxsim.lanes import FULL, in_lane
from ptxsim.onchip import RANK_SHIFT
from ptxsim.ordering import NEVER, Stamp
from ptxsim.parser import Address, Instruction
from ptxsim.warp import Warp

_MODIFIERS = any_of("acquire", "release", "relaxed", "cta", "cluster", SHARED)


def target(w: Warp, address: int, remote: bool) -> Cta:
    if remote:
        return w.cta.cluster.cta((address & FULL) >> RANK_SHIFT)
    places.own_offset(w, address)
    return w.cta


def _is_remote(modifiers: str) -> bool:
    return "shared::cluster" in modifiers or "shared" not in modifiers


def transfer(w: Warp, ins: Instruction, owner: Cta, address: int, size: int) -> Stamp:
    """Start work that counts `size` bytes on an mbarrier, and give the stamp for its accesses.

    Whoever sees that phase complete knows of the work, and of all that its issuer knew.
    """
    barrier, clock = owner.mbarrier(address, w), w.now().copy()
    stamp = Stamp(barrier.agent, NEVER, w, ins)

    def complete() -> None:
        owner.visit(stamp)
        w.world.time = stamp.time = w.world.time + 1
        barrier.update(0, -size, clock)

    owner.visit(stamp)
    w.world.later(stamp, complete)
    return stamp


@instruction(rf"mbarrier\.(init|inval)(?:\.{SHARED})?\.b64")
def _(ins: Instruction, action: str) -> Execute:
    def execute(w: Warp) -> None:
        cta = w.cta
        for lane in w.lanes:
            offset = places.own_offset(w, w.address(ins.operands[0], lane), 8)
            region = w.program.shared.span(offset, 8)
            cta.mbarriers.pop(offset, None)
            cta.shared.hold(region, None)
            cta.shared.write(region, made := w.stamp(ins), w.clock)
            if action == "init":
                count = in_lane(w.regs[ins.operands[1].slot()], lane)
                require(1 <= count <= MAX_COUNT, f"an mbarrier counts 1 to {MAX_COUNT} arrivals, not {count}")
                agent = _agent(cta, offset)
                cta.mbarriers[offset] = MBarrier(
                    w.world, f"the mbarrier at {offset:#x} of {cta}", agent, count, made
                )
                cta.shared.hold(region, Stamp(agent, NEVER, w, ins))

    return execute


def _agent(cta: Cta, offset: int) -> int:
    agent = cta.mbarrier_agents.setdefault(offset, ordering.MBARRIERS + len(cta.mbarrier_agents))
    if agent >= ordering.PREVIOUS_GRID:
        raise Unsupported(f"more than {ordering.PREVIOUS_GRID - ordering.MBARRIERS} mbarriers in a CTA")
    return cta.first_agent + agent


@instruction(rf"mbarrier\.(arrive(?:\.expect_tx|\.noComplete)?|expect_tx|complete_tx){_MODIFIERS}\.b64")
def _(ins: Instruction, action: str, modifiers: str) -> Execute:
    arrives, remote, relaxed = action.startswith("arrive"), _is_remote(modifiers), "relaxed" in modifiers
    address, *amount = ins.operands[arrives:]
    amount = amount[0].slot() if amount else address.base.file.constant(1)

    def execute(w: Warp) -> None:
        stamp = w.stamp(ins)
        clock = w.released(relaxed) if arrives else None
        for lane in w.lanes:
            where, n = w.address(address, lane), in_lane(w.regs[amount], lane)
            cta = target(w, where, remote)
            barrier = cta.mbarrier(where, w)
            if cta is not w.cta:
                cta.visit(stamp)
            phase = barrier.phase
            if action.endswith("_tx"):
                barrier.update(int(arrives), -n if action == "complete_tx" else n, clock)
            else:
                barrier.update(n, 0, clock)
        if arrives and ins.operands[0].text != "_":
            w.set(ins.operands[0].index, phase)  # the state is opaque, so ours is the phase

    return execute


def _waited_on(w: Warp, address: Address, parity: int) -> dict[tuple[int, int], int]:
    """The lanes that wait, by address and phase."""
    if type(w.regs[parity]) is type(w.regs[address.base.index]) is int:
        return {(w.address(address, 0), w.regs[parity]): w.mask}
    groups: dict[tuple[int, int], int] = {}
    for lane in w.lanes:
        key = w.address(address, lane), in_lane(w.regs[parity], lane)
        groups[key] = groups.get(key, 0) | 1 << lane
    return groups


@instruction(rf"mbarrier\.(?:try|test)_wait(\.parity)?{_MODIFIERS}\.b64", waits=True)
def _(ins: Instruction, _parity: str | None, modifiers: str) -> Execute:
    result, address, parity = ins.operands[0].index, ins.operands[1], ins.operands[2].slot()

    def execute(w: Warp) -> Signal | None:
        done, pending = 0, None
        for (where, phase), lanes in _waited_on(w, address, parity).items():
            if (where & FULL) >> RANK_SHIFT not in (0, w.cta.rank):
                raise BadAddress(
                    f"a warp can wait only on its own CTA's mbarriers, and {where:#x} is a peer's"
                )
            barrier = w.cta.mbarrier(where, w)
            if (barrier.phase ^ phase) & 1:
                done |= lanes
                w.acquire(barrier.completed)
            else:
                pending = barrier
        if not done and w.polls_in_vain(ins, (pending, pending.phase)):
            return pending
        w.set(result, done)

    return execute
