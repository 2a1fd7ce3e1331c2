"""The whole arithmetic between a plan's accumulator and its output, and the tensors that it touches."""

from __future__ import annotations

import operator
from dataclasses import dataclass
from functools import lru_cache, reduce
from typing import NamedTuple

from cutebuild.spec.expression import ACC, GATED_ACTIVATIONS, SIDES, Expr, named
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan


def is_integral(plan: Plan) -> bool:
    """Integers from end to end are combined as integers: f32 would lose the low bits of a large sum."""
    inputs = [name for name in (plan.c, plan.bias) if name]
    return plan.acc == plan.d == "s32" and not plan.epilogue and all(FORMATS[x].is_integer for x in inputs)


@lru_cache(maxsize=256)
def gating(epilogue: str | Expr | None) -> str | None:
    """How a gated epilogue pairs the product's columns: "halves" or "interleaved". D has half as many."""
    if not isinstance(epilogue, Expr):
        return gating(named(epilogue)) if epilogue in GATED_ACTIVATIONS else None
    return next((node.name for node in epilogue.find(*SIDES)), None)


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
    side: int | None  # inside gate (0) or up (1)
    args: tuple[int, ...]  # earlier steps


@lru_cache(maxsize=256)
def steps(expression: Expr) -> tuple[Step, ...]:
    """The expression in the order of computing, its result last."""
    numbers: dict[tuple[Expr, int | None], int] = {}
    found: list[Step] = []

    def visit(node: Expr, side: int | None) -> int:
        if node.op in SIDES:
            return visit(node.args[0], SIDES.index(node.op))
        if not (node.args or node.op == "acc" or "n" in node.axes):
            side = None  # the same on both sides
        if (node, side) not in numbers:
            found.append(Step(node, side, tuple(visit(arg, side) for arg in node.args)))
            numbers[node, side] = len(found) - 1
        return numbers[node, side]

    visit(expression, None)
    return tuple(found)


@dataclass(frozen=True)
class AuxTensor:
    """A device tensor of the epilogue, other than D."""

    op: str  # "load", "store" or "amax"
    name: str
    dtype: str
    axes: str
    wide: bool  # it has the product's columns, not the half that a gated epilogue leaves of them
    layout: str  # of a matrix
    alignment: int  # of a matrix's address and pitches, in elements


@lru_cache(maxsize=256)
def aux_tensors(plan: Plan) -> dict[str, AuxTensor]:
    """Inputs have C's layout and outputs D's."""
    found = {}
    for node, side, _ in steps(fusion(plan)):
        if node.op in ("load", "store", "amax"):
            wide = side is not None and "n" in node.axes
            loads = node.op == "load"
            layout, promised = (plan.layout_c, plan.align_c) if loads else (plan.layout_d, plan.align_d)
            alignment = promised if node.name == "c" else 2 if promised and promised % 2 == 0 else 1
            found[node.name] = AuxTensor(node.op, node.name, node.dtype, node.axes, wide, layout, alignment)
    return found
