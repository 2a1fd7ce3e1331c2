"""Epilogue ops. A new kind of node is one more `Op`, and one more row of `OPS` or `OUTPUT_OPS`."""

from __future__ import annotations

from collections.abc import Callable

from cutebuild.collectives.epilogue.ops.accumulator import ReadAccumulator
from cutebuild.collectives.epilogue.ops.base import Compute, Op
from cutebuild.collectives.epilogue.ops.block_scales import ScaleBlocks
from cutebuild.collectives.epilogue.ops.elementwise import FUNCTIONS, Elementwise, Scalar
from cutebuild.collectives.epilogue.ops.loads import load
from cutebuild.collectives.epilogue.ops.outputs import Amax, AuxStore, Transpose
from cutebuild.collectives.epilogue.ops.overflow import CheckOverflow
from cutebuild.collectives.epilogue.region import Region
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import Step, after_all_reduce, steps

OPS: dict[str, Callable[[Region, Step], Op]] = {
    "acc": ReadAccumulator,
    "load": load,
    **dict.fromkeys(("scalar", "constant"), Scalar),
    **dict.fromkeys((*FUNCTIONS, "cast", "function"), Elementwise),
}
# These give their argument back, so they can wait until the subtile's values are computed, which spills less.
OUTPUT_OPS: dict[str, Callable[[Region, Step], Op]] = {"store": AuxStore, "amax": Amax}


def program(region: Region, store_transposes: bool) -> list[tuple[Op, tuple[int, ...]]]:
    """Each op, with the earlier ones that are its arguments. The last gives what the store writes."""
    plan, format = region.ctx.plan, FORMATS[region.ctx.plan.d]
    ops: list[tuple[Op, tuple[int, ...]]] = []

    def add(op: Op, *args: int) -> int:
        ops.append((op, args))
        return len(ops) - 1

    sources, outputs = list[int](), []  # the op that gives each step's value
    for step in steps(after_all_reduce(region.ctx.asked)):
        args = [sources[i] for i in step.args]
        if step.node.op in OUTPUT_OPS:
            outputs.append((OUTPUT_OPS[step.node.op](region, step), args[0]))
            sources.append(args[0])
        else:
            sources.append(add(OPS[step.node.op](region, step), *args))
    result = add(Compute(region), sources[-1])
    for output, source in outputs:
        add(output, source)
    if not format.scale:
        result = add(CheckOverflow(region, format), result)
    if plan.layout_d == "col":
        result = add(Transpose(region, lazily=store_transposes), result)
    if format.scale:
        add(ScaleBlocks(region), result)
    return ops
