"""From a public call's arguments to a launch: directly if it is plain and eager, else through an operator.

Torch's dispatcher would take longer than the launch, so only tracing, autograd and subclasses pay for it.
"""

from __future__ import annotations

import importlib
import numbers
import sys
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _is_any_autocast_enabled,
)
from torch.autograd import forward_ad

from cutebuild.derivatives.operators import Named, is_traced, untracked
from cutebuild.derivatives.origins import constant_in_a_trace
from cutebuild.ops import autocast, fused, library, narrow, row_parallel
from cutebuild.ops.expressions import Fused, gating_of
from cutebuild.ops.product import Caller, product
from cutebuild.ops.request import Options
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.from_torchao import is_torchaos
from cutebuild.quantization.parts import as_global_scale
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.sparse import Compressed
from cutebuild.runtime import global_scales, guards, halves
from cutebuild.runtime.launch import PLAIN
from cutebuild.runtime.tensors import FORMAT_OF
from cutebuild.schedules.type_names import format_name
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.indexing import INDICES

Flags = tuple[Any, Any, bool, bool, bool]  # the fields of `Options`, as the caller spelt them


def run(
    keywords: Named, flags: Flags, group: Any = None, caller: Caller | None = None, scalars: Any = None
) -> Any:
    options = options_of(*flags)
    given, direct = operands_of(keywords, options.activation)
    if (out := given.get("out")) is not None:
        if options.d not in (None, format_of(out.dtype)):
            raise TypeError(f"out is a tensor of {out.dtype}, and out_dtype is {flags[1]}: leave one out")
        options = options._replace(d=format_of(out.dtype))
    if _is_any_autocast_enabled():
        given["a"], given["b"], bias = autocast.cast(given["a"], given["b"], given.get("bias"))
        given |= {} if bias is None else {"bias": bias}
    if options.d == "s32":
        _refuse_global_scales(keywords)
    if direct and group is not None:
        return row_parallel.row_parallel(given, options, group)
    if direct:
        return product(given, options, caller, scalars)
    if out is not None and "scatter_d" in given:
        raise TypeError("with scatter_d, out is only for an eager call that needs no gradient: leave it out")
    if isinstance(options.activation, Fused):
        result = fused.matmul(given, options, scalars or {})
    elif _is_narrow(given, options) and not is_traced() and (sources := guards.tracked(given)):
        with untracked():
            result = run(keywords, flags, group)
        return guards.refused(result, sources)
    else:
        result = _dispatch(given, options, group)
    if out is not None and out.shape != result.shape:
        raise ValueError(f"out has shape {tuple(out.shape)}, and the product has shape {tuple(result.shape)}")
    return result if out is None else out.copy_(result)


def options_of(activation: Any, out_dtype: Any, *flags: Any) -> Options:
    activation = activation.lower() if isinstance(activation, str) else activation
    return Options(activation, out_dtype and format_of(out_dtype), *map(bool, flags))  # type: ignore[arg-type]


def operands_of(keywords: dict[str, Any], activation: Any) -> tuple[dict[str, Any], bool]:
    """The operands as a kernel is chosen for them, and whether they can do without torch's dispatcher."""
    given: dict[str, Any] = {}
    direct, tracking = not is_traced(), torch.is_grad_enabled()
    for name, x in keywords.items():
        if x is not None or name in ("a", "b"):
            if getattr(x, "dtype", None) is torch.float4_e2m1fn_x2:
                x = Quantized(x, None, "e2m1")
            if (
                type(x) not in PLAIN
                or x.layout != torch.strided
                or x.is_meta
                or x.is_nested
                or (direct and x.is_neg())
                or name == "out_global_scale"
            ):
                is_written = name == "out" or (isinstance(activation, Fused) and name in activation.outputs)
                x = _unusual(name, x, given, is_written)
                direct &= isinstance(x, Quantized | Compressed) or (type(x) in PLAIN and not x.is_meta)
            if direct and tracking and x.requires_grad:
                direct = False
            given[name] = x
    if direct and forward_ad._current_level >= 0:
        direct = not guards.tracked(given)
    for name in ("a", "b"):
        if type(x := given[name]) in (Quantized, Compressed) and x.global_scale is not None:
            _move_global_scale(name, x, given)
    if activation and gating_of(activation) == "halves":
        given["b"] = halves.with_row_scales(given["b"])
    return given, direct


