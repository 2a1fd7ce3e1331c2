"""`select` and `explain`: the rules and the choices, with no compiler and no torch."""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import Any, Unpack

from cutebuild.schedules.fixes import nearest_fixes
from cutebuild.schedules.resolve import resolve
from cutebuild.spec.errors import IllegalConfig, Violation, describe_refusal
from cutebuild.spec.plan import Plan
from cutebuild.spec.request import RequestKeywords, takes_request


@takes_request
def select(**request: Unpack[RequestKeywords]) -> Plan:
    """Check a request and choose whatever it leaves out.

    Raises `IllegalConfig` with every rule that it breaks and the nearest legal requests.
    """
    outcome = resolve(request)
    if isinstance(outcome, Plan):
        return outcome
    raise IllegalConfig(outcome, nearest_fixes(request, outcome))


def check_plan(plan: Plan) -> None:
    """Refuse a plan that was edited until it broke a rule, or until its fields disagreed."""
    selected = select(**plan.keywords())
    pairs = ((x.name, getattr(plan, x.name), getattr(selected, x.name)) for x in fields(Plan) if x.compare)
    if stale := [f"{name}={own!r} for {due!r}" for name, own, due in pairs if own != due]:
        message = (
            f"the plan's fields do not follow from its keywords: it has {', '.join(stale)}. "
            "select(**plan.keywords()) works them out again"
        )
        raise IllegalConfig([Violation("plan_fields", message)])


@dataclass(frozen=True)
class Explanation:
    """A request's plan if it is legal, and otherwise what `IllegalConfig` would carry."""

    plan: Plan | None
    violations: list[Violation]
    fixes: list[dict[str, Any]]

    @property
    def legal(self) -> bool:
        return self.plan is not None

    def to_dict(self) -> dict[str, Any]:
        """The explanation, as data for `json.dumps`."""
        return {
            "legal": self.legal,
            "plan": self.plan and self.plan.to_json(),
            "violations": [{"rule": each.rule, "message": each.message} for each in self.violations],
            "fixes": self.fixes,
        }

    def _repr_html_(self) -> str:
        from cutebuild.views import html

        return html.of_plan(self.plan) if self.plan else html.of_refusal(self.violations, self.fixes)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        return str(self.plan) if self.plan else describe_refusal(self.violations, self.fixes)


@takes_request
def explain(**request: Unpack[RequestKeywords]) -> Explanation:
    """What `select` would answer. An illegal request raises nothing."""
    outcome = resolve(request)
    if isinstance(outcome, Plan):
        return Explanation(outcome, [], [])
    return Explanation(None, outcome, nearest_fixes(request, outcome))
