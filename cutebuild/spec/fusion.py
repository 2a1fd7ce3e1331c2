"""The whole arithmetic between a plan's accumulator and its output, as one expression."""

from __future__ import annotations

from functools import lru_cache

from cutebuild.spec.expression import ACC, Expr, call
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan


def is_integral(plan: Plan) -> bool:
    """Integers from end to end are combined as integers: f32 would lose the low bits of a large sum."""
    inputs = [name for name in (plan.c, plan.bias) if name]
    return plan.acc == plan.d == "s32" and not plan.epilogue and all(FORMATS[x].is_integer for x in inputs)


@lru_cache(maxsize=256)
def fusion(plan: Plan) -> Expr:
    """epilogue(alpha * global scales * acc + beta * C + bias)."""
    linear = ACC * Expr("scalar", name="alpha")
    for operand, axis in ("am", "bn"):
        if FORMATS[getattr(plan, operand)].has_global_scale:
            linear *= Expr("load", name=f"{operand}_global_scale", dtype="f32", axes=axis)
    if plan.c:
        linear += Expr("scalar", name="beta") * Expr("load", name="c", dtype=plan.c, axes="mn")
    if plan.bias:
        linear += Expr("load", name="bias", dtype=plan.bias, axes="n")
    if isinstance(plan.epilogue, Expr):
        result = plan.epilogue.replace(ACC, linear)
    else:
        result = call(plan.epilogue, linear) if plan.epilogue else linear
    if FORMATS[plan.d].has_global_scale:
        result /= Expr("load", name="out_global_scale", dtype="f32", axes="m")
    return result
