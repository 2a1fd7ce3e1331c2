"""A kernel decoded once, for any number of launches."""

from __future__ import annotations

import itertools
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache

from ptxsim import instructions, reorder
from ptxsim.errors import Finding, Unsupported
from ptxsim.instructions.elementwise import batch
from ptxsim.instructions.table import Execute
from ptxsim.lanes import FULL
from ptxsim.onchip import SHARED_BASE, Atlas
from ptxsim.parser import Instruction, Variable, parse
from ptxsim.warp import TIMERS

_SMALLEST_BATCH = 3
_BAKED_IN = ("lop3", "bfe", "prmt", "shf.")  # their functions are made for their immediate operands


@dataclass(slots=True)
class Step:
    instructions: list[Instruction]
    execute: Execute | None  # None for a branch or an exit
    collective: bool = False
    boundary: bool = False  # lanes that have parted may stop here, and meet
    target: int | None = None
    guard: int | None = None
    inverted: int = 0  # what the guard is XORed with

    def __post_init__(self) -> None:
        if guard := self.instructions[0].guard:
            self.guard, self.inverted = guard.index, FULL * guard.negated


def _lay_out(variables: list[Variable], start: int) -> tuple[dict[str, int], int]:
    """Each variable's offset, and where they end. What has no size of its own comes last."""
    offsets = {}
    for variable in sorted(variables, key=lambda v: v.size == 0):
        offsets[variable.name] = start = -(-start // variable.alignment) * variable.alignment
        start += variable.size
    return offsets, start


def _leaves(ins: Instruction) -> bool:
    return ins.target is not None or ins.opcode in ("ret", "exit")


@contextmanager
def _blaming(ins: Instruction) -> Iterator[None]:
    try:
        yield
    except (Finding, Unsupported) as error:
        raise type(error)(f"{error}\n  in {ins}") from None


class Program:
    def __init__(self, source: str) -> None:
        entry = parse(source)
        self.target, self.file, self.parameters = entry.target, entry.file, entry.variables["param"]
        self.parameter_offsets, self.parameter_bytes = _lay_out(self.parameters, 0)
        self.shared_offsets, self.dynamic_shared = _lay_out(entry.variables["shared"], SHARED_BASE)
        self.local_offsets, self.local_bytes = _lay_out(entry.variables["local"], 0)
        self.shared, self.tensor = Atlas(), Atlas()
        self.cache: dict[object, object] = {}  # what instructions have worked out from addresses
        self._rows = {}
        for opcode, ins in {x.opcode: x for x in entry.instructions[::-1] if not _leaves(x)}.items():
            with _blaming(ins):
                self._rows[opcode] = instructions.look_up(opcode, self.target)
        self.opcodes = set(self._rows)
        self.steps = self._decode(entry.instructions)
        # What runs with no look at guards, other lanes or other warps.
        self.straight = [None if s.guard is not None or s.boundary else s.execute for s in self.steps]
        self.temporary = self._temporaries()

    def _decode(self, code: list[Instruction]) -> list[Step]:
        starts = {x.target for x in code if x.target is not None}
        starts |= {i + 1 for i, x in enumerate(code) if _leaves(x)}
        # wgmma's fences and waits are about registers that they do not name, so nothing moves past them.
        walls = {
            i + d for i, x in enumerate(code) if _leaves(x) or x.opcode.startswith("wgmma") for d in (0, 1)
        }
        steps: list[Step] = []
        places = {}
        for start, end in itertools.pairwise(sorted({0, *starts, *walls})):
            places[start] = len(steps)
            steps += [Step([code[start]], None)] if _leaves(code[start]) else self._straight(code[start:end])
            steps[places[start]].boundary |= start in starts
        for step in steps:
            step.target = places.get(step.instructions[0].target)
        return steps

    def _kind(self, ins: Instruction) -> Hashable | None:
        """Equal for instructions that may be executed as one, and None for those that must stay in order."""
        if ins.guard or not self._rows[ins.opcode][0].movable or ins.text.endswith(TIMERS):
            return None
        immediates = [x.number for x in ins.operands] if ins.opcode.startswith(_BAKED_IN) else ()
        return ins.opcode, len(ins.operands), getattr(ins.operands[0], "bits", 0), *immediates

    def _straight(self, code: list[Instruction]) -> Iterator[Step]:
        for group in reorder.grouped(code, [self._kind(ins) for ins in code]):
            members = [code[i] for i in group]
            row, groups = self._rows[members[0].opcode]
            with _blaming(members[0]):
                built = [row.build(x, *groups) for x in ([members] if row.batched else members)]
            boundary = row.collective or row.waits
            if row.batched:
                yield Step(members, built[0], row.collective, boundary)
            elif len(built) >= _SMALLEST_BATCH and all(hasattr(execute, "parts") for execute in built):
                yield Step(members, batch(built))
            else:
                yield from (
                    Step([x], e, row.collective, boundary) for x, e in zip(members, built, strict=True)
                )

    def _temporaries(self) -> list[bool]:
        """The registers that live between two boundaries only. Idle lanes keep nothing in them.

        So a lane that runs alone may overwrite them whole, and goes on computing with plain ints.
        """
        home: dict[int, int | None] = {}
        block = 0
        for step in self.steps:
            block += step.boundary
            for ins in step.instructions:
                named, results = ins.registers(), reorder.results(ins)
                for slot in named:
                    if ins.guard and slot in results:
                        home[slot] = None
                    elif slot not in home:
                        home[slot] = block if slot in results and named.count(slot) == 1 else None
                    elif home[slot] != block:
                        home[slot] = None
        return [home.get(slot) is not None for slot in range(len(self.file.bits))]


@lru_cache(8)
def load(source: str) -> Program:
    return Program(source)
