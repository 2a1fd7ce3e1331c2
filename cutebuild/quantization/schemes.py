"""How a producer quantised a weight, and the `Quantized` that holds exactly those values."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from cutebuild.quantization import elements
from cutebuild.quantization import scales as layouts
from cutebuild.quantization.elements import STORAGE
from cutebuild.quantization.names import NARROW
from cutebuild.quantization.quantized import Quantized
from cutebuild.spec.formats import ELEMENT_BITS, GROUP_SIZES, HALVED, WHOLE_ROW, Format, integers_in_groups
from cutebuild.spec.geometry import ceil_div

WHOLE = 0
WEIGHT_FORMATS = {
    name: format
    for name, format in NARROW.items()
    if name not in HALVED and (not format.is_blockwise or format.block == 128)
}
_SCALE_TYPES = {
    "float": (torch.float32, torch.bfloat16, torch.float16),
    "ue8m0": (torch.uint8, torch.float8_e8m0fnu),
    "ue4m3": (torch.float8_e4m3fn,),
}


class Misfit(ValueError):
    """A layer's tensors are not those of a scheme."""


@dataclass(frozen=True)
class Scheme:
    """One scale for each block of `rows` by `columns` elements. A block may span a `WHOLE` axis."""

    element: str
    rows: int = WHOLE
    columns: int = WHOLE
    scale: str = "float"  # of any width; or "ue8m0"; or "ue4m3", which has a global scale too
    zero_points: bool = False  # one with each scale
    packing: str = ""  # the producer's, if its elements are not in order along K

    def __post_init__(self) -> None:
        if any(type(size) is not int or size < 0 for size in (self.rows, self.columns)):
            raise ValueError(f"{self.rows!r} by {self.columns!r} is no size of a block")

    def __str__(self) -> str:
        spans = {(WHOLE, WHOLE): "the tensor", **dict.fromkeys(((1, WHOLE), (1, WHOLE_ROW)), "each row")}
        span = spans.get((self.rows, self.columns), f"each {self.rows}x{self.columns}")
        return f"{self.element} with a {self.scale} scale{' and a zero point' * self.zero_points} for {span}"

    @classmethod
    def of_format(cls, format: Format) -> list[Scheme]:
        if format.scale is None:
            return cls.plain(format.element)
        kinds = ("float", "ue8m0") if format.is_blockwise else (format.mma_scale or "float",)
        return [
            cls(format.element, format.block_rows, format.block, kind, format.zero_points) for kind in kinds
        ]

    @classmethod
    def plain(cls, element: str) -> list[Scheme]:
        return [cls(element), cls(element, 1)]

    def meaning(self, rows: int, depth: int) -> tuple[str, int, int]:
        """Two schemes that fit one matrix give it the same values if this is the same."""
        return self.element, min(self.rows or rows, rows), min(self.columns or depth, depth)

    def formats(self) -> list[Format]:
        """Those whose blocks tile this scheme's, and whose scales hold its own. The largest come first."""
        if self.element in ("s4", "s8") and (self.columns != WHOLE or self.zero_points):
            size = self.columns or WHOLE_ROW
            if self.scale != "float" or (size not in GROUP_SIZES and size != WHOLE_ROW):
                return []
            return [integers_in_groups(self.element, x, size, self.zero_points) for x in ("bf16", "f16")]
        if self.columns == WHOLE and self.rows in (WHOLE, 1):
            return [x for x in WEIGHT_FORMATS.values() if x.name == self.element and self.scale != "ue4m3"]
        kinds = {"float": ("f32",), "ue8m0": ("ue8m0", "f32"), "ue4m3": ("ue4m3",)}[self.scale]
        found = [
            x
            for x in WEIGHT_FORMATS.values()
            if x.element == self.element
            and x.scale in kinds
            and (self.rows % x.block_rows, self.columns % x.block) == (0, 0)
        ]
        return sorted(found, key=lambda x: (-x.block_rows, x.is_blockwise, -x.block))

    def wrap(
        self,
        data: torch.Tensor,
        scales: torch.Tensor,
        layout: str,
        overall: torch.Tensor | None,
        points: torch.Tensor | None,
    ) -> Quantized:
        """`data` is packed as a `Quantized`'s is. The zero points are signed integers."""
        *batch, rows, length = data.shape
        depth = length * 8 // ELEMENT_BITS[self.element]
        scales = self._grid(scales, (*batch, rows, depth), layout)
        formats = [x for x in self.formats() if not x.in_groups or STORAGE[str(x.scale)] == scales.dtype]
        if not formats:
            raise Misfit(f"no format here has such elements with {scales.dtype} scales")
        format = formats[0]
        values = scales.float() if self.scale == "float" else elements.decode(scales, self.scale)
        if not values.isfinite().all() or (self.scale == "ue4m3" and (values < 0).any()):
            raise Misfit(
                "some of its scales are not finite" + (", or are negative" if self.scale == "ue4m3" else "")
            )
        if format.scale is None:
            return Quantized(data, None, format.name, global_scale=values[..., 0])
        if format.is_blockwise:
            scales = values
        if points is not None:
            if points.numel() != scales.numel() or points.squeeze().shape != scales.squeeze().shape:
                raise Misfit(
                    f"its zero points have shape {tuple(points.shape)}, and its scales {tuple(scales.shape)}"
                )
            points = points.reshape(scales.shape)
        for axis, theirs, ours, size in (
            (-2, self.rows, format.block_rows, rows),
            (-1, self.columns, format.block, depth),
        ):
            if theirs != ours:
                places = torch.arange(ceil_div(size, ours), device=scales.device) * ours // (theirs or size)
                scales = scales.index_select(axis, places)
                points = None if points is None else points.index_select(axis, places)
        if points is not None:  # one scale for the tensor is that of every matrix
            scales, points = (x.expand(*batch, -1, -1) for x in (scales, points))
        if overall is not None and batch and overall.shape == tuple(batch):
            overall = overall[..., None]  # one for each expert
        return Quantized(
            data, scales, format.name, scale_layout="linear", global_scale=overall, zero_points=points
        )

    def _grid(self, scales: torch.Tensor, shape: tuple[int, ...], layout: str) -> torch.Tensor:
        """[..., blocks down, blocks across], with one-byte scales as bytes."""
        if scales.dtype not in _SCALE_TYPES[self.scale]:
            raise Misfit(f"its scales are {scales.dtype}")
        *batch, rows, depth = shape
        down, across = (ceil_div(n, x) if x else 1 for n, x in ((rows, self.rows), (depth, self.columns)))
        grid = (*batch, down, across)
        if scales.itemsize == 1:
            scales = scales.view(torch.uint8)
        if layout != "linear" and self.columns != WHOLE:
            if scales.itemsize > 1:
                raise Misfit(f"its scales are {scales.dtype}, and only bytes are stored in {layout}")
            stored = torch.Size(layouts.stored_shape(grid, layout))
            if scales.numel() != stored.numel():
                raise Misfit(f"its scales have shape {tuple(scales.shape)}, not {layout}'s {tuple(stored)}")
            return layouts.to_linear(scales, grid, layout)
        if (self.rows, self.columns, scales.numel()) == (WHOLE, WHOLE, 1):
            return scales.reshape(1, 1)
        forms = [grid, (*batch, down, 1, across, 1)]  # the second is ModelOpt's
        if self.columns == WHOLE:
            forms += [grid[:-1], grid[:-2]] if self.rows == WHOLE else [grid[:-1]]
        if scales.shape not in forms:
            raise Misfit(f"its scales have shape {tuple(scales.shape)}, and {shape} elements have {grid}")
        return scales.reshape(grid)


NVFP4 = Scheme("e2m1", 1, 16, "ue4m3")
MXFP4 = Scheme("e2m1", 1, 32, "ue8m0")
