"""Where a tensor is quantised: by our kernels on a GPU, and in torch anywhere else."""

from __future__ import annotations

import torch

from cutebuild.quantization import reference
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.recipe import Recipe
from cutebuild.runtime import machine, quantizer


def run(x: torch.Tensor, recipe: Recipe) -> Quantized:
    kind, building_ahead = recipe.kind, isinstance(machine.current(), machine.Absent)
    if (
        (x.is_cuda or building_ahead)
        and x.numel()
        and kind.block_rows == 1
        and kind.element != "s4"  # these two are for weights, which are quantised once
        and (gpu := machine.current().gpu_of(x))
    ):
        result = quantizer.quantize(x, recipe, gpu)
        if not building_ahead:
            return result
    if building_ahead:  # x or its scale may be the result of a launch that did nothing
        x, given = x.nan_to_num(0.0, 0.0, 0.0), recipe.global_scale
        if isinstance(given, torch.Tensor):
            recipe = recipe._replace(global_scale=given.where(given.isfinite() & (given > 1e-30), 1.0))
    return reference.quantize(x, recipe)
