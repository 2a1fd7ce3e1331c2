"""How many columns each node of an epilogue has.

The epilogue steps through some number of columns, its width. A node is wide if it has twice as many: the
argument of a gate and an up, and a join of two. The product may be wide, and so may D.
"""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

from cutebuild.spec.expression import BY_COLUMN, GATED_ACTIVATIONS, SIDES, Expr, named


class Widths(NamedTuple):
    pairing: str | None = None  # of every wide node's columns: "halves" or "interleaved"
    gated: bool = False  # the product is wide
    joined: bool = False  # D is
    kept: int = 0  # D has only so many of the columns

    def of_result(self, n: int) -> int:
        """D's columns, given the product's."""
        return self.kept or n // (1 + self.gated) * (1 + self.joined)


@lru_cache(maxsize=256)
def widths(epilogue: str | Expr | None) -> Widths:
    if not isinstance(epilogue, Expr):
        return widths(named(epilogue)) if epilogue in GATED_ACTIVATIONS else Widths()
    pairing = next((node.name for node in epilogue.find(*SIDES, "join")), None)
    gated = any(node.args[0].find("acc") for node in epilogue.find(*SIDES))
    kept = epilogue.columns[1] if epilogue.op == "first_columns" else 0
    return Widths(pairing, gated, bool(is_wide(epilogue, gated)), kept)


def is_wide(node: Expr, gated: bool) -> bool | None:
    """None for a node such as a load, which is as wide as what it stands in."""
    if node.op in ("acc", "join", *SIDES, *BY_COLUMN):
        return gated if node.op == "acc" else node.op == "join"
    found = (is_wide(arg, gated) for arg in node.args[: 1 if node.op == "also" else None])
    return next((each for each in found if each is not None), None)


@lru_cache(maxsize=256)
def uses(expression: Expr) -> frozenset[tuple[Expr, bool]]:
    """Each node, with whether it stands among wide values. One may do so in one place and not in another."""
    own, found = widths(expression), set[tuple[Expr, bool]]()

    def visit(node: Expr, wide: bool) -> None:
        if (node, wide) not in found:
            found.add((node, wide))
            for i, arg in enumerate(node.args):
                apart = is_wide(arg, own.gated) if (node.op, i) == ("also", 1) else None
                visit(arg, node.op in SIDES or (node.op != "join" and (wide if apart is None else apart)))

    visit(expression, own.joined)
    return frozenset(found)


@lru_cache(maxsize=256)
def needs(epilogue: str | Expr | None) -> tuple[int, bool]:
    """The least width at which all of its column ranges exist, and whether the width must be even."""
    if not isinstance(epilogue, Expr):
        return 0, False
    ranges = [
        node.columns[1] for node in epilogue.find("store", "in_columns", "first_columns") if node.columns
    ]
    return max(ranges, default=0), bool(epilogue.find("even", "odd", "interleave"))
