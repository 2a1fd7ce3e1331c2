"""`quantize` on the CPU: the bytes of other libraries, and the values that trouble them."""

import ml_dtypes
import numpy as np
import pytest
import torch

import cutebuild as cb
from cutebuild.quantization import elements
from cutebuild.spec.formats import FORMATS, LARGEST
from cutebuild.spec.scaling import ROUNDINGS

mx_tensor = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
nvfp4_tensor = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
ScaleCalculationMode, to_blocked = mx_tensor.ScaleCalculationMode, mx_tensor.to_blocked

TORCHAO_MX = {
    "mxfp4": torch.float4_e2m1fn_x2,
    "mxfp6_e2m3": "fp6_e2m3",
    "mxfp6_e3m2": "fp6_e3m2",
    "mxfp8": torch.float8_e4m3fn,
    "mxfp8_e5m2": torch.float8_e5m2,
}
SCALED = ["nvfp4", "mxfp4_16", *TORCHAO_MX]
ML_DTYPES = {
    "e2m1": ml_dtypes.float4_e2m1fn,
    "e2m3": ml_dtypes.float6_e2m3fn,
    "e3m2": ml_dtypes.float6_e3m2fn,
    "e4m3": ml_dtypes.float8_e4m3fn,
    "e5m2": ml_dtypes.float8_e5m2,
}


def varied(*shape, dtype=torch.bfloat16):
    """Rows of very different sizes, and a block of zeros."""
    torch.manual_seed(0)
    x = torch.randn(shape) * torch.exp2(torch.randint(-12, 12, (*shape[:-1], 1)))
    x[..., 0, :32] = 0
    return x.to(dtype)


def as_bytes(tensor):
    return tensor.view(torch.uint8)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("format", TORCHAO_MX)
def test_mx_has_the_bytes_of_torchao(format, rounding, dtype):
    x = varied(200, 224, dtype=dtype)
    scales, data = mx_tensor.to_mx(x, TORCHAO_MX[format], 32, ScaleCalculationMode[rounding.upper()])
    ours = cb.quantize(x, format, rounding=rounding)
    assert torch.equal(ours._codes() if "fp6" in format else as_bytes(ours.data), as_bytes(data))
    assert torch.equal(as_bytes(ours.scales).flatten(), to_blocked(as_bytes(scales)).flatten())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("given", [None, 1.0, 0.037])
def test_nvfp4_has_the_bytes_of_torchao(given, dtype):
    x = varied(200, 112, dtype=dtype)
    overall = torch.tensor(given) if given else nvfp4_tensor.per_tensor_amax_to_scale(x.abs().max())
    scales, data = nvfp4_tensor.nvfp4_quantize(x, 16, overall)
    ours = cb.quantize(x, "nvfp4", global_scale=given)
    assert torch.equal(ours.global_scale, overall)
    assert torch.equal(ours.data, data)
    assert torch.equal(as_bytes(ours.scales).flatten(), to_blocked(as_bytes(scales)).flatten())


@pytest.mark.parametrize("element", ML_DTYPES)
def test_every_bf16_rounds_as_in_ml_dtypes(element):
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.bfloat16).float().nan_to_num(0.0)
    x = torch.stack([x, x.nextafter(2 * x), x.nextafter(0 * x)]).nan_to_num()  # just off every tie, too
    expected = x.clamp(-LARGEST[element], LARGEST[element]).numpy().astype(ML_DTYPES[element])
    ours = cb.quantize(x, element, global_scale=1)
    assert np.array_equal(ours._codes().numpy(), expected.view(np.uint8))
    assert np.array_equal(ours.dequantize().numpy(), expected.astype(np.float32))


def test_known_bytes():
    def hex_of(tensor):
        return as_bytes(tensor).numpy().tobytes().hex(" ")

    assert hex_of(cb.quantize(torch.tensor([1, -6, 0.5, 3]), "e2m1", global_scale=1).data) == "f2 51"
    assert hex_of(cb.quantize(torch.tensor([1, -7.5, 0.125, 2]), "e2m3", global_scale=1).data) == "c8 1f 40"
    x = torch.zeros(32)
    x[:4], x[16:18] = torch.tensor([12, -6, 3, 1]), torch.tensor([3, 0.5])
    ours = cb.quantize(x, "nvfp4")
    assert (hex_of(ours.scales_as("linear")), hex_of(ours.data[[0, 1, 8]])) == ("7e 6e", "d7 13 27")


