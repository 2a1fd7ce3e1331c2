"""Comparisons of a stored result with a float64 answer."""

import torch
import torch.nn.functional as F
from operands import DTYPES

import cutebuild as cb
from cutebuild.spec.formats import FORMATS, LARGEST


def rounded(values, element):
    if element in ("s8", "u8", "s32"):
        limits = torch.iinfo(DTYPES[element])
        return values.round().clamp(limits.min, limits.max)
    if element in LARGEST:
        values = values.clamp(-LARGEST[element], LARGEST[element])
    if element in DTYPES:
        return values.to(DTYPES[element]).double()
    return (
        cb.quantize(F.pad(values.float().cpu(), (0, -values.shape[-1] % 4)), element, global_scale=1)
        .dequantize(torch.float64)[..., : values.shape[-1]]
        .to(values.device)
    )


def assert_rounds_to(got, want, element, slack=0.0):
    """`got` is `want`, give or take `slack`, rounded to the element."""
    got = got.double()
    nearest = got.nan_to_num(0.0, torch.inf, -torch.inf).clamp(
        rounded(want - slack, element), rounded(want + slack, element)
    )
    torch.testing.assert_close(got, nearest, rtol=0, atol=0)


def assert_quantises_to(got, want, name, overall, written=None):
    """As near as `quantize` gets, but for the rare block whose scale lies on a rounding boundary."""
    values = got.dequantize(torch.float64)
    if written is not None:
        values, want = values.where(written, 0), want.where(written, 0)
    if got.block_axis == -2:
        values, want = values.mT, want.mT
    want, block = want.cpu(), FORMATS[name].block
    ideal = cb.quantize(want.float(), name, **({"global_scale": overall} if overall else {})).dequantize(
        torch.float64
    )
    largest = F.max_pool1d(want.abs().flatten(0, -2), block, ceil_mode=True).repeat_interleave(block, -1)
    largest = largest[:, : want.shape[-1]].view_as(want)
    excess = ((values.cpu() - want).abs() - (ideal - want).abs()).clamp(min=0) - 1e-5
    assert torch.allclose((excess > 1e-3 * largest).double().mean(), torch.zeros(()).double(), atol=2e-3)
    assert torch.equal(excess <= 0.3 * largest, torch.ones_like(want, dtype=torch.bool))
