"""A record of the rules that a selection consults, for showing to its user."""

from __future__ import annotations

from collections.abc import Callable
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
R = TypeVar("R")


Consulted = tuple[str, tuple[object, ...], object]  # a rule's name, its inputs and its answer


_trail: ContextVar[list[Consulted] | None] = ContextVar("trail", default=None)


def recorded(rule: Callable[P, R]) -> Callable[P, R]:
    @wraps(rule)
    def consult(*args: P.args, **kwargs: P.kwargs) -> R:
        trail = _trail.get()
        if trail is None:
            return rule(*args, **kwargs)
        unrecorded = copy_context()  # what one rule asks of another is its own affair
        unrecorded.run(_trail.set, None)
        answer = unrecorded.run(rule, *args, **kwargs)
        trail.append((rule.__name__, args, answer))
        return answer

    return consult


def trail_of(selection: Callable[[], object]) -> list[Consulted]:
    """Each distinct call of a rule that the function makes, in order."""
    trail: list[Consulted] = []
    recording = copy_context()
    recording.run(_trail.set, trail)
    recording.run(selection)
    return list(dict.fromkeys(trail))
