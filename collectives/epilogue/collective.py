"""The epilogue: it takes a warp's accumulator subtile by subtile through the plan's expression to a store."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32

from cutebuild.collectives.contracts import Accumulator, Consume, Context, Place, State, Work
from cutebuild.collectives.epilogue import functions
from cutebuild.collectives.epilogue.block_scales import scale_blocks
from cutebuild.collectives.epilogue.direct import DirectWrite
from cutebuild.collectives.epilogue.gating import read_sides
from cutebuild.collectives.epilogue.inputs import Input, open_input
from cutebuild.collectives.epilogue.outputs import open_output
from cutebuild.collectives.epilogue.overflow import kept_visible
from cutebuild.collectives.epilogue.region import Region
from cutebuild.collectives.epilogue.subtile import Subtile
from cutebuild.collectives.epilogue.tma_store import TmaWrite
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import Step, after_all_reduce, is_integral, steps

Values = list[Any]  # of every step, for one element


@dataclass(frozen=True)
class Epilogue:
    ctx: Context
    store: TmaWrite | DirectWrite

    @property
    def steps(self) -> tuple[Step, ...]:
        return steps(after_all_reduce(self.ctx.asked))

    def begin(self) -> State:
        return self.store.begin()

    def catch_up(self) -> None:
        self.store.catch_up()

    def end(self, state: State) -> None:
        self.store.end(state)

    def prepare(self, work: Work, place: Place) -> Consume:
        plan, region = self.ctx.plan, Region.of(self.ctx, work, place)
        inputs = {i: open_input(region, name, side) for i, name, side in self.tensors("load")}
        height, width = plan.subtile

        def consume(acc: Accumulator, state: State) -> State:
            outputs = {i: open_output(region, name, side) for i, name, side in self.tensors("store", "amax")}
            for column in range(0, region.width, width):
                for first in range(0, len(region.row_offsets) // 2, height // 16):
                    squares = self.compute(region, inputs, acc, range(first, first + height // 16), column)
                    row = region.row_offsets[2 * first]
                    for i, output in outputs.items():
                        output.take(_subtile(region, squares, i, row, column), row, column)
                    state = self.write(region, _subtile(region, squares, -1, row, column), state)
            for output in outputs.values():
                output.close()
            return state

        return consume

    def tensors(self, *ops: str) -> list[tuple[int, str, int | None]]:
        return [(i, step.node.name, step.side) for i, step in enumerate(self.steps) if step.node.op in ops]

    def write(self, region: Region, subtile: Subtile, state: State) -> State:
        plan = self.ctx.plan
        if not FORMATS[plan.d].scale:
            subtile = kept_visible(region.ctx, subtile, FORMATS[plan.d])
        if plan.layout_d == "col":
            subtile = subtile.transposed(lazily=self.store.transposes(plan))
        if FORMATS[plan.d].scale:
            subtile = scale_blocks(region.ctx, region.work, subtile)
        return self.store.write(region, subtile, state)

    def compute(
        self, region: Region, inputs: dict[int, Input], acc: Accumulator, mma_rows: range, column: int
    ) -> list[list[tuple[Values, Values]]]:
        plan, program, table = self.ctx.plan, self.steps, functions.table(self.ctx.plan)
        width, number = plan.subtile[1], Int32 if is_integral(plan) else Float32

        def evaluate(sides: dict[Any, list[Any]], index: int, row: int, column: int) -> Values:
            values: Values = []
            for i, (node, side, args) in enumerate(program):
                if args:
                    values.append(functions.apply(node, [values[arg] for arg in args], table))
                elif node.op == "load":
                    values.append(number(inputs[i].at(row, column)))
                elif node.op == "acc":
                    values.append(number(sides[side][index]))
                else:
                    values.append(number(region.ctx.args[node.name] if node.name else node.value))
            return values

        squares = []
        for mma_row in mma_rows:
            sides = read_sides(self.ctx, acc, mma_row, column, width)
            for half, row in enumerate(region.row_offsets[2 * mma_row : 2 * mma_row + 2]):
                first, second = (
                    [
                        evaluate(sides, 4 * j + 2 * half + i, row, column + 8 * j + i)
                        for j in range(width // 8)
                    ]
                    for i in (0, 1)
                )
                squares.append(list(zip(first, second, strict=True)))
        return squares


def _subtile(
    region: Region, squares: list[list[tuple[Values, Values]]], step: int, row: int, column: int
) -> Subtile:
    """One step's values."""
    pairs = [[(first[step], second[step]) for first, second in line] for line in squares]
    return Subtile(
        pairs, region.row + row, region.column + column, region.rows, region.columns, region.first_row
    )
