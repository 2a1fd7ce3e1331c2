"""The table of instructions, which each family's module adds its rows to.

A row's builder gets the instruction and the groups of its pattern, and returns `execute(warp)`. That
returns None when done, or the signal that the warp waits for, and is then tried again. A pattern must
match the whole opcode, so an unknown modifier is refused and never ignored.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any

from ptxsim.errors import Unsupported, require

if TYPE_CHECKING:
    from ptxsim.barriers import Signal
    from ptxsim.warp import Warp

Execute = Callable[["Warp"], "Signal | None"]
Builder = Callable[..., Execute]

CTA = r"shared(?:::cta)?"
SHARED = r"shared(?:::cta|::cluster)?"
HOPPER, DATACENTRE, BLACKWELL = r"sm_90a", r"sm_1[01]\d[af]", r"sm_1\d\d[af]?"


@dataclass(frozen=True)
class Row:
    pattern: re.Pattern[str]
    build: Builder
    collective: bool  # all of the warp's lanes execute it together
    waits: bool  # it may return a signal
    batched: bool  # the builder gets a list of like instructions, none of which needs another's result
    movable: bool  # it reads and writes nothing but the registers that it names
    targets: str


_ROWS: list[Row] = []


def instruction(
    pattern: str,
    *,
    collective: bool = False,
    waits: bool = False,
    batched: bool = False,
    movable: bool = False,
    targets: str = ".*",
) -> Callable[[Builder], Builder]:
    def add(build: Builder) -> Builder:
        _ROWS.append(Row(re.compile(pattern), build, collective, waits, batched, movable, targets))
        return build

    return add


arithmetic = partial(instruction, movable=True)


@cache
def look_up(opcode: str, target: str) -> tuple[Row, tuple[Any, ...]]:
    for row in _ROWS:
        if match := row.pattern.fullmatch(opcode):
            require(re.fullmatch(row.targets, target), f"{target} has no {opcode}")
            return row, match.groups()
    raise Unsupported(f"the instruction {opcode}")


def any_of(*modifiers: str) -> str:
    """A pattern with one group, for any of these modifiers in any order."""
    return rf"((?:\.(?:{'|'.join(modifiers)}))*)"
