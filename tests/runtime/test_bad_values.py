"""A bad value that only the device can see makes the result NaN, and the next call raises."""

import contextlib

import pytest
import torch
from exact import ends, product, small
from proving import label

import cutebuild as cb
from cutebuild import epilogue as e
from cutebuild.quantization.recipe import Recipe
from cutebuild.runtime import machine, quantizer


@contextlib.contextmanager
def reported(chip, device, message):
    """The block's launch does not raise. The first check after it has finished does, and only that one."""
    yield
    if device == "cuda":
        torch.cuda.synchronize()
    if not chip.build_only:
        with pytest.raises(RuntimeError, match=message):
            cb.check()
    cb.check()


def assert_nan(x, wanted=True):
    x = x.dequantize() if isinstance(x, cb.Quantized) else x.float()
    assert torch.equal(x.isnan(), torch.as_tensor(wanted, device=x.device).expand(x.shape))


BAD_OFFS = {(5, 3): r"offs\[1\] = 3", (-2, 8): r"offs\[0\] = -2", (3, 99): r"offs\[1\] = 99"}


@pytest.mark.parametrize(("offs", "message"), BAD_OFFS.items(), ids=str)
def test_f06_bad_offsets_forward_and_backward(chip, offs, message):
    with chip("sm90") as device:
        x, w, offs = small(8, 64, device=device), small(2, 32, 64, device=device), ends(device, *offs)
        with reported(chip, device, message):
            result = cb.grouped_matmul(x, w.requires_grad_().mT, offs)
        assert_nan(result)
        with reported(chip, device, message):
            result.backward(torch.ones_like(result))
        assert_nan(w.grad)


@pytest.mark.parametrize(
    "request_",
    [
        {"arch": "sm100", "group_by": "m", "d": "mxfp8", "scheduler": "clc", "tile": (128, 64, 64)},
        {"arch": "sm90", "valid_rows": True, "layout_d": "col", "tile": (64, 64, 64)},
        {"arch": "sm120", "valid_rows": True, "d": "mxfp4", "layout_d": "col"},
    ],
    ids=label,
)
def test_one_bad_count_among_many(chip, request_):
    with chip(request_["arch"]) as device:
        gemm, x = cb.build_gemm(**request_), small(8, 64, device=device)
        counts = torch.full((140,), 4, dtype=torch.int32, device=device)
        counts[133] = 2**31 - 1
        with reported(chip, device, r"133\D+2147483647"):
            result = gemm(
                x, small(1, 8, 64, device=device).expand(140, 8, 64).mT, **{gemm.plan.counts: counts}
            )
        assert_nan(result)


def test_every_kind_of_call_raises_for_an_earlier_one(chip):
    with chip("sm90") as device:
        x, w = small(8, 64, device=device), small(2, 32, 64, device=device)
        calls = [lambda: cb.linear(x, w[0]), lambda: cb.grouped_matmul(x, w.mT, ends(device, 3, 8))]
        for call in calls + [lambda: cb.quantize(x, "mxfp8").data.float()] * (not chip.simulates("sm90")):
            expected = call()
            cb.grouped_matmul(x, w.mT, ends(device, 5, 3)).cpu()
            with contextlib.nullcontext() if chip.build_only else pytest.raises(RuntimeError, match="offs"):
                call()
            assert torch.equal(call(), expected)


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf, torch.nan])
def test_f08_a_bad_scale_on_the_device(chip, scale):
    x, is_bad = small(8, 64), torch.arange(8)[:, None] == 5
    scales = torch.ones(8).masked_fill(is_bad[:, 0], scale)
    with chip("sm90") as device:
        for format in ("nvfp4", "e4m3"):
            with reported(chip, device, f"global_scale of {scale:g}"):
                result = on_the_device(x.to(device), format, global_scale=scales.to(device))
            assert_nan(result, is_bad)
    with pytest.raises(ValueError, match=f"global_scale holds {scale:g}"):
        cb.quantize(x.cpu(), "nvfp4", global_scale=scales.cpu())
    with pytest.raises(ValueError, match="positive and finite"):
        cb.quantize(x.cpu(), "e4m3", global_scale=scale)


