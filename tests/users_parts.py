"""Parts as a user writes them: outside the package, and against `cutebuild.collectives` alone."""

from dataclasses import dataclass, replace

import cutlass
from cutlass import cute

from cutebuild import collectives as cc
from cutebuild.collectives import flow, ptx


class Backwards(cc.TileScheduler):
    def first(self):
        return self.next(self.cluster)

    def next(self, turn):
        work, _ = self.tile(ptx.maximum(self.order.count - 1 - turn, 0), ())
        trace = self.ctx.vector("first_rows")
        valid = turn < self.order.count

        def record():
            trace[turn] = work.m

        flow.when(
            valid & (turn < cute.size(trace)) & (cute.arch.thread_idx()[0] == 0) & (self.ctx.rank == 0),
            record,
        )
        return work._replace(valid=valid), turn + self.ctx.args["clusters"]


class Reversed(cc.Scheduler):
    """The last tile comes first."""

    device = Backwards

    def arguments(self, plan):
        return [cc.Vector("first_rows", written=True)]

    def check(self, plan):
        if plan.grouped or plan.valid_rows or plan.split_k > 1:
            yield cc.Violation(
                "reversed", "it must know the number of tiles", ({"grouped": None, "split_k": 1},)
            )


class Gather(cc.TmaLoad):
    skipped = ("a",)

    def load_tile(self, work, state):
        ctx = self.ctx
        rows, wanted = ctx.buffer("rows", cutlass.Int32), ctx.vector("a_rows")
        for first in range(0, ctx.plan.tile[0], 32):
            rows[first + ctx.lane] = wanted[ptx.minimum(work.m + first + ctx.lane, ctx.args["m"] - 1)]
        cute.arch.sync_warp()
        return super().load_tile(work, state)

    def load_stage(self, work, k, state):
        ctx, (height, _, depth) = self.ctx, self.ctx.plan.tile
        a, stages, rows = ctx.operand("a"), ctx.stages("a"), ctx.buffer("rows", cutlass.Int32)
        gain = ctx.args["gain"] * ctx.parts.loader.sign

        def copy(i):
            row, column = ptx.divide(32 * i + ctx.lane, depth)
            at = k * depth + column
            value = a[rows[row], ptx.minimum(at, ctx.args["k"] - 1), work.batch].to(cutlass.Float32)
            stages[row, column, state.stage] = ptx.select(
                at < ctx.args["k"], gain * value, 0.0, cutlass.Float32
            ).to(a.element_type)

        self.pipeline.wait_empty(state)
        flow.for_each(height * depth // 32, copy)
        ptx.fence_async_shared()
        cute.arch.sync_warp()
        return super().load_stage(work, k, state)


@dataclass(frozen=True)
class GatherLoader(cc.TmaLoader):
    """Row i of A is `gain` times row `a_rows[i]` of the tensor."""

    sign: int = 1

    device = Gather
    defaults = cc.TmaLoader.defaults | {"cluster": (1, 1)}

    def arguments(self, plan):
        return [*super().arguments(plan), cc.Vector("a_rows", along="m"), cc.Number("gain", "f32")]

    def shared_memory(self, plan):
        return [*super().shared_memory(plan), cc.Buffer("rows", 4 * plan.tile[0])]

    def check(self, plan):
        if plan.cluster != (1, 1, 1):
            yield cc.Violation(
                "gather", f"cluster={plan.cluster}: rows are not multicast", ({"cluster": (1, 1)},)
            )


class Doubling(cc.DirectWrite):
    def write(self, region, subtile, state):
        squares = [[(2 * x, 2 * y) for x, y in row] for row in subtile.squares]
        return super().write(region, replace(subtile, squares=squares), state)


class DoublingStore(cc.DirectStore):
    """It stores twice the result."""

    device = Doubling


class Counting(cc.RegisterLoop):
    def roles(self):
        def step(work, seen):
            return seen + 1

        def end(seen):
            self.ctx.vector("tiles_seen")[cute.arch.block_idx()[0]] = seen

        return super().roles() | {"count": cc.Role(lambda: cutlass.Int32(0), step, end)}


class CountingMainloop(cc.RegisterMainloop):
    """One more warp counts its CTA's tiles."""

    device = Counting

    def warps(self, plan):
        return [*super().warps(plan), cc.Warps("count", 1, "counts tiles")]

    def arguments(self, plan):
        return [cc.Vector("tiles_seen", written=True)]
