"""Instructions about the launch itself: registers, dependent launches, and cluster launch control."""

import numpy as np

from ptxsim import ordering
from ptxsim.barriers import Signal
from ptxsim.errors import Trap, require
from ptxsim.instructions import mbarriers, places
from ptxsim.instructions.barriers import meet
from ptxsim.instructions.table import BLACKWELL, CTA, Execute, instruction
from ptxsim.lanes import in_lane
from ptxsim.parser import UNDEFINED, Instruction, vector
from ptxsim.warp import Warp

_RESPONSE_BYTES = 16


@instruction(r"setmaxnreg\.(inc|dec)\.sync\.aligned\.u32", collective=True)
def _(ins: Instruction, direction: str) -> Execute:
    count = ins.operands[0].number
    require(
        count % 8 == 0 and 24 <= count <= 256,
        f"a register count is a multiple of 8 from 24 to 256, not {count}",
    )

    def execute(w: Warp) -> Signal | None:
        cta, group = w.cta, w.index // 4
        if w.strict and not w.at_register_change:  # published kernels give one warpgroup's warps other counts
            barrier = cta.barrier(("setmaxnreg", group, count), f"its warpgroup at setmaxnreg {count}")
            barrier.expected = min(4, len(cta.warps) - 4 * group)
            if wait := meet(w, barrier, cta.live, orders=False):
                return wait
            w.at_register_change = True
        if held := w.register_count:
            require(count >= held if direction == "inc" else count <= held, f"the warp has {held} registers")
            if count - held > cta.spare_registers:
                return cta.resources
            cta.spare_registers, w.register_count = cta.spare_registers + held - count, count
            cta.resources.fire()
        w.at_register_change = False

    return execute


@instruction(r"griddepcontrol\.wait")
def _(ins: Instruction) -> Execute:
    return lambda w: w.learn(w.grid.first_agent + ordering.PREVIOUS_GRID, w.grid.started)


@instruction(r"griddepcontrol\.launch_dependents|nanosleep\.u32")
def _(ins: Instruction) -> Execute:
    """Hints. The next launch is checked as if it had begun already, and any warp may be slow at any time."""
    return lambda w: None


@instruction(r"trap|brkpt")
def _(ins: Instruction) -> Execute:
    def execute(w: Warp) -> None:
        raise Trap(f"the kernel traps, after {w.world.nanoseconds / 1e9:.3g} s of waiting")

    return execute


@instruction(
    rf"clusterlaunchcontrol\.try_cancel\.async(?:\.{CTA})?\.mbarrier::complete_tx::bytes(\.multicast::cluster::all)?\.b128",
    targets=BLACKWELL,
)
def _(ins: Instruction, multicast: str | None) -> Execute:
    def execute(w: Warp) -> None:
        cluster = w.cta.cluster
        for lane in w.lanes:
            require(not w.cta.refused, "a CTA that has seen a request to cancel fail must not make another")
            offset = places.own_offset(w, w.address(ins.operands[0], lane), _RESPONSE_BYTES)
            origin = w.grid.cancel(cluster.shape)
            # The response is opaque to the kernel, so this encoding is our own.
            response = np.array([*origin, 1] if origin else [UNDEFINED] * 3 + [0], np.uint32)
            for cta in map(cluster.cta, range(len(cluster.ctas))) if multicast else [w.cta]:
                stamp = mbarriers.transfer(w, ins, cta, w.address(ins.operands[1], lane), _RESPONSE_BYTES)
                places.touch(
                    w, cta, w.program.shared.span(offset, _RESPONSE_BYTES), "write", stamp, w.shared_proxy
                )
                cta.bytes[offset : offset + _RESPONSE_BYTES] = response.view(np.uint8)

    return execute


@instruction(
    r"clusterlaunchcontrol\.query_cancel\.(?:(is_canceled)\.pred|get_first_ctaid(?:::([xyz])|\.v4)\.b32)\.b128",
    targets=BLACKWELL,
)
def _(ins: Instruction, test: str | None, axis: str | None) -> Execute:
    results, response = vector(ins.operands[0]), ins.operands[1].index

    def execute(w: Warp) -> None:
        low, high = (in_lane(half, w.lanes[0]) for half in w.regs[response])
        words = [low & 0xFFFFFFFF, low >> 32, high & 0xFFFFFFFF, high >> 32]
        if test:
            w.cta.refused |= words[3] != 1
            words = [w.mask * (words[3] == 1)]
        for register, word in zip(results, words["xyz".index(axis) if axis else 0 :], strict=False):
            w.set(register.index, word)

    return execute
