"""wgmma: one product by the four warps of a warpgroup, made when the last of them has issued it.

From its issue to the wait that covers it, an accumulator lives here and its registers hold a mark.
"""

from __future__ import annotations

import operator
from collections import deque
from dataclasses import dataclass, field

import numpy as np

from ptxsim import numbers, ordering
from ptxsim.barriers import Signal
from ptxsim.errors import Forbidden, MissingFence, require
from ptxsim.instructions import fragments, operands
from ptxsim.instructions.operands import Layout
from ptxsim.instructions.table import HOPPER, Execute, instruction
from ptxsim.parser import Instruction, slots
from ptxsim.warp import InFlight, Warp

_ELEMENT = r"(f16|bf16|tf32|e4m3|e5m2|s8|u8)"


class Accumulator(InFlight):
    """One warp's 16 rows."""

    def __init__(
        self, ins: Instruction, registers: tuple[int, ...], element: str, rows: np.ndarray | None
    ) -> None:
        super().__init__(ins)
        self.registers, self.element, self.rows = registers, element, rows
        self.users = 0


@dataclass
class Issue:
    """One warp's part in one wgmma."""

    warp: Warp
    instruction: Instruction
    scalars: tuple[int, ...]
    clock: ordering.Clock
    accumulator: Accumulator
    inputs: dict[int, object]  # the registers that it reads, and what they held
    a: np.ndarray | None
    metadata: np.ndarray | None
    time: int | None = None  # set when the product is made


@dataclass
class Warpgroup:
    made: Signal
    queues: list[deque[Issue]] = field(default_factory=lambda: [deque() for _ in range(4)])
    open: list[list[Issue]] = field(default_factory=lambda: [[] for _ in range(4)])
    groups: list[deque[list[Issue]]] = field(default_factory=lambda: [deque() for _ in range(4)])


