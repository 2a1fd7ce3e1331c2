"""Operands on a coarse grid, so that every sum is exact in any order, in buffers with poisoned margins."""

import random

import torch

import cutebuild as cb
from cutebuild.quantization.elements import STORAGE
from cutebuild.spec.formats import DYNAMIC_ELEMENTS, FORMATS
from cutebuild.spec.geometry import round_up

DTYPES = {name: dtype for name, dtype in STORAGE.items() if name in FORMATS and FORMATS[name].bits >= 8}
GRID = (0, 0.5, 1, 1.5, 2)
# Between them these set every bit of the narrow elements.
RICH_GRIDS = {"e2m1": (*GRID, 3, 4, 6), "e2m3": (*GRID, 0.125, 1.25, 5.5), "e3m2": (*GRID, 0.25, 0.75, 3.5)}
POISON = 0x7F  # as bytes: NaN in e4m3 and f16, and far out of any answer's range in the others


def draw(values, shape, device):
    values = torch.tensor(values, dtype=torch.float64, device=device)
    return values[torch.randint(len(values), shape, device=device)]


def grid_values(element, shape, device, rich=True):
    if element in ("s8", "u8", "s32"):
        return draw((0, 1, 3, 130, 255) if element == "u8" else (-128, -3, -1, 0, 1, 2, 127), shape, device)
    if element == "s4":
        return draw(range(-8, 8), shape, device)
    grid = RICH_GRIDS.get(element, GRID) if rich else GRID
    return draw([*grid, *(-x for x in grid)], shape, device)


def framed(shape, dtype, layout, device, alignment=16):
    """(view, buffer): a matrix in a poisoned buffer that has a margin beside and below it."""
    *batch, lines, places = shape if layout == "row" else (*shape[:-2], shape[-1], shape[-2])
    pitch = round_up(places + 1, alignment)
    buffer = torch.full((*batch, lines + 1, pitch * dtype.itemsize), POISON, dtype=torch.uint8, device=device)
    view = buffer.view(dtype)[..., :lines, :places]
    return (view if layout == "row" else view.mT), buffer


def matrix(values, element, layout, alignment=16):
    return framed(values.shape, DTYPES[element], layout, values.device, alignment)[0].copy_(values)


def operand(name, shape, k_major, device, rich=True, pattern=None):
    """(what the kernel takes, its float64 values), as [..., rows, K]. With a pattern, it is compressed."""
    if pattern:
        dense = cb.prune(operand(name, shape, k_major, "cpu", rich)[0], pattern)
        values = dense.dequantize(torch.float64) if isinstance(dense, cb.Quantized) else dense.double()
        return cb.compress(dense, pattern=pattern).to(device), values.to(device)
    format = FORMATS[name]
    element = random.choice(DYNAMIC_ELEMENTS.get(format.element, (format.element,)))
    values = grid_values(element, shape, device, rich)
    if element in DTYPES and not format.scale:
        return matrix(values, element, "row" if k_major else "col"), values
    result = cb.quantize(values.float().cpu(), element, global_scale=1)
    if format.is_blockwise:
        blocks = -(-shape[-2] // format.block_rows), -(-shape[-1] // format.block)
        scales = draw((0.375, 0.5, 1, 1.5), (*shape[:-2], *blocks), "cpu").float()
        scales = random.choice((scales, scales.mT.contiguous().mT))
        result = cb.Quantized(result.data, scales, name, scale_layout="linear")
        factors = scales.repeat_interleave(format.block_rows, -2).repeat_interleave(format.block, -1)
        values = values * factors[..., : shape[-2], : shape[-1]].to(device)
    elif format.scale:
        concrete = next(
            f
            for f in (format, *FORMATS.values())
            if (f.element, f.scale, f.block) == (element, format.scale, format.block)
        )
        choices = (0.5, 1, 2) if format.scale == "ue8m0" else (0.5, 0.75, 1, 1.5, 2)
        scales = draw(choices, (*shape[:-1], -(-shape[-1] // format.block)), "cpu")
        stored = scales.to(STORAGE[format.scale])
        overall = draw((0.5, 1, 2), shape[:-1], "cpu") if format.has_global_scale else None
        result = cb.Quantized(
            result._codes(), stored, concrete.name, scale_layout="linear", global_scale=overall, packed=False
        )
        factors = scales.repeat_interleave(format.block, -1)[..., : shape[-1]]
        values = values * (factors if overall is None else factors * overall[..., None]).to(device)
    return (result.contiguous() if k_major else result.T.contiguous().T).to(device), values
