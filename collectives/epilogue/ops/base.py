"""What an epilogue op is, and the fragments that it takes and gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any

from cutlass import Float32, Int32

from cutebuild.collectives.contracts import Accumulator
from cutebuild.collectives.epilogue.region import Region
from cutebuild.collectives.epilogue.subtile import Subtile
from cutebuild.spec.fusion import AuxTensor, Step, is_integral


@dataclass(frozen=True)
class Position:
    """One subtile of a warp's region."""

    region: Region
    acc: Accumulator
    square: int  # its first, down the region
    column: int  # from the region's corner
    reads: dict[Any, Any] = field(default_factory=dict)  # what ops share, such as the accumulator by MMA row

    @property
    def row(self) -> int:
        return self.region.row_offsets[self.square]


class Fragment:
    """A lane's values of one subtile.

    `at(8 * i, 8 * j)` and `at(8 * i, 8 * j + 1)` are its pair in square (i, j) of `Subtile`.
    A value is traced when it is first read, so a chain of elementwise ops finishes one value before it starts
    the next, and holds few registers. Never read one for the first time inside a run-time branch.
    """

    def __init__(self, position: Position, value: Callable[[int, int], Any]) -> None:
        self.position, self.at = position, cache(value)

    @staticmethod
    def of(position: Position, subtile: Subtile) -> Fragment:
        fragment = Fragment(position, lambda line, place: subtile.squares[line // 8][place // 8][place % 8])
        fragment.subtile = subtile
        return fragment

    @cached_property
    def subtile(self) -> Subtile:
        """All the values, with their place in D."""
        here, region, squares = self.position, self.position.region, []
        height, width = region.ctx.plan.subtile
        for line in range(0, height, 8):
            first, second = ([self.at(line, place) for place in range(i, width, 8)] for i in (0, 1))
            squares.append(list(zip(first, second, strict=True)))
        corner = region.row + here.row, region.column + here.column
        return Subtile(squares, *corner, region.rows, region.columns, region.first_row, region.first_column)


@dataclass
class Op:
    """One step of the epilogue, for one warp's region of one tile. It keeps its own state meanwhile."""

    region: Region

    @property
    def number(self) -> Any:
        """The type that the epilogue computes in."""
        return Int32 if is_integral(self.region.ctx.plan) else Float32

    def begin(self) -> None:
        """Run before the tile's MMAs, which hide the latency of what it fetches."""

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        """Run for each subtile, down the region and then across, with the fragments of its arguments."""
        raise NotImplementedError

    def end(self) -> None:
        """Run after the last subtile."""


@dataclass
class NodeOp(Op):
    """The op of a node of the expression."""

    step: Step

    @cached_property
    def aux(self) -> AuxTensor:
        return self.region.aux_tensor(self.step.node.name)


@dataclass
class Compute(Op):
    """It traces all of its argument's values, here and now, and puts the subtile through a function."""

    function: Callable[[Subtile], Subtile] = lambda subtile: subtile

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        return Fragment.of(position, self.function(args[0].subtile))
