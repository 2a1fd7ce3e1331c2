"""Run any built kernel on random operands, check it against float64, and time it.

The check takes anyone's operands, whose sums are not exact.
"""

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from cutebuild.bench import timing
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.quantized import Quantized
from cutebuild.runtime import overlap
from cutebuild.runtime.gemm import Gemm
from cutebuild.runtime.machine import Gpu
from cutebuild.spec.formats import FORMATS, LARGEST
from cutebuild.spec.fusion import is_integral
from cutebuild.spec.plan import Plan
from cutebuild.testing.check import local_device
from cutebuild.testing.operands import Operands
from cutebuild.testing.problems import Size, make_call
from cutebuild.testing.reference import double, exact


def trial(gemm: Gemm, shape: tuple[int, ...], gpu: Gpu) -> dict[str, Any]:
    call = operands(gemm.plan, shape)
    report = {"gpu": gpu.name, "shape": shape, "failure": failure(gemm, call, exact(gemm.plan, call))}
    if report["failure"]:
        return report
    us = timing.device_us({"ours": partial(run, gemm)}, rotation(call, gpu))["ours"]
    flop = 2 * math.prod(shape[:3] if gemm.plan.grouped else shape)
    return report | {"us": us, "tflop_per_s": flop / us / 1e6}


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


def operands(plan: Plan, shape: tuple[int, ...]) -> dict[str, Any]:
    """The keywords of a call that uses everything the plan declares, with results of about unit size."""
    is_single = plan.group_by == "list" or (shape[3:] == (1,) and not plan.group_by)
    size = Size(shape[0], shape[1], shape[2]) if is_single else Size.of(plan, shape)
    return make_call(plan, size, Operands(local_device(), for_timing=True))[0]


def rotation(call: Mapping[str, Any], gpu: Gpu) -> list[dict[str, Any]]:
    """The call, on enough copies of A and B that none is still in the L2 cache when its turn comes again."""
    both = {"a": call["a"], "b": call["b"]}
    copies = timing.copies_to_defeat(gpu.l2_bytes, stored_bytes(both))
    return [dict(call), *({**call, **tree_map_only(torch.Tensor, _copy, both)} for _ in range(copies - 1))]


def stored_bytes(operands: Any) -> int:
    return sum(x.nbytes for x in tree_leaves(operands) if isinstance(x, torch.Tensor))


def _copy(x: torch.Tensor) -> torch.Tensor:
    memory = x.detach().as_strided((overlap.span(x) // x.itemsize,), (1,)).clone()
    return memory.as_strided(x.shape, x.stride())
