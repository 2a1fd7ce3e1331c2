"""Narrow weights against 16-bit or FP8 activations, against float64."""

import pytest
import torch
from proving import label, prove

import cutebuild as cb
from cutebuild.quantization.elements import STORAGE
from cutebuild.spec import geometry
from cutebuild.spec.formats import FORMATS

WARP = {"arch": "sm90", "mma": "warp"}
SWAPPED = {"arch": "sm90", "swap_ab": True}  # which makes the weights wgmma's A, in registers
REQUESTS = [
    {**WARP, "a": "f16", "b": "int4_f16_32", "tile": (32, 96, 64), "split_k": 2, "reduction": "cluster"},
    {**WARP, "a": "bf16", "b": "mxfp4", "tile": (16, 128, 128), "grouped": True, "epilogue": "swiglu"},
    {**WARP, "a": "bf16", "b": "nvfp4", "tile": (128, 8, 128), "swap_ab": True, "bias": "bf16"},
    {"arch": "sm90", "a": "bf16", "b": "int4", "tile": (128, 192, 64), "cluster": (2, 1)},
    {
        "arch": "sm90",
        "a": "f16",
        "b": "nvfp4",
        "schedule": "KernelTmaWarpSpecializedPingpong",
        "tile": (64, 104, 128),
    },
    {**SWAPPED, "a": "bf16", "b": "int4", "tile": (192, 64, 128), "split_k": 2, "reduction": "cluster"},
    {**SWAPPED, "a": "f16", "b": "nvfp4", "tile": (256, 24, 64), "bias": "f16", "cluster": (2, 1)},
    {"arch": "sm90", "a": "mxfp8", "b": "bf16", "tile": (64, 32, 128), "grouped": True},
    {"arch": "sm90", "a": "e4m3", "b": "e2m1", "tile": (128, 128, 64)},
    {
        "arch": "sm100",
        "a": "bf16",
        "b": "nvfp4",
        "tile": (256, 192, 64),
        "cluster": (2, 2),
        "epilogue": "swiglu",
    },
    {"arch": "sm100", "a": "int4_64", "b": "f16", "tile": (128, 16, 128), "grouped": True},
    {"arch": "sm100", "a": "e4m3", "b": "int4", "tile": (128, 32, 64), "cluster": (2, 1), "stages": 4},
    {"arch": "sm120", "a": "e4m3", "b": "mxfp4", "tile": (64, 128, 64)},
]
SLOW = [
    {**WARP, "a": "bf16", "b": "int4", "tile": (16, 256, 256)},
    {"arch": "sm90", "a": "bf16", "b": "e4m3", "tile": (128, 128, 64), "grouped": True},
    {"arch": "sm120", "a": "f16", "b": "mxfp8_e5m2", "tile": (64, 64, 128)},
]


@pytest.mark.parametrize(
    "request_", [*REQUESTS, *(pytest.param(x, marks=pytest.mark.sweep) for x in SLOW)], ids=label
)
def test_matches_float64(chip, request_):
    gemm = prove(chip, request_)
    assert (gemm.plan.operands, gemm.resources.spill_bytes) == ("weight_only", 0)


@pytest.mark.parametrize("seed", range(4))
def test_stages_and_their_widened_copies_wrap_around_apart(chip, seed):
    request = {
        "arch": "sm100",
        "a": "bf16",
        "b": "int4",
        "tile": (256, 32, 64),
        "cluster": (2, 2),
        "stages": 4,
    }
    prove(chip, request, (300, 150, 11 * 64), seed)


@pytest.mark.parametrize("b", ["int4", "nvfp4", "mxfp4", "e4m3"])
@pytest.mark.parametrize("problem", [(1, 28672, 4096), (16, 4096, 14336), (32, 4096, 4096)], ids=str)
def test_decoding_on_sm100_keeps_many_weights_in_flight(b, problem):
    plan = cb.select(arch="sm100", a="bf16", b=b, problem=problem)
    stage = geometry.operand_tile(plan, "a" if plan.swap_ab else "b").bytes
    assert stage >= 8 << 10 and plan.stages * stage >= 48 << 10


@pytest.mark.parametrize(
    ("dtype", "format"),
    [
        (torch.bfloat16, "nvfp4"),
        (torch.float16, "mxfp4"),
        (torch.bfloat16, "int4_f16"),
        (torch.bfloat16, "e4m3"),
    ],
    ids=str,
)
def test_every_code_is_widened_as_dequantize_has_it(chip, dtype, format):
    """Against an identity, so that the result is the weight itself. Its last row is not a number."""
    kind, codes = FORMATS[format], torch.arange(256, dtype=torch.uint8)
    data, scales = codes.repeat(32, 1)[:, : 32 * kind.bits].clone(), None
    data[1::2] += 128
    if kind.scale:
        scales = torch.linspace(-8, 8, 32 * 256 // kind.block).exp2().view(32, -1)
        scales = scales.to(dtype).float().index_fill(0, torch.tensor(31), torch.nan).to(STORAGE[kind.scale])
    else:
        data[:31][data[:31] & 0x7F == 0x7F] = 0
    w = cb.Quantized(data, scales, format, scale_layout="linear")
    with chip("sm90") as device:
        gemm = cb.build_gemm(**WARP, a=dtype, b=format, tile=(64, 32, 128))
        result = gemm(torch.eye(256, dtype=dtype, device=device), w.to(device).T).T.cpu()
        assert torch.equal(result[:31], w.dequantize(dtype)[:31])
        assert torch.equal(result[31].isnan(), torch.ones(256, dtype=torch.bool))


def test_linear_and_experts(chip):
    torch.manual_seed(0)
    x, w = torch.randn(5, 384).bfloat16(), cb.quantize(torch.randn(3, 200, 384) / 20, "int4")
    wide = w.dequantize(torch.bfloat16).double()
    wanted = torch.cat([x[:2].double() @ wide[0].T, x[2:].double() @ wide[2].T])
    with chip("sm90") as device:
        one = cb.linear(x.to(device), w[1].to(device))
        offs = torch.tensor([2, 2, 5], dtype=torch.int32, device=device)
        each = cb.grouped_matmul(x.to(device), w.to(device).mT, offs)
        torch.testing.assert_close(one.cpu(), (x.double() @ wide[1].T).bfloat16())
        torch.testing.assert_close(each.cpu(), wanted.bfloat16())
