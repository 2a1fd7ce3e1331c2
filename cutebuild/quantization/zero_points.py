"""A group's scale and zero point as one word, which is how the kernels load them."""

from __future__ import annotations

from typing import Any

import torch

from cutebuild.quantization.elements import STORAGE
from cutebuild.spec.formats import Format


def _middle(kind: Format) -> int:
    return 1 << kind.bits - 1


def join(scales: torch.Tensor, points: torch.Tensor, kind: Format) -> torch.Tensor:
    return scales.view(torch.int16).int() & 0xFFFF | points.int() + _middle(kind) << 16


def scales_of(words: torch.Tensor, kind: Format) -> torch.Tensor:
    return words.to(torch.int16).view(STORAGE[str(kind.scale)])


def points_of(words: torch.Tensor, kind: Format) -> torch.Tensor:
    return ((words >> 16) - _middle(kind)).to(torch.int8)


def check(points: Any, kind: Format, shape: tuple[int, ...], device: torch.device) -> None:
    """`shape` is [..., rows, groups]."""
    low, high = -_middle(kind), _middle(kind) - 1
    wanted = f"signed integers from {low} to {high}, as its elements are"
    if not isinstance(points, torch.Tensor) or points.dtype not in (
        torch.int8,
        torch.int16,
        torch.int32,
        torch.int64,
    ):
        raise TypeError(
            f"{kind.name} needs zero_points: a tensor of {wanted}, not "
            f"{getattr(points, 'dtype', type(points))}. From unsigned ones, subtract {-low}"
        )
    if points.shape != shape and (shape[:-1] != (1,) or points.shape != shape[1:]):
        raise ValueError(
            f"zero_points have shape {tuple(points.shape)}, and there is one for each scale, {shape}: "
            "unpack them if several share a word"
        )
    if points.device != device:
        raise ValueError(f"data is on {device} and zero_points on {points.device}: move them to one device")
    if points.numel() and device.type != "meta" and not (points.dtype == torch.int8 and kind.bits == 8):
        least, most = int(points.min()), int(points.max())
        if least < low or most > high:
            raise ValueError(
                f"zero_points run from {least} to {most}, and those of {kind.name} are {wanted}: from "
                f"unsigned ones, subtract {-low}"
            )