def _warpgroup(w: Warp) -> Warpgroup:
    if w.index // 4 not in w.cta.warpgroups:
        require(w.index // 4 * 4 + 4 <= len(w.cta.warps), "wgmma needs a whole warpgroup")
        w.cta.warpgroups[w.index // 4] = Warpgroup(
            Signal(w.world, "the rest of its warpgroup to issue a wgmma")
        )
    return w.cta.warpgroups[w.index // 4]


def _check_fenced(w: Warp, registers: tuple[int, ...]) -> None:
    if not w.strict:
        return
    pick = operator.itemgetter(*registers, registers[0])
    if w.wgmma_fence is None or not all(map(operator.is_, pick(w.regs), pick(w.wgmma_fence))):
        raise MissingFence("no wgmma.fence stands between an access to the MMA's registers and the MMA")


def _claim(w: Warp, ins: Instruction, registers: tuple[int, ...], element: str, keep: bool) -> Accumulator:
    regs = w.regs
    owner = regs[registers[0]]
    if type(owner) is Accumulator and owner.registers == registers:
        return owner
    _check_fenced(w, registers)
    if not keep and Accumulator in {type(regs[slot]) for slot in registers}:
        raise TypeError("another MMA owns some of the registers")
    rows = fragments.accumulator(w.gather(registers), 1, element)[0] if keep else None
    owner = Accumulator(ins, registers, element, rows)
    for slot in registers:
        regs[slot] = owner
    return owner


@instruction(
    rf"wgmma\.mma_async(\.sp)?\.sync\.aligned\.m64n(\d+)k(\d+)(\.satfinite)?\.(f32|f16|s32)\.{_ELEMENT}\.{_ELEMENT}(\.satfinite)?",
    collective=True,
    targets=HOPPER,
)
def _(ins: Instruction, sparse, n, k, saturate, d_type, a_type, b_type, saturate_last) -> Execute:
    n, k, unit = int(n), int(k), numbers.BITS[a_type] // 8
    d, a, b, *rest = ins.operands
    mask, selector = (rest.pop(0), rest.pop(0).number) if sparse else (None, 0)
    keep, options = rest[0].slot(1), [x.number for x in rest[1:]]
    d, a_registers = tuple(slots(d)), tuple(slots(a)) if isinstance(a, tuple) else ()
    steps = 16 if d_type == "s32" and n > 32 else 8
    require(
        8 <= n <= 256 and n % steps == 0 and k * unit == (64 if sparse else 32),
        f"there is no m64n{n}k{k} for {a_type}",
    )
    require(
        len(d) == n // (4 if d_type == "f16" else 2),
        f"an accumulator of {n} columns is not {len(d)} registers",
    )
    require(len(a_registers) in (0, 4), "A takes four registers")
    sign, transposes = (options[0] * options[1], options[2:]) if options else (1, [])
    require(
        len(transposes) == (unit == 2) * (1 if a_registers else 2),
        "only 16-bit operands in shared memory transpose",
    )
    a_layout = Layout(64, 32, unit, len(transposes) == 2 and bool(transposes[0]))
    b_layout = Layout(n, k * unit, unit, bool(transposes and transposes[-1]))
    descriptors = [x.slot(64) for x in (b, a) if not isinstance(x, tuple)]

    def multiply(w: Warp, issues: list[Issue]) -> None:
        if len({(issue.instruction.opcode, issue.scalars) for issue in issues}) > 1:
            raise Forbidden("the warps of a warpgroup disagree on a wgmma or on its operands")
        adds, b_descriptor, *a_descriptor = issues[0].scalars
        clock = np.minimum(
            np.minimum(issues[0].clock, issues[1].clock), np.minimum(issues[2].clock, issues[3].clock)
        )
        stamp = w.stamp(ins, ordering.TENSOR_CORE - w.index % 4)
        right = operands.shared_matrix(w, w.cta, b_descriptor, b_layout, b_type, "dense", stamp, clock)
        if a_descriptor:
            left = operands.shared_matrix(w, w.cta, a_descriptor[0], a_layout, a_type, "dense", stamp, clock)
        else:
            w.world.forms.add("wgmma: A in registers")
            raw = fragments.operand_bytes(np.concatenate([issue.a for issue in issues]), 4, 2)
            left = numbers.elements(raw, a_type).reshape(64, -1)
        if sparse:
            words = np.concatenate([issue.metadata for issue in issues])
            metadata = fragments.metadata(words, selector, 16 if unit == 1 else 8, unit > 1)
            left = operands.expanded(left, metadata.reshape(64, -1), a_type, ordered=False)
        old = np.concatenate([issue.accumulator.rows for issue in issues]) if adds else None
        total = operands.accumulated(
            (-left if sign < 0 else left) @ right.T, old, d_type, bool(saturate or saturate_last)
        )
        for i, issue in enumerate(issues):
            issue.accumulator.rows, issue.time = total[16 * i : 16 * i + 16], stamp.time

    def execute(w: Warp) -> None:
        group, member, adds = _warpgroup(w), w.index % 4, w.regs[keep] & w.mask
        require(adds in (0, w.mask), "the lanes disagree on scale-d")
        if a_registers:
            _check_fenced(w, a_registers)
        scalars = bool(adds), *map(w.uniform, descriptors)
        owner = _claim(w, ins, d, d_type, bool(adds))
        owner.users += 1
        held = {slot: w.regs[slot] for slot in a_registers}
        words = (w.gather(x) if x else None for x in (a_registers, mask and [mask.slot()]))
        issue = Issue(w, ins, scalars, w.now().copy(), owner, held, *words)
        group.queues[member].append(issue)
        group.open[member].append(issue)
        if all(group.queues):
            multiply(w, [queue.popleft() for queue in group.queues])
            group.made.fire()

    return execute


@instruction(r"wgmma\.fence\.sync\.aligned", collective=True, targets=HOPPER)
def _(ins: Instruction) -> Execute:
    def execute(w: Warp) -> None:
        w.wgmma_fence = w.regs.copy() if w.strict else None

    return execute


@instruction(r"wgmma\.commit_group\.sync\.aligned", collective=True, targets=HOPPER)
def _(ins: Instruction) -> Execute:
    def execute(w: Warp) -> None:
        group, member = _warpgroup(w), w.index % 4
        group.groups[member].append(group.open[member])
        group.open[member] = []

    return execute


def _retire(w: Warp, issue: Issue) -> None:
    regs, owner = w.regs, issue.accumulator
    if w.strict and any(regs[slot] is not value for slot, value in issue.inputs.items()):
        raise MissingFence(
            f"a register of A was overwritten while an MMA still read it\n  the MMA: {issue.instruction}"
        )
    owner.users -= 1
    if not owner.users:
        if any(regs[slot] is not owner for slot in owner.registers):
            raise MissingFence(
                f"an accumulator was overwritten while an MMA owned it\n  the MMA: {issue.instruction}"
            )
        w.scatter(owner.registers, fragments.registers(owner.rows[None], owner.element))


@instruction(r"wgmma\.wait_group\.sync\.aligned", collective=True, targets=HOPPER)
def _(ins: Instruction) -> Execute:
    def execute(w: Warp) -> Signal | None:
        group = _warpgroup(w)
        groups = group.groups[w.index % 4]
        while len(groups) > ins.operands[0].number:
            if groups[0] and groups[0][-1].time is None:
                return group.made
            for issue in groups[0]:
                _retire(w, issue)
            if issues := groups.popleft():
                w.learn(w.agent - w.index % 4 + ordering.TENSOR_CORE, issues[-1].time)

    return execute
