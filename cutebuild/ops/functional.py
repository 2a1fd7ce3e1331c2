"""The public calls: `matmul`, `linear`, `grouped_matmul` and `quantize`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad

from cutebuild.derivatives.operators import is_eager, is_traced
from cutebuild.ops import autocast, eager, library, narrow
from cutebuild.ops.dispatch import Flags, described, dtype_of, format_of, run
from cutebuild.ops.expressions import bind
from cutebuild.ops.kernel_cache import routes
from cutebuild.quantization.from_torchao import is_torchaos
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.recipe import Recipe
from cutebuild.quantization.sparse import Compressed
from cutebuild.runtime import quantizer
from cutebuild.runtime.launch import PLAIN, repeat
from cutebuild.runtime.tensors import Operand
from cutebuild.spec.expression import Expr
from cutebuild.spec.formats import FORMATS

Scale = Tensor | float | None
_GROUPED = (Tensor, Quantized)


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
    gather_a: Tensor | None = None,
    scatter_d: Tensor | None = None,
    **named: Tensor | float,
) -> Any:
    """`activation(scale_a * scale_b * (a @ b) + bias)`, for whatever shapes and views `torch.matmul` takes.

    `scale_a` is one value or one for each row, and `scale_b` one or one for each column. A block-scaled
    `out_dtype`, such as "nvfp4", gives a `Quantized`. The first call for each kernel compiles it.
    An `epilogue` expression takes the place of `activation`, and its inputs and outputs are further keywords.
    With `gather_a=i` it multiplies `a[i]`, and with `scatter_d=i` row r of the product goes to row `i[r]`.
    """
    if None is out is out_global_scale is epilogue is gather_a is scatter_d and not named and is_eager():
        if out_dtype in eager.WIDE or not _is_quantised_afterwards(out_dtype, None):
            flags = activation, out_dtype, fast_accum, batch_invariant, True
            return eager.product(flags, a, b, None, bias, scale_a, scale_b)
    given = {"a": a, "b": b, "bias": bias, "scale_a": scale_a, "scale_b": scale_b, "out": out}
    given |= {"gather_a": gather_a, "scatter_d": scatter_d}
    last, scalars = bind(epilogue, activation, given, named)
    return _run(given, (last, out_dtype, fast_accum, batch_invariant, True), out_global_scale, scalars)


def _run(given: dict[str, Any], flags: Flags, out_global_scale: Scale, scalars: dict[str, float]) -> Any:
    last, out_dtype, fast_accum, batch_invariant, _ = flags
    if given.get("out") is not None or not _is_quantised_afterwards(out_dtype, out_global_scale):
        return run(given | {"out_global_scale": out_global_scale}, flags, scalars=scalars)
    wide = run(given, (last, "f32", fast_accum, batch_invariant, True), scalars=scalars)
    per = "row" if batch_invariant and out_global_scale is None else "tensor"
    return quantize(wide, out_dtype, global_scale=out_global_scale, per=per)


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
    gather_a: Tensor | None = None,
    scatter_d: Tensor | None = None,
    group: torch.distributed.ProcessGroup | None = None,
    **named: Tensor | float,
) -> Any:
    """`activation(x @ w.T + bias)`, as `torch.nn.functional.linear`. Other keywords are `matmul`'s.

    With `group`, a `torch.distributed` process group, each rank has a slice of K. Their products are summed
    before the bias, and every rank gets the same result.
    """
    is_usual = None is epilogue is scale_a is scale_b is out_dtype is out_global_scale is out is group
    if (
        is_usual
        and None is gather_a is scatter_d
        and not (fast_accum or batch_invariant or named)
        and is_eager()
    ):
        if _is_any_autocast_enabled():
            x, w, bias = autocast.cast(x, w, bias)
        if (result := repeat(routes, activation, (x, w, bias))) is not None:  # even `w.t()` would add a tenth
            return result
        w = as_weight(w)
        flags = activation, None, False, False, True
        if eager.needs_recording(x, w, bias):
            return eager.record(flags, x, w.t(), None, bias)
        return run({"a": x, "b": w.t(), "bias": bias}, flags, caller=(activation, (x, w, bias)))
    w = as_weight(w)
    given: dict[str, Any] = {"a": x, "b": w.t(), "bias": bias, "scale_a": scale_a, "scale_b": scale_b}
    others: dict[str, Any] = {"epilogue": epilogue, "out": out, "out_global_scale": out_global_scale, **named}
    others |= {"gather_a": gather_a, "scatter_d": scatter_d}
    if group is None:
        given |= {"out_dtype": out_dtype, "fast_accum": fast_accum, "batch_invariant": batch_invariant}
        return matmul(activation=activation, **given, **others)
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank is in, not {group!r:.60}")
    if refused := [name for name, value in others.items() if value is not None]:
        raise TypeError(f"linear with a group does not take {', '.join(refused)}")
    return run(
        given, (activation, out_dtype, fast_accum, batch_invariant, True), group if group.size() > 1 else None
    )


def as_weight(w: Any) -> Any:
    if not isinstance(w, (Tensor, Quantized, Compressed)) or w.ndim > 2:
        raise ValueError(f"w must be a matrix, [N, K], and it is {described(w)}: for a batch, use matmul")
    return Quantized.from_torchao(w) if is_torchaos(w) else w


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
    gather_a: Tensor | None = None,
    gather_b: Tensor | None = None,
    scatter_d: Tensor | None = None,
    **named: Tensor | float,
) -> Any:
    """Many products in one launch, as `torch._grouped_mm`, with no host synchronisation.

    `offs` is int32 and holds where each group ends. It divides the rows of a [M, K] against b [G, K, N], the
    K of two matrices, or the columns of b [K, N] against a [G, M, K]. Past the last group the result is
    zero, or with `zero_rest=False` unwritten. `bias` and `scale_b` may have a row for each group. Two lists
    give a list. `gather_a` and `scatter_d` are `matmul`'s, but where `offs` divides K, `gather_a` and
    `gather_b` index K.
    """
    is_usual = None is epilogue is out_global_scale and not named and out_dtype in eager.WIDE and is_eager()
    is_usual = is_usual and None is gather_a is gather_b is scatter_d
    if is_usual and isinstance(a, _GROUPED) and isinstance(b, _GROUPED) and a.ndim == 2 and offs is not None:
        flags: Flags = activation, out_dtype, fast_accum, False, zero_rest
        return eager.product(flags, a, b, offs, bias, scale_a, scale_b)
    given = {"bias": bias, "scale_a": scale_a, "scale_b": scale_b}
    given |= {"gather_a": gather_a, "gather_b": gather_b, "scatter_d": scatter_d}
    last, scalars = bind(epilogue, activation, given, named)
    plain = last is None is out_global_scale and all(x is None for x in given.values())
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        if offs is not None or not plain or len(a) != len(b):
            raise ValueError(
                "a and b as lists must be equally long, and take only out_dtype: for more, use build_gemm "
                "with group_by='list'"
            )
        return _list_matmul(a, b, out_dtype) if a else []
    if not isinstance(a, _GROUPED) or not isinstance(b, _GROUPED):
        raise TypeError(f"a is {described(a)} and b is {described(b)}: pass two tensors, or two lists")
    if (offs is None) != (a.ndim == b.ndim == 3):
        raise ValueError(f"a is {described(a)} and b is {described(b)}: offs is for when one is a matrix")
    if (a.ndim, b.ndim) == (3, 2):
        if not plain:
            raise ValueError(
                "groups of columns take no bias, epilogue, scales or index: group the rows of b.T"
            )
        return grouped_matmul(
            b.mT, a.mT, offs, out_dtype=out_dtype, fast_accum=fast_accum, zero_rest=zero_rest
        ).mT
    flags = last, out_dtype, fast_accum, False, zero_rest
    return _run({"a": a, "b": b, "offs": offs, **given}, flags, out_global_scale, scalars)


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
