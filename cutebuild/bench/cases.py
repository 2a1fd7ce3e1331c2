"""What the benchmark measures: one record for each case."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch

from cutebuild.api import build_gemm
from cutebuild.bench import rivals
from cutebuild.bench.rivals import Rival, Run, of_torch
from cutebuild.bench.shapes import DENSE, GROUPS, Shape
from cutebuild.ops.functional import grouped_matmul, linear, matmul, quantize
from cutebuild.ops.product import gpu_of
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.sparse import compress, prune
from cutebuild.runtime.gemm import Gemm
from cutebuild.spec.arch import Capability
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.geometry import round_up

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn


@dataclass(frozen=True)
class Source:
    """Makes operands: random ones, or with `blank` only their form, which is all that building needs."""

    device: str
    blank: bool = False

    def normal(self, *shape: int, dtype: torch.dtype = BF16, scale: float = 1.0) -> torch.Tensor:
        if self.blank:
            return torch.empty(shape, dtype=dtype, device=self.device)
        return torch.empty(shape, dtype=BF16, device=self.device).normal_(std=scale).to(dtype)

    def scales(self, *shape: int) -> torch.Tensor:
        return torch.rand(shape, device=self.device) / 8 + 1 / 16

    def quantized(self, rows: int, k: int, format: str, scale: float = 1.0) -> Quantized:
        if self.blank:
            quantize(self.normal(1, k), format, global_scale=1)
            return Quantized._empty(FORMATS[format], torch.Size((rows, k)), torch.device(self.device))
        return quantize(self.normal(rows, k, scale=scale), format, global_scale=1)._with(
            global_scale=None
        )  # as the rivals


@dataclass(frozen=True)
class Case:
    operands: Callable[..., tuple[Any, ...]]  # of a source and a shape's numbers
    ours: Callable[..., Any]  # takes the operands
    rivals: tuple[Rival, ...]
    groups: tuple[str, ...] = DENSE  # of its listed shapes
    needs: Capability = Capability(0)  # noqa: RUF009 (a flag is immutable)
    kernel: Callable[[Any], Gemm] | None = None  # for the first operand's chip, where `ours` is no operator

    def takes(self, shape: Shape) -> bool:
        return len(shape) == len(GROUPS[self.groups[0]][0])


@contextmanager
def f32_precision(name: str) -> Iterator[None]:
    setting = torch.backends.cuda.matmul
    before, setting.fp32_precision = setting.fp32_precision, name
    try:
        yield
    finally:
        setting.fp32_precision = before


allowing_tf32 = partial(f32_precision, "tf32")


def _layer(make: Source, m: int, n: int, k: int, dtype: torch.dtype = BF16) -> tuple[Any, ...]:
    return make.normal(m, k, dtype=dtype), make.normal(n, k, dtype=dtype, scale=k**-0.5)


def _forward(make: Source, m: int, n: int, k: int, dtype: torch.dtype = BF16) -> tuple[Any, ...]:
    x, w = _layer(make, m, n, k, dtype)
    return x, w.T


def _input_gradient(make: Source, m: int, n: int, k: int, dtype: torch.dtype = BF16) -> tuple[Any, ...]:
    """g @ w."""
    return make.normal(m, n, dtype=dtype), _layer(make, 0, n, k, dtype)[1]


def _weight_gradient(make: Source, m: int, n: int, k: int) -> tuple[Any, ...]:
    """g.T @ x."""
    return make.normal(m, n).T, make.normal(m, k, scale=m**-0.5)


def _dense(operands: Callable[..., tuple[Any, ...]]) -> Case:
    return Case(operands, matmul, (rivals.CUBLAS, rivals.DEEP_GEMM, rivals.QUACK), (*DENSE, "awkward"))


def _tf32(operands: Callable[..., tuple[Any, ...]]) -> Case:
    return Case(partial(operands, dtype=torch.float32), matmul, (rivals.CUBLAS,), ("square", "prefill"))


def _loaders() -> Case:
    """One tile, the fastest for both on an H100, under either loader. So only they differ."""
    built = cache(partial(build_gemm, mma="warp", tile=(128, 256, 64)))

    def by_tma(a: torch.Tensor) -> Gemm:
        return built(arch=gpu_of(a).arch, schedule="KernelTmaWarpSpecializedCooperative")

    def by_cp_async(a: torch.Tensor) -> Gemm:
        return built(arch=gpu_of(a).arch, schedule="KernelMultistage")

    rival = Rival("our warp MMA, fed by TMA", lambda a, b: partial(by_tma(a), a, b), "cutebuild")
    needs = Capability.TMA | Capability.WARP_MMA
    return Case(_forward, lambda a, b: by_cp_async(a)(a, b), (rival,), ("square",), needs, by_cp_async)


def _fp8(by_row: bool) -> Case:
    def operands(make: Source, m: int, n: int, k: int) -> tuple[Any, ...]:
        scales = (make.scales(m, 1), make.scales(1, n)) if by_row else (make.scales(), make.scales())
        return make.normal(m, k, dtype=E4M3), make.normal(n, k, dtype=E4M3).T, *scales

    return Case(
        operands,
        lambda a, b, of_a, of_b: matmul(a, b, scale_a=of_a, scale_b=of_b, fast_accum=False),
        (of_torch("torch._scaled_mm", partial(torch._scaled_mm, out_dtype=BF16, use_fast_accum=False)),),
    )


def _block_scaled(format: str) -> Case:
    def theirs(x: Any, w: Any) -> torch.Tensor:
        a, b = (each.data.view(torch.float4_e2m1fn_x2) if "fp4" in format else each.data for each in (x, w))
        return torch._scaled_mm(a, b.T, x.scales.flatten(), w.scales.flatten(), out_dtype=BF16)

    def operands(make: Source, m: int, n: int, k: int) -> tuple[Any, ...]:
        return make.quantized(m, k, format), make.quantized(n, k, format)

    return Case(operands, linear, (of_torch("torch._scaled_mm", theirs),), needs=Capability.BLOCK_SCALING)


def _blockwise(make: Source, m: int, n: int, k: int) -> tuple[Any, ...]:
    return make.quantized(m, k, "fp8_1x128"), make.quantized(n, k, "fp8_128x128").T


def _torchs_blockwise(a: Any, b: Any) -> Run:
    return partial(torch._scaled_mm, a.data, b.data, a.scales.T.contiguous().T, b.scales.T, out_dtype=BF16)


def _sparse(make: Source, m: int, n: int, k: int) -> tuple[Any, ...]:
    if not make.blank:
        return make.normal(m, k), compress(prune(make.normal(n, k, scale=k**-0.5)))
    few = compress(make.normal(128, k).zero_())  # pruning a whole weight would take longer than compiling
    metadata = few.metadata.new_empty(len(few.metadata), round_up(n, 128), few.metadata.shape[-1])
    return make.normal(m, k), replace(few, values=make.normal(n, few.values.shape[-1]), metadata=metadata)


def _narrow_weights(format: str, *others: Rival) -> Case:
    def operands(make: Source, m: int, n: int, k: int) -> tuple[Any, ...]:
        weights = make.quantized(n, k, format)
        if make.blank:  # only the form is needed
            return make.normal(m, k), weights._with(format=weights[:1].prepared().format)
        return make.normal(m, k), weights.prepared()

    return Case(operands, linear, others, ("weights",))


_BF16_WEIGHTS = Rival(
    "cuBLAS in bf16", lambda x, w: partial(torch.mm, x, w.dequantize(BF16).T), like_for_like=False
)
_OUR_INT4 = Rival(
    "our int4",
    lambda x, w: partial(linear, x, quantize(w.dequantize(BF16), "int4").prepared()),
    like_for_like=False,
)


def _experts(make: Source, experts: int, tokens: int, n: int, k: int) -> tuple[Any, ...]:
    homes = torch.randint(experts, (tokens,), generator=torch.Generator().manual_seed(0))
    offs = homes.bincount(minlength=experts).cumsum(0).to(make.device, torch.int32)
    return make.normal(tokens, k), make.normal(experts, n, k, scale=k**-0.5).mT, offs


def _even_blockwise_experts(make: Source, experts: int, tokens: int, n: int, k: int) -> tuple[Any, ...]:
    offs = (torch.arange(1, experts + 1, device=make.device) * tokens // experts).int()
    weights = Quantized._empty(FORMATS["fp8_128x128"], torch.Size((experts, n, k)), offs.device)
    if not make.blank:
        weights = Quantized.stack([make.quantized(n, k, "fp8_128x128") for _ in range(experts)])
    return make.quantized(tokens, k, "fp8_1x128"), weights.mT, offs


CASES = {
    "bf16": _dense(_forward),
    "bf16_dx": _dense(_input_gradient),
    "bf16_dw": _dense(_weight_gradient),
    "tf32": _tf32(_forward),
    "tf32_dx": _tf32(_input_gradient),
    "f32": Case(
        partial(_forward, dtype=torch.float32),
        f32_precision("ieee")(matmul),
        (of_torch("cuBLAS", f32_precision("ieee")(torch.mm)),),
        ("square",),
    ),
    "cp_async": _loaders(),
    "gelu": Case(
        lambda make, m, n, k: (*_layer(make, m, n, k), make.normal(n)),
        lambda x, w, bias: linear(x, w, bias, "gelu_tanh"),  # the form that cuBLASLt fuses
        (of_torch("cuBLAS", lambda x, w, bias: torch._addmm_activation(bias, x, w.T, use_gelu=True)),),
    ),
    "swiglu": Case(
        _layer, lambda x, w: linear(x, w, None, "swiglu"), (of_torch("cuBLAS, silu and mul", rivals.swiglu),)
    ),
    "fp8": _fp8(by_row=False),
    "fp8_rows": _fp8(by_row=True),
    "grouped": Case(
        _experts,
        grouped_matmul,
        (of_torch("torch._grouped_mm", torch._grouped_mm), rivals.GROUPED_DEEP_GEMM),
        ("experts",),
    ),
    "fp8_blocks": Case(
        _blockwise, matmul, (Rival("torch._scaled_mm", _torchs_blockwise), rivals.DEEP_GEMM), ("deepseek",)
    ),
    "grouped_fp8_blocks": Case(
        _even_blockwise_experts, grouped_matmul, (rivals.GROUPED_DEEP_GEMM,), ("even_experts",)
    ),
    "sparse": Case(_sparse, linear, (rivals.CUSPARSELT,)),
    "int4": _narrow_weights("int4", rivals.humming("bfloat16"), _BF16_WEIGHTS),
    "int4_fp8": Case(
        lambda make, m, n, k: (make.normal(m, k), make.quantized(n, k, "int4")),
        lambda x, w: linear(quantize(x, "e4m3", per="row"), w),
        (rivals.humming("float8e4m3"), _BF16_WEIGHTS),
        ("weights",),
    ),
    "nvfp4_weights": _narrow_weights("nvfp4", _OUR_INT4),
    "mxfp4_weights": _narrow_weights("mxfp4", _OUR_INT4),
    "nvfp4": _block_scaled("nvfp4"),
    "mxfp8": _block_scaled("mxfp8"),
}


def case_named(name: str) -> Case:
    """A case's functions cannot be pickled, so another process gets it by its name."""
    return CASES[name]
