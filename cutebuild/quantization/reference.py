"""Quantising in plain torch, for tensors that are not on a GPU. The GPU's kernel gives the same bytes."""

from __future__ import annotations

import torch
import torch.nn.functional as F

from cutebuild.quantization import elements, tiles, zero_points
from cutebuild.quantization import scales as layouts
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.parts import as_global_scale, scale_shape, scale_storage
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.recipe import Recipe
from cutebuild.spec import scaling
from cutebuild.spec.formats import LARGEST, Format


def quantize(x: torch.Tensor, recipe: Recipe) -> Quantized:
    """What a kernel would report to the next call, this raises at once."""
    kind, result = recipe.kind, Quantized._empty(recipe.kind, x.shape, x.device)
    matrices, data = torch.atleast_2d(x.detach(), result.data.view(torch.uint8))
    overall = as_global_scale(recipe.global_scale, x.shape, x.device)
    if recipe.per:
        result.global_scale = _found_scale(matrices, kind, recipe.per).view(
            x.shape[:-1] if recipe.per == "row" else ()
        )
    elif overall is not None:
        result.global_scale = overall.clone()
    linear = result.scales
    if kind.scale and not kind.is_blockwise:
        linear = x.new_empty(scale_shape(x.shape, kind), dtype=scale_storage(kind))
    for tile in tiles.tiles(matrices.shape, x.device, kind.block):
        values, by_row = matrices[tile].float(), result.global_scale
        if by_row is not None:
            by_row = by_row.expand(matrices.shape[:-1])[tile[:-1]].unsqueeze(-1)
        if not recipe.per:
            _check(values, kind, by_row)
        by_row = None if by_row is None else by_row.clamp(min=scaling.LEAST_GLOBAL_SCALE)
        values = _nan_if_infinite(values)
        if linear is not None:
            values, scales = (
                _blockwise(values, kind) if kind.is_blockwise else _in_blocks(values, recipe, by_row)
            )
            blocks = tiles.scaled(tiles.scaled(tile, 1, kind.block), 1, kind.block_rows, -2)
            linear[blocks] = scales.view(linear.dtype)
        elif by_row is not None:
            values = values * by_row.reciprocal()
        data[tiles.scaled(tile, kind.bits, 8)] = elements.pack(
            elements.encode(values, kind.element), kind.bits
        )
    if linear is not None and not kind.is_blockwise:
        result.scales = layouts.viewed(layouts.arrange(linear.view(torch.uint8), "128x4"), linear.dtype)
    return result


def _nan_if_infinite(values: torch.Tensor) -> torch.Tensor:
    return values.masked_fill(values.isinf(), torch.nan)


def _found_scale(matrices: torch.Tensor, kind: Format, per: str) -> torch.Tensor:
    """That of the finite values, if the format can show the others. If not, they make it NaN."""
    largest = matrices.new_zeros(matrices.shape[:-1] if per == "row" else (), dtype=torch.float32)
    for tile in tiles.tiles(matrices.shape, matrices.device) if matrices.numel() else ():
        sizes = _nan_if_infinite(matrices[tile].float().abs())
        sizes = sizes.nan_to_num_(0.0) if kind.has_nan else sizes
        own = largest[tile[:-1]] if per == "row" else largest
        torch.maximum(own, sizes.amax(-1) if per == "row" else sizes.amax(), out=own)
    return (largest / largest.new_full((), scaling.full_range(kind))).clamp(min=scaling.LEAST_GLOBAL_SCALE)


def _check(values: torch.Tensor, kind: Format, scale: torch.Tensor | None) -> None:
    if scale is not None:
        usable = (scale >= scaling.LEAST_GLOBAL_SCALE) & scale.isfinite()
        bad = ~(usable | ((scale >= 0) & (scale <= 1) & (values == 0).all(-1, keepdim=True)))
        if bad.any():
            raise ValueError(f"global_scale holds {scale[bad][0]:g}: it must be finite and at least 2**-120")
    if not kind.has_nan and not values.isfinite().all():
        raise ValueError(
            f"x holds {values[~values.isfinite()][0]:g}, which {kind.name} cannot: with no global_scale "
            "given, such an x gets a scale of NaN"
        )


def _in_blocks(
    values: torch.Tensor, recipe: Recipe, overall: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The scaled values, and the scales or their bytes."""
    kind, length = recipe.kind, values.shape[-1]
    size = max(min(kind.block, length), 1)
    blocks = F.pad(values, (0, -length % size)).reshape(*scale_shape(values.shape, kind), size)
    if kind.zero_points:
        scaled, codes = _with_zero_points(blocks, kind)
        return scaled.flatten(-2)[..., :length], codes
    amax = blocks.abs().amax(-1)
    if kind.in_groups:
        codes, factor = _group_scales(amax / ((2**kind.bits - 1) / 2), kind)
    elif overall is not None:
        codes, factor = _ue4m3_scales(amax, overall)
    else:
        codes, factor = _ue8m0_scales(amax, kind, recipe.rounding)
    scaled = (blocks * factor.unsqueeze(-1)).masked_fill(amax.isnan().unsqueeze(-1), 0.0)
    return scaled.flatten(-2)[..., :length], codes


def _blockwise(values: torch.Tensor, kind: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """The scaled values, and the scales."""
    *batch, rows, columns = values.shape
    *_, down, across = scale_shape(values.shape, kind)
    whole = F.pad(values, (0, -columns % kind.block, 0, -rows % kind.block_rows))
    blocks = whole.reshape(*batch, down, kind.block_rows, across, kind.block)
    amax = blocks.abs().amax((-3, -1), keepdim=True)
    scales = (amax / amax.new_full((1,), LARGEST[kind.element])).clamp(min=scaling.LEAST_F32_SCALE)
    scaled = (blocks * scales.reciprocal()).masked_fill(amax.isnan(), 0.0).reshape(whole.shape)
    return scaled[..., :rows, :columns], scales[..., 0, :, 0].contiguous()


def _group_scales(steps: torch.Tensor, kind: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """As compressed-tensors has them: the integers span from minus to plus the largest magnitude."""
    limits = torch.finfo(dtype := STORAGE[str(kind.scale)])
    scales = steps.clamp(max(limits.tiny * limits.eps, scaling.LEAST_F32_SCALE), limits.max).to(dtype)
    return scales, scales.float().reciprocal()


def _with_zero_points(blocks: torch.Tensor, kind: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """The shifted values, and the words. The integers span a group's values and zero."""
    low, high, steps = blocks.amin(-1).clamp(max=0), blocks.amax(-1).clamp(min=0), 2**kind.bits - 1
    scales, factor = _group_scales(high / steps - low / steps, kind)
    points = (-low * factor).nan_to_num(0.0).round().clamp(0, steps) - (steps + 1) // 2
    scaled = (blocks * factor.unsqueeze(-1)).nan_to_num(0.0) + points.unsqueeze(-1)
    return scaled, zero_points.join(scales, points, kind)


def _ue4m3_scales(amax: torch.Tensor, global_scale: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Each block's scale byte, and what its values are multiplied by."""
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
