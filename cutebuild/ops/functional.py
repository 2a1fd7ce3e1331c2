"""The public calls. Plain eager ones skip torch's dispatcher, which would take longer than their launch."""

from __future__ import annotations

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutebuild.ops import library, narrow, row_parallel
from cutebuild.ops.choice import shortcuts
from cutebuild.ops.product import product
from cutebuild.ops.request import Options
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.names import narrow_format
from cutebuild.quantization.parts import as_global_scale
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.sparse import Compressed
from cutebuild.runtime import guards
from cutebuild.runtime import quantize as quantizer
from cutebuild.runtime.shortcut import PLAIN, Lesson
from cutebuild.runtime.tensors import FORMAT_OF, Operand
from cutebuild.schedules.type_names import format_name
from cutebuild.spec.formats import FORMATS

Scale = Tensor | float | None
_AUTOCAST = (torch.float32, torch.float16, torch.bfloat16)


def matmul(
    a: Operand,
    b: Operand,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    scale_a: Scale = None,
    scale_b: Scale = None,
    out_dtype: torch.dtype | str | None = None,
    out_global_scale: Scale = None,
    out: Tensor | None = None,
    fast_accum: bool = False,
    batch_invariant: bool = False,
) -> Any:
    """`activation(scale_a * scale_b * (a @ b) + bias)`, for whatever shapes and views `torch.matmul` takes.

    `scale_a` is one value or one for each row, and `scale_b` one or one for each column. A block-scaled
    `out_dtype`, such as "nvfp4", gives a `Quantized`. The first call for each kernel compiles it.
    """
    lesson = None
    if out is None and out_global_scale is None and _is_eager():
        flags = "matmul", activation, out_dtype, fast_accum, batch_invariant
        if (result := shortcuts.run(flags, a, b, bias, scale_a, scale_b)) is not None:
            return result
        lesson = shortcuts, flags, (a, b, bias, scale_a, scale_b)
    given = {"a": a, "b": b, "bias": bias, "scale_a": scale_a, "scale_b": scale_b, "out": out}
    given["out_global_scale"] = out_global_scale
    return _run(given, activation, out_dtype, fast_accum, batch_invariant, lesson=lesson)


def linear(
    x: Operand,
    w: Operand,
    bias: Tensor | None = None,
    activation: str | None = None,
    *,
    group: Any = None,
    **options: Any,
) -> Any:
    """`activation(x @ w.T + bias)`, as `torch.nn.functional.linear`. Other keywords are `matmul`'s.

    With `group`, a `torch.distributed` process group, each rank has a slice of K. Their products are summed
    before the bias, and every rank gets the same result.
    """
    if group is None and not options and _is_eager():  # even `w.t()` would add a tenth to the call's time
        if (result := shortcuts.run(activation, x, w, bias)) is not None:
            return result
        check_weight(w)
        lesson = shortcuts, activation, (x, w, bias)
        return _run({"a": x, "b": w.t(), "bias": bias}, activation, None, False, False, lesson=lesson)
    check_weight(w)
    if group is None:
        return matmul(x, w.t(), bias=bias, activation=activation, **options)
    if not isinstance(group, torch.distributed.ProcessGroup):
        raise TypeError(f"group must be a process group that this rank is in, not {group!r:.60}")
    given = {"a": x, "b": w.t(), "bias": bias} | {
        name: options.pop(name, None) for name in ("scale_a", "scale_b")
    }
    rest = (
        options.pop("out_dtype", None),
        options.pop("fast_accum", False),
        options.pop("batch_invariant", False),
    )
    if options:
        raise TypeError(f"linear with a group does not take {', '.join(options)}")
    return _run(given, activation, *rest, group=group if group.size() > 1 else None)


def check_weight(w: object) -> None:
    if not isinstance(w, Tensor | Quantized | Compressed) or w.ndim > 2:
        raise ValueError(f"w must be a matrix, [N, K], and it is {_described(w)}: for a batch, use matmul")


