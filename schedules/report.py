"""What the steps of a selection have to say: the rules broken and the choices made."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from cutebuild.spec.errors import Violation
from cutebuild.spec.plan import Decision

ASKED = "as requested"


@dataclass
class Report:
    """A step that finds a rule broken says so here and carries on, so that one pass finds them all."""

    violations: list[Violation] = field(default_factory=list)
    decisions: list[Decision] = field(default_factory=list)

    def refuse(self, rule: str, message: str, *repairs: dict[str, Any]) -> None:
        self.violations.append(Violation(rule, message, repairs))

    def note(self, subject: str, value: object, reason: str) -> None:
        self.decisions.append(Decision(subject, str(value), reason))


def by_x(extents: Sequence[int]) -> str:
    return "x".join(map(str, extents))


def one_of(values: Sequence[object]) -> str:
    """A set of legal values, in words."""
    if isinstance(values, range) and len(values) > 4:
        return f"a multiple of {values.step} up to {values[-1]}"
    if len(values) > 8:
        return f"one of {', '.join(map(str, values[:5]))}, ... {values[-1]}"
    return " or ".join(filter(None, (", ".join(map(str, values[:-1])), str(values[-1]))))
