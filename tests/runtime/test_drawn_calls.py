"""Drawn calls of the operators, on the kernels that they choose for themselves."""

import random

import pytest
import torch

import cutebuild as cb
from cutebuild.epilogue import evaluate

BLACKWELL_FORMATS = [("nvfp4", "nvfp4"), ("mxfp8", "mxfp4"), ("mxfp6_e2m3", "mxfp8")]
FORMATS = [("bf16", "bf16"), ("bf16", "bf16"), ("f16", "f16"), ("e4m3", "e4m3"), ("fp8_1x128", "fp8_128x128")]
FORMATS += [("bf16", "int4"), ("bf16", "nvfp4"), ("bf16", "2:4")]
PLAIN = {"bf16": torch.bfloat16, "f16": torch.float16, "e4m3": torch.float8_e4m3fn}


def operand(draw, format, *shape):
    """It, and its values."""
    x = torch.randn(shape)
    if format == "2:4":
        return cb.compress(x := cb.prune(x.bfloat16())), x.double()
    if format not in PLAIN:
        return (x := cb.quantize(x, format)), x.dequantize(torch.float64)
    x = x.to(PLAIN[format])
    return draw([x, x, x.mT.contiguous().mT]), x.double()


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(i, marks=pytest.mark.sweep) for i in range(3, 150))]
)
def test_a_drawn_call_matches_float64(chip, seed):
    draw, arch = random.Random(seed).choice, ["sm90", "sm100", "sm120"][seed % 3]
    torch.manual_seed(seed)
    a, b = draw(FORMATS + BLACKWELL_FORMATS * (arch != "sm90"))
    m, n, k = draw([1, 5, 16, 33, 130]), draw([2, 24, 130, 256]), draw([27, 64, 200, 1024])
    form, activation = (
        draw(["linear", "linear", "rows", "batch", "experts"]),
        draw([None, "gelu", "swiglu_interleaved"]),
    )
    with chip(arch, sms=16) as device:
        x, x_values = operand(draw, a, *[2] * (form in ("rows", "batch")), m, k)
        w, w_values = operand(draw, b, *[2] * (form in ("batch", "experts")), n, k)
        options = {"activation": None if b == "2:4" else activation, "out_dtype": draw([None, torch.float32])}
        bias, scale = draw([None, torch.randn(n)]), draw([None, None, torch.rand(m, 1)])
        options |= {name: t.to(device) for name, t in (("bias", bias), ("scale_a", scale)) if t is not None}
        if form == "experts" and b != "2:4":
            cut = draw(range(m + 1))
            offs = torch.tensor([cut, m], dtype=torch.int32, device=device)
            result = cb.grouped_matmul(x.to(device), w.to(device).mT, offs, **options)
            exact = torch.cat([x_values[:cut] @ w_values[0].T, x_values[cut:] @ w_values[1].T])
        else:
            result, exact = cb.matmul(x.to(device), w.to(device).mT, **options), x_values @ w_values.mT
        exact = exact * (1 if scale is None else scale) + (0 if bias is None else bias)
        exact = evaluate(options["activation"], exact)["d"] if options["activation"] else exact
        assert result.is_contiguous()
        torch.testing.assert_close(
            result.cpu().double(), exact, rtol=2**-7, atol=float(exact.abs().max()) / 128
        )
