"""`select` and `explain`: the rules and the choices, with no compiler and no torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from functools import lru_cache
from itertools import islice
from typing import Any, NamedTuple, Unpack

from cutebuild.schedules.fixes import nearest_fixes
from cutebuild.schedules.heuristics.candidates import Tiling
from cutebuild.schedules.heuristics.rows import as_ranked
from cutebuild.schedules.resolve import begin, resolve, shortlist
from cutebuild.spec.errors import IllegalConfig, Violation, describe_refusal
from cutebuild.spec.expression import Expr
from cutebuild.spec.indexing import INDICES
from cutebuild.spec.plan import Plan
from cutebuild.spec.request import RequestKeywords, takes_request

_ALONE: dict[str, Any] = {"cluster": (1, 1, 1), "scheduler": "data_parallel", "swap_ab": False, "split_k": 1}
_WHOLE_KERNEL = ("grouped", "group_by", "valid_rows", "all_reduce", "fallback_cluster", *INDICES)
_WHY = "a collective that is used alone works on one CTA's tile of one problem, and the kernel does the rest"


@takes_request
def select(**request: Unpack[RequestKeywords]) -> Plan:
    """Check a request and choose whatever it leaves out.

    Raises `IllegalConfig` with every rule that it breaks and the nearest legal requests.
    """
    outcome = resolve(request)
    if isinstance(outcome, Plan):
        return outcome
    raise IllegalConfig(outcome, nearest_fixes(request, outcome))


class _Weight(NamedTuple):
    best: Callable[[tuple[int, ...]], list[Tiling]]  # its shortlist's first for a problem as ranked, if any
    swapped: bool  # whether those problems have M and N swapped
    plans: dict[Tiling, Plan]  # that it has given so far


@lru_cache(maxsize=1024)
def _known(request: tuple[tuple[str, Any], ...], one_token: tuple[int, ...]) -> _Weight:
    keywords = {**dict(request), "problem": one_token}
    select(**keywords)  # raises if it is illegal
    asked, draft, _ = begin(keywords)
    ranking = shortlist(asked, draft)
    best = lru_cache(maxsize=1024)(lambda problem: ranking.by_cost(problem)[:1])
    return _Weight(best, bool(draft.request.swap_ab), {})


def choose(request: Mapping[str, Any], problem: tuple[int, ...]) -> Plan:
    """`select`'s plan for a problem, sooner if it was that of other tokens. It keeps that one's notes."""
    keywords = {**request, "problem": problem}
    if request.get("tile") or 0 in problem:
        return select(**keywords)
    best_for, swapped, plans = _known(tuple(sorted(request.items())), (1, *problem[1:]))
    if not (best := best_for(as_ranked(problem, request.get("layout_a"), swapped))):
        return select(**keywords)
    if best[0] not in plans:
        plans[best[0]] = select(**keywords)
    return plans[best[0]]


def checked(plan: Plan) -> Plan:
    """The plan, or a stored one as this release selects it.

    Refuses one that was edited until it broke a rule, or until its fields disagreed.
    """
    selected = select(**plan.keywords())
    if plan.was_stored and selected != plan:
        return selected
    pairs = ((x.name, getattr(plan, x.name), getattr(selected, x.name)) for x in fields(Plan) if x.compare)
    if stale := [f"{name}={own!r} for {due!r}" for name, own, due in pairs if own != due]:
        message = (
            f"the plan's fields do not follow from its keywords: it has {', '.join(stale)}. "
            "select(**plan.keywords()) works them out again"
        )
        raise IllegalConfig([Violation("plan_fields", message)])
    return plan


@dataclass(frozen=True)
class Explanation:
    """A request's plan if it is legal, and otherwise what `IllegalConfig` would carry."""

    plan: Plan | None
    violations: list[Violation]
    fixes: list[dict[str, Any]]
    request: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)

    @property
    def legal(self) -> bool:
        return self.plan is not None

    def call_with(self, fix: Mapping[str, Any]) -> str:
        """The call that builds the request with one of its fixes."""
        from cutebuild.views import python

        return python.call_with(request := {**self.request, **fix}, select(**request))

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

        if self.plan:
            return html.of_plan(self.plan)
        return html.of_violations(self.violations) + html.of_fixes(
            self.fixes, map(self.call_with, self.fixes)
        )

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __str__(self) -> str:
        return str(self.plan) if self.plan else describe_refusal(self.violations, self.fixes)


@takes_request
def explain(**request: Unpack[RequestKeywords]) -> Explanation:
    """What `select` would answer. An illegal request raises nothing."""
    outcome = resolve(request)
    if isinstance(outcome, Plan):
        return Explanation(outcome, [], [], request)
    return Explanation(None, outcome, nearest_fixes(request, outcome), request)


def _explain_alone(request: Mapping[str, Any]) -> Explanation:
    answer = explain(**_ALONE | {key: value for key, value in request.items() if value is not None})
    if (plan := answer.plan) is None:
        return answer
    keys = [key for key, value in _ALONE.items() if getattr(plan, key) != value]
    keys += [key for key in _WHOLE_KERNEL if getattr(plan, key)]
    violations = [Violation("standalone", f"{key}={getattr(plan, key)!r}: {_WHY}") for key in keys]
    if plan.is_complex:
        violations.append(
            Violation("standalone", "a fragment holds real values: use build_gemm for complex ones")
        )
    if isinstance(plan.epilogue, Expr) and plan.epilogue.find("sum", "first_columns"):
        why = "a sum needs a whole kernel's workspace, and first_columns its N: use build_gemm"
        violations.append(Violation("standalone", f"epilogue: {why}"))
    return Explanation(None, violations, []) if violations else answer


def select_alone(request: Mapping[str, Any]) -> Plan:
    """Select a collective for a kernel that is written by hand, which has its own grid and order of tiles.

    Of the fixes that a whole kernel would get, it offers those that a lone collective takes too.
    """
    answer = _explain_alone(request)
    if answer.plan:
        return answer.plan
    whole = [key for key, value in _ALONE.items() if request.get(key) not in (None, value)]
    whole += [*_WHOLE_KERNEL, "ranks", "multimem", "reduction"]
    left_out = (
        {key: None for key in (*whole, *more) if request.get(key) is not None}
        for more in (
            (),
            ("schedule", "epilogue_schedule"),
            ("schedule", "epilogue_schedule", "tile"),
            ("epilogue",),
            ("schedule", "a", "b", "c", "d", "bias", "planar", "conj_a", "conj_b"),
        )
    )
    fixes = [fix for fix in answer.fixes if _explain_alone({**request, **fix}).legal]
    others = (fix for fix in left_out if _explain_alone({**request, **fix}).legal)
    raise IllegalConfig(answer.violations, fixes or islice(others, 1))
