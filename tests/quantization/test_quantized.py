"""`Quantized`: scale layouts, views, and what other libraries quantised."""

import io

import pytest
import torch

import cutebuild as cb
from cutebuild.quantization.scales import arrange

OFFSETS = {
    "128x4": lambda r, c, tiles: (r // 128 * tiles + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4,
    "8x4": lambda r, c, tiles: (r // 8 * tiles + c // 4) * 32 + r % 8 * 4 + c % 4,
}


def random_bytes(*shape):
    return torch.randint(1, 127, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("layout", OFFSETS)
@pytest.mark.parametrize(("rows", "blocks"), [(200, 7), (1, 1), (128, 8)])
def test_scales_lie_where_their_layout_says(layout, rows, blocks):
    data, linear = random_bytes(rows, blocks * 8), random_bytes(rows, blocks)
    stored = cb.Quantized(data, linear, "nvfp4", scale_layout="linear").scales_as(layout).view(torch.uint8)
    expected = torch.zeros(stored.numel(), dtype=torch.uint8)
    expected[OFFSETS[layout](torch.arange(rows)[:, None], torch.arange(blocks), -(-blocks // 4))] = linear
    assert torch.equal(stored.flatten(), expected)
    again = cb.Quantized(data, expected, "nvfp4", scale_layout=layout)
    assert torch.equal(again.scales_as("linear").view(torch.uint8), linear)


@pytest.mark.parametrize("form", [(-1,), (64, 32), (2, 2, 32, 4, 4), (256, 8)], ids=str)
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float4_e2m1fn_x2], ids=str)
def test_swizzled_scales_go_in_with_no_copy_in_any_shape(form, dtype):
    source = cb.quantize(torch.randn(200, 96), "nvfp4", global_scale=1.0)
    ours = cb.Quantized(source.data.view(dtype), source.scales.view(form), "nvfp4", scale_layout="128x4")
    assert (ours.data.data_ptr(), ours.scales.data_ptr()) == (
        source.data.data_ptr(),
        source.scales.data_ptr(),
    )
    assert torch.equal(ours.dequantize(), source.dequantize())


@pytest.mark.parametrize("swizzled", [True, False])
@pytest.mark.parametrize(
    "format", ["nvfp4", torch.float4_e2m1fn_x2, torch.float8_e4m3fn, "fp6_e3m2"], ids=str
)
def test_torchao_tensors(format, swizzled):
    MXTensor = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor").MXTensor
    NVFP4Tensor = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor").NVFP4Tensor
    x = torch.randn(200, 160)
    if format == "nvfp4":
        theirs = NVFP4Tensor.to_nvfp4(x, per_tensor_scale=torch.tensor(0.01), is_swizzled_scales=swizzled)
    else:
        theirs = MXTensor.to_mx(x, format, 32, is_swizzled_scales=swizzled)
    ours = cb.Quantized.from_torchao(theirs)
    torch.testing.assert_close(ours.dequantize(), theirs.dequantize(torch.float32), rtol=1e-6, atol=0)
    assert torch.equal(cb.Quantized.from_torchao(theirs.t()).dequantize(), ours.dequantize().T)
    assert (ours.data.data_ptr() == theirs.qdata.data_ptr()) == (format != "fp6_e3m2")
    assert (ours.scales.data_ptr() == theirs.scale.data_ptr()) == swizzled


def test_nan_in_the_padding_along_k_is_cleared_in_a_copy():
    source = cb.quantize(torch.randn(8, 48), "nvfp4")
    theirs = source.scales.view(torch.uint8).clone()
    theirs.view(-1)[3] = 0x7F
    ours = cb.Quantized(source.data, theirs, "nvfp4", scale_layout="128x4")
    assert torch.equal(ours.scales.view(torch.uint8), source.scales.view(torch.uint8))
    assert theirs.view(-1)[3] == 0x7F


@pytest.mark.parametrize("format", ["nvfp4", "mxfp6_e2m3", "e4m3"])
def test_views_and_copies_keep_the_values(format):
    x = cb.quantize(torch.randn(2, 12, 40), format)
    assert (x.T.shape, x.T.data.data_ptr()) == ((2, 40, 12), x.data.data_ptr())
    torch.save(x.T, file := io.BytesIO())
    file.seek(0)
    for same in (x.T.T, x.T.contiguous().T, x.to("cpu"), torch.load(file).T):
        assert torch.equal(same.dequantize(), x.dequantize())
    assert torch.equal(x[1].dequantize(), x.dequantize()[1])
    assert torch.equal(x.T[-1].dequantize(), x.dequantize()[-1].T)


def test_r14_joined_projections_keep_their_global_scales():
    parts = [cb.quantize(torch.randn(2, rows, 64) * rows, "nvfp4") for rows in (128, 40, 3)]
    assert torch.equal(cb.Quantized.cat(parts).dequantize(), torch.cat([x.dequantize() for x in parts], -2))
    experts = [cb.quantize(torch.randn(40, 64) * size, "nvfp4") for size in (1, 100)]
    assert torch.equal(
        cb.Quantized.stack(experts).dequantize(), torch.stack([x.dequantize() for x in experts])
    )
    with pytest.raises(ValueError, match="one format"):
        cb.Quantized.cat([experts[0], cb.quantize(torch.ones(40, 64), "mxfp4")])


@pytest.mark.parametrize(
    ("padding", "first_rows"),
    [("torchao", (0, 128, 256)), ("flashinfer", (0, 128, 384)), ("quack", (0, 256, 384))],
)
def test_scales_that_were_padded_group_by_group(padding, first_rows):
    source, theirs = cb.quantize(torch.randn(332, 96), "mxfp8"), torch.full((640, 3), 0xFF, dtype=torch.uint8)
    for first, group in zip(first_rows, source.scales_as("linear").split([128, 4, 200]), strict=True):
        theirs[first : first + len(group)] = group.view(torch.uint8)
    offs = torch.tensor([128, 132, 332], dtype=torch.int32)
    ours = cb.Quantized.from_groups(
        source.data, arrange(theirs, "128x4").flatten(), "mxfp8", offs, padding=padding
    )
    assert torch.equal(ours.dequantize(), source.dequantize())


DATA, SCALES = random_bytes(128, 32), random_bytes(128, 4)


@pytest.mark.parametrize(
    ("data", "scales", "format", "layout", "message"),
    [
        (DATA, SCALES, "nvfp4", None, "cannot be told from their size"),
        (DATA, SCALES[:, :2], "nvfp4", "linear", r"scales have shape \(128, 2\).*\(128, 4\)"),
        (DATA, SCALES.T, "nvfp4", "linear", r"scales have shape \(4, 128\)"),
        (DATA, SCALES.T, "nvfp4", "128x4", "order of their bytes is ambiguous"),
        (DATA, SCALES.float(), "mxfp8", "linear", "not torch.float32"),
        (DATA, SCALES.view(torch.float8_e8m0fnu), "nvfp4", "linear", "not torch.float8_e8m0fnu"),
        (DATA.bfloat16(), SCALES, "nvfp4", "linear", "call cutebuild.quantize"),
        (DATA, SCALES, "mxfp6_e2m3", "linear", "packed=False"),
        (DATA, SCALES, "e4m3", "linear", "no block scales"),
        (random_bytes(2, 100, 32), random_bytes(1024), "nvfp4", "128x4", "ambiguous for a batch"),
    ],
)
def test_what_cannot_be_wrapped(data, scales, format, layout, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cb.Quantized(data, scales, format, scale_layout=layout)
