"""Run-time control flow as functions, so that all other device code is plain straight-line Python.

The DSL carries a value out of a run-time branch or loop only if it sees it assigned, and drops any
other change without a word. Here state can only go in as an argument and come back as the result.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import cutlass
from cutlass import Boolean, Int32, cute

S = TypeVar("S")


@dataclass(frozen=True)
class _Blocks:
    """The DSL lets a traced branch call a closure only as the field of a record."""

    first: Callable[..., Any]
    second: Callable[..., Any] = lambda state: state

    @cute.jit
    def branch(self, condition: Boolean, state: Any) -> Any:
        if condition:  # only a statement is traced as a branch
            state = self.first(state)
        else:
            state = self.second(state)
        return state

    @cute.jit
    def count(self, begin: Int32, end: Int32, state: Any) -> Any:
        for i in cutlass.range(begin, end, unroll=1):
            state = self.first(i, state)
        return state

    @cute.jit
    def loop(self, state: Any) -> Any:
        while self.first(state):
            state = self.second(state)
        return state


def _stateless(action: Callable[..., object]) -> Callable[..., tuple[()]]:
    """As a block, whose last argument and result is an empty state."""

    def run(*arguments: Any) -> tuple[()]:
        action(*arguments[:-1])
        return ()

    return run


def either(condition: Boolean, state: S, then: Callable[[S], S], otherwise: Callable[[S], S]) -> S:
    return _Blocks(then, otherwise).branch(condition, state)


def when(
    condition: Boolean | bool, then: Callable[[], object], otherwise: Callable[[], object] = lambda: None
) -> None:
    if isinstance(condition, bool):
        (then if condition else otherwise)()
    else:
        either(condition, (), _stateless(then), _stateless(otherwise))


def repeat(begin: Int32 | int, end: Int32 | int, state: S, body: Callable[[Int32, S], S]) -> S:
    return _Blocks(body).count(Int32(begin), Int32(end), state)


def for_each(count: Int32 | int, action: Callable[[Int32], object]) -> None:
    repeat(0, count, (), _stateless(action))


def repeat_while(condition: Callable[[S], Boolean], state: S, body: Callable[[S], S]) -> S:
    return _Blocks(condition, body).loop(state)