@pytest.mark.parametrize("scale", [0.0, -1.0, torch.inf, torch.nan])
def test_f08_a_bad_scale_for_a_result(chip, scale):
    with chip("sm100") as device:
        gemm, x = cb.build_gemm(arch="sm100", d="nvfp4", tile=(128, 64, 64)), small(16, 64, device=device)
        is_bad = torch.arange(16, device=device)[:, None] == 5
        with reported(chip, device, f"out_global_scale of {scale:g}"):
            result = gemm(x, x.T, out_global_scale=torch.where(is_bad, scale, 1.0))
        assert_nan(result, is_bad)


def on_the_device(x, format, global_scale=None, per="tensor"):
    """The simulator's tensors are the CPU's, which `quantize` would not hand to a kernel."""
    recipe = Recipe.of(x, format, None, global_scale, per)
    return quantizer.quantize(x, recipe, machine.current().gpu_of(x))


def test_a_scale_of_zero_is_right_for_zeros(chip):
    with chip("sm90") as device:
        x = small(8, 64, device=device) * (torch.arange(8, device=device)[:, None] != 2)
        scales = x.abs().amax(-1).float() / 448
        for result in (
            on_the_device(x, "e4m3", scales),
            cb.quantize(x.cpu(), "e4m3", global_scale=scales.cpu()),
        ):
            torch.testing.assert_close(result.dequantize().cpu(), x.float().cpu())
        cb.check()


@pytest.mark.parametrize(
    "format", ["nvfp4", "mxfp4", "mxfp8", "fp8_1x128", "fp8_128x128", "int4", "e4m3", "e5m2"]
)
@pytest.mark.parametrize("value", [torch.inf, -torch.inf, torch.nan])
def test_f10_an_overflow_stays_visible_and_spoils_only_its_block(format, value):
    x = torch.ones(256, 256)
    x[0, 0] = value
    values = cb.quantize(x, format).dequantize()
    assert values[0, 0].isnan()
    torch.testing.assert_close(values[:, 128:], x[:, 128:], rtol=0.07, atol=0)


@pytest.mark.parametrize("format", ["e2m1", "s8"])
def test_types_with_no_nan(chip, format):
    with chip("sm90") as device:
        x = small(8, 64, device=device)
        x[3, 17] = -torch.inf
        assert_nan(on_the_device(x, format))
        assert_nan(cb.quantize(x.cpu(), format, per="row"), torch.arange(8)[:, None] == 3)
        with reported(chip, device, "found inf in x"):
            on_the_device(x, format, 1)
    with pytest.raises(ValueError, match="x holds -inf"):
        cb.quantize(x.cpu(), format, global_scale=1)


@pytest.mark.parametrize(
    "request_",
    [
        {"d": "e4m3"},
        {"d": "mxfp8", "arch": "sm120"},
        {"d": "fp8_1x32"},
        {"epilogue": e.cast(e.acc, "s8")},
        {"d": "s8"},
    ],
    ids=label,
)
def test_an_epilogue_does_not_hide_an_overflow(chip, request_):
    request_ = {"arch": "sm90", "tile": (64, 32, 64)} | request_
    with chip(request_["arch"]) as device:
        gemm = cb.build_gemm(**request_)
        x, w = small(8, 64, device=device), torch.ones(32, 64, dtype=torch.bfloat16, device=device)
        x[3, 17] = torch.inf
        if gemm.plan.d == "s8":
            assert torch.equal(gemm(x[:3], w.T), product(x[:3], w.T, torch.int8))
            with reported(chip, device, "cannot hold one"):
                gemm(x, w.T)
        else:
            assert_nan(gemm(x, w.T), torch.arange(8)[:, None] == 3)