def grouped_matmul(
    a: Operand | Sequence[Tensor],
    b: Operand | Sequence[Tensor],
    offs: Tensor | None = None,
    *,
    bias: Tensor | None = None,
    activation: str | None = None,
    scale_a: Scale = None,
    scale_b: Scale = None,
    out_dtype: torch.dtype | str | None = None,
    out_global_scale: Scale = None,
    fast_accum: bool = False,
    zero_rest: bool = False,
) -> Any:
    """Many products in one launch, as `torch._grouped_mm`, with no host synchronisation.

    `offs` is int32 and holds where each group ends. It divides the rows of a [M, K] against b [G, K, N], the
    K of two matrices, or the columns of b [K, N] against a [G, M, K]. What lies past the last group is not
    written, unless `zero_rest`. `bias` and `scale_b` may have a row for each group. Two lists give a list.
    """
    given = {"bias": bias, "scale_a": scale_a, "scale_b": scale_b, "out_global_scale": out_global_scale}
    plain = activation is None and all(x is None for x in given.values())
    if isinstance(a, list | tuple) and isinstance(b, list | tuple):
        if offs is not None or not plain or len(a) != len(b):
            raise ValueError(
                "a and b as lists must be equally long, and take only out_dtype: for more, use build_gemm "
                "with group_by='list'"
            )
        return library.list_matmul(a, b, _dtype(format_of(out_dtype))) if a else []
    if not isinstance(a, Tensor | Quantized) or not isinstance(b, Tensor | Quantized):
        raise TypeError(f"a is {_described(a)} and b is {_described(b)}: pass two tensors, or two lists")
    if (offs is None) != (a.ndim == b.ndim == 3):
        raise ValueError(f"a is {_described(a)} and b is {_described(b)}: offs is for when one is a matrix")
    if (a.ndim, b.ndim) == (3, 2):
        if not plain:
            raise ValueError("groups of columns take no bias, activation or scales: group the rows of b.T")
        return grouped_matmul(
            b.mT, a.mT, offs, out_dtype=out_dtype, fast_accum=fast_accum, zero_rest=zero_rest
        ).mT
    zero_rest = zero_rest and (a.ndim, b.ndim) == (2, 3)
    return _run({"a": a, "b": b, "offs": offs, **given}, activation, out_dtype, fast_accum, False, zero_rest)


def quantize(x: Tensor, format: Any, *, rounding: str | None = None, global_scale: Scale = None) -> Quantized:
    """Quantise in blocks along the last axis, which must end up as a product's K.

    `rounding` is how an MX scale follows from its block's largest magnitude: "floor" (the default, and the
    OCP's), "rceil" (which never clips), "ceil" or "even". `global_scale` is NVFP4's, a scalar or one value a
    row; by default it is the largest finite magnitude over 2688.
    """
    if isinstance(x, Tensor) and (_is_traced() or type(x) not in PLAIN or x.is_meta):
        name = format if format in FORMATS else narrow_format(format).name
        return narrow.quantize(x, name, rounding, as_global_scale(global_scale, x.shape, x.device))
    return quantizer.quantize(x, format, rounding=rounding, global_scale=global_scale)


def _run(
    keywords: dict[str, Any],
    activation: str | None,
    out_dtype: Any,
    fast_accum: bool,
    batch_invariant: bool,
    zero_rest: bool = False,
    group: Any = None,
    lesson: Lesson | None = None,
) -> Any:
    given: dict[str, Any] = {}
    direct, tracking = not _is_traced(), torch.is_grad_enabled()
    for name, x in keywords.items():
        if x is not None or name in ("a", "b"):
            if getattr(x, "dtype", None) is torch.float4_e2m1fn_x2:
                x = Quantized(x, None, "e2m1")
            if type(x) not in PLAIN or x.layout != torch.strided or x.is_meta or name == "out_global_scale":
                x = _unusual(name, x, given)
                direct = direct and (
                    isinstance(x, Quantized | Compressed) or (type(x) in PLAIN and not x.is_meta)
                )
            if tracking and getattr(x, "requires_grad", False):
                direct = False
            given[name] = x
    for name in ("a", "b"):
        if type(x := given[name]) is Quantized and x.global_scale is not None:
            _move_global_scale(name, x, given)
            lesson = lesson if given[name] is x else None
    if (out := given.get("out")) is not None:
        if out_dtype is not None and format_of(out_dtype) != format_of(out.dtype):
            raise TypeError(f"out is a tensor of {out.dtype}, and out_dtype is {out_dtype}: leave one out")
        out_dtype = out.dtype
    if torch._C._is_any_autocast_enabled():
        given = _autocast(given)
    activation = activation.lower() if isinstance(activation, str) else activation
    options = Options(activation, out_dtype and format_of(out_dtype), bool(fast_accum), bool(batch_invariant))
    if direct and group is not None:
        return row_parallel.row_parallel(given, options, group)
    if direct:
        return product(given | {"out": narrow.zeros(given, options)} if zero_rest else given, options, lesson)
    result = _dispatch(given, options, zero_rest, group)
    if out is not None and out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, and the product has shape {tuple(result.shape)}")
    return result if out is None else out.copy_(result)


