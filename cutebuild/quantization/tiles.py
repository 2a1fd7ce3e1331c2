"""A large tensor a tile at a time, so that the temporaries of work in plain torch stay small."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import torch

from cutebuild.derivatives.operators import is_traced

Tile = tuple[slice, ...]  # one for each axis; the last along an axis has no stop

# A tile starts at multiples of these, which every packed word, line of metadata and MMA's block divides.
_ROWS, _COLUMNS = 128, 256
_ON_CPU, _ON_GPU = 1 << 18, 1 << 24  # elements


def tiles(shape: Sequence[int], device: torch.device, block: int = 1) -> list[Tile]:
    """A shape's tiles, in the order of their first elements. There is always one, and in a trace no more.

    None ends within a `block` of the last axis.
    """
    room = _ON_CPU if device.type == "cpu" else _ON_GPU
    if is_traced() or device.type == "meta" or math.prod(shape) <= room:
        return [(slice(0, None),) * len(shape)]
    *outer, columns = shape
    least_rows = min(outer[-1], _ROWS) if outer else 1
    unit = math.lcm(_COLUMNS, block)
    steps = [min(columns, max(room // least_rows // unit, 1) * unit)]
    for axis, size in enumerate(reversed(outer)):
        unit = 1 if axis else _ROWS
        steps.insert(0, min(size, max(room // math.prod(steps) // unit, 1) * unit))
    return list(itertools.product(*map(_cuts, shape, steps)))


def _cuts(size: int, step: int) -> list[slice]:
    return [slice(at, at + step if at + step < size else None) for at in range(0, size, step)]


def shape_of(tile: Tile, shape: Sequence[int]) -> torch.Size:
    return torch.Size([(cut.stop or size) - cut.start for cut, size in zip(tile, shape, strict=True)])


def scaled(tile: Tile, numerator: int, denominator: int, axis: int = -1) -> Tile:
    """The same tile of a tensor that has `numerator` places along `axis` for every `denominator` of these."""
    cuts, start, stop = list(tile), tile[axis].start, tile[axis].stop
    cuts[axis] = slice(start * numerator // denominator, stop and stop * numerator // denominator)
    return tuple(cuts)
