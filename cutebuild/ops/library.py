"""The operators in `torch.ops.cutebuild` that take and give plain tensors."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from cutebuild.derivatives.operators import Named, by_name, define
from cutebuild.ops import autocast, autograd
from cutebuild.ops.product import list_product, product
from cutebuild.ops.request import Options, problem_of, result_format
from cutebuild.quantization.elements import STORAGE
from cutebuild.runtime.tensors import FORMAT_OF

# What follows the operands, in each operator for one product. `as_f16` is for derivatives: it takes matrices,
# with an f32 result and no epilogue.
OPTIONS = (
    "Tensor? bias=None, str? activation=None, Tensor? scale_a=None, Tensor? scale_b=None, "
    "ScalarType? out_dtype=None, bool fast_accum=False"
)


def call_of(activation: str | None = None, out_dtype: Any = None, **named: Any) -> tuple[Named, Options]:
    """Such an operator's arguments, as `product` takes them."""
    given = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    flags = {name: x for name, x in named.items() if name in Options._fields}
    return given, Options(activation, out_dtype and FORMAT_OF[out_dtype], **flags)


def flops(a: Any, b: Any, offs: Tensor | None = None, **given: Any) -> int:
    """Every row counts, since only the device knows where groups end. So do a sparse operand's zeros."""
    problem = problem_of(a, b, None, offs, given)
    return 2 * problem.m * problem.n * problem.k * (1 if problem.group_by else math.prod(problem.batch))


def count_flops(operator: Any, formula: Callable[..., int] = flops) -> Any:
    """`formula` takes the operator's arguments as keywords. Returns the operator."""
    register = register_flop_formula(operator.overloadpacket, get_raw=True)
    register(lambda *given, **_: formula(**by_name(operator, given)))
    return operator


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


def _matmul(as_f16: bool, **named: Any) -> Tensor:
    return _product_as_f16(*call_of(**named)) if as_f16 else product(*call_of(**named))


def _fake_matmul(**named: Any) -> Tensor:
    given, options = call_of(**named)
    shape = problem_of(given["a"], given["b"], options.activation, given.get("offs")).result
    return torch.empty(shape, dtype=STORAGE[result_format(given, options)], device=given["a"].device)


def define_product(arguments: str, kernel: Callable[..., Tensor], *derivatives: Any) -> Any:
    return count_flops(define(f"{arguments} -> Tensor", kernel, _fake_matmul, autograd.refusal, *derivatives))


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


matmul = define_product(
    f"matmul(Tensor a, Tensor b, {OPTIONS}, bool batch_invariant=False, bool as_f16=False)",
    _matmul,
    autograd.of_matmul,
    autograd.along_matmul,
    _batched_matmul,
)
grouped_matmul = define_product(
    f"grouped_matmul(Tensor a, Tensor b, Tensor offs, {OPTIONS}, bool zero_rest=True, bool as_f16=False)",
    _matmul,
    autograd.of_grouped_matmul,
    autograd.along_matmul,
)
list_matmul = define(
    "list_matmul(Tensor[] a, Tensor[] b, ScalarType? out_dtype=None) -> Tensor[]",
    lambda a, b, out_dtype: list_product(a, b, call_of(None, out_dtype)[1]),
    lambda a, b, **rest: [_fake_matmul(a=x, b=y, **rest) for x, y in zip(a, b, strict=True)],
    lambda a, b, **rest: autograd.refusal(a[0], b[0], **rest),
    autograd.of_list_matmul,
    autograd.along_list_matmul,
)
count_flops(list_matmul, lambda a, b, **_: sum(map(flops, a, b)))
for _operator in (matmul, grouped_matmul, list_matmul):
    autocast.register(_operator)

torch.library.define(
    "cutebuild::linear", "(Tensor x, Tensor w, Tensor? bias=None, str? activation=None) -> Tensor"
)


@torch.library.impl("cutebuild::linear", ("CompositeImplicitAutograd", "FuncTorchBatchedDecomposition"))
def _linear(x: Tensor, w: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    return matmul(x, w.t(), bias, activation)


count_flops(torch.ops.cutebuild.linear.default, lambda x, w, **_: flops(x, w.t()))
