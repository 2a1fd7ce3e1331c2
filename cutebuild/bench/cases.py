"""What the benchmark measures: its shapes, and one record for each case."""

from __future__ import annotations

import random
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F

from cutebuild.ops.functional import grouped_matmul, linear, quantize
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.sparse import compress, prune
from cutebuild.spec.arch import Capability
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.geometry import round_up

Shape = tuple[int, ...]  # M, N, K; for experts, their number and then all their tokens, N and K
BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn

GROUPS: dict[str, list[Shape]] = {
    "square": [(size, size, size) for size in (1024, 2048, 4096, 8192)],
    "prefill": [(4096, 28672, 4096), (4096, 4096, 14336), (2048, 6144, 4096)],
    "mid": [(512, 7168, 2048), (256, 4096, 7168), (128, 4096, 7168)],
    "decode": [(64, 6144, 4096), (16, 4096, 14336), (16, 28672, 4096), (1, 28672, 4096)],
    "ragged": [(1000, 2992, 2000), (3000, 5008, 1040)],
    "experts": [
        (8, 8192, 14336, 4096),
        (32, 4096, 4096, 7168),
        (128, 32768, 1536, 2048),
        (128, 512, 1536, 2048),
    ],
}


def drawn_shapes(seed: int, count: int = 30) -> list[Shape]:
    """Log-uniform. M is up to 128 in a quarter of them, and N and K are multiples of only 8 in half."""
    generator = random.Random(seed)

    def extent(least: int, most: int, *steps: int) -> int:
        step = generator.choice(steps)
        return step * max(1, round(least * (most / least) ** generator.random() / step))

    rows = [extent(*((128, 8192) if i % 4 else (1, 128)), 1, 16) for i in range(count)]
    return [(m, extent(1024, 16384, 8, 128), extent(1024, 16384, 8, 128)) for m in rows]


@dataclass(frozen=True)
class Source:
    """Makes operands: random ones, or with `blank` only their form, which is all that building needs."""

    device: str
    blank: bool = False
    for_peer: bool = True  # False: run none of the peer's code

    def normal(self, *shape: int, dtype: torch.dtype = BF16, scale: float = 1.0) -> torch.Tensor:
        if self.blank:
            return torch.empty(shape, dtype=dtype, device=self.device)
        return torch.empty(shape, dtype=BF16, device=self.device).normal_(std=scale).to(dtype)

    def scales(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, device=self.device) / 8 + 1 / 16

    def quantized(self, rows: int, k: int, format: str) -> Quantized:
        if self.blank:
            quantize(self.normal(1, k), format, global_scale=1)
            return Quantized._empty(FORMATS[format], torch.Size((rows, k)), torch.device(self.device))
        return quantize(self.normal(rows, k), format, global_scale=1)._with(global_scale=None)  # as the peer


@dataclass(frozen=True)
class Case:
    operands: Callable[..., tuple[Any, ...]]  # of a source and a shape's numbers
    ours: Callable[..., Any]  # this and `peer` take the operands
    peer_name: str
    peer: Callable[..., torch.Tensor]
    takes: Callable[[Shape], bool] = lambda shape: len(shape) == 3
    needs: Capability = Capability.TMA


def _dense(make: Source, m: int, n: int, k: int) -> tuple[Any, ...]:
    return make.normal(m, k), make.normal(n, k, scale=k**-0.5)


def _with_bias(make: Source, m: int, n: int, k: int) -> tuple[Any, ...]:
    return *_dense(make, m, n, k), make.normal(n)


