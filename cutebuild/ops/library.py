"""The operators in `torch.ops.cutebuild`, with what tracing and autograd need to know of them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutebuild.ops import gradients
from cutebuild.ops.product import list_product, product
from cutebuild.ops.request import Options, problem_of, result_format
from cutebuild.quantization.elements import STORAGE
from cutebuild.runtime.tensors import FORMAT_OF


def present(**tensors: Any) -> dict[str, Any]:
    return {name: x for name, x in tensors.items() if x is not None}


def options_of(activation: str | None, dtype: torch.dtype | None, *flags: bool) -> Options:
    return Options(activation, None if dtype is None else FORMAT_OF[dtype], *flags)


def blank(given: dict[str, Any], options: Options) -> Tensor:
    """A plain result, uninitialised."""
    a = given["a"]
    shape = problem_of(a, given["b"], options.activation, given.get("offs")).result
    format = result_format(given, options)
    return torch.empty(shape, dtype=STORAGE[format], device=a.device)


@torch.library.custom_op("cutebuild::matmul", mutates_args=())
def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    given = present(a=a, b=b, bias=bias, scale_a=scale_a, scale_b=scale_b)
    with torch.no_grad():
        return product(given, options_of(activation, out_dtype, fast_accum, batch_invariant))


@matmul.register_fake
def _(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *flags: bool,
) -> Tensor:
    return blank(
        present(a=a, b=b, bias=bias, scale_a=scale_a, scale_b=scale_b), options_of(activation, out_dtype)
    )


torch.library.define(
    "cutebuild::linear", "(Tensor x, Tensor w, Tensor? bias=None, str? activation=None) -> Tensor"
)


@torch.library.impl("cutebuild::linear", "CompositeImplicitAutograd")
def _linear(x: Tensor, w: Tensor, bias: Tensor | None = None, activation: str | None = None) -> Tensor:
    return matmul(x, w.t(), bias, activation)


@torch.library.custom_op("cutebuild::grouped_matmul", mutates_args=())
def grouped_matmul(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    fast_accum: bool = False,
    zero_rest: bool = False,
) -> Tensor:
    given = present(a=a, b=b, offs=offs, bias=bias, scale_a=scale_a, scale_b=scale_b)
    options = options_of(activation, out_dtype, fast_accum)
    with torch.no_grad():
        return product(given | {"out": blank(given, options).zero_()} if zero_rest else given, options)


@grouped_matmul.register_fake
def _(
    a: Tensor,
    b: Tensor,
    offs: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    scale_a: Tensor | None = None,
    scale_b: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    *flags: bool,
) -> Tensor:
    return blank(
        present(a=a, b=b, offs=offs, bias=bias, scale_a=scale_a, scale_b=scale_b),
        options_of(activation, out_dtype),
    )


@torch.library.custom_op("cutebuild::list_matmul", mutates_args=())
def list_matmul(
    a: Sequence[Tensor], b: Sequence[Tensor], out_dtype: torch.dtype | None = None
) -> list[Tensor]:
    with torch.no_grad():
        return list_product(a, b, options_of(None, out_dtype))


@list_matmul.register_fake
def _(a: Sequence[Tensor], b: Sequence[Tensor], out_dtype: torch.dtype | None = None) -> list[Tensor]:
    return [blank({"a": x, "b": y}, options_of(None, out_dtype)) for x, y in zip(a, b, strict=True)]


matmul.register_autograd(gradients.of_matmul, setup_context=gradients.keep_matmul)
grouped_matmul.register_autograd(gradients.of_grouped_matmul, setup_context=gradients.keep_grouped_matmul)
list_matmul.register_autograd(gradients.of_list_matmul, setup_context=gradients.keep_list_matmul)