def _dispatch(given: dict[str, Any], options: Options, zero_rest: bool, group: Any) -> Any:
    a, b, d = given["a"], given["b"], FORMATS[options.d or "bf16"]
    if not isinstance(a, Tensor) or not isinstance(b, Tensor) or d.scale or d.bits < 8:
        if group is not None:
            raise TypeError(
                "with a group, quantised or sparse tensors run only eagerly, and have no gradient"
            )
        result = narrow.matmul(given, options, zero_rest)
        return guards.without_gradient(result, given | {"out": None}) if torch.is_grad_enabled() else result
    if "out_global_scale" in given:
        raise TypeError("out_global_scale was given, and only an NVFP4 result has one")
    rest = (
        given.get("bias"),
        options.activation,
        given.get("scale_a"),
        given.get("scale_b"),
        _dtype(options.d),
    )
    if group is not None:
        return row_parallel.operator(
            a, b, *rest, options.fast_accum, options.batch_invariant, group.group_name
        )
    if "offs" in given:
        return library.grouped_matmul(a, b, given["offs"], *rest, options.fast_accum, zero_rest)
    return library.matmul(a, b, *rest, options.fast_accum, options.batch_invariant)


def _is_traced() -> bool:
    return (
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._is_tracing()
    )


def _is_eager() -> bool:
    return not (_is_traced() or torch._C._is_any_autocast_enabled())


def _unusual(name: str, x: Any, given: dict[str, Any]) -> Any:
    if "scale" in name and isinstance(x, numbers.Real):
        if name == "out_global_scale":
            return as_global_scale(float(x), (), given["a"].device, name)
        return torch.full((), float(x), dtype=torch.float32, device=given["a"].device)
    if isinstance(x, Quantized | Compressed) and name in ("a", "b"):
        return x
    if not isinstance(x, Tensor) or x.layout != torch.strided:
        raise TypeError(f"{name} must be a dense tensor, and it is {_described(x)}")
    if name == "out_global_scale":
        return x.reshape(()) if x.numel() == 1 else x.squeeze(-1)
    return x


def _move_global_scale(name: str, x: Quantized, given: dict[str, Any]) -> None:
    """Only NVFP4 kernels take one as part of the operand. For any other format it is scale_a or scale_b."""
    along_k = x.block_axis == (-2 if name == "b" and x.ndim > 1 else -1)
    if x.global_scale is not None and along_k and not FORMATS[x.format].has_global_scale:
        scale = x.global_scale.unsqueeze(-1 if name == "a" else -2) if x.global_scale.ndim else x.global_scale
        if (other := given.get(f"scale_{name}")) is not None:
            scale = scale * (other[:, None] if name == "a" and other.ndim == 1 else other)
        given.update({name: x._with(global_scale=None), f"scale_{name}": scale})


def _autocast(given: dict[str, Any]) -> dict[str, Any]:
    device = given["a"].device.type
    if device == "meta" or not torch.is_autocast_enabled(device):
        return given
    dtype = torch.get_autocast_dtype(device)
    floats = [
        x for x in ("a", "b", "bias") if isinstance(given.get(x), Tensor) and given[x].dtype in _AUTOCAST
    ]
    return given | {name: given[name].to(dtype) for name in floats}


def format_of(dtype: Any) -> str | None:
    if dtype is None or dtype in FORMATS:
        return dtype
    return FORMAT_OF.get(dtype) or format_name(dtype)


def _dtype(format: str | None) -> torch.dtype | None:
    return None if format is None else STORAGE[format]


def _described(x: object) -> str:
    if isinstance(x, Tensor) and x.layout != torch.strided:
        return f"a {x.layout} tensor"
    return (
        f"of shape {tuple(x.shape)}"
        if isinstance(x, Tensor | Quantized | Compressed)
        else f"a {type(x).__name__}"
    )
