"""The GPU's quantiser writes the very bytes that the CPU's does."""

from unittest import mock

import pytest
import torch

import cutebuild as cb
from cutebuild.quantization import reference
from cutebuild.quantization.recipe import Recipe
from cutebuild.runtime import machine, quantizer
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.scaling import ROUNDINGS

BF16, F16, F32 = torch.bfloat16, torch.float16, torch.float32


def troublesome(shape, dtype):
    """Rows of very different sizes; ties, and their neighbours; zeros, denormals, NaN and infinities."""
    torch.manual_seed(0)
    x = torch.randn(shape) * torch.exp2(torch.randint(-12, 10, (*shape[:-1], 1)))
    lines = x.view(-1, shape[-1])
    ties = torch.randint(-96, 97, lines[::3].shape) / 16
    lines[::3] = ties.nextafter(ties * torch.randint(3, ties.shape))
    special = [0.0, -0.0, 1e-39, torch.nan, -torch.nan, torch.inf, -torch.inf]
    for line, value in zip(lines[1::3], special, strict=False):
        line[: 40 if abs(value) < 1 else 1] = value
    return x.to(dtype)


def poisoned_like(sample, device):
    return lambda: (
        torch.full((sample.untyped_storage().nbytes(),), 0x7F, dtype=torch.uint8, device=device)
        .view(sample.dtype)
        .as_strided(sample.shape, sample.stride())
    )


def compare(x, format, rounding=None, global_scale=None, per="tensor"):
    with mock.patch.multiple(quantizer, like=poisoned_like, _form=quantizer._form.__wrapped__):
        ours = quantizer.quantize(
            x, Recipe.of(x, format, rounding, global_scale, per), machine.current().gpu_of(x)
        )
    expected = reference.quantize(x.cpu(), Recipe.of(x.cpu(), format, rounding, global_scale, per))
    assert (ours.global_scale is None) == (expected.global_scale is None)
    assert (ours.shape, ours.format, ours.data.dtype) == (expected.shape, format, expected.data.dtype)
    for part in ("global_scale", "scales", "data"):
        if (wanted := getattr(expected, part)) is not None:
            got = getattr(ours, part).cpu()
            torch.testing.assert_close(
                *(y.view(torch.uint8) if y.itemsize == 1 else y for y in (got, wanted)),
                rtol=0,
                atol=0,
                equal_nan=True,
            )


@pytest.mark.parametrize(
    ("arch", "format", "dtype", "columns"),
    [
        ("sm90", "nvfp4", BF16, 272),
        ("sm90", "nvfp4", F32, 45),
        ("sm90", "mxfp4", F16, 304),
        ("sm90", "mxfp4_16", F32, 48),
        ("sm90", "mxfp6_e2m3", F32, 80),
        ("sm90", "mxfp6_e3m2", BF16, 21),
        ("sm90", "mxfp8", BF16, 288),
        ("sm90", "mxfp8_e5m2", F16, 33),
        ("sm90", "nvfp4_32", BF16, 176),
        ("sm90", "mxfp8_64", BF16, 336),
        ("sm90", "fp8_1x128", BF16, 400),
        ("sm90", "e4m3", F32, 64),
        ("sm90", "e2m1", F32, 64),
        ("sm90", "e3m2", F32, 64),
        ("sm90", "s8", BF16, 64),
        ("sm100", "nvfp4", BF16, 80),
        ("sm120", "mxfp6_e2m3", BF16, 96),
    ],
    ids=str,
)
def test_the_bytes_of_the_cpu(chip, arch, format, dtype, columns):
    with chip(arch) as device:
        shape = (3, 1000, columns + 1024) if device == "cuda" else (131, columns)
        x = troublesome(shape, dtype).to(device)
        compare(x, format)
        if not FORMATS[format].has_nan:  # all of that had a scale of NaN
            compare(x.nan_to_num(0.0, 0.0, 0.0), format)


@pytest.mark.parametrize(
    ("format", "dtype", "shape"),
    [
        ("e4m3", BF16, (23, 272)),
        ("e4m3", BF16, (3, 8192 + 48)),
        ("s8", F32, (2, 11, 45)),
        ("e2m1", F16, (22, 2064)),
        ("nvfp4", BF16, (2, 11, 80)),
    ],
    ids=str,
)
def test_a_scale_for_each_row(chip, format, dtype, shape):
    with chip("sm90") as device:
        x = troublesome((70, *shape) if device == "cuda" else shape, dtype).to(device)
        compare(x, format, per="row")
        compare(x.flatten(0, -2)[0], format, per="row")


@pytest.mark.parametrize("scale", [1, 0.37, torch.tensor(0.37), torch.linspace(0.01, 3, 22)], ids=range(4))
def test_given_scales_with_no_block_scales(chip, scale):
    with chip("sm90") as device:
        compare(troublesome((22, 64), F32).to(device), "e4m3", global_scale=scale)


@pytest.mark.parametrize("rounding", ROUNDINGS[1:])
def test_roundings(chip, rounding):
    with chip("sm90") as device:
        compare(troublesome((100, 64), BF16).to(device), "mxfp8", rounding)


@pytest.mark.parametrize("shape", [(), (2, 1), (5,), (2, 5)], ids=str)
def test_given_global_scales(chip, shape):
    with chip("sm90") as device:
        compare(troublesome((2, 5, 32), BF16).to(device), "nvfp4", global_scale=torch.rand(shape) / 50)


def test_views_and_zeros(chip):
    with chip("sm90") as device:
        x = troublesome((40, 64), F32).to(device)
        for view in (x.T, x[:, 1:33], x[3, ::2], x[2].expand(3, 64), torch.zeros_like(x)[:, 1:]):
            compare(view, "nvfp4")


def test_past_two_to_the_31_elements_in_a_graph(chip):
    with chip("sm90", simulate=False) as device:
        x = torch.zeros(2**17 + 128 if device == "cuda" else 128, 2**14, dtype=BF16, device=device)
        cb.quantize(x[:1], "nvfp4")
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                ours = cb.quantize(x, "nvfp4")
            expected = cb.quantize(x[-128:].normal_().cpu(), "nvfp4")
            graph.replay()
            assert torch.equal(ours.data[-128:].cpu(), expected.data)
            assert torch.equal(ours.scales[-128:].cpu().float(), expected.scales.float())
