"""Comparisons of a stored result with a float64 answer, and the words for one that fails."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn import functional

from cutebuild.epilogue.reference import rounded
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.recipe import Recipe
from cutebuild.quantization.reference import quantize
from cutebuild.spec.formats import FORMATS
from cutebuild.testing.operands import DTYPES, POISON
from cutebuild.testing.reference import double


def assert_rounds_to(
    got: torch.Tensor, want: torch.Tensor, element: str, error: Any = 0.0, name: str = "the result"
) -> None:
    """`got` is `want`, give or take `error`, rounded to the element."""
    got = got.double()
    right = (rounded(want - error, element) <= got) & (got <= rounded(want + error, element))
    assert_none(~right & ~(got.isnan() & want.isnan()), got, rounded(want, element), element, name)


def assert_quantises_to(
    got: Quantized, want: torch.Tensor, format: str, overall: Any, written: torch.Tensor | None = None
) -> None:
    """As near as `quantize` gets, but for the rare block whose scale lies on a rounding boundary."""
    values, kind = double(got), FORMATS[format]
    if written is not None:
        values, want = values.where(written, 0), want.where(written, 0)
    lines = want.transpose(got.block_axis, -1)
    ideal = double(quantize(lines.float(), Recipe.of(lines, format, None, overall, "tensor")))
    blocks = functional.pad(lines.abs(), (0, -lines.shape[-1] % kind.block)).unflatten(-1, (-1, kind.block))
    largest = blocks.amax(-1).repeat_interleave(kind.block, -1)[..., : lines.shape[-1]]
    ideal, largest = (x.transpose(got.block_axis, -1) for x in (ideal, largest))
    excess = (values - want).abs() - (ideal - want).abs() - 1e-5
    off = ~(excess <= 1e-3 * largest)
    wrong = off if off.double().mean() > 2e-3 else ~(excess <= 0.3 * largest)
    assert_none(wrong, values, ideal, format, "the result")


def assert_none(wrong: torch.Tensor, got: torch.Tensor, want: torch.Tensor, format: str, name: str) -> None:
    """Says where the wrong elements lie, which tends to point at a tile, an edge or a batch."""
    if torch.equal(wrong, torch.zeros_like(wrong)):
        return
    wrong, got, want = map(torch.atleast_1d, torch.broadcast_tensors(wrong, got, want))
    places, values = wrong.nonzero(), got[wrong]
    box = ", ".join(f"{int(axis.min())}:{int(axis.max()) + 1}" for axis in places.T)
    lines = [
        f"{len(places):,} of {wrong.numel():,} elements of {name} differ from float64, all within [{box}]"
    ]
    for place in map(tuple, places[:3].tolist()):
        lines.append(f"  {list(place)} is {got[place].item():.9g}, and should be {want[place].item():.9g}")
    if format in DTYPES:
        poison = torch.full((4,), POISON, dtype=torch.uint8).view(DTYPES[format]).double()[0].item()
        if count := int(((values == poison) if poison == poison else values.isnan()).sum()):
            lines.append(f"  {count:,} are {poison:.9g}, as the poison is: they may never have been written")
    raise AssertionError("\n".join(lines))
