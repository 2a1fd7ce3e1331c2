"""The chip that a kernel is being traced for, so that small helpers can choose their instructions."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cutebuild.spec.arch import Capability, Chip

_chip = ContextVar[Chip | None]("chip", default=None)


@contextmanager
def tracing_for(chip: Chip) -> Iterator[None]:
    token = _chip.set(chip)
    try:
        yield
    finally:
        _chip.reset(token)


def has(needs: Capability) -> bool:
    """Outside our kernels and collectives, the helpers take Hopper's instructions."""
    chip = _chip.get()
    return (
        chip.has(needs) if chip else needs in Capability.TMA | Capability.SM90_INSTRUCTIONS | Capability.FP8
    )


def has_sm90_instructions() -> bool:
    return has(Capability.SM90_INSTRUCTIONS)
