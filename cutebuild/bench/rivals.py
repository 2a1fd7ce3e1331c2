"""The libraries that a user could pick instead. Each gets its best: prepared weights, its search, its PDL."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F

from cutebuild.quantization.elements import as_integers
from cutebuild.quantization.quantized import Quantized

Run = Callable[[], Any]


@dataclass(frozen=True)
class Rival:
    name: str
    bind: Callable[..., Run]  # takes a case's operands, and does all that is not timed
    package: str = "torch"
    like_for_like: bool = True  # False: a yardstick, which is not checked and counts only where it is alone
    answer: Callable[..., torch.Tensor] = lambda result, *operands: result  # in the form that ours has
    captures: bool = (
        True  # False, for a whole layer: no graph can hold it, so its kernels' times are added up
    )

    @property
    def is_installed(self) -> bool:
        return importlib.util.find_spec(self.package) is not None


def of_torch(name: str, function: Callable[..., torch.Tensor]) -> Rival:
    return Rival(name, lambda *operands: partial(function, *operands))


CUBLAS = of_torch("cuBLAS", torch.mm)
QUACK = Rival(
    "quack", lambda a, b: partial(importlib.import_module("quack.gemm_interface").gemm, a, b), "quack"
)


@cache
def _deep_gemm() -> Any:
    library = importlib.import_module("deep_gemm")
    library.set_pdl(True)
    return library


def _into_new(
    function: Callable[..., None], a: Any, b: Any, shape: tuple[int, int], *rest: Any, **more: Any
) -> Run:
    def run() -> torch.Tensor:
        result = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
        function(a, b, result, *rest, **more)
        return result

    return run


def _deep_gemm_operand(x: torch.Tensor | Quantized) -> Any:
    if isinstance(x, torch.Tensor):
        return x
    is_by_rows = x.format == "fp8_1x128"
    return x.data, _deep_gemm().get_mn_major_tma_aligned_tensor(x.scales) if is_by_rows else x.scales


def _deep_gemm_dense(a: Any, b: Any) -> Run:
    """It compiles in the two sizes that a layer keeps. The tokens are M, or in a weight's gradient K."""
    function = _deep_gemm().bf16_gemm_nt if isinstance(a, torch.Tensor) else _deep_gemm().fp8_gemm_nt
    fixed = "mn" if isinstance(a, torch.Tensor) and a.stride(0) == 1 else "nk"
    return _into_new(
        function, *map(_deep_gemm_operand, (a, b.mT)), (a.shape[0], b.shape[1]), compiled_dims=fixed
    )


def _padded_places(offs: torch.Tensor) -> tuple[torch.Tensor, int]:
    """Where each row goes when every group starts on DeepGEMM's boundary, and how many rows that makes."""
    unit, sizes = _deep_gemm().get_mk_alignment_for_contiguous_layout(), offs.diff(prepend=offs.new_zeros(1))
    gaps = -sizes % unit
    places = torch.arange(int(offs[-1]), device=offs.device) + (gaps.cumsum(0) - gaps).repeat_interleave(
        sizes
    )
    return places, int(offs[-1] + gaps.sum())


def _deep_gemm_grouped(a: Any, b: Any, offs: torch.Tensor) -> Run:
    places, rows = _padded_places(offs)

    def spread(x: torch.Tensor, filler: int) -> torch.Tensor:
        bits = as_integers(x)
        return bits.new_full((rows, *x.shape[1:]), filler).index_copy_(0, places, bits).view(x.dtype)

    homes = torch.searchsorted(offs, torch.arange(len(places), device=offs.device).int(), right=True).int()
    if isinstance(a, torch.Tensor):
        function, a = _deep_gemm().m_grouped_bf16_gemm_nt_contiguous, spread(a, 0)
    else:
        function = _deep_gemm().m_grouped_fp8_gemm_nt_contiguous
        a = Quantized(spread(a.data, 0), spread(a.scales, 0), a.format, scale_layout="linear")
    return _into_new(function, *map(_deep_gemm_operand, (a, b.mT)), (rows, b.shape[-1]), spread(homes, -1))


DEEP_GEMM = Rival("DeepGEMM", _deep_gemm_dense, "deep_gemm")
GROUPED_DEEP_GEMM = Rival(
    "DeepGEMM",
    _deep_gemm_grouped,
    "deep_gemm",
    answer=lambda result, a, b, offs: result[_padded_places(offs)[0]],
)


def humming(inputs: str) -> Rival:
    """For int4 weights. With `inputs="float8e4m3"` it quantises the activations itself, row by row."""

    def bind(x: torch.Tensor, w: Quantized) -> Run:
        layer = importlib.import_module("humming.layer").HummingLayer(
            *w.shape, {"dtype": "uint4", "group_size": 128}, {"dtype": inputs}, torch_dtype=x.dtype
        )
        tensors = {
            "weight": w.unprepared().data.contiguous().view(torch.int32),
            "weight_scale": w.scales_as("linear"),
        }
        layer.cuda().load_from_tensors(tensors)
        layer.transform()
        return partial(layer, x)

    return Rival("Humming", bind, "humming")


@cache
def _best_sparse_algorithm(m: int, n: int, k: int) -> dict[str, int]:
    x, w = (torch.randn(rows, k, device="cuda").bfloat16() for rows in (m, n))
    w.unflatten(1, (-1, 4))[..., 2:] = 0
    found = torch._C._cusparselt.mm_search(torch._cslt_compress(w), x.T, None, None, None, False)  # type: ignore[attr-defined]
    return dict(zip(("alg_id", "split_k", "split_k_mode"), found, strict=False))


def _cusparselt(x: torch.Tensor, w: Any) -> Run:
    theirs, best = torch._cslt_compress(w.decompress()), _best_sparse_algorithm(len(x), *w.shape)
    return lambda: torch._cslt_sparse_mm(theirs, x.T, **best).T  # type: ignore[arg-type]


CUSPARSELT = Rival("cuSPARSELt", _cusparselt)


def swiglu(x: torch.Tensor, w: torch.Tensor) -> torch.Tensor:
    gate, up = F.linear(x, w).chunk(2, -1)
    return F.silu(gate) * up
