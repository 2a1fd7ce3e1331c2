"""Gate and up as the halves of one block-scaled B, where up does not start on a whole tile of scales."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F

from cutebuild.quantization import scales as layouts
from cutebuild.quantization.quantized import Quantized
from cutebuild.spec.geometry import SCALE_ATOM_ROWS


def spread_scales(rows: int, scales: torch.Tensor) -> torch.Tensor:
    """A copy of 128x4 scales in which each half, of that many rows, starts a tile."""
    stored = scales.view(torch.uint8)
    linear = layouts.to_linear(stored, (*stored.shape[:-2], 2 * rows, stored.shape[-1]), "128x4")
    apart = F.pad(linear.unflatten(-2, (2, rows)), (0, 0, 0, -rows % SCALE_ATOM_ROWS))
    return layouts.arrange(apart.flatten(-3, -2), "128x4").view(scales.dtype)


def with_row_scales(b: Any) -> Any:
    """B with scales for each row, if one of its 128x128 blocks holds both gate and up."""
    if type(b) is not Quantized or b.format != "fp8_128x128" or b.block_axis != -2 or b.shape[-1] % 256 == 0:
        return b
    assert b.scales is not None
    return b._with(format="fp8_1x128", scales=b.scales.repeat_interleave(128, -2)[..., : b.shape[-1], :])
