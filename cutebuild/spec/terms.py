"""Products that are sums of several real MMAs: FastFP32, and complex.

Each operand is a few planes of a type that the tensor cores take. A complex one has a real and an imaginary
plane. FastFP32 cuts an f32 into three bf16, each 2^8 times as large as what it stands for in the last, so
that the small ones do not underflow. A term is the product of one plane of A and one of B.
"""

from __future__ import annotations

from typing import NamedTuple

from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.plan import Plan

LEVEL_BITS = 8
COPIES = 2  # of a split stage's planes: one is multiplied while the next is written


class Term(NamedTuple):
    a: int
    b: int
    part: int  # of the result: real, or imaginary
    negated: bool


def levels(plan: Plan) -> int:
    return 3 if plan.fast_fp32 else 1


def parts(plan: Plan) -> int:
    """Of a result: real, or real and imaginary."""
    return 2 if plan.is_complex else 1


def tmem_sums(plan: Plan) -> int:
    """How many sums a tile has in tensor memory. An MMA that cannot scale one needs one for each band."""
    return parts(plan) * (1 if CHIPS[plan.arch].has(Capability.SCALED_ACCUMULATOR) else levels(plan))


def planes(plan: Plan) -> int:
    """Of each operand. The real part's come first, and of each part's the largest."""
    return parts(plan) * levels(plan)


def plane_buffer(plan: Plan, operand: str, plane: int) -> str:
    return f"{operand}_plane{plane}" if plan.is_split else f"{operand}_imag" if plane else operand


def bands(plan: Plan) -> list[list[Term]]:
    """The terms of equal weight, the lightest first. Those beyond f32's 24 bits are left out.

    The tensor cores cut their sums short. In this order they do so at full weight only in the last band.
    """
    pairs, count = [Term(0, 0, 0, False)], levels(plan)
    if plan.is_complex:
        pairs += [
            Term(1, 1, 0, plan.conj_a == plan.conj_b),
            Term(0, 1, 1, plan.conj_b),
            Term(1, 0, 1, plan.conj_a),
        ]
    return [
        [x._replace(a=x.a * count + i, b=x.b * count + depth - i) for x in pairs for i in range(depth + 1)]
        for depth in reversed(range(count))
    ]


def count(plan: Plan) -> int:
    return sum(map(len, bands(plan)))
