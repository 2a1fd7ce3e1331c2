"""The public calls: `matmul`, `linear`, `grouped_matmul` and `quantize`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from cutebuild.derivatives.operators import is_traced
from cutebuild.ops import library, narrow, recorded
from cutebuild.ops.dispatch import described, dtype_of, format_of, is_eager, run
from cutebuild.ops.expressions import bind
from cutebuild.ops.kernel_cache import routes
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.recipe import Recipe
from cutebuild.quantization.sparse import Compressed
from cutebuild.runtime import quantizer
from cutebuild.runtime.launch import PLAIN, repeat
from cutebuild.runtime.tensors import Operand
from cutebuild.spec.expression import Expr
from cutebuild.spec.formats import FORMATS

Scale = Tensor | float | None


def matmul(
    a: Operand,
    b: Operand,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    epilogue: Expr | str | None = None,
    scale_a: Scale = None,
    scale_b: Scale = None,
    out_dtype: torch.dtype | str | None = None,
    out_global_scale: Scale = None,
    out: Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    **named: Tensor | float,
) -> Any:
    """`activation(scale_a * scale_b * (a @ b) + bias)`, for whatever shapes and views `torch.matmul` takes.

    `scale_a` is one value or one for each row, and `scale_b` one or one for each column. A block-scaled
    `out_dtype`, such as "nvfp4", gives a `Quantized`. The first call for each kernel compiles it.
    An `epilogue` expression takes the place of `activation`, and its inputs and outputs are further keywords.
    """
    caller = None
    if out is None and out_global_scale is None and epilogue is None and not named and is_eager():
        flags = "matmul", activation, out_dtype, fast_accum, batch_invariant
        if (result := repeat(routes, flags, (a, b, bias, scale_a, scale_b))) is not None:
            return result
        is_usual = None is out_dtype is scale_a is scale_b and not (fast_accum or batch_invariant)
        if is_usual and recorded.applies(a, b, bias):
            return recorded.Matmul.apply(matmul, a, b, bias, activation)
        caller = flags, (a, b, bias, scale_a, scale_b)
    given = {"a": a, "b": b, "bias": bias, "scale_a": scale_a, "scale_b": scale_b, "out": out}
    last, scalars = bind(epilogue, activation, given, named)
    if out is None and _is_quantised_afterwards(out_dtype, out_global_scale):
        wide = run(given, last, "f32", fast_accum, batch_invariant, scalars=scalars)
        per = "row" if batch_invariant and out_global_scale is None else "tensor"
        return quantize(wide, out_dtype, global_scale=out_global_scale, per=per)
    given["out_global_scale"] = out_global_scale
    return run(given, last, out_dtype, fast_accum, batch_invariant, caller=caller, scalars=scalars)


def _is_quantised_afterwards(out_dtype: Any, out_global_scale: Scale) -> bool:
    """A kernel cannot find a global scale, which depends on every tile. It applies only NVFP4's."""
    if out_dtype is None:
        return False
    kind = FORMATS[str(format_of(out_dtype))]
    return out_global_scale is None if kind.has_global_scale else kind.bits < 8 and not kind.scale


def _list_matmul(a: Sequence[Tensor], b: Sequence[Tensor], out_dtype: Any) -> list[Any]:
    for x in (*a, *b):
        if not isinstance(x, Tensor):
            raise TypeError(f"lists hold tensors, not a {type(x).__name__}: call matmul for each product")
    kind = FORMATS[format_of(out_dtype) or "bf16"]
    if kind.scale or kind.bits < 8:
        return [quantize(y, out_dtype) for y in library.list_matmul(a, b, torch.float32)]
    return library.list_matmul(a, b, dtype_of(format_of(out_dtype)))


def linear(
    x: Operand,
    w: Operand,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    epilogue: Expr | str | None = None,
    scale_a: Scale = None,
    scale_b: Scale = None,
    out_dtype: torch.dtype | str | None = None,
    out_global_scale: Scale = None,
    out: Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
    group: torch.distributed.ProcessGroup | None = None,
    **named: Tensor | float,
) -> Any:
    """`activation(x @ w.T + bias)`, as `torch.nn.functional.linear`. Other keywords are `matmul`'s.

    With `group`, a `torch.distributed` process group, each rank has a slice of K. Their products are summed
    before the bias, and every rank gets the same result.
    """
    is_usual = None is epilogue is scale_a is scale_b is out_dtype is out_global_scale is out is group
    if is_usual and not (fast_accum or batch_invariant or named) and is_eager():
        if (result := repeat(routes, activation, (x, w, bias))) is not None:  # even `w.t()` would add a tenth
            return result
        check_weight(w)
        if recorded.applies(x, w, bias):
            return recorded.Matmul.apply(matmul, x, w.t(), bias, activation)
        caller = activation, (x, w, bias)
        return run({"a": x, "b": w.t(), "bias": bias}, activation, None, False, False, caller=caller)
    check_weight(w)
    if group is None:
        return matmul(
            x,
            w.t(),
            bias=bias,
            activation=activation,
            epilogue=epilogue,
            scale_a=scale_a,
            scale_b=scale_b,
            out_dtype=out_dtype,
            out_global_scale=out_global_scale,
            out=out,
            fast_accum=fast_accum,
            batch_invariant=batch_invariant,
            **named,
        )
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank is in, not {group!r:.60}")
    others = {"epilogue": epilogue, "out": out, "out_global_scale": out_global_scale, **named}
    if refused := [name for name, value in others.items() if value is not None]:
        raise TypeError(f"linear with a group does not take {', '.join(refused)}")
    given = {"a": x, "b": w.t(), "bias": bias, "scale_a": scale_a, "scale_b": scale_b}
    return run(
        given, activation, out_dtype, fast_accum, batch_invariant, group=group if group.size() > 1 else None
    )