def _is_narrow(given: dict[str, Any], options: Options) -> bool:
    """Whether an operand or the result is no tensor."""
    d = FORMATS[options.d or "bf16"]
    return not all(isinstance(given[x], Tensor) for x in "ab") or bool(d.scale) or d.bits < 8


def _dispatch(given: dict[str, Any], options: Options, group: Any) -> Any:
    if _is_narrow(given, options) or any(name in given for name in INDICES):
        if group is not None:
            raise TypeError("with a group, quantised or sparse tensors run only eagerly")
        return narrow.matmul(given, options)
    if "out_global_scale" in given:
        raise TypeError("out_global_scale was given, and only an NVFP4 result has one")
    named = {name: x for name, x in given.items() if name != "out"}
    named |= {
        "activation": options.activation,
        "out_dtype": dtype_of(options.d),
        "fast_accum": options.fast_accum,
    }
    if group is not None:
        return row_parallel.operator(
            **named, batch_invariant=options.batch_invariant, group_name=group.group_name
        )
    if "offs" in given:
        return library.grouped_matmul(**named, zero_rest=options.zero_rest)
    return library.matmul(**named, batch_invariant=options.batch_invariant)


@constant_in_a_trace
def expect_dtensors() -> None:
    """Register the sharding strategies if the program uses DTensor, which is slow to import."""
    if "torch.distributed.tensor" in sys.modules:
        importlib.import_module("cutebuild.ops.sharding")


expect_dtensors()


def _unusual(name: str, x: Any, given: dict[str, Any], is_written: bool) -> Any:
    if "scale" in name and not is_written and isinstance(x, numbers.Real):
        if name == "out_global_scale":
            return as_global_scale(float(x), (), given["a"].device, name)
        return torch.full((), float(x), dtype=torch.float32, device=given["a"].device)
    if isinstance(x, Quantized | Compressed) and name in ("a", "b"):
        return x
    if name in ("a", "b") and is_torchaos(x):
        return Quantized.from_torchao(x)
    if not isinstance(x, Tensor) or x.layout != torch.strided or x.is_nested:
        raise TypeError(f"{name} must be a dense tensor, and it is {described(x)}")
    expect_dtensors()
    if name == "out_global_scale":
        return x.reshape(()) if x.numel() == 1 else x.squeeze(-1)
    return x if is_written or is_traced() else x.resolve_neg()


def _move_global_scale(name: str, x: Any, given: dict[str, Any]) -> None:
    """Only NVFP4 kernels take any global scale with its operand. Otherwise it is scale_a or scale_b."""
    if FORMATS[x.format].has_global_scale or global_scales.runs_along_k(name, x):
        return
    scale = x.global_scale.unsqueeze(-1 if name == "a" else -2) if x.global_scale.ndim else x.global_scale
    if (other := given.get(f"scale_{name}")) is not None:
        scale = scale * (other[..., None] if name == "a" and other.shape[-1:] not in ((), (1,)) else other)
    if isinstance(x, Quantized):
        x = x._with(global_scale=None)
    else:
        x = replace(x, values=x.values._with(global_scale=None))
    given.update({name: x, f"scale_{name}": scale})


def _refuse_global_scales(keywords: dict[str, Any]) -> None:
    for name in ("a", "b"):
        if getattr(keywords[name], "global_scale", None) is not None:
            raise ValueError(
                f"{name} has a global scale, which an s32 result cannot hold: ask for a float out_dtype, or "
                "quantise with global_scale=1"
            )


def format_of(dtype: Any) -> str | None:
    if dtype is None or dtype in FORMATS:
        return dtype
    return FORMAT_OF.get(dtype) or format_name(dtype)


def dtype_of(format: str | None) -> torch.dtype | None:
    return None if format is None else STORAGE[format]


def described(x: object) -> str:
    if isinstance(x, Tensor) and (x.is_nested or x.layout != torch.strided):
        return f"a {'nested' if x.is_nested else x.layout} tensor"
    if isinstance(x, Tensor | Quantized | Compressed):
        return f"of shape {tuple(x.shape)}"
    return f"a {type(x).__name__}"
