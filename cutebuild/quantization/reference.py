"""Quantising in plain torch, for tensors that are not on a GPU. The GPU's kernel gives the same bytes."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from cutebuild.quantization import elements
from cutebuild.quantization import scales as layouts
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.parts import scale_shape
from cutebuild.quantization.quantized import Quantized
from cutebuild.spec import scaling
from cutebuild.spec.formats import LARGEST, Format


def quantize(x: torch.Tensor, kind: Format, rounding: str, global_scale: torch.Tensor | None) -> Quantized:
    values, result = x.detach().float(), Quantized._empty(kind, x.shape, x.device)
    if kind.has_global_scale and global_scale is None:
        finite = values.nan_to_num(0.0, 0.0, 0.0).abs()
        largest = finite.amax() if finite.numel() else finite.new_zeros(())
        global_scale = (largest / scaling.NVFP4_RANGE).clamp(min=scaling.LEAST_GLOBAL_SCALE)
    if kind.is_blockwise:
        values, result.scales = _blockwise(values, kind)
    elif kind.scale:
        shape = scale_shape(x.shape, kind)
        blocks = F.pad(values, (0, -x.shape[-1] % kind.block)).reshape(*shape, kind.block)
        amax = blocks.abs().amax(-1)
        if kind.element == "s4":
            codes, factor = _int4_scales(amax, kind)
        elif global_scale is not None:
            codes, factor = _ue4m3_scales(amax, global_scale)
        else:
            codes, factor = _ue8m0_scales(amax, kind, rounding)
        scaled = (blocks * factor.unsqueeze(-1)).masked_fill(amax.isnan().unsqueeze(-1), 0.0)
        values = scaled.flatten(-2)[..., : x.shape[-1]].reshape(x.shape)
        result.scales = layouts.arrange(codes, "128x4").view(STORAGE[kind.scale])
    result.data.view(torch.uint8).copy_(elements.pack(elements.encode(values, kind.element), kind.bits))
    result.global_scale = global_scale
    return result


def _blockwise(values: torch.Tensor, kind: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """The scaled values, and the scales."""
    matrix = torch.atleast_2d(values)
    *batch, rows, columns = matrix.shape
    *_, down, across = scale_shape(values.shape, kind)
    whole = F.pad(matrix, (0, -columns % kind.block, 0, -rows % kind.block_rows))
    blocks = whole.reshape(*batch, down, kind.block_rows, across, kind.block)
    amax = blocks.abs().amax((-3, -1), keepdim=True).clamp(max=scaling.LARGEST_F32)
    scales = (amax / amax.new_full((1,), LARGEST[kind.element])).clamp(min=scaling.LEAST_F32_SCALE)
    scaled = (blocks * scales.reciprocal()).masked_fill(amax.isnan(), 0.0).reshape(whole.shape)
    return scaled[..., :rows, :columns].reshape(values.shape), scales[..., 0, :, 0].contiguous()


def _int4_scales(amax: torch.Tensor, kind: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """As compressed-tensors has them: the 16 steps span from minus to plus the largest magnitude."""
    limits = torch.finfo(dtype := STORAGE[str(kind.scale)])
    scales = (amax / 7.5).clamp(max(limits.tiny * limits.eps, scaling.LEAST_F32_SCALE), limits.max).to(dtype)
    return scales.view(torch.uint8), scales.float().reciprocal()


def _ue4m3_scales(amax: torch.Tensor, global_scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's scale byte, and what its values are multiplied by."""
    global_scale = global_scale.clamp(min=scaling.LEAST_GLOBAL_SCALE).unsqueeze(-1)
    wanted = amax / LARGEST["e2m1"] / global_scale
    codes = elements.encode(wanted.clamp(min=scaling.LEAST_UE4M3_SCALE), "e4m3").masked_fill(
        amax.isnan(), 0x7F
    )
    return codes, 1.0 / global_scale / elements.decode(codes, "ue4m3")


def _ue8m0_scales(amax: torch.Tensor, kind: Format, rounding: str) -> tuple[torch.Tensor, torch.Tensor]:
    bits = amax.view(torch.int32).clamp(max=0x7F800000)
    exponent = (bits + scaling.carry(kind.element, rounding)) >> 23
    codes = (exponent - scaling.top_exponent(kind.element)).clamp(min=0)
    factor = ((254 - codes) << 23).view(torch.float32)
    return codes.masked_fill(amax.isnan(), 0xFF).to(torch.uint8), factor