def check_weight(w: object) -> None:
    if not isinstance(w, Tensor | Quantized | Compressed) or w.ndim > 2:
        raise ValueError(f"w must be a matrix, [N, K], and it is {described(w)}: for a batch, use matmul")


def grouped_matmul(
    a: Operand | Sequence[Tensor],
    b: Operand | Sequence[Tensor],
    offs: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    epilogue: Expr | str | None = None,
    scale_a: Scale = None,
    scale_b: Scale = None,
    out_dtype: torch.dtype | str | None = None,
    out_global_scale: Scale = None,
    fast_accum: bool = False,
    zero_rest: bool = True,
    **named: Tensor | float,
) -> Any:
    """Many products in one launch, as `torch._grouped_mm`, with no host synchronisation.

    `offs` is int32 and holds where each group ends. It divides the rows of a [M, K] against b [G, K, N], the
    K of two matrices, or the columns of b [K, N] against a [G, M, K]. Past the last group the result is
    zero, or with `zero_rest=False` unwritten. `bias` and `scale_b` may have a row for each group. Two lists
    give a list.
    """
    given = {"bias": bias, "scale_a": scale_a, "scale_b": scale_b, "out_global_scale": out_global_scale}
    last, scalars = bind(epilogue, activation, given, named)
    plain = last is None and all(x is None for x in given.values())
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        if offs is not None or not plain or len(a) != len(b):
            raise ValueError(
                "a and b as lists must be equally long, and take only out_dtype: for more, use build_gemm "
                "with group_by='list'"
            )
        return _list_matmul(a, b, out_dtype) if a else []
    if not isinstance(a, Tensor | Quantized) or not isinstance(b, Tensor | Quantized):
        raise TypeError(f"a is {described(a)} and b is {described(b)}: pass two tensors, or two lists")
    if (offs is None) != (a.ndim == b.ndim == 3):
        raise ValueError(f"a is {described(a)} and b is {described(b)}: offs is for when one is a matrix")
    if (a.ndim, b.ndim) == (3, 2):
        if not plain:
            raise ValueError("groups of columns take no bias, epilogue or scales: group the rows of b.T")
        return grouped_matmul(
            b.mT, a.mT, offs, out_dtype=out_dtype, fast_accum=fast_accum, zero_rest=zero_rest
        ).mT
    keywords = {"a": a, "b": b, "offs": offs, **given}
    if _is_quantised_afterwards(out_dtype, out_global_scale):
        wide = run(keywords | {"out_global_scale": None}, last, "f32", fast_accum, False, scalars=scalars)
        return quantize(wide, out_dtype, global_scale=out_global_scale)
    return run(keywords, last, out_dtype, fast_accum, False, zero_rest, scalars=scalars)


def quantize(
    x: Tensor, format: Any, *, rounding: str | None = None, global_scale: Scale = None, per: str = "tensor"
) -> Quantized:
    """Quantise along the last axis, which must end up as a product's K.

    `rounding` is how an MX scale follows from its block's largest magnitude: "floor" (the default, and the
    OCP's), "rceil" (which never clips), "ceil" or "even". NVFP4, and the formats with no block scales, have a
    `global_scale`: a scalar or one value a row. Left out, it is found from the largest magnitude `per`
    "tensor" or "row". `global_scale=1` is a plain cast.
    """
    recipe = Recipe.of(x, format, rounding, global_scale, per)
    if is_traced() or type(x) not in PLAIN or x.is_meta:
        return narrow.quantize(x, recipe)._made_from(global_scale)
    result = quantizer.run(x, recipe)
    if x.requires_grad or getattr(global_scale, "requires_grad", False) or forward_ad._current_level >= 0:
        return result._made_from(x, global_scale)
    return result
