"""Comparing any kernel's result with float64."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from cutebuild.epilogue import evaluate
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.sparse import Compressed
from cutebuild.runtime.gemm import Gemm
from cutebuild.spec.formats import FORMATS, LARGEST
from cutebuild.spec.fusion import aux_tensors, fusion, is_integral
from cutebuild.spec.plan import Plan


def double(x: Any) -> torch.Tensor:
    x = x.decompress() if isinstance(x, Compressed) else x
    return x.dequantize(torch.float64) if isinstance(x, Quantized) else x.detach().double()


def exact(plan: Plan, call: Mapping[str, Any]) -> torch.Tensor:
    """What `gemm(**call)` should give, as a matrix or a batch. For groups of rows, those that it writes."""
    inputs: dict[str, Any] = {"alpha": 1.0, "beta": 0.0, "c": 0.0, "bias": 0.0}
    for name, x in call.items():
        if name in aux_tensors(plan):
            inputs[name] = (
                double(x).squeeze(-1)
                if aux_tensors(plan)[name].axes == "m" and x.shape[-1:] == (1,)
                else double(x)
            )
        elif isinstance(x, int | float):
            inputs[name] = x
    inputs |= {f"{name}_global_scale": 1.0 for name in ("a", "b", "out")}  # `double` applies them
    a, b = double(call["a"]), call["b"]
    if plan.group_by not in ("m", "k"):
        b = double(b)
        product = (a if a.ndim > 1 else a[None]) @ (b if b.ndim > 1 else b[:, None])
        return evaluate(fusion(plan), product, **inputs)["d"]
    ends = call["offs"].tolist()
    cuts = list(map(slice, [0, *ends[:-1]], ends))
    if plan.group_by == "k":
        b = double(b)
        return evaluate(fusion(plan), torch.stack([a[:, cut] @ b[cut] for cut in cuts]), **inputs)["d"]
    b = double(b) if isinstance(b, Compressed) else b
    parts = [
        evaluate(fusion(plan), a[cut] @ double(b[i]), **_of_group(plan, inputs, i, cut))["d"]
        for i, cut in enumerate(cuts)
    ]
    return torch.cat(parts)


def _of_group(plan: Plan, inputs: Mapping[str, Any], group: int, rows: slice) -> dict[str, Any]:
    own = dict(inputs)
    for name, aux in aux_tensors(plan).items():
        if isinstance(x := inputs.get(name), torch.Tensor) and x.numel() > 1:
            own[name] = x[rows] if "m" in aux.axes else x[group] if x.ndim > len(aux.axes) else x
    return own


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
