"""The values of M that the choice of a tiling tells apart, and those of K that shortlists do.

`build_ahead` has only these Ms to go through. K varies too: in a weight's gradient, it counts the tokens.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import gcd

from cutebuild.spec.geometry import round_up

_LEAST_K = 64


def rounded_rows(m: int) -> int:
    """Tiles go in steps of 8 rows, so up to 2,048 this adds a tile to none. Above that it adds under 1%."""
    return round_up(m, max(8, (1 << (m - 1).bit_length()) // 256))


def typical_k(k: int, pitches: Sequence[float]) -> int:
    """The K whose shortlist serves this one: one of four to a doubling, with lines that are aligned alike.

    `pitches` are the bytes that an element adds to each line that runs along K.
    """
    aligned = [1024 // gcd(int(8 * pitch), 1024) for pitch in pitches]  # the least Ks of whole 128 bytes
    misalignment = max(k & -k, min(aligned) // 8) % max(aligned) if aligned else 0
    return round_up(k, max(_LEAST_K, *aligned, (1 << (k - 1).bit_length()) // 8)) - misalignment


def as_ranked(problem: Sequence[int], layout_a: str | None, swapped: bool) -> tuple[int, ...]:
    """A caller's problem, in the order of a request that may swap A and B.

    A column-major A keeps its M, which is then a pitch whose alignment matters.
    """
    m, n, k, batches = (*problem, 1)[:4]
    m = m if layout_a == "col" else rounded_rows(m)
    return (n, m, k, batches) if swapped else (m, n, k, batches)