@pytest.mark.parametrize("format", SCALED)
@pytest.mark.parametrize("shape", [(1,), (3, 33), (2, 130, 70), (0, 32), (4, 0)], ids=str)
def test_a_ragged_tensor_is_its_zero_padded_self(format, shape):
    x = torch.randn(shape)
    padded = torch.nn.functional.pad(x, (0, -shape[-1] % 128))
    ours = cb.quantize(x, format)
    assert ours.shape == shape
    assert torch.equal(ours.dequantize(), cb.quantize(padded, format).dequantize()[..., : shape[-1]])
    assert as_bytes(ours.scales).sum() == as_bytes(ours.scales_as("linear")).sum(), "padding must be zero"


@pytest.mark.parametrize("format", SCALED)
def test_a_nan_or_an_infinity_stays_in_its_block(format):
    x, block = torch.randn(3, 64), FORMATS[format].block
    x[2, 0] = 9
    bad = x.clone()
    bad[0, 1], bad[1, 2] = torch.nan, -torch.inf
    clean, ours = (cb.quantize(each, format).dequantize() for each in (x, bad))
    assert ours[:2, :block].isnan().all()
    assert torch.equal(ours[:, block:], clean[:, block:])


@pytest.mark.parametrize("format", SCALED)
@pytest.mark.parametrize("size", [0, 1e-3, 1e-42])
def test_r16_zeros_stay_zeros_and_no_scale_is_nan(format, size):
    x = torch.full((4, 64), float(size))
    x[1, :32] = 0
    ours = cb.quantize(x, format)
    assert not elements.decode(ours.scales, FORMATS[format].scale).isnan().any()
    assert not ours.dequantize()[1, :32].any()
    torch.testing.assert_close(ours.dequantize(), x, rtol=0.3, atol=1e-37)


def test_r16_a_value_past_the_calibrated_range_saturates():
    ours = cb.quantize(torch.tensor([-10.0, 1.0]), "nvfp4", global_scale=1 / 2688)
    torch.testing.assert_close(ours.dequantize(), torch.tensor([-1.0, 1.0]))


def test_a_global_scale_a_row_quantises_each_row_alone():
    x = varied(5, 64)[1:].float()
    ours = cb.quantize(x, "nvfp4", global_scale=x.abs().amax(-1, keepdim=True) / 2688)
    assert torch.equal(ours.dequantize(), torch.stack([cb.quantize(row, "nvfp4").dequantize() for row in x]))


def test_any_view_and_a_parameter_give_the_same():
    x = varied(48, 64)
    expected = cb.quantize(x, "nvfp4").dequantize()
    for same in (x.T.contiguous().T, torch.nn.Parameter(x), x.double(), x.repeat_interleave(2, 1)[:, ::2]):
        assert torch.equal(cb.quantize(same, "NVFP4").dequantize(), expected)


@pytest.mark.parametrize(
    ("x", "format", "options", "message"),
    [
        (torch.ones(4, dtype=torch.int32), "nvfp4", {}, "not torch.int32"),
        (torch.ones(()), "nvfp4", {}, "no dimensions"),
        (torch.ones(4), "nvfp5", {}, "did you mean 'nvfp4'"),
        (torch.ones(4), "bf16", {}, "not a format of quantised tensors"),
        (torch.ones(4), "nvfp4", {"rounding": "floor"}, "MX formats"),
        (torch.ones(4), "mxfp4", {"rounding": "flor"}, "did you mean 'floor'"),
        (torch.ones(4), "mxfp4", {"global_scale": 2.0}, "has no global scale"),
        (torch.ones(4), "nvfp4", {"global_scale": 0.0}, "positive and finite"),
        (torch.ones(3, 16), "nvfp4", {"global_scale": torch.ones(16)}, "one value a row"),
    ],
)
def test_bad_arguments(x, format, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cb.quantize(x, format, **options)
