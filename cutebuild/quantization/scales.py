"""The orders in which a matrix of block scales, [..., rows, columns], is stored."""

import math

import torch
import torch.nn.functional as F

from cutebuild.spec.formats import Format
from cutebuild.spec.geometry import round_up
from cutebuild.spec.spelling import UnknownName

TILE_ROWS = {"128x4": 128, "8x4": 8}  # both have tiles of 4 columns, a row of tiles after another
LAYOUTS = ("linear", *TILE_ROWS)
GROUP_PADDINGS = ("torchao", "flashinfer", "quack")


def native(kind: Format) -> str:
    """The layout in which the kernels read a format's scales."""
    return "linear" if kind.is_blockwise else "128x4"


def check_layout(layout: str) -> None:
    if layout not in LAYOUTS:
        raise ValueError(
            f"scale_layout is {layout!r}: say which of {', '.join(map(repr, LAYOUTS))} the scales are in. It "
            "cannot be told from their size. Checkpoints store 'linear'; swizzled or blocked means '128x4'"
        )


def stored_shape(shape: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """Each matrix of a batch is padded on its own."""
    *batch, rows, columns = shape
    if layout == "linear":
        return shape
    return (*batch, round_up(rows, TILE_ROWS[layout]), round_up(columns, 4))


def viewed(data: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Rows of bytes as rows of scales. torch cannot view empty rows as a wider type."""
    return data.view(dtype) if data.shape[-1] else torch.empty_like(data, dtype=dtype)


def arrange(linear: torch.Tensor, layout: str) -> torch.Tensor:
    """Bytes in rows and columns -> bytes in the layout's order, padded with zeros, in `stored_shape`."""
    if layout == "linear":
        return linear.contiguous()
    shape = stored_shape(tuple(linear.shape), layout)
    padded = F.pad(linear, (0, shape[-1] - linear.shape[-1], 0, shape[-2] - linear.shape[-2]))
    tall, groups, rows, wide = _tiling(shape, layout)
    return padded.reshape(tall, groups, rows, wide, 4).transpose(1, 3).contiguous().view(shape)


def to_linear(stored: torch.Tensor, shape: tuple[int, ...], layout: str) -> torch.Tensor:
    """The inverse of `arrange`, for stored bytes of any shape."""
    if layout == "linear":
        return stored.reshape(shape)
    padded = stored_shape(shape, layout)
    tall, groups, rows, wide = _tiling(padded, layout)
    linear = stored.reshape(tall, wide, rows, groups, 4).transpose(1, 3).reshape(padded)
    return linear[..., : shape[-2], : shape[-1]]


def ungrouped(stored: torch.Tensor, shape: tuple[int, ...], offs: torch.Tensor, padding: str) -> torch.Tensor:
    """128x4 bytes in which each group of rows starts a tile -> [rows, columns], with no host sync."""
    if padding not in GROUP_PADDINGS:
        raise UnknownName("a padding of groups", padding, GROUP_PADDINGS)
    (rows, columns), ends = shape, offs.long()
    tiles, spare = divmod(stored.numel(), 128 * round_up(max(columns, 1), 4))
    if spare or tiles * 128 < rows:
        raise ValueError(
            f"{stored.numel()} scales are not whole 128x4 tiles for {rows} rows of {columns} blocks"
        )
    starts, group = F.pad(ends[:-1], (1, 0)), torch.arange(len(ends), device=ends.device)
    own_tiles = (ends - starts + 127) // 128
    first_tile = {
        "torchao": own_tiles.cumsum(0) - own_tiles,
        "flashinfer": (starts + 127 * group) // 128,
        "quack": starts // 128 + group,
    }[padding]
    row = torch.arange(rows, device=ends.device)
    home = torch.searchsorted(ends, row, right=True).clamp(max=len(ends) - 1)
    place = (row + (128 * first_tile - starts)[home]).clamp(0, max(128 * tiles - 1, 0))
    return to_linear(stored, (128 * tiles, columns), "128x4")[place]


def _tiling(padded: tuple[int, ...], layout: str) -> tuple[int, int, int, int]:
    """Tiles down all matrices; the groups of rows that a tile interleaves; a group's rows; tiles across."""
    rows = min(TILE_ROWS[layout], 32)
    return math.prod(padded[:-1]) // TILE_ROWS[layout], TILE_ROWS[layout] // rows, rows, padded[-1] // 4
