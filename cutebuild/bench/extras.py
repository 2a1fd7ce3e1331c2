"""The measurements that are not of a product's speed: a call's host time, and the quantiser's bandwidth."""

import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F

from cutebuild.api import build_gemm
from cutebuild.bench import timing, trial
from cutebuild.bench.cases import Source
from cutebuild.ops.functional import grouped_matmul, linear, matmul, quantize

QUANTIZE_SHAPE = (16384, 8192)
_HOST_SIZE = 128
_NEW_ROWS = range(65, _HOST_SIZE)
_CHECKED_ROWS = 128
_QUANTIZERS: dict[str, dict[str, Any]] = {
    "nvfp4": {"format": "nvfp4", "global_scale": 2.0**-9},
    "nvfp4, finding its global scale": {"format": "nvfp4"},
    "e4m3, finding a scale for each row": {"format": "e4m3", "per": "row"},
    **{name: {"format": name} for name in ("mxfp4", "mxfp6_e2m3", "mxfp8", "fp8_1x128")},
}


def host_calls(source: Source) -> dict[str, Callable[[], Any]]:
    """Each allocates its result."""
    x, w = (source.normal(_HOST_SIZE, _HOST_SIZE) for _ in range(2))
    gemm, b = build_gemm(a="bf16", problem=(_HOST_SIZE,) * 3), w.T
    hidden, trained = (each.clone().requires_grad_() for each in (x, w))
    wide = trained.detach().float().requires_grad_()
    experts = torch.stack([w, w]).mT.requires_grad_()
    offs = torch.tensor([_HOST_SIZE // 2, _HOST_SIZE], dtype=torch.int32, device=x.device)
    calls: dict[str, Callable[[], Any]] = {
        "gemm(a, b)": lambda: gemm(x, b),
        "matmul": lambda: matmul(x, b),
        "torch.mm": lambda: torch.mm(x, b),
        "linear": lambda: linear(x, w),
        "F.linear": lambda: F.linear(x, w),
    }

    def under_autocast(product: Callable[..., Any], *operands: Any) -> Any:
        with torch.autocast(x.device.type, torch.bfloat16):
            return product(*operands)

    def with_backward(product: Callable[..., Any], weight: torch.Tensor) -> Any:
        return torch.autograd.grad(product(hidden, weight), (hidden, weight), x)

    trainings: dict[str, tuple[Callable[..., Any], torch.Tensor]] = {
        "linear": (linear, trained),
        "F.linear": (F.linear, trained),
        "linear under autocast": (partial(under_autocast, linear), wide),
        "F.linear under autocast": (partial(under_autocast, F.linear), wide),
        "grouped_matmul": (partial(grouped_matmul, offs=offs), experts),
        "torch._grouped_mm": (partial(torch._grouped_mm, offs=offs), experts),
    }
    for name, (product, weight) in trainings.items():
        calls[f"{name} with a gradient"] = partial(product, x, weight)
        calls[f"{name} and backward"] = partial(with_backward, product, weight)
    return calls


def host_us() -> dict[str, float]:
    source = Source("cuda")
    return timing.host_us(host_calls(source)) | new_m_us(source)


def new_m_us(source: Source) -> dict[str, float]:
    """The CPU's time for the first call at each M. A few of them load a kernel, which the median ignores."""
    x, w = (source.normal(_HOST_SIZE, _HOST_SIZE) for _ in range(2))
    gemm, b = build_gemm(a="bf16", problem=(_HOST_SIZE,) * 3), w.T
    contenders = {"gemm(a, b), new M": lambda a: gemm(a, b), "linear, new M": lambda a: linear(a, w)}
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for name, run in contenders.items():
        for a in [x[:m] for m in _NEW_ROWS]:
            start = time.perf_counter()
            run(a)
            times[name].append((time.perf_counter() - start) * 1e6)
    return {name: statistics.median(each) for name, each in times.items()}


def build_quantizers(source: Source) -> None:
    for options in _QUANTIZERS.values():
        quantize(source.normal(1, QUANTIZE_SHAPE[1]), **options)


def quantizer_table(copy_tb_per_s: float) -> dict[str, Any]:
    """Bytes read and written over the time, beside a copy's. Finding a tensor's scale reads it twice."""
    x = Source("cuda").normal(*QUANTIZE_SHAPE)
    rows: list[dict[str, Any]] = []
    contenders: dict[str, Callable[[torch.Tensor], Any]] = {}
    for name, options in _QUANTIZERS.items():
        ours = quantize(x, **options)
        has_one_scale = ours.global_scale is not None and not ours.global_scale.ndim
        overall: dict[str, Any] = {"global_scale": ours.global_scale} if has_one_scale else {}
        contenders[name] = partial(quantize, **options | (overall if "global_scale" in options else {}))
        expected = quantize(x[-_CHECKED_ROWS:].cpu(), **options | overall)
        same = torch.equal(ours[-_CHECKED_ROWS:].to("cpu").dequantize(), expected.dequantize())
        moved = x.nbytes * (2 if overall and "global_scale" not in options else 1) + trial.stored_bytes(ours)
        rows.append(
            {"format": name, "bytes": moved, "failure": None if same else "it differs from the CPU's"}
        )
    times = timing.device_us(contenders, [x])
    for row in rows:
        us = times[row["format"]]
        rate = row["bytes"] / us / 1e6
        row |= {"us": us, "tb_per_s": rate, "share_of_ceiling": rate / copy_tb_per_s}
    return {"shape": QUANTIZE_SHAPE, "rows": rows}
