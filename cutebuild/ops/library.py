"""The operators in `torch.ops.cutebuild` that take and give plain tensors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cutebuild.derivatives.operators import define
from cutebuild.ops import autocast, autograd
from cutebuild.ops.product import list_product, product
from cutebuild.ops.request import Options, problem_of, result_format
from cutebuild.quantization.elements import STORAGE
from cutebuild.runtime.tensors import FORMAT_OF


def present(**tensors: Any) -> dict[str, Any]:
    return {name: x for name, x in tensors.items() if x is not None}


def options_of(activation: str | None, dtype: torch.dtype | None, *flags: bool) -> Options:
    return Options(activation, None if dtype is None else FORMAT_OF[dtype], *flags)


def flops(a: Any, b: Any, offs: Tensor | None = None) -> int:
    """Every row counts, since only the device knows where groups end. So do a sparse operand's zeros."""
    problem = problem_of(a, b, None, offs)
    return 2 * problem.m * problem.n * problem.k * (1 if problem.group_by else math.prod(problem.batch))


def _product_as_f16(given: dict[str, Any], options: Options) -> Tensor:
    """The f32 product of matrices of any range, on f16 tensor cores.

    Each row of a, or column of b, that is wider than f16 is first scaled to the top of f16's range.
    """
    scales = []
    for name in "ab":
        if (x := given[name]).dtype != torch.float16 and x.numel():
            largest = x.abs().nan_to_num_(0.0, 0.0).amax(-1 if name == "a" else -2, keepdim=True)
            largest = largest.amax(0) if "offs" in given and x.ndim == 3 else largest
            exponent = (largest.float().view(torch.int32) >> 23).sub_(14).clamp_(min=1)
            scales.append((exponent << 23).view(torch.float32))
            x = x / scales[-1]
        given[name] = x.half()
    result = product(given, options)
    for scale in scales:
        result *= scale
    return result


def _matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    as_f16: bool = False,  # for derivatives: matrices, with an f32 result and no epilogue
) -> Tensor:
    given = present(a=a, b=b, bias=bias, scale_a=scale_a, scale_b=scale_b)
    options = options_of(activation, out_dtype, fast_accum, batch_invariant)
    return _product_as_f16(given, options) if as_f16 else product(given, options)


def fake_matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *rest: Any,
    offs: Tensor | None = None,
) -> Tensor:
    given = present(a=a, b=b, bias=bias, scale_a=scale_a, scale_b=scale_b)
    shape = problem_of(a, b, activation, offs).result
    format = result_format(given, options_of(activation, out_dtype))
    return torch.empty(shape, dtype=STORAGE[format], device=a.device)


def matmul_refusal(arguments: list[Any]) -> str | None:
    a, b, _, _, scale_a, scale_b, out_dtype, *_ = arguments
    return autograd.refusal(a, b, out_dtype, scale_a, scale_b)


def _batched_matmul(dims: Sequence[Any], a: Tensor, b: Tensor, *rest: Any) -> Tensor | None:
    """The samples are one more axis of the batch, unless they differ only in a bias, or in a scale."""
    of_a, of_b, of_bias, *others = (*dims, None)
    if (of_a is None and of_b is None) or any(dim is not None for dim in others):
        return None
    ranks = [x.ndim - (dim is not None) for x, dim in ((a, of_a), (b, of_b))]

    def lined_up(x: Tensor, dim: int | None) -> Tensor:
        if dim is None:
            return x
        return x.movedim(dim, 0)[(slice(None), *[None] * (max(*ranks, 2) + 1 - x.ndim))]

    if ranks[1] == 1:
        b, of_b = (b[:, None], None) if of_b is None else (b.movedim(of_b, 0)[..., None], 0)
    if ranks[0] == 1 and of_a is None:
        a = a[None]
    if of_bias is not None:
        rest = lined_up(rest[0], of_bias), *rest[1:]
    result = matmul(lined_up(a, of_a), lined_up(b, of_b), *rest)
    result = result.squeeze(-2) if ranks[0] == 1 else result
    return result.squeeze(-1) if ranks[1] == 1 else result


matmul = define(
    "matmul",
    _matmul,
    fake_matmul,
    matmul_refusal,
    autograd.of_matmul,
    autograd.along_matmul,
    _batched_matmul,
)

torch.library.define(
    "cutebuild::linear", "(Tensor x, Tensor w, Tensor? bias=None, str? activation=None) -> Tensor"
)


@torch.library.impl("cutebuild::linear", ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"))
def _linear(x: Tensor, w: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    return matmul(x, w.t(), bias, activation)


def _grouped_matmul(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    zero_rest: bool = True,
    as_f16: bool = False,
) -> Tensor:
    given = present(a=a, b=b, offs=offs, bias=bias, scale_a=scale_a, scale_b=scale_b)
    options = options_of(activation, out_dtype, fast_accum, False, zero_rest)
    return _product_as_f16(given, options) if as_f16 else product(given, options)


grouped_matmul = define(
    "grouped_matmul",
    _grouped_matmul,
    lambda a, b, offs, *rest: fake_matmul(a, b, *rest, offs=offs),
    lambda arguments: matmul_refusal(arguments[:2] + arguments[3:]),
    autograd.of_grouped_matmul,
    autograd.along_grouped_matmul,
)


def _list_matmul(
    a: Sequence[Tensor], b: Sequence[Tensor], out_dtype: torch.dtype | None = None
) -> list[Tensor]:
    return list_product(a, b, options_of(None, out_dtype))


list_matmul = define(
    "list_matmul",
    _list_matmul,
    lambda a, b, dtype=None: [fake_matmul(x, y, out_dtype=dtype) for x, y in zip(a, b, strict=True)],
    lambda arguments: autograd.refusal(arguments[0][0], arguments[1][0], arguments[2]),
    autograd.of_list_matmul,
    autograd.along_list_matmul,
)


for _operator in (matmul, grouped_matmul, list_matmul):
    autocast.register(_operator)


def count_flops(operator: Any, formula: Any) -> None:
    """`formula` takes the operator's arguments."""
    register_flop_formula(operator.overloadpacket, get_raw=True)(lambda *given, **_: formula(*given))


count_flops(matmul, lambda a, b, *rest: flops(a, b))
count_flops(torch.ops.cutebuild.linear.default, lambda x, w, *rest: flops(x, w.t()))
count_flops(grouped_matmul, lambda a, b, offs, *rest: flops(a, b, offs))
count_flops(list_matmul, lambda a, b, *rest: sum(map(flops, a, b)))