def _swiglu(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    gate, up = F.linear(x, w).chunk(2, -1)
    return F.silu(gate) * up


def _fp8(by_row: bool) -> Case:
    def operands(make: Source, m: int, n: int, k: int) -> tuple[Any, ...]:
        scales = (make.scales(m, 1), make.scales(1, n)) if by_row else (make.scales(), make.scales())
        return make.normal(m, k, dtype=E4M3), make.normal(n, k, dtype=E4M3), *scales

    return Case(
        operands,
        lambda x, w, of_x, of_w: linear(x, w, scale_a=of_x, scale_b=of_w, fast_accum=False),
        "torch._scaled_mm",
        lambda x, w, of_x, of_w: torch._scaled_mm(x, w.T, of_x, of_w, out_dtype=BF16, use_fast_accum=False),
    )


def _block_scaled(format: str) -> Case:
    def peer(x: Any, w: Any) -> torch.Tensor:
        a, b = (each.data.view(torch.float4_e2m1fn_x2) if "fp4" in format else each.data for each in (x, w))
        return torch._scaled_mm(a, b.T, x.scales.flatten(), w.scales.flatten(), out_dtype=BF16)

    def operands(make: Source, m: int, n: int, k: int) -> tuple[Any, ...]:
        return make.quantized(m, k, format), make.quantized(n, k, format)

    return Case(operands, linear, "torch._scaled_mm", peer, needs=Capability.BLOCK_SCALING)


def _blockwise(make: Source, m: int, n: int, k: int) -> tuple[Any, ...]:
    x, w = make.quantized(m, k, "fp8_1x128"), make.quantized(n, k, "fp8_128x128")
    assert x.scales is not None
    return x, w, x.scales.T.contiguous().T  # as the peer wants them


def _sparse(make: Source, m: int, n: int, k: int) -> tuple[Any, ...]:
    if make.blank:  # pruning a whole weight would take longer than compiling
        few = compress(make.normal(128, k).zero_())
        metadata = few.metadata.new_empty(len(few.metadata), round_up(n, 128), few.metadata.shape[-1])
        return (
            make.normal(m, k),
            replace(few, values=make.normal(n, few.values.shape[-1]), metadata=metadata),
            None,
        )
    w: Any = prune(make.normal(n, k, scale=k**-0.5))
    try:
        theirs = torch._cslt_compress(w) if make.for_peer else None
    except RuntimeError:  # the peer then refuses the shape, and is reported as doing so
        theirs = w[:0]
    return make.normal(m, k), compress(w), theirs


def _weight_only(format: str) -> Case:
    def operands(make: Source, m: int, n: int, k: int) -> tuple[Any, ...]:
        w = make.quantized(n, k, format)
        return make.normal(m, k), w, None if make.blank else w.dequantize(BF16)

    return Case(
        operands,
        lambda x, w, _: linear(x, w),
        "torch.mm in bf16",
        lambda x, _, w: torch.mm(x, w.T),
        lambda shape: len(shape) == 3 and shape[0] <= 16,
    )


def _experts(make: Source, experts: int, tokens: int, n: int, k: int) -> tuple[Any, ...]:
    homes = torch.randint(experts, (tokens,), generator=torch.Generator().manual_seed(0))
    offs = homes.bincount(minlength=experts).cumsum(0).to(make.device, torch.int32)
    return make.normal(tokens, k), make.normal(experts, n, k, scale=k**-0.5).mT, offs


CASES = {
    "bf16": Case(_dense, linear, "torch.mm", lambda x, w: torch.mm(x, w.T)),
    "gelu": Case(
        _with_bias,
        lambda x, w, bias: linear(x, w, bias, "gelu_tanh"),  # the form that cuBLASLt fuses
        "torch._addmm_activation",
        lambda x, w, bias: torch._addmm_activation(bias, x, w.T, use_gelu=True),
    ),
    "swiglu": Case(_dense, lambda x, w: linear(x, w, None, "swiglu"), "F.linear, silu and mul", _swiglu),
    "fp8": _fp8(by_row=False),
    "fp8_rows": _fp8(by_row=True),
    "grouped": Case(
        _experts, grouped_matmul, "torch._grouped_mm", torch._grouped_mm, lambda shape: len(shape) == 4
    ),
    "fp8_blocks": Case(
        _blockwise,
        lambda x, w, _: linear(x, w),
        "torch._scaled_mm",
        lambda x, w, of_x: torch._scaled_mm(x.data, w.data.T, of_x, w.scales.T, out_dtype=BF16),
    ),
    "sparse": Case(
        _sparse,
        lambda x, w, _: linear(x, w),
        "torch._cslt_sparse_mm",
        lambda x, _, w: torch._cslt_sparse_mm(w, x.T).T,
    ),
    "int4": _weight_only("int4"),
    "nvfp4_weights": _weight_only("nvfp4"),
    "nvfp4": _block_scaled("nvfp4"),
    "mxfp8": _block_scaled("mxfp8"),
}


def case_named(name: str) -> Case:
    """A case's functions cannot be pickled, so another process gets it by its name."""
    return CASES[name]
