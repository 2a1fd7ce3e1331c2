"""Random operands in any format, and matrices in buffers with poisoned margins."""

from __future__ import annotations

import random
from collections.abc import Sequence
from typing import Any

import torch

from cutebuild.quantization import elements
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.recipe import Recipe
from cutebuild.quantization.reference import quantize
from cutebuild.spec.formats import DYNAMIC_ELEMENTS, FORMATS, PREPARED
from cutebuild.spec.geometry import round_up

Shape = Sequence[int]

DTYPES = {name: dtype for name, dtype in STORAGE.items() if name in FORMATS and FORMATS[name].bits >= 8}
POISON = 0x7F  # as bytes: NaN in e4m3 and f16, and far out of any answer's range in the others
_GRID = (0, 0.5, 1, 1.5, 2)
# Between them these set every bit of the narrow elements.
_RICH = {"e2m1": (*_GRID, 3, 4, 6), "e2m3": (*_GRID, 0.125, 1.25, 5.5), "e3m2": (*_GRID, 0.25, 0.75, 3.5)}


class Operands:
    """Their values lie on a coarse grid, so that every sum is exact in any order.

    Operands `for_timing` are normal and have no margins, as a chip's clock depends on the bits that it
    multiplies. With no seed, the draws come from the global generators.
    """

    def __init__(self, device: str, seed: int | None = None, for_timing: bool = False) -> None:
        self.device, self.for_timing = device, for_timing
        self.random: Any = random if seed is None else random.Random(seed)
        self.generator = None if seed is None else torch.Generator(device).manual_seed(seed)

    def among(self, choices: Sequence[float], shape: Shape) -> torch.Tensor:
        index = torch.randint(len(choices), tuple(shape), device=self.device, generator=self.generator)
        return torch.tensor(choices, dtype=torch.float32, device=self.device)[index]

    def values(self, element: str, shape: Shape, rich: bool = True) -> torch.Tensor:
        """In f32. Those that are not `rich` have sums that are exact in f16 too."""
        if element == "s4":
            return self.among(range(-8, 8), shape)
        if element in ("s8", "u8", "s32"):
            small, large = ((0, 1, 3), (130, 255)) if element == "u8" else ((-3, -1, 0, 1, 2), (-128, 127))
            return self.among(small if self.for_timing else small + large, shape)
        if self.for_timing:
            return torch.randn(tuple(shape), device=self.device, generator=self.generator)
        grid = _RICH.get(element, _GRID) if rich else _GRID
        return self.among([*grid, *(-x for x in grid)], shape)

    def framed(
        self, shape: Shape, element: str, layout: str, alignment: int = 16
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """A poisoned matrix, and the bytes of its buffer, which has a margin beside and below it."""
        *batch, lines, places = shape if layout == "row" else (*shape[:-2], shape[-1], shape[-2])
        dtype, margin = DTYPES[element], 0 if self.for_timing else 1
        size = (*batch, lines + margin, round_up(places + margin, alignment) * dtype.itemsize)
        buffer = torch.full(size, POISON, dtype=torch.uint8, device=self.device)
        view = buffer.view(dtype)[..., :lines, :places]
        return (view if layout == "row" else view.mT), buffer

    def matrix(self, values: torch.Tensor, element: str, layout: str, alignment: int = 16) -> torch.Tensor:
        return self.framed(values.shape, element, layout, alignment)[0].copy_(values)

    def operand(self, name: str, shape: Shape, k_major: bool = True, rich: bool = True) -> Any:
        """A tensor or a `Quantized` of that format, as [..., rows, K]."""
        if (format := FORMATS[name]).is_prepared:
            return self.operand(name.removesuffix(PREPARED), shape, k_major, rich).prepared("sm90")
        element = self.random.choice(DYNAMIC_ELEMENTS.get(format.element, (format.element,)))
        values = self.values(element, shape, rich)
        if element in DTYPES and not format.scale:
            return self.matrix(values, element, "row" if k_major else "col")
        blocks = (*shape[:-2], -(-shape[-2] // format.block_rows), -(-shape[-1] // format.block))
        if not format.scale:
            result = quantize(values, Recipe(FORMATS[element]))
        elif format.is_blockwise:
            scales = self.among((0.375, 0.5, 1, 1.5), blocks)
            scales = self.random.choice((scales, scales.mT.contiguous().mT))
            result = Quantized(values.to(STORAGE[element]), scales, name, scale_layout="linear")
        else:
            concrete = next(
                each.name
                for each in (format, *FORMATS.values())
                if (each.element, each.scale, each.block) == (element, format.scale, format.block)
            )
            in_powers = format.scale == "ue8m0" or element == "s8"  # whose products then fit in bf16
            scales = self.among((0.5, 1, 2) if in_powers else (0.5, 0.75, 1, 1.5, 2), blocks)
            result = Quantized(
                elements.encode(values, element),
                scales.to(STORAGE[format.scale]),
                concrete,
                scale_layout="linear",
                global_scale=self.among((0.5, 1, 2), shape[:-1]) if format.has_global_scale else None,
                packed=False,
                zero_points=self.values(element, blocks).int() if format.zero_points else None,
            )
        return result.contiguous() if k_major else result.T.contiguous().T
