"""What a terminal shows: all that a notebook does."""

from __future__ import annotations

import textwrap

from cutebuild.spec.plan import Plan
from cutebuild.views import cpp, facts
from cutebuild.views.facts import Bar

_BAR = 48


def _budget(bar: Bar) -> tuple[str, list[str]]:
    used, width = sum(each.size for each in bar.segments), max(len(each.label) for each in bar.segments)
    lines, start = [], 0
    for label, size, _, count in bar.segments:
        first = min(start * _BAR // bar.capacity, _BAR - 1)
        start += size
        drawn = "." * first + "#" * max(start * _BAR // bar.capacity - first, 1)
        amount = f"{count} x {size // count:,}" if count > 1 else f"{size:,}"
        lines.append(f"{label:<{width}}  {drawn:.<{_BAR}}  {amount}")
    return f"{bar.title}: {used:,} of {bar.capacity:,} {bar.unit}", lines


def of_plan(plan: Plan) -> str:
    roles = [
        f"{x.warps}: {x.does}" + (f" -> {x.hands_over}" if x.hands_over else "") for x in facts.roles(plan)
    ]
    sections = [
        ("The call", [plan.to_python()]),
        *map(_budget, facts.budgets(plan)),
        ("Warps and pipeline", roles),
        ("The tile", facts.split(plan)),
        ("The rules that were consulted", [f"{rule}({x}) = {y}" for rule, x, y in facts.trail(plan)]),
        ("The same in CUTLASS C++", cpp.declaration(plan).splitlines()),
    ]
    blocks = [title + "\n" + textwrap.indent("\n".join(lines), "  ") for title, lines in sections]
    return "\n\n".join([str(plan), *blocks])
