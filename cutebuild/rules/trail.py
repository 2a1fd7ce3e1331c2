"""A record of the rules that a selection consults, for showing to its user."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import NamedTuple, ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


class Consulted(NamedTuple):
    rule: str
    inputs: tuple[object, ...]
    answer: object


_trail: ContextVar[list[Consulted] | None] = ContextVar("trail", default=None)


@contextmanager
def _recording_into(trail: list[Consulted] | None) -> Iterator[None]:
    token = _trail.set(trail)
    try:
        yield
    finally:
        _trail.reset(token)


def recorded(rule: Callable[P, R]) -> Callable[P, R]:
    @wraps(rule)
    def consult(*args: P.args, **kwargs: P.kwargs) -> R:
        trail = _trail.get()
        if trail is None:
            return rule(*args, **kwargs)
        with _recording_into(None):  # what one rule asks of another is its own affair
            answer = rule(*args, **kwargs)
        trail.append(Consulted(rule.__name__, args, answer))
        return answer

    return consult


def trail_of(selection: Callable[[], object]) -> list[Consulted]:
    """Each distinct call of a rule that the function makes, in order."""
    trail: list[Consulted] = []
    with _recording_into(trail):
        selection()
    return list(dict.fromkeys(trail))
