"""Bring like instructions together within straight code, so that they can be executed as one.

Only register arithmetic moves. Whatever touches memory or another warp keeps its order.
"""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Hashable

from ptxsim.parser import Address, Instruction, Scalar, vector


def results(ins: Instruction) -> list[int]:
    """The registers that an instruction may write: its first operand, and a predicate in second place."""
    if not ins.operands or isinstance(ins.operands[0], Address):
        return []
    found = [x.index for x in vector(ins.operands[0]) if x.index is not None]
    if ins.opcode.startswith(("setp", "shfl", "elect")):
        second = ins.operands[1]
        found += [second.index] * (isinstance(second, Scalar) and second.number is None and second.bits == 1)
    return found


def grouped(code: list[Instruction], kinds: list[Hashable | None]) -> list[list[int]]:
    """The indices of `code` in a new order, in groups that are of one kind and independent of each other.

    Instructions of the kind None keep their order, and go as early as they can. The others go as late.
    """
    followers: list[list[int]] = [[] for _ in code]
    awaited = [0] * len(code)
    writer: dict[object, int] = {}
    readers: dict[int, list[int]] = defaultdict(list)
    for i, ins in enumerate(code):
        named = ins.registers()
        written = [*results(ins), *["order"] * (kinds[i] is None)]
        before = {writer[x] for x in (*named, *written) if x in writer}
        for x in named:
            readers[x].append(i)
        for x in written:
            before.update(readers.pop(x, ()))
            writer[x] = i
        before.discard(i)
        awaited[i] = len(before)
        for earlier in before:
            followers[earlier].append(i)

    ready: dict[Hashable | None, list[int]] = defaultdict(list)
    earliest: list[int] = []
    done, groups = [False] * len(code), []

    def release(i: int) -> None:
        ready[kinds[i]].append(i)
        heapq.heappush(earliest, i)

    for i in range(len(code)):
        if not awaited[i]:
            release(i)
    while earliest:
        if done[earliest[0]]:
            heapq.heappop(earliest)
            continue
        groups.append(sorted(ready.pop(None if None in ready else kinds[earliest[0]])))
        for i in groups[-1]:
            done[i] = True
            for follower in followers[i]:
                awaited[follower] -= 1
                if not awaited[follower]:
                    release(follower)
    return groups
