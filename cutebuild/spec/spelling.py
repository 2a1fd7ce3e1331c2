"""Nearest matches for misspelt names."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable
from difflib import get_close_matches

LONGEST_NAME = 200


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` most resembles, ignoring letter case; None if none is close."""
    by_folded = {candidate.lower(): candidate for candidate in known}
    matches = get_close_matches(name[:LONGEST_NAME].lower(), by_folded, n=1, cutoff=0.5)
    return by_folded[matches[0]] if matches else None


class Vocabulary:
    """Many names, such as a checkpoint's. A look-up compares only with those that begin or end most alike."""

    _REACH = 4

    def __init__(self, names: Iterable[str]) -> None:
        self._by_folded = {name.lower(): name for name in names}
        self._forwards = sorted(self._by_folded)
        self._backwards = sorted(name[::-1] for name in self._by_folded)

    def nearest(self, name: str) -> str | None:
        alike = []
        for ordered, step in ((self._forwards, 1), (self._backwards, -1)):
            place = bisect_left(ordered, name.lower()[::step])
            alike += [each[::step] for each in ordered[max(place - self._REACH, 0) : place + self._REACH]]
        return nearest(name, (self._by_folded[each] for each in alike))


class UnknownName(ValueError):
    """A name that is not in its vocabulary. `match` is the nearest one that is."""

    def __init__(self, what: str, name: object, known: Iterable[str]) -> None:
        names = list(known)
        self.match = nearest(str(name), names)
        advice = f"; did you mean {self.match!r}?" if self.match else "."
        if len(names) <= 8 or (self.match is None and len(names) <= 40):
            advice += f" It is one of {', '.join(names)}."
        super().__init__(f"{name!r:.{LONGEST_NAME}} is not {what}{advice}")
