"""Run any built kernel once on random operands, check it against float64, and time it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F

from cutebuild.bench import timing
from cutebuild.bench.check import mismatch
from cutebuild.quantization import reference
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.quantized import Quantized
from cutebuild.runtime.allocate import allocator
from cutebuild.runtime.gemm import Gemm
from cutebuild.runtime.machine import Gpu
from cutebuild.runtime.tensors import Demand, Operand
from cutebuild.spec.formats import DYNAMIC_ELEMENTS, FORMATS, LARGEST, Format
from cutebuild.spec.fusion import is_integral
from cutebuild.spec.plan import Plan

_ACTIVATIONS: dict[Any, Callable[[torch.Tensor], torch.Tensor]] = {
    None: lambda x: x,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x).square(),
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
}


def trial(gemm: Gemm, shape: tuple[int, int, int], gpu: Gpu) -> dict[str, Any]:
    first = operands(gemm.plan, shape, "cuda")
    report = {"gpu": gpu.name, "shape": shape, "failure": check(gemm, first)}
    if report["failure"] is None:
        m, n, k = shape
        input_bytes = (m * FORMATS[gemm.plan.a].bits + n * FORMATS[gemm.plan.b].bits) * k // 8
        copies = timing.copies_to_defeat(gpu.l2_bytes, input_bytes)
        inputs = [first, *(operands(gemm.plan, shape, "cuda") for _ in range(copies - 1))]
        us = timing.device_us({"ours": lambda keywords: gemm(**keywords)}, inputs)["ours"]
        report |= {"us": us, "tflop_per_s": 2 * m * n * k / us / 1e6}
    return report


def operands(plan: Plan, shape: tuple[int, int, int], device: str) -> dict[str, Any]:
    """The keywords of a call that uses everything the plan declares, with results of about unit size."""
    m, n, k = shape
    call: dict[str, Any] = {
        "a": _random(Demand.of(plan, "a"), (m, k), device),
        "b": _random(Demand.of(plan, "b"), (k, n), device),
        "out": allocator(Demand.of(plan, "d"), (m, n), torch.device(device))(),
        "alpha": 1 if is_integral(plan) else k**-0.5,
    }
    if plan.c:
        call |= {"c": _random(Demand.of(plan, "c"), (m, n), device), "beta": 1}
    if plan.bias:
        call["bias"] = _values(FORMATS[plan.bias], (n,), device)
    return call


def check(gemm: Gemm, call: dict[str, Any]) -> str | None:
    """None if the kernel is right, to within its output's rounding."""
    plan, out = gemm.plan, call["out"]
    exact = call["alpha"] * _double(call["a"]) @ _double(call["b"])
    exact = _ACTIVATIONS[plan.epilogue](sum((_double(call[x]) for x in ("c", "bias") if x in call), exact))
    storage = out.data if isinstance(out, Quantized) else out
    if storage.itemsize == 1:
        storage.view(torch.uint8).fill_(0x7F)
    else:
        storage.fill_(torch.nan if storage.is_floating_point() else 0x7F7F7F7F)
    result, kind = _double(gemm(**call)), FORMATS[plan.d]
    if is_integral(plan):
        return mismatch(result, exact)
    if kind.is_integer:
        limits = torch.iinfo(STORAGE[kind.element])
        return mismatch(result, exact.clamp(limits.min, limits.max), of_typical=2**-10, absolute=0.51)
    if kind.element not in LARGEST:
        return mismatch(result, exact, 2**-7, 2**-4 if plan.acc == "f16" or plan.fast_accum else 2**-6)
    if not kind.scale:
        exact = exact.clamp(-LARGEST[kind.element], LARGEST[kind.element])
    return mismatch(result, exact, 2**-2, 1 if kind.bits == 4 else 2**-2)


def _double(x: Operand) -> torch.Tensor:
    return x.dequantize(torch.float64) if isinstance(x, Quantized) else x.double()


def _values(kind: Format, shape: tuple[int, ...], device: str) -> torch.Tensor:
    if kind.is_integer:
        return torch.randint(0 if kind.element == "u8" else -3, 4, shape, device=device).to(
            STORAGE[kind.element]
        )
    return torch.randn(shape, device=device).to(STORAGE[kind.element])


def _random(demand: Demand, shape: tuple[int, int], device: str) -> Operand:
    kind = demand.format
    if kind.is_dynamic:
        same = (DYNAMIC_ELEMENTS[kind.element][0], kind.scale, kind.block)
        kind = next(
            format for format in FORMATS.values() if (format.element, format.scale, format.block) == same
        )
    blank = allocator(replace(demand, format=kind), shape, torch.device(device))()
    if isinstance(blank, torch.Tensor):
        return blank.copy_(_values(kind, shape, device))
    along_rows = demand.block_axis == -1
    x = reference.quantize(
        torch.randn(shape if along_rows else shape[::-1], device=device), kind, "rceil", None
    )
    x = x if along_rows else x.T
    if demand.inner != demand.block_axis:
        x = x.contiguous() if demand.inner == -1 else x.T.contiguous().T
    return x._with(data=blank.data.copy_(x.data))
