"""Which mode of an operand is contiguous."""

from __future__ import annotations

import re
from enum import StrEnum

from cutebuild.rules.asserts import StaticAssertError
from cutebuild.rules.elements import bare
from cutebuild.rules.trail import recorded


class Major(StrEnum):
    """`cute::UMMA::Major`."""

    K = "K"
    MN = "MN"


Stride = tuple["int | Stride | None", ...]
Layout = str | Stride
"""A tag (`"RowMajor"`), a pointer tag (`"RowMajor*"`), a C++ stride (`"Stride<int64_t,_1,int64_t>"`), or
a tuple of strides in (M or N, K, batch) order, with None for a run-time value."""


def _leading_strides(layout: Layout) -> list[bool]:
    """For each mode of a stride, whether its first entry is the constant 1."""
    if not isinstance(layout, str):
        firsts = []
        for mode in layout:
            while isinstance(mode, tuple):
                mode = mode[0]
            firsts.append(mode == 1)
        return firsts
    text = re.sub(r"\b(?:Int|C)<(\d+)>", r"_\1", layout)
    firsts, depth, starts_mode = [], 0, True
    for token in re.findall(r"\w+<|\w+|[>,]", text):
        if token.endswith("<") or token == ">":
            depth += -1 if token == ">" else 1
        elif token == ",":
            starts_mode = starts_mode or depth == 1
        elif starts_mode and depth:
            firsts.append(token == "_1")
            starts_mode = False
    return firsts


def _major(layout: Layout, k_major_tag: str) -> Major:
    if isinstance(layout, str):
        layout = bare(layout).removesuffix("*")
        if layout in ("RowMajor", "ColumnMajor"):
            return Major.K if layout == k_major_tag else Major.MN
    for major, is_unit in zip((Major.MN, Major.K), _leading_strides(layout), strict=False):
        if is_unit:
            return major
    raise StaticAssertError(
        "layout",
        f"{layout} is not RowMajor, ColumnMajor or a stride with a constant 1 in its first two modes",
    )


@recorded
def tag_to_umma_major_A(layout: Layout) -> Major:
    """The contiguous mode of A[M, K]."""
    return _major(layout, "RowMajor")


@recorded
def tag_to_umma_major_B(layout: Layout) -> Major:
    """The contiguous mode of B[K, N]."""
    return _major(layout, "ColumnMajor")
