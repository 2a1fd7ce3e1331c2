"""`quantize`: checks its arguments, then runs our kernel on a GPU's tensor and torch on any other."""

from __future__ import annotations

from typing import Any

import torch

from cutebuild.quantization import reference
from cutebuild.quantization.names import NARROW, narrow_format
from cutebuild.quantization.parts import as_global_scale
from cutebuild.quantization.quantized import Quantized
from cutebuild.runtime import machine, quantizer
from cutebuild.spec.scaling import ROUNDINGS
from cutebuild.spec.spelling import UnknownName


def quantize(
    x: torch.Tensor,
    format: Any,
    *,
    rounding: str | None = None,
    global_scale: torch.Tensor | float | None = None,
) -> Quantized:
    kind = (type(format) is str and NARROW.get(format)) or narrow_format(format)
    if (
        not isinstance(x, torch.Tensor)
        or x.layout != torch.strided
        or x.dtype not in (*quantizer.SOURCES, torch.float64)
    ):
        found = getattr(x, "dtype", type(x).__name__)
        raise TypeError(f"x must be a dense tensor of bf16, f16, f32 or f64, not {found}")
    if x.ndim == 0:
        raise ValueError("x has no dimensions, and blocks run along the last one: pass x.reshape(1)")
    if rounding is not None and kind.scale != "ue8m0":
        raise ValueError(f"rounding is for the power-of-two scales of MX formats, which {kind.name} lacks")
    mode = "floor" if rounding is None else str(rounding).lower()
    if mode not in ROUNDINGS:
        raise UnknownName("a rounding", rounding, ROUNDINGS)
    if global_scale is not None and not kind.has_global_scale:
        raise ValueError(
            f"{kind.name} has no global scale: divide x by it, and multiply the GEMM's alpha by it"
        )
    global_scale = as_global_scale(global_scale, x.shape, x.device)
    building_ahead = isinstance(machine.current(), machine.Absent)
    if (
        (x.is_cuda or building_ahead)
        and x.numel()
        and kind.block_rows == 1
        and kind.element != "s4"  # these two are for weights, which are quantised once
        and (gpu := machine.current().gpu_of(x))
    ):
        result = quantizer.quantize(x, kind, mode, global_scale, gpu)
        if not building_ahead:
            return result
    return reference.quantize(x, kind, mode, global_scale)
