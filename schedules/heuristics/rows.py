"""The values of M that the choice of a tiling tells apart. `build_ahead` has only these to go through."""

from __future__ import annotations

from collections.abc import Sequence

from cutebuild.spec.geometry import round_up


def rounded_rows(m: int) -> int:
    """Tiles go in steps of 8 rows, so up to 2,048 this adds a tile to none. Above that it adds under 1%."""
    return round_up(m, max(8, (1 << (m - 1).bit_length()) // 256))


def token_axis(layout_a: str | None, layout_b: str | None) -> int:
    """The extent that varies from call to call for one weight: M, or K in its gradient `g.T @ x`."""
    return 2 if (layout_a, layout_b) == ("col", "row") else 0


def as_ranked(problem: Sequence[int], layout_a: str | None, swapped: bool) -> tuple[int, ...]:
    """A caller's problem, in the order of a request that may swap A and B.

    A column-major A keeps its M, which is then a pitch whose alignment matters.
    """
    m, n, k, batches = (*problem, 1)[:4]
    m = m if layout_a == "col" else rounded_rows(m)
    return (n, m, k, batches) if swapped else (m, n, k, batches)
