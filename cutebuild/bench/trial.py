"""Run any built kernel on random operands, check it against float64, and time it."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch

from cutebuild.bench import check, timing
from cutebuild.ops import operands as views
from cutebuild.quantization import reference
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.recipe import Recipe
from cutebuild.quantization.sparse import compress, prune
from cutebuild.runtime import allocate, overlap
from cutebuild.runtime.gemm import Gemm
from cutebuild.runtime.machine import Gpu
from cutebuild.runtime.tensors import Operand, TensorSpec
from cutebuild.schedules.pairs import fixed_type
from cutebuild.spec import sparsity
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.fusion import aux_tensors, fusion, gating, is_integral
from cutebuild.spec.plan import Plan

_GROUPS = 4


def trial(gemm: Gemm, shape: tuple[int, ...], gpu: Gpu) -> dict[str, Any]:
    call = operands(gemm.plan, shape, "cuda")
    report: dict[str, Any] = {
        "gpu": gpu.name,
        "shape": shape,
        "failure": check.failure(gemm, call, check.exact(gemm.plan, call)),
    }
    if report["failure"] is None:
        us = timing.device_us({"ours": lambda each: check.run(gemm, each)}, rotation(call, gpu))["ours"]
        report |= {
            "us": us,
            "tflop_per_s": 2 * math.prod(shape[:3] if gemm.plan.grouped else shape) / us / 1e6,
        }
    return report


def operands(plan: Plan, shape: tuple[int, ...], device: str) -> dict[str, Any]:
    """The keywords of a call that uses everything the plan declares, with results of about unit size."""
    m, n, k, count = (*shape, _GROUPS if plan.group_by in ("m", "k") else 1)[:4]
    batch = [count] * (count > 1 and not plan.group_by)
    call: dict[str, Any] = {node.name: 1 for node in fusion(plan).find("scalar")}
    call["alpha"] = 1 if is_integral(plan) else k**-0.5
    call["a"] = _matrix(plan, "a", (*batch, m, k), device)
    call["b"] = _matrix(plan, "b", (*([count] if plan.group_by == "m" else batch), k, n), device)
    batch = [count] if plan.group_by == "k" else batch
    for name, aux in aux_tensors(plan).items():
        columns = n // 2 if gating(plan.epilogue) and not aux.wide else n
        if aux.axes == "mn":
            spec = TensorSpec(name, "c", "MN", FORMATS[aux.dtype], aux.layout, 128, 1)
            call[name] = _random(spec, (*batch, m, columns), device)
        elif not name.endswith("_global_scale"):
            extents = {"": [], "m": [*batch, m], "n": [columns]}[aux.axes]
            call[name] = _values(FORMATS[aux.dtype], tuple(extents), device)
    if FORMATS[plan.d].has_global_scale:
        call["out_global_scale"] = torch.ones((), device=device)
    if plan.group_by in ("m", "k"):
        extent = m if plan.group_by == "m" else k
        call["offs"] = (torch.arange(1, count + 1, device=device) * extent // count).int()
    if plan.valid_rows:
        call["valid_rows"] = torch.full((), m, dtype=torch.int32, device=device)
    return call


def _matrix(plan: Plan, name: str, shape: tuple[int, ...], device: str) -> Any:
    x = _random(TensorSpec.of(plan, name), shape, device)
    if sparsity.operand(plan) != name:
        return x
    pattern = sparsity.pattern_of(plan.kind)
    compressed = compress(prune(x if name == "a" else x.mT, pattern), arch=plan.arch, pattern=pattern)
    return compressed if name == "a" else compressed.mT


def _values(kind: Format, shape: tuple[int, ...], device: str) -> torch.Tensor:
    if kind.is_integer:
        values = torch.randint(0 if kind.element == "u8" else -3, 4, shape, device=device)
    else:
        values = torch.randn(shape, device=device)
    return values.to(STORAGE[kind.element])


def _random(spec: TensorSpec, shape: tuple[int, ...], device: str) -> Operand:
    kind = spec.format
    if kind.is_dynamic:
        kind = FORMATS[fixed_type(kind)]
        spec = replace(spec, format=kind)
    if not kind.scale and kind.bits >= 8:
        blank: Any = allocate.empty(spec, shape, torch.device(device))
        return blank.copy_(_values(kind, shape, device))
    values = torch.randn(shape, device=device)
    recipe = Recipe(kind, "rceil", per="tensor" if kind.has_global_scale else None)
    x = reference.quantize(values if spec.block_axis == -1 else values.mT, recipe)
    x = x if spec.block_axis == -1 else x.T
    copy = views.copier(spec, x, shape[spec.block_axis])
    return copy(x) if copy else x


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
