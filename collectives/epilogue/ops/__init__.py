"""Epilogue ops. A new kind of node is one more `Op`, and one more row of `OPS` or `OUTPUT_OPS`."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from cutebuild.collectives.epilogue.ops.accumulator import ReadAccumulator
from cutebuild.collectives.epilogue.ops.aligned import AlignedLoad, AlignedStore, Runs
from cutebuild.collectives.epilogue.ops.base import Compute, Op
from cutebuild.collectives.epilogue.ops.block_scales import ScaleBlocks
from cutebuild.collectives.epilogue.ops.columns import InColumns, Interleave, Join, OfPair
from cutebuild.collectives.epilogue.ops.elementwise import FUNCTIONS, Elementwise, Scalar
from cutebuild.collectives.epilogue.ops.loads import load
from cutebuild.collectives.epilogue.ops.outputs import Amax, AuxStore, checked
from cutebuild.collectives.epilogue.ops.scattering import CheckDestinations
from cutebuild.collectives.epilogue.ops.sums import Sum
from cutebuild.collectives.epilogue.region import Region
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import Step, after_all_reduce, steps
from cutebuild.spec.widths import widths

OPS: dict[str, Callable[[Region, Step], Op]] = {
    "acc": ReadAccumulator,
    "load": load,
    **dict.fromkeys(("scalar", "constant"), Scalar),
    **dict.fromkeys((*FUNCTIONS, "cast", "function"), Elementwise),
    **dict.fromkeys(("even", "odd"), OfPair),
    "interleave": Interleave,
    "in_columns": InColumns,
}
# These give their argument back, so they can wait until the subtile's values are computed, which spills less.
OUTPUT_OPS: dict[str, Callable[[Region, Step], Op]] = {"store": AuxStore, "amax": Amax, "sum": Sum}
_OF_THE_RESULT = ("also", "first_columns", "join")  # `program` sees to them


def program(region: Region, store_transposes: bool) -> tuple[list[tuple[Op, tuple[int, ...]]], list[int]]:
    """Each op, with the earlier ones that are its arguments; and those that give what the store writes."""
    plan, format = region.ctx.plan, FORMATS[region.ctx.plan.d]
    own, all_steps = widths(plan.epilogue), steps(after_all_reduce(region.ctx.asked))
    ops: list[tuple[Op, tuple[int, ...]]] = []

    def add(op: Op, *args: int) -> int:
        ops.append((op, args))
        return len(ops) - 1

    def finish(result: int) -> int:
        if own.kept:
            result = add(
                Compute(region, lambda subtile: subtile.between(1 - plan.m_axis, 0, own.kept)), result
            )
        if not format.scale:
            result = add(Compute(region, partial(checked, region.ctx, format)), result)
        if plan.scatter_d:
            result = add(CheckDestinations(region), result)
        if plan.layout_d == "col":
            result = add(Compute(region, lambda subtile: subtile.transposed(lazily=store_transposes)), result)
        return add(ScaleBlocks(region), result) if format.scale else result

    sources = list[int]()  # the op that gives each step's value
    outputs: dict[object, tuple[Op, dict[int, int]]] = {}  # each with the source of each side that it takes
    for i, step in enumerate(all_steps):
        node, args = step.node, [sources[i] for i in step.args]
        runs = Runs.of(region, region.aux_tensor(node.name)) if node.align else None
        if node.op in OUTPUT_OPS:
            takes_both = node.op == "sum" or (runs and runs.sides > 1)
            op = AlignedStore(region, step, runs) if runs else OUTPUT_OPS[node.op](region, step)
            outputs.setdefault(node if takes_both else step, (op, {}))[1][step.side or 0] = args[0]
        if node.op in (*OUTPUT_OPS, *_OF_THE_RESULT):
            sources.append(args[0])
        elif runs:
            fetches = runs.sides == 1 or all(x.node != node for x in all_steps[:i])
            sources.append(add(AlignedLoad(region, step, runs, fetches)))
        else:
            sources.append(add(OPS[node.op](region, step), *args))
    values = [add(Compute(region), x) for x in (args if own.joined else sources[-1:])]
    for output, sides in outputs.values():
        add(output, *(sides[side] for side in sorted(sides)))
    if own.joined:
        return ops, [finish(add(Join(region, part), *values)) for part in (0, 1)]
    return ops, [finish(values[0])]
