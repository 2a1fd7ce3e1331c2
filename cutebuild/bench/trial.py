"""Run any built kernel on random operands, check it against float64, and time it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from cutebuild.bench import check, timing
from cutebuild.quantization.quantized import Quantized
from cutebuild.runtime import overlap
from cutebuild.runtime.gemm import Gemm
from cutebuild.runtime.machine import Gpu
from cutebuild.spec.plan import Plan
from cutebuild.testing.check import local_device
from cutebuild.testing.operands import Operands
from cutebuild.testing.problems import Size, make_call
from cutebuild.testing.reference import exact


def trial(gemm: Gemm, shape: tuple[int, ...], gpu: Gpu) -> dict[str, Any]:
    call = operands(gemm.plan, shape)
    report: dict[str, Any] = {
        "gpu": gpu.name,
        "shape": shape,
        "failure": check.failure(gemm, call, exact(gemm.plan, call)),
    }
    if report["failure"] is None:
        us = timing.device_us({"ours": lambda each: check.run(gemm, each)}, rotation(call, gpu))["ours"]
        report |= {
            "us": us,
            "tflop_per_s": 2 * math.prod(shape[:3] if gemm.plan.grouped else shape) / us / 1e6,
        }
    return report


def operands(plan: Plan, shape: tuple[int, ...]) -> dict[str, Any]:
    """The keywords of a call that uses everything the plan declares, with results of about unit size."""
    is_single = plan.group_by == "list" or (shape[3:] == (1,) and not plan.group_by)
    size = Size(shape[0], shape[1], shape[2]) if is_single else Size.of(plan, shape)
    return make_call(plan, size, Operands(local_device(), for_timing=True))[0]


def rotation(call: Mapping[str, Any], gpu: Gpu) -> list[dict[str, Any]]:
    """The call, on enough copies of A and B that none is still in the L2 cache when its turn comes again."""
    copies = timing.copies_to_defeat(gpu.l2_bytes, stored_bytes(call["a"]) + stored_bytes(call["b"]))
    return [dict(call), *({**call, "a": _copy(call["a"]), "b": _copy(call["b"])} for _ in range(copies - 1))]


def stored_bytes(x: Any) -> int:
    if isinstance(x, torch.Tensor):
        return x.nbytes
    return sum(map(stored_bytes, vars(x).values())) if hasattr(x, "format") and not isinstance(x, str) else 0


def _copy(x: Any) -> Any:
    if isinstance(x, Quantized):
        return x._with(data=_copy(x.data), scales=x.scales if x.scales is None else x.scales.clone())
    if not isinstance(x, torch.Tensor):
        return replace(x, values=_copy(x.values), metadata=x.metadata.clone())
    memory = x.detach().as_strided((overlap.span(x) // x.itemsize,), (1,)).clone()
    return memory.as_strided(x.shape, x.stride())
