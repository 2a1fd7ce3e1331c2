"""The arguments of `quantize`, checked."""

from __future__ import annotations

import numbers
from typing import Any, NamedTuple

import torch

from cutebuild.quantization.names import NARROW, narrow_format
from cutebuild.quantization.parts import as_global_scale, checked_number
from cutebuild.spec.formats import PREPARED, Format
from cutebuild.spec.scaling import PER, ROUNDINGS
from cutebuild.spec.spelling import UnknownName

_SOURCES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Recipe(NamedTuple):
    """A global scale is given, or is found `per` "tensor" or "row". With neither, there is none."""

    kind: Format
    rounding: str = "floor"
    global_scale: torch.Tensor | float | None = None
    per: str | None = None

    @classmethod
    def of(cls, x: Any, format: Any, rounding: str | None, global_scale: Any, per: str) -> Recipe:
        kind = (type(format) is str and NARROW.get(format)) or narrow_format(format)
        if kind.is_prepared:
            plain = kind.name.removesuffix(PREPARED)
            raise ValueError(
                f"{kind.name} is {plain} in another order: call quantize(x, {plain!r}).prepared()"
            )
        if not isinstance(x, torch.Tensor) or x.layout != torch.strided or x.dtype not in _SOURCES:
            found = getattr(x, "dtype", type(x).__name__)
            raise TypeError(f"x must be a dense tensor of bf16, f16, f32 or f64, not {found}")
        if x.ndim == 0:
            raise ValueError("x has no dimensions, and blocks run along the last one: pass x.reshape(1)")
        if rounding is not None and kind.scale != "ue8m0":
            raise ValueError(
                f"rounding is for the power-of-two scales of MX formats, which {kind.name} lacks"
            )
        mode = "floor" if rounding is None else str(rounding).lower()
        if mode not in ROUNDINGS:
            raise UnknownName("a rounding", rounding, ROUNDINGS)
        if per not in PER:
            raise UnknownName("what a global scale is for", per, PER)
        is_number = global_scale is not None and isinstance(global_scale, numbers.Real)
        if is_number and global_scale == 1 and per == "tensor" and not kind.has_global_scale:
            return cls(kind, mode)
        if not (kind.has_global_scale or kind.is_unscaled_narrow):
            if global_scale is not None or per == "row":
                raise ValueError(f"{kind.name} has no global scale: leave out global_scale and per")
            return cls(kind, mode)
        if global_scale is None:
            return cls(kind, mode, None, per)
        if per == "row" and (is_number or getattr(global_scale, "ndim", 1) == 0) and x.ndim > 1:
            raise ValueError("per='row' finds a scale for each row, and global_scale is one: leave one out")
        if is_number:
            return cls(kind, mode, checked_number(global_scale, "global_scale"))
        return cls(kind, mode, as_global_scale(global_scale, x.shape, x.device))
