"""The benchmark's expert layers: from ids and routing weights to the summed result."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from cutebuild.bench.cases import Source
from cutebuild.bench.layers import Layer
from cutebuild.bench.rivals import Rival, Run
from cutebuild.ops.moe import moe
from cutebuild.quantization.quantized import Quantized
from cutebuild.spec.formats import FORMATS
from cutebuild.testing.experts import exact_moe

_QWEN, _MIXTRAL, _DEEPSEEK = (128, 8, 2048, 768), (8, 2, 4096, 14336), (32, 8, 7168, 2048)  # E, top, H and I
_SKEWS = {"even": 0, "skewed": 3}  # the router likes its n-th expert n ** skew times less than its first


def _operands(
    make: Source, tokens: int, skew: int, count: int, top: int, hidden: int, width: int, format: str = ""
) -> tuple[Any, ...]:
    def stack(rows: int, k: int) -> Any:
        if not format:
            return make.normal(count, rows, k, scale=k**-0.5)
        if make.blank:
            return Quantized._empty(FORMATS[format], torch.Size((count, rows, k)), torch.device(make.device))
        return Quantized.stack([make.quantized(rows, k, format, scale=k**-0.5) for _ in range(count)])

    generator = torch.Generator().manual_seed(0)
    liking = torch.arange(1.0, count + 1)[torch.randperm(count, generator=generator)] ** -skew
    experts = liking.expand(tokens, count).multinomial(top, generator=generator).to(make.device)
    weights = torch.randn(tokens, top, generator=generator).softmax(-1).to(make.device)
    return make.normal(tokens, hidden), stack(2 * width, hidden), stack(hidden, width), experts, weights


def in_torch(x: Tensor, w1: Tensor, w2: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    """The compiler fuses the way back to the tokens' order with the weighted sum."""
    ids, order = experts.flatten().sort()
    offs = torch.searchsorted(ids, torch.arange(len(w1), device=x.device), right=True, out_int32=True)
    gate, up = torch._grouped_mm(x[order // experts.shape[1]], w1.mT, offs).chunk(2, -1)
    rows = torch._grouped_mm(F.silu(gate) * up, w2.mT, offs)
    places = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    return (rows[places.view(experts.shape)] * weights[..., None]).sum(1).to(x.dtype)


def _compiled() -> Callable[..., Tensor]:
    torch.compiler.reset()  # or a run of many sizes would pass the limit on compiling one function again
    return torch.compile(in_torch, fullgraph=True, dynamic=False)


def _liger(x: Tensor, w1: Tensor, w2: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
    function = importlib.import_module("liger_kernel.ops.fused_moe").LigerFusedMoEFunction
    return function.apply(x, w1, w2, experts, weights)


def _retune_liger() -> None:
    """Its autotuner ignores the number of tokens, so it would keep the first size's choice for the others."""
    for kernel in vars(importlib.import_module("liger_kernel.ops.fused_moe_kernels")).values():
        if isinstance(kernel, importlib.import_module("triton.runtime").Autotuner):
            kernel.cache.clear()


def _with_gradients(function: Callable[..., Tensor], *operands: Tensor) -> tuple[Tensor, ...]:
    """The last operand is the result's gradient."""
    x, w1, w2, weights = inputs = [operands[i].detach().requires_grad_() for i in (0, 1, 2, 4)]
    result = function(x, w1, w2, operands[3], weights)
    return result.detach(), *torch.autograd.grad(result, inputs, operands[5].to(result.dtype))


def _forward(function: Callable[..., Tensor], *operands: Any) -> Tensor:
    return function(*operands)


def _layer(sizes: dict[str, Any], step: Callable[..., Any] = _forward, operands: Any = _operands) -> Layer:
    def liger(x: Tensor, w1: Tensor, w2: Tensor, experts: Tensor, *rest: Tensor) -> Run:
        _retune_liger()
        return partial(step, _liger, x, w1, w2, experts.int(), *rest)

    rivals = (
        Rival("torch.compile", lambda *operands: partial(step, _compiled(), *operands)),
        Rival("Liger", liger, "liger_kernel", captures=False),
    )
    return Layer(sizes, operands, lambda *each: partial(step, moe, *each), partial(step, exact_moe), rivals)


def _routings(*model: Any) -> dict[str, tuple[Any, ...]]:
    return {
        f"{tokens} tokens, {name}": (tokens, skew, *model)
        for tokens in (256, 4096)
        for name, skew in _SKEWS.items()
    }


def _with_a_gradient(make: Source, *size: int) -> tuple[Any, ...]:
    return *(operands := _operands(make, *size)), make.normal(*operands[0].shape)  # type: ignore[arg-type]


LAYERS = {
    "moe": _layer({f"{tokens} tokens": (tokens, 0, *_QWEN) for tokens in (16, 256, 4096)}),
    "moe_training": _layer({"4096 tokens": (4096, 0, *_QWEN)}, _with_gradients, _with_a_gradient),
    "moe_mixtral": _layer(_routings(*_MIXTRAL)),
    "moe_deepseek": Layer(
        _routings(*_DEEPSEEK, "fp8_128x128"),
        _operands,
        lambda *operands: partial(moe, *operands, quantize="fp8_1x128"),
        exact_moe,
        tolerance=0.08,  # the exact one does not round the tokens or the hidden rows to FP8
    ),
}
