"""Bad values that only the device can see.

A kernel that meets one makes its result NaN, and stores a 64-bit word in host memory at `fault_word`: the
kind in bits 0 to 7, an index in bits 8 to 31, and the bits of the value above them.
"""

from __future__ import annotations

from enum import IntEnum

from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import aux_tensors, is_integral
from cutebuild.spec.plan import Plan

MAX_INDEX = (1 << 24) - 1


class Fault(IntEnum):
    OFFS = 1
    VALID_ROWS = 2
    OUT_GLOBAL_SCALE = 3
    GLOBAL_SCALE = 4
    RESULT_NOT_FINITE = 5
    INPUT_NOT_FINITE = 6
    GATHER = 7
    SCATTER = 8
    EXPERT = 16


def can_report(plan: Plan) -> bool:
    """Whether the epilogue can meet a bad value."""
    outputs = [plan.d, *(aux.dtype for aux in aux_tensors(plan).values() if aux.op == "store")]
    return FORMATS[plan.d].has_global_scale or not (
        is_integral(plan) or all(FORMATS[name].has_nan for name in outputs)
    )
