"""The requests that have some keywords fixed. An illegal draw is repaired, so none is thrown away."""

from __future__ import annotations

import random
from collections.abc import Collection
from functools import cache

from cutebuild.schedules.report import Report
from cutebuild.schedules.request import parse
from cutebuild.schedules.resolve import resolve
from cutebuild.schedules.select import explain
from cutebuild.spec.errors import IllegalConfig
from cutebuild.spec.plan import Plan
from cutebuild.spec.spelling import UnknownName
from cutebuild.testing.expressions import Pick
from cutebuild.testing.families import FAMILIES, Keywords, draw_request

_OPERANDS = ("a", "b", "sparse")  # they make a request's family
_REPAIRS = 24  # tried on one request
_DRAWS = 6  # of each family on each chip, in the search for a legal request


class RequestSpace:
    def __init__(self, family: str | None, fixed: Keywords) -> None:
        if family is not None and family not in FAMILIES:
            raise UnknownName("a family of requests", family, FAMILIES)
        read = parse(fixed, report := Report())
        if report.violations:
            raise IllegalConfig(report.violations, explain(**fixed).fixes)
        # A request without a chip is for the local one, so the chip is always spelt out.
        self.fixed = {key: value for key, value in fixed.items() if key != "arch" or read.arch}
        self.operands = {key: getattr(read, key) for key in _OPERANDS if getattr(read, key) is not None}
        self.legal_one = cache(self._legal_one)
        homes = [
            (name, arch)
            for name, chips in FAMILIES.items()
            for arch in chips
            if family in (None, name) and read.arch in (None, arch)
        ]
        if not homes:
            raise ValueError(
                f"no {family or 'drawn'} request is for {read.arch}: choose another family or chip"
            )
        if self.fixed.keys() - {"arch"}:
            likely = [home for home in homes if self._has_operands(*home)]
            found = [x for x in likely if self.legal_one(*x)] or [x for x in homes if self.legal_one(*x)]
            if not found:
                raise self._refusal([arch for _, arch in homes])
            homes = found
        self.chips = {name: [arch for each, arch in homes if each == name] for name, _ in homes}

    def draw(self, pick: Pick) -> Keywords:
        return self._draw(pick, *self._home(pick))

    def draw_legal(self, pick: Pick) -> Keywords:
        home = self._home(pick)
        drawn = self._draw(pick, *home)
        return self._mended(drawn) or self._nearest(self.legal_one(*home), drawn)

    def _home(self, pick: Pick) -> tuple[str, str]:
        family = pick(list(self.chips))
        return family, pick(self.chips[family])

    def _draw(self, pick: Pick, family: str, arch: str) -> Keywords:
        return draw_request(pick, family, arch, self.operands) | self.fixed

    def _has_operands(self, family: str, arch: str) -> bool:
        """Whether the family comes to the fixed formats by itself."""
        pick = random.Random(0).choice
        drawn = (draw_request(pick, family, arch, self.operands) for _ in range(100))
        return any(all(x.get(key, False) == value for key, value in self.operands.items()) for x in drawn)

    def _legal_one(self, family: str, arch: str) -> Keywords:
        """A legal request of the family, or else of the chip. It is empty if none was found."""
        pick = random.Random(0).choice
        drawn = [self._draw(pick, family, arch) for _ in range(_DRAWS)]
        bare = [{key: x[key] for key in ("arch", *_OPERANDS) if key in x} | self.fixed for x in drawn]
        return next(filter(None, map(self._mended, (*bare, {"arch": arch} | self.fixed, *drawn))), {})

    def _mended(self, request: Keywords) -> Keywords | None:
        """With its operands, if that can be done."""
        kept = {"arch", *self.fixed}
        return _repaired(request, {*kept, *_OPERANDS}) or _repaired(request, kept)

    def _nearest(self, legal: Keywords, drawn: Keywords) -> Keywords:
        """The legal request, with each of the drawn keywords that leaves it legal."""
        for key, value in drawn.items():
            if key not in self.fixed and isinstance(resolve(legal | {key: value}), Plan):
                legal = legal | {key: value}
        return dict(legal)

    def _refusal(self, chips: list[str]) -> IllegalConfig:
        answers = {arch: explain(**{"arch": arch, **self.fixed}) for arch in dict.fromkeys(chips)}
        arch = min(answers, key=lambda arch: len(answers[arch].violations))
        error = IllegalConfig(answers[arch].violations, answers[arch].fixes)
        given = ", ".join(f"{key}={value!r:.80}" for key, value in self.fixed.items())
        error.args = (f"Found no legal request with {given}. On {arch}, with nothing else: {error}",)
        return error


def _repaired(request: Keywords, kept: Collection[str]) -> Keywords | None:
    """Depth first through the repairs that the broken rules offer, but for those that change what is kept."""
    pending, seen = [request], list[Keywords]()
    while pending and len(seen) < _REPAIRS:
        if (trial := pending.pop()) in seen:
            continue
        seen.append(trial)
        outcome = resolve(trial)
        if isinstance(outcome, Plan):
            given = request.keys() & kept
            return {key: value for key, value in trial.items() if value is not None or key in given}
        for repair in reversed(outcome[0].repairs):
            if free := {key: value for key, value in repair.items() if key not in kept}:
                pending.append(trial | free)
    return None
