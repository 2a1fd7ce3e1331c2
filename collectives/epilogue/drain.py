"""The epilogue: it takes a warp's accumulator patch by patch through the plan's expression to a store."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32

from cutebuild.collectives.contracts import Accumulator, Context, Place, State, Work
from cutebuild.collectives.epilogue.block_scales import scale_blocks
from cutebuild.collectives.epilogue.direct import DirectStore
from cutebuild.collectives.epilogue.functions import FUNCTIONS
from cutebuild.collectives.epilogue.inputs import Input, Region, open_input
from cutebuild.collectives.epilogue.patch import Patch
from cutebuild.collectives.epilogue.tma_store import TmaStore
from cutebuild.spec import geometry
from cutebuild.spec.expression import Expr
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import fusion, is_integral


@dataclass(frozen=True)
class Epilogue:
    ctx: Context
    store: TmaStore | DirectStore

    def begin(self) -> State:
        return self.store.begin()

    def end(self, state: State) -> None:
        self.store.end(state)

    def prepare(self, work: Work, place: Place) -> Callable[[Accumulator, State], State]:
        """Start fetching the tile's inputs, and return what drains its accumulator once that is ready."""
        plan, tile = self.ctx.plan, geometry.warp_tile(self.ctx.plan)
        rows = [strip * tile.strip_step + half for strip in range(tile.strips) for half in (0, 8)]
        region = Region(self.ctx, work, work.m + place.row, work.n + place.column, rows, tile.columns)
        inputs = {node: open_input(region, node) for node in fusion(plan).find("load")}
        height, width = plan.patch

        def drain(acc: Accumulator, state: State) -> State:
            for column in range(0, tile.columns, width):
                for first in range(0, tile.strips, height // 16):
                    patch = self.compute(region, inputs, acc, range(first, first + height // 16), column)
                    if plan.layout_d == "col":
                        patch = patch.transposed()
                    if FORMATS[plan.d].scale:
                        patch = scale_blocks(self.ctx, work, patch)
                    state = self.store.write(work, patch, state)
            return state

        return drain

    def compute(
        self, region: Region, inputs: dict[Expr, Input], acc: Accumulator, strips: range, column: int
    ) -> Patch:
        plan, args = self.ctx.plan, self.ctx.args
        width, number = plan.patch[1], Int32 if is_integral(plan) else Float32
        nodes = list(fusion(plan).walk())

        def evaluate(value: Any, row: int, column: int) -> Any:
            values: dict[Expr, Any] = {}
            for node in nodes:
                if node.op == "load":
                    values[node] = number(inputs[node].at(row, column))
                elif node.args:
                    values[node] = FUNCTIONS[node.op](*(values[arg] for arg in node.args))
                else:
                    values[node] = number(
                        {"acc": value, "constant": node.value}.get(node.op, args.get(node.name))
                    )
            return values[nodes[-1]]

        squares = []
        for strip in strips:
            values = acc.read(strip, column, width)
            for half, row in enumerate(region.row_offsets[2 * strip : 2 * strip + 2]):
                first, second = (
                    [evaluate(x, row, column + 8 * j + i) for j, x in enumerate(values[2 * half + i :: 4])]
                    for i in (0, 1)
                )
                squares.append(list(zip(first, second, strict=True)))
        row = region.row + region.row_offsets[2 * strips[0]]
        return Patch(squares, row, region.column + column, args["m"], args["n"])
