"""Nearest matches for misspelt names."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches

LONGEST_NAME = 200


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` most resembles, ignoring letter case; None if none is close."""
    by_folded = {candidate.lower(): candidate for candidate in known}
    matches = get_close_matches(name[:LONGEST_NAME].lower(), by_folded, n=1, cutoff=0.5)
    return by_folded[matches[0]] if matches else None


class UnknownName(ValueError):
    """A name that is not in its vocabulary. `match` is the nearest one that is."""

    def __init__(self, what: str, name: object, known: Iterable[str]) -> None:
        names = list(known)
        self.match = nearest(str(name), names)
        advice = f"; did you mean {self.match!r}?" if self.match else "."
        if len(names) <= 8 or (self.match is None and len(names) <= 40):
            advice += f" It is one of {', '.join(names)}."
        super().__init__(f"{name!r:.{LONGEST_NAME}} is not {what}{advice}")
