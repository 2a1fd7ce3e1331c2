"""The epilogue: it takes a warp's accumulator subtile by subtile through the plan's ops to a store."""

from __future__ import annotations

from dataclasses import dataclass

from cutebuild.collectives.contracts import Accumulator, Consume, Context, Place, State, Work
from cutebuild.collectives.epilogue import ops
from cutebuild.collectives.epilogue.direct import DirectWrite
from cutebuild.collectives.epilogue.ops.base import Fragment, Position
from cutebuild.collectives.epilogue.region import Region
from cutebuild.collectives.epilogue.tma_store import TmaWrite


@dataclass(frozen=True)
class Epilogue:
    ctx: Context
    store: TmaWrite | DirectWrite

    def begin(self) -> State:
        return self.store.begin()

    def catch_up(self) -> None:
        self.store.catch_up()

    def end(self, state: State) -> None:
        self.store.end(state)

    def prepare(self, work: Work, place: Place) -> Consume:
        plan, region = self.ctx.plan, Region.of(self.ctx, work, place)
        (height, width), program = plan.subtile, ops.program(region, self.store.transposes(plan))
        for op, _ in program:
            op.begin()

        def consume(acc: Accumulator, state: State) -> State:
            for column in range(0, region.width, width):
                for mma_row in range(0, len(region.row_offsets) // 2, height // 16):
                    position, fragments = Position(region, acc, mma_row, column), list[Fragment]()
                    for op, args in program:
                        fragments.append(op.visit(position, *(fragments[i] for i in args)))
                    state = self.store.write(region, fragments[-1].subtile, state)
            for op, _ in program:
                op.end()
            return state

        return consume
