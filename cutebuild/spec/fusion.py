"""The whole arithmetic between a plan's accumulator and its output, and the tensors that it touches."""

from __future__ import annotations

import operator
from dataclasses import dataclass, replace
from functools import lru_cache, reduce
from typing import NamedTuple

from cutebuild.spec.expression import ACC, OUTPUTS, SIDES, Expr, named
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan
from cutebuild.spec.widths import is_wide, widths


def is_integral(plan: Plan) -> bool:
    """Integers from end to end are combined as integers: f32 would lose the low bits of a large sum."""
    inputs = [name for name in (plan.c, plan.bias) if name]
    return plan.acc == plan.d == "s32" and not plan.epilogue and all(FORMATS[x].is_integer for x in inputs)


@lru_cache(maxsize=256)
def gating(epilogue: str | Expr | None) -> str | None:
    """How a gated epilogue pairs the product's columns: "halves" or "interleaved"."""
    return widths(epilogue).pairing if widths(epilogue).gated else None


def own_part(plan: Plan) -> Expr:
    """alpha * global scales * acc, which is what an all-reduce sums.

    A scale for each row costs a multiplication a value, so only NVFP4 and an all-reduce take one.
    """
    factor, vectors = Expr("scalar", name="alpha"), []
    for operand, axis in ("am", "bn"):
        format, name = FORMATS[getattr(plan, operand)], f"{operand}_global_scale"
        if format.has_global_scale or (format.is_unscaled_narrow and plan.all_reduce):
            vectors.append(Expr("load", name=name, dtype="f32", axes=axis))
        elif format.is_unscaled_narrow and plan.d != "s32":
            factor *= Expr("load", name=name, dtype="f32")
    return reduce(operator.mul, vectors, ACC * factor)


def after_all_reduce(plan: Plan) -> Expr:
    """What is left of `fusion` for the epilogue, after an all-reduce if there is one."""
    return fusion(plan).replace(own_part(plan), ACC) if plan.all_reduce else fusion(plan)


def linear_part(plan: Plan) -> Expr:
    """alpha * global scales * acc + beta * C + bias."""
    linear = own_part(plan)
    if plan.c:
        linear += Expr("scalar", name="beta") * Expr("load", name="c", dtype=plan.c, axes="mn")
    if plan.bias:
        linear += Expr("load", name="bias", dtype=plan.bias, axes="n")
    return linear


def epilogue_of(plan: Plan) -> Expr:
    return named(plan.epilogue) if isinstance(plan.epilogue, str) else plan.epilogue or ACC


@lru_cache(maxsize=256)
def fusion(plan: Plan) -> Expr:
    """The epilogue of the linear part. Its axes are the caller's, swapped or not."""
    result = epilogue_of(plan).replace(ACC, linear_part(plan))
    if FORMATS[plan.d].has_global_scale:
        result /= Expr("load", name="out_global_scale", dtype="f32", axes="m")
    return result


class Step(NamedTuple):
    """A node as it is computed for one value of D."""

    node: Expr
    side: int | None  # of a wide node: its gate (0) or its up (1)
    args: tuple[int, ...]  # earlier steps


@lru_cache(maxsize=256)
def steps(expression: Expr) -> tuple[Step, ...]:
    """The expression in the order of computing, its result last. For a wide D, that is a join."""
    numbers: dict[tuple[Expr, int | None], int] = {}
    found, own = list[Step](), widths(expression)

    def visit(node: Expr, side: int | None) -> int:
        if node.op in SIDES:
            return visit(node.args[0], SIDES.index(node.op))
        if node.op == "join":
            return visit(node.args[side or 0], None)
        if node.op == "also":
            wide = is_wide(node.args[1], own.gated)
            for each in (side,) if wide is None else (0, 1) if wide else (None,):
                visit(node.args[1], each)
            return visit(node.args[0], side)
        if not (node.args or node.op == "acc" or "n" in node.axes):
            side = None  # the same on both sides
        if (node, side) not in numbers:
            found.append(Step(node, side, tuple(visit(arg, side) for arg in node.args)))
            numbers[node, side] = len(found) - 1
        return numbers[node, side]

    if own.joined:
        found.append(Step(Expr("join"), None, (visit(expression, 0), visit(expression, 1))))
    elif (result := visit(expression, None)) != len(found) - 1:
        found.append(Step(Expr("also"), None, (result,)))
    return tuple(found)


@dataclass(frozen=True)
class AuxTensor:
    """A device tensor of the epilogue, other than D."""

    op: str  # "load", or one of `OUTPUTS`
    name: str
    dtype: str
    axes: str
    wide: bool  # see `widths`
    layout: str  # of a matrix
    alignment: int  # of a matrix's address and pitches, in elements
    columns: tuple[int, ...] = ()  # these three are its node's
    align: int = 0
    overwrite: bool = False

    @staticmethod
    def of(node: Expr, wide: bool, layout: str = "row", alignment: int = 1) -> AuxTensor:
        form = node.axes, wide and "n" in node.axes, layout, max(alignment, node.align)
        return AuxTensor(node.op, node.name, node.dtype, *form, node.columns, node.align, node.overwrite)

    def columns_at(self, width: int) -> int:
        """How many it has, in an epilogue of that width."""
        return self.columns[1] - self.columns[0] if self.columns else width * (1 + self.wide)


@lru_cache(maxsize=256)
def aux_tensors(plan: Plan) -> dict[str, AuxTensor]:
    """Inputs have C's layout and outputs D's."""
    found = {}
    for node, side, _ in steps(fusion(plan)):
        if node.op in ("load", *OUTPUTS):
            loads = node.op == "load"
            layout, promised = (plan.layout_c, plan.align_c) if loads else (plan.layout_d, plan.align_d)
            alignment = promised if node.name == "c" else 2 if promised and promised % 2 == 0 else 1
            found[node.name] = AuxTensor.of(node, side is not None, layout, alignment)
    return found | {f"{x}_imag": replace(aux, name=f"{x}_imag") for x, aux in found.items() if plan.planar}
