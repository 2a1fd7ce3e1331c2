"""Refusals: what a request broke, and what would be legal instead."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Violation:
    """One broken rule. `rule` is a stable name; `message` gives the values and the reason."""

    rule: str
    message: str
    # Changes of keywords that would mend this rule alone, the nearest first. None means "leave it out".
    repairs: tuple[Mapping[str, Any], ...] = field(default=(), compare=False, repr=False)

    def __str__(self) -> str:
        return f"[{self.rule}] {self.message}"


def describe_fix(fix: Mapping[str, Any]) -> str:
    return ", ".join(f"no {key}" if value is None else f"{key}={value!r}" for key, value in fix.items())


def describe_refusal(violations: Sequence[Violation], fixes: Sequence[Mapping[str, Any]]) -> str:
    lines = [f"This request breaks {len(violations)} rule{'s' if len(violations) != 1 else ''}:"]
    lines += [textwrap.indent(str(violation), "  ") for violation in violations]
    if fixes:
        lines.append(
            "Any one of these changes makes it legal:" if fixes[1:] else "This change makes it legal:"
        )
    return "\n".join([*lines, *(f"  {describe_fix(fix)}" for fix in fixes)])


class IllegalConfig(ValueError):
    """A request that cannot be built. Each of `fixes`, laid over the request, makes it legal."""

    def __init__(self, violations: Iterable[Violation], fixes: Iterable[dict[str, Any]] = ()) -> None:
        self.violations = list(violations)
        self.fixes = list(fixes)
        super().__init__(describe_refusal(self.violations, self.fixes))

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.violations, self.fixes)
