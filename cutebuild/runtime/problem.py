"""A call's sizes, from the shapes of its operands."""

from __future__ import annotations

import math
from dataclasses import dataclass

import torch

from cutebuild.spec.widths import Widths

MAX_EXTENT = 2**31 - 1
Shape = tuple[int, ...]


@dataclass(slots=True)
class Problem:
    m: int
    n: int
    k: int
    width: int  # of the epilogue: N, or half of it after a gated activation
    columns: int  # of the result
    batch: Shape  # groups count as batches
    squeezed: Shape = ()  # the result's axes that a 1-D operand removes
    group_by: str | None = None

    @classmethod
    def of(cls, a: Shape, b: Shape, widths: Widths, group_by: str | None = None, groups: int = 0) -> Problem:
        def unfit(why: str) -> ValueError:
            return ValueError(f"a has shape {a} and b has shape {b}{why}")

        if not a or not b:
            raise unfit(": each needs at least one dimension")
        *a_batch, m, k = a if len(a) > 1 else (1, *a)
        *b_batch, b_k, n = b if len(b) > 1 else (*b, 1)
        if k != b_k:
            hint = ": for a weight stored as [N, K], pass its .T" if n == k else ""
            raise unfit(f", so K is both {k} and {b_k}{hint}")
        if widths.gated and n % 2:
            raise unfit(f": a gated activation pairs b's columns, so N = {n} must be even")
        if group_by and (len(a), len(b), b_batch) != ((2, 3, [groups]) if group_by == "m" else (2, 2, [])):
            wanted = f"[{groups}, K, N], a matrix for each of offs" if group_by == "m" else "[K, N]"
            raise unfit(f": with group_by={group_by!r}, a is [M, K] and b is {wanted}")
        try:
            batch = (groups,) if group_by in ("m", "k") else _broadcast(a_batch, b_batch)
        except RuntimeError:
            raise unfit(", whose batches do not broadcast") from None
        if type(total := m + n + k + math.prod(batch)) is not int or total > MAX_EXTENT:
            for name, size in (("M", m), ("N", n), ("K", k), ("the batch", math.prod(batch))):
                check_extent(name, size)
        squeezed = (*((-2,) if len(a) == 1 else ()), *((-1,) if len(b) == 1 else ()))
        return cls(m, n, k, n // 2 if widths.gated else n, widths.of_result(n), batch, squeezed, group_by)

    @property
    def result_batch(self) -> Shape:
        """Groups of rows lie one below another in one matrix."""
        return () if self.group_by == "m" else self.batch

    def matrix(self, columns: int) -> Shape:
        """The result's shape, if it had that many columns."""
        if not self.squeezed:
            return (*self.result_batch, self.m, columns)
        kept = (size for axis, size in ((-2, self.m), (-1, columns)) if axis not in self.squeezed)
        return (*self.result_batch, *kept)

    @property
    def result(self) -> Shape:
        return self.matrix(self.columns)

    def as_matrix(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor of the result's shape, with the axes that 1-D operands removed."""
        for axis in reversed(self.squeezed):
            tensor = tensor.unsqueeze(axis)
        return tensor


def check_extent(name: str, size: int) -> None:
    if type(size) is int and size > MAX_EXTENT:  # comparing a traced size would bound it in an export
        raise ValueError(f"{name} is {size}, and the limit is 2**31 - 1: split the problem")


def _broadcast(*shapes: list[int]) -> Shape:
    if not all(shapes):
        return (*shapes[0], *shapes[1])
    nothing = torch.empty((), device="cpu")  # torch.broadcast_shapes would import sympy
    return tuple(torch.broadcast_tensors(*(nothing.expand(shape) for shape in shapes))[0].shape)
