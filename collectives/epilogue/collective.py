"""The epilogue: it takes a warp's accumulator subtile by subtile through the plan's ops to a store."""

from __future__ import annotations

from cutebuild.collectives.contracts import Accumulator, Consume, Place, Sink, State, Work
from cutebuild.collectives.epilogue import ops
from cutebuild.collectives.epilogue.ops.base import Fragment, Position
from cutebuild.collectives.epilogue.region import Region


class Epilogue(Sink):
    def prepare(self, work: Work, place: Place) -> Consume:
        plan, region = self.ctx.plan, Region.of(self.ctx, work, place)
        (height, width), (program, results) = plan.subtile, ops.program(region, self.after.transposes(plan))
        for op, _ in program:
            op.begin()

        def consume(acc: Accumulator, state: State) -> State:
            for column in range(0, region.width, width):
                for square in range(0, len(region.row_offsets), height // 8):
                    position, fragments = Position(region, acc, square, column), list[Fragment]()
                    for op, args in program:
                        fragments.append(op.visit(position, *(fragments[i] for i in args)))
                        if len(fragments) - 1 in results:
                            state = self.after.write(region, fragments[-1].subtile, state)
            for op, _ in program:
                op.end()
            return state

        return consume
