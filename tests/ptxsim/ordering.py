"""Happens-before, by vector clocks. With them a missing wait is found on every schedule, not by luck.

An agent is whatever makes accesses in an order of its own: a warp, one of its asynchronous units, or an
mbarrier (for the copies that complete on it). A clock holds, for each agent, the latest time that its
owner knows to be over. Barriers pass clocks on. Fences are agents too: a fence copies what its warp knows
of the warps into the entries that the other side of the fence looks at.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from ptxsim.errors import MissingFence, Race

if TYPE_CHECKING:
    from ptxsim.parser import Instruction
    from ptxsim.warp import Warp

Clock = np.ndarray
NEVER = 2**31 - 1

# An SM's agents are rows of one entry a warp, and then its mbarriers. These are the rows' offsets.
ROW = 32
(
    THREAD,  # ordinary accesses
    COPY,  # cp.async
    FENCED_THREAD,  # those two, as far as a proxy fence has shown them to the async proxy
    FENCED_COPY,
    FENCED_GLOBAL,  # ordinary accesses, as far as a proxy fence for global memory has
    FENCED_READ,  # ordinary reads of shared memory, as far as a proxy fence for only those has
    TMEM_LOAD,
    TMEM_STORE,
    TENSOR_CORE,  # wgmma, tcgen05.mma and tcgen05.cp
    BULK_READ,  # a bulk store's reads of shared memory
    BULK_WRITE,  # and its writes
    MBARRIERS,
) = range(0, 12 * ROW, ROW)
AGENTS_PER_SM = 1024  # room for the two barriers of each of the 300 stages that the smallest tile gets
PREVIOUS_GRID = AGENTS_PER_SM - 1  # the one entry that is no agent: griddepcontrol.wait has returned


class Stamp:
    """One access: who made it and when. An access in flight has the time NEVER."""

    __slots__ = ("agent", "instruction", "strong", "time", "warp")

    def __init__(self, agent: int, time: int, warp: Warp, instruction: Instruction, strong: bool = False):
        self.agent, self.time, self.strong = agent, time, strong
        self.warp, self.instruction = warp, instruction

    def known(self, clock: Clock) -> bool:
        return clock.item(self.agent) >= self.time

    def __str__(self) -> str:
        return f"{self.warp}, {self.instruction}"


def fence_proxy(clock: Clock, shared: bool, global_: bool) -> None:
    sms = clock.reshape(-1, AGENTS_PER_SM)
    if shared:
        sms[:, FENCED_THREAD : FENCED_COPY + ROW] = sms[:, THREAD : COPY + ROW]
    if global_:
        sms[:, FENCED_GLOBAL : FENCED_GLOBAL + ROW] = sms[:, THREAD : THREAD + ROW]


def has_fenced_read(read: Stamp, clock: Clock) -> bool:
    return read.agent % AGENTS_PER_SM < COPY and clock.item(read.agent + FENCED_READ) >= read.time


def conflict(earlier: Stamp, later: Stamp, clock: Clock, proxy: int) -> type[Race] | None:
    """What is wrong between two accesses to one place, if anything.

    `proxy` is 0, or for an access by the async proxy the row that must show the ordinary ones.
    """
    agent, time = earlier.agent, earlier.time
    if agent == later.agent and time != NEVER:
        return None
    if clock.item(agent) >= time:
        if proxy and agent % AGENTS_PER_SM < FENCED_THREAD and clock.item(agent + proxy) < time:
            return MissingFence
        return None
    if earlier.strong and later.strong:
        return None
    by_thread = agent % AGENTS_PER_SM // ROW * ROW in (TMEM_LOAD, TMEM_STORE)
    known_to_thread = later.warp.clock.item(earlier.warp.agent if by_thread else agent) >= time
    return MissingFence if known_to_thread else Race


def report(kind: type[Race], access: str, earlier: Stamp, verb: str, later: Stamp) -> Race:
    """`access` says what the later access does and where, and `verb` what the earlier one does."""
    row = earlier.agent % AGENTS_PER_SM // ROW * ROW
    if kind is Race:
        why = "is still in flight" if earlier.time == NEVER else "nothing orders before it"
    elif row < FENCED_THREAD:
        why = "no fence.proxy.async orders before it"
    elif earlier.known(later.warp.clock):
        why = "no tcgen05.fence::after_thread_sync orders before it"
    else:
        wait = "st" if row == TMEM_STORE else "ld"
        why = f"no tcgen05.wait::{wait} and tcgen05.fence::before_thread_sync order before it"
    return kind(f"{access} meets a {verb} that {why}\n  the {verb}: {earlier}")
