"""Comparing a result with float64 where the operands are anyone's, so that their sums are not exact."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.quantized import Quantized
from cutebuild.runtime.gemm import Gemm
from cutebuild.spec.formats import FORMATS, LARGEST
from cutebuild.spec.fusion import is_integral
from cutebuild.spec.plan import Plan
from cutebuild.testing.reference import double


def failure(gemm: Gemm, call: Mapping[str, Any], wanted: torch.Tensor) -> str | None:
    """None if the kernel is right. It writes into poisoned memory, so a tile that it skips is seen."""
    call = {name: x for name, x in call.items() if name != "out"}
    out = run(gemm, call)
    storage = out.data if isinstance(out, Quantized) else out
    if storage.itemsize == 1:
        storage.view(torch.uint8).fill_(0x7F)
    else:
        storage.fill_(torch.nan if storage.is_floating_point() else 0x7F7F7F7F)
    result = run(gemm, call | {"out": out})
    return mismatch(gemm.plan, result, wanted)


def run(gemm: Gemm, call: Mapping[str, Any]) -> Any:
    """One problem, even on a kernel that takes a list."""
    if gemm.plan.group_by != "list":
        return gemm(**call)
    lists: dict[str, Any] = {name: [x] for name, x in call.items()}
    return gemm(**lists)[0]


def mismatch(plan: Plan, result: Any, wanted: torch.Tensor, lenient: bool = False) -> str | None:
    """None if it is the plan's answer to within its output's rounding, or with `lenient` a few roundings."""
    got, kind = double(result), FORMATS[plan.d]
    got = got[: len(wanted)] if plan.group_by == "m" else got.reshape(wanted.shape)
    typical = wanted.nan_to_num(0.0, 0.0, 0.0).square().mean().sqrt()
    allowed: Any = 0.0
    if kind.is_integer and not is_integral(plan):
        limits = torch.iinfo(STORAGE[kind.element])
        wanted, allowed = wanted.clamp(limits.min, limits.max), 0.51 + typical / 1024
    elif kind.element in LARGEST:
        if not kind.scale:
            wanted = wanted.clamp(-LARGEST[kind.element], LARGEST[kind.element])
        allowed = wanted.abs() / 4 + typical * (1 if kind.bits == 4 else 1 / 4)
        if kind.scale:  # an element is only as exact as the largest of its block allows
            allowed = allowed + wanted.abs().amax(-1 if plan.layout_d == "row" else -2, keepdim=True) / 8
    elif not kind.is_integer:
        allowed = wanted.abs() / 128 + typical / (16 if plan.acc == "f16" or plan.fast_accum else 64)
    close = (got - wanted).abs() <= allowed * (4 if lenient else 1)  # a NaN is not
    wrong = int((~close & wanted.isfinite()).sum())
    return f"{wrong:,} of {wanted.numel():,} elements differ from float64" if wrong else None
