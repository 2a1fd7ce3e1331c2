"""A kernel decoded once, for any number of launches."""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache

from ptxsim import instructions
from ptxsim.errors import Finding, Unsupported
from ptxsim.instructions.table import Execute, Row
from ptxsim.lanes import FULL
from ptxsim.onchip import SHARED_BASE, Atlas
from ptxsim.parser import Address, Instruction, Variable, parse, vector


@dataclass(slots=True)
class Step:
    instruction: Instruction
    execute: Execute | None  # None for a branch or an exit
    guard: int | None
    inverted: int  # what the guard is XORed with
    collective: bool
    boundary: bool  # lanes that have parted may stop here, and meet
    length: int = 1


def _lay_out(variables: list[Variable], start: int) -> tuple[dict[str, int], int]:
    """Each variable's offset, and where they end. What has no size of its own comes last."""
    offsets = {}
    for variable in sorted(variables, key=lambda v: v.size == 0):
        offsets[variable.name] = start = -(-start // variable.alignment) * variable.alignment
        start += variable.size
    return offsets, start


class Program:
    def __init__(self, source: str) -> None:
        entry = parse(source)
        self.target, self.file, self.parameters = entry.target, entry.file, entry.variables["param"]
        self.parameter_offsets, self.parameter_bytes = _lay_out(self.parameters, 0)
        self.shared_offsets, self.dynamic_shared = _lay_out(entry.variables["shared"], SHARED_BASE)
        self.local_offsets, self.local_bytes = _lay_out(entry.variables["local"], 0)
        self.opcodes = {instruction.opcode for instruction in entry.instructions}
        self.shared, self.tensor = Atlas(), Atlas()
        self.cache: dict[object, object] = {}  # what instructions have worked out from addresses
        self.steps = self._decode(entry.instructions)
        # What runs with no look at guards, other lanes or other warps.
        self.straight = [
            None if s.guard is not None or s.boundary or s.length > 1 else s.execute for s in self.steps
        ]
        self.temporary = self._temporaries()

    def _decode(self, code: list[Instruction]) -> list[Step]:
        starts = {x.target for x in code} | {i + 1 for i, x in enumerate(code) if x.target is not None}
        steps: list[Step] = []
        while len(steps) < len(code):
            at = len(steps)
            first = code[at]
            guard = first.guard and first.guard.index
            inverted = FULL if first.guard and first.guard.negated else 0
            if first.target is not None or first.opcode in ("ret", "exit"):
                steps.append(Step(first, None, guard, inverted, False, at in starts))
                continue
            try:
                row, groups = instructions.look_up(first.opcode, self.target)
                run = _independent_run(code, at, starts) if row.batched else [first]
                execute = row.build(run if row.batched else first, *groups)
            except (Finding, Unsupported) as error:
                raise type(error)(f"{error}\n  in {first}") from None
            boundary = at in starts or _may_stop(row)
            steps += [Step(x, execute, guard, inverted, row.collective, boundary, len(run)) for x in run]
        return steps

    def _temporaries(self) -> list[bool]:
        """The registers that live between two boundaries only. Idle lanes keep nothing in them.

        So a lane that runs alone may overwrite them whole, and goes on computing with plain ints.
        """
        home: dict[int, int | None] = {}
        block = 0
        for step in self.steps:
            block += step.boundary
            ins = step.instruction
            named = ins.registers()
            has_result = ins.operands and not isinstance(ins.operands[0], Address)
            results = [x.index for x in vector(ins.operands[0])] if has_result else []
            for slot in named:
                if ins.guard and slot in results:
                    home[slot] = None
                elif slot not in home:
                    home[slot] = block if slot in results and named.count(slot) == 1 else None
                elif home[slot] != block:
                    home[slot] = None
        return [home.get(slot) is not None for slot in range(len(self.file.bits))]


def _may_stop(row: Row) -> bool:
    return row.collective or row.waits


def _independent_run(code: list[Instruction], at: int, starts: set[int | None]) -> list[Instruction]:
    """The instructions from `at` on that are alike and use none of each other's results."""
    run, results = [code[at]], {x.index for x in code[at].operands[0]}
    for i in range(at + 1, len(code)):
        x = code[i]
        if x.opcode != run[0].opcode or x.guard or run[0].guard or i in starts or results & {*x.registers()}:
            break
        run.append(x)
        results |= {register.index for register in x.operands[0]}
    return run


@lru_cache(8)
def load(source: str) -> Program:
    return Program(source)
