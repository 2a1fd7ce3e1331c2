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
TMEM = {"arch": "sm100", "swap_ab": True}  # and there tcgen05's, in tensor memory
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
    {**SWAPPED, "a": "e4m3", "b": "int4_f16_32", "tile": (128, 40, 128), "grouped": True},
    {**SWAPPED, "a": "f16", "b": "int4_zp_prepared", "tile": (64, 8, 256)},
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
    {**SWAPPED, "a": "bf16", "b": "int8_zp_48", "tile": (64, 16, 64)},
    {**TMEM, "a": "bf16", "b": "fp8_128x128", "tile": (256, 32, 64), "grouped": True, "epilogue": "swiglu"},
]
PATHS = [
    {**WARP, "tile": (16, 64, 128), "grouped": True, "epilogue": "swiglu"},
    {**SWAPPED, "tile": (128, 16, 192), "cluster": (1, 2), "split_k": 2},
    {"arch": "sm90", "tile": (64, 96, 64), "cluster": (2, 1), "grouped": True},
    {"arch": "sm100", "tile": (256, 64, 128), "cluster": (2, 1), "epilogue": "swiglu"},
    {**TMEM, "tile": (128, 48, 192), "cluster": (1, 2), "split_k": 2},
    {"arch": "sm120", "tile": (32, 64, 256)},
]
WEIGHTS = [
    *(("bf16", x) for x in ("int4_zp", "int4_16", "int4_zp_80", "int4_zp_row", "int4_f16_zp_17", "s8")),
    *(("bf16", x) for x in ("int8_128", "int8_zp_24", "fp8_128x128")),
    *(("f16", x) for x in ("int4_f16_zp_16", "int4_f16_192", "int4_f16_100", "int8_f16_zp_96", "fp8_1x128")),
]
SLOW = [
    {**SWAPPED, "a": "e4m3", "b": "int4", "tile": (128, 256, 128), "epilogue": "swiglu"},
    {**SWAPPED, "a": "e4m3", "b": "int4_96_prepared", "tile": (256, 16, 256), "split_k": 2},
    {**SWAPPED, "a": "e4m3", "b": "s4", "tile": (64, 64, 128), "cluster": (2, 1)},
    {**SWAPPED, "a": "bf16", "b": "mxfp4_prepared", "tile": (128, 256, 64)},
    {**SWAPPED, "a": "f16", "b": "nvfp4_prepared", "tile": (256, 32, 128)},
    {**WARP, "a": "bf16", "b": "nvfp4_prepared", "tile": (16, 64, 128)},
    {**TMEM, "a": "bf16", "b": "int4_prepared", "tile": (128, 32, 128)},
    {"arch": "sm90", "a": "f16", "b": "int4_zp_48_prepared", "tile": (64, 64, 64)},
    {"arch": "sm120", "a": "bf16", "b": "mxfp4_prepared", "tile": (64, 64, 64)},
    *({"a": a, "b": b} | path for a, b in WEIGHTS for path in PATHS),
    {"arch": "sm90", "a": "fp8_128x128", "b": "bf16", "tile": (128, 32, 128), "grouped": True},
    {**SWAPPED, "a": "fp8_128x128", "b": "f16", "tile": (64, 128, 128), "grouped": True},
    {
        **SWAPPED,
        "a": "bf16",
        "b": "fp8_128x128",
        "tile": (192, 32, 128),
        "grouped": True,
        "epilogue": "swiglu",
    },
    {**TMEM, "a": "f16", "b": "nvfp4", "tile": (256, 224, 64), "cluster": (2, 2), "scheduler": "clc"},
    {**TMEM, "a": "bf16", "b": "mxfp4", "tile": (128, 16, 256), "split_k": 4, "reduction": "cluster"},
    {**TMEM, "a": "bf16", "b": "mxfp8", "tile": (128, 192, 128), "scheduler": "stream_k", "stages": 2},
    {
        "arch": "sm103",
        "a": "e5m2",
        "b": "f16",
        "tile": (256, 96, 128),
        "cluster": (4, 1),
        "fallback_cluster": (2, 1),
    },
    {"arch": "sm90", "a": "e4m3", "b": "int4_zp_32", "tile": (128, 128, 64)},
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


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("swap_ab", [False, pytest.param(True, marks=pytest.mark.sweep)])
def test_stages_and_their_widened_copies_wrap_around_apart(chip, seed, swap_ab):
    request = {
        "arch": "sm100",
        "a": "bf16",
        "b": "int4",
        "tile": (256, 32, 64),
        "cluster": (2, 2),
        "stages": 4,
        "swap_ab": swap_ab,
    }
    prove(chip, request, (300, 150, 11 * 64), seed)


@pytest.mark.parametrize("b", ["int4", "nvfp4", "int8_zp_96", "fp8_128x128"])
@pytest.mark.parametrize("rows", [1, 100, 4096])
@pytest.mark.parametrize("more", [{}, {"grouped": True, "epilogue": "swiglu"}], ids=["plain", "experts"])
def test_sm100_converts_weights_into_tensor_memory(b, rows, more):
    plan = cb.select(arch="sm100", a="bf16", b=b, problem=(rows, 6144, 4096), **more)
    assert plan.parts.mma.name == "TmemAUmma" and plan.swap_ab


@pytest.mark.parametrize(
    "tile", [(64, 64, 64), (128, 24, 64), (256, 48, 64), (128, 256, 64), (128, 192, 192)]
)
def test_other_tiles_convert_into_shared_memory(tile):
    assert cb.select(arch="sm100", a="int4", b="bf16", tile=tile).parts.mma.name == "MixedInputUmma"


def test_a_tag_can_ask_for_shared_memory():
    schedule = "KernelTmaWarpSpecialized1SmMixedInputSmemSm100"
    plan = cb.select(arch="sm100", a="int4", b="bf16", tile=(128, 64, 64), schedule=schedule)
    assert plan.parts.mma.name == "MixedInputUmma"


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
@pytest.mark.parametrize("arch", ["sm90", pytest.param("sm120", marks=pytest.mark.sweep)])
def test_every_code_is_widened_as_dequantize_has_it(chip, dtype, format, arch):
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
    with chip(arch) as device:
        gemm = cb.build_gemm(arch=arch, mma="warp", a=dtype, b=format, tile=(64, 32, 128))
        result = gemm(torch.eye(256, dtype=dtype, device=device), w.to(device).T).T.cpu()
        assert torch.equal(result[:31], w.dequantize(dtype)[:31])
        assert torch.equal(result[31].isnan(), torch.ones(256, dtype=torch.bool))


def against_identity(chip, dtype, w, arch):
    """The weight as a kernel converts it."""
    with chip(arch) as device:
        gemm = cb.build_gemm(arch=arch, swap_ab=True, a=dtype, b=w.format, tile=(128, 128, 128))
        return gemm(torch.eye(w.shape[1], dtype=dtype, device=device), w.to(device).T).T.cpu()


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("dtype", "format"),
    [
        (torch.bfloat16, "int8_zp_256"),
        (torch.float16, "int8_f16_zp_row"),
        (torch.bfloat16, "int4_zp_96"),
        (torch.float16, "int4_f16_zp_19"),
    ],
    ids=str,
)
@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_every_integer_less_every_zero_point_is_rounded_once(chip, dtype, format, arch):
    kind, generator = FORMATS[format], torch.Generator().manual_seed(0)
    every = torch.arange(1 << kind.bits) - (1 << kind.bits - 1)
    values, groups = every.repeat(len(every), 256 // len(every)), geometry.ceil_div(256, kind.block)
    scales = (torch.randn(len(every), groups, generator=generator) * 2).clamp(-6, 6).exp2().to(dtype)
    points = (every[:, None] + torch.arange(groups) - every[0]) % len(every) + every[0]
    data = values.to(torch.int8) if kind.bits == 8 else (values + 8).to(torch.uint8)
    w = cb.Quantized(data, scales, format, scale_layout="linear", packed=False, zero_points=points)
    group = torch.arange(256) // kind.block
    wanted = ((values - points[:, group]) * scales.double()[:, group]).to(dtype)
    assert torch.equal(w.dequantize(dtype), wanted)
    assert torch.equal(against_identity(chip, dtype, w, arch), wanted) or chip.build_only


@pytest.mark.sweep
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_an_f32_scale_is_not_rounded(chip, dtype):
    torch.manual_seed(0)
    w = cb.quantize(torch.randn(200, 272), "fp8_128x128")
    assert torch.equal(against_identity(chip, dtype, w, "sm90"), w.dequantize(dtype)) or chip.build_only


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


def test_prepared_nvfp4_is_converted_as_dequantize_has_it(chip):
    """With every scale that is a number, and in the last row one that is not."""
    data = torch.randint(256, (128, 128), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    scales = torch.arange(128, dtype=torch.uint8)[:, None].repeat(1, 16).view(torch.float8_e4m3fn)
    w = cb.Quantized(data, scales, "nvfp4", scale_layout="linear")
    result = against_identity(chip, torch.bfloat16, w.prepared("sm90"), "sm90")
    assert chip.build_only or torch.equal(result[:127], w.dequantize(torch.bfloat16)[:127])
    assert chip.build_only or result[127].isnan().all()


@pytest.mark.parametrize("format", ["int4", "int4_zp_48", "nvfp4", "mxfp4", "e2m1"])
@pytest.mark.parametrize("shape", [(96,), (5, 192), (2, 300, 2080), (0, 64)], ids=str)
def test_prepared_weights_have_the_same_values(format, shape):
    w = cb.quantize(torch.randn(shape, generator=torch.Generator().manual_seed(0)), format)
    prepared = w.prepared("sm90")
    assert (prepared.format, prepared.prepared("sm90")) == (f"{format}_prepared", prepared)
    assert torch.equal(prepared.dequantize(), w.dequantize())
    assert torch.equal(w.T.prepared("sm90").contiguous().dequantize(), w.T.dequantize())
    assert torch.equal(prepared.prepared("sm100").data, w.data)


@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_prepared_weights_are_dequantised_in_a_traced_graph(format):
    w = cb.quantize(torch.randn(5, 192, generator=torch.Generator().manual_seed(0)), format)
    traced = torch.compile(lambda w: w.dequantize(), fullgraph=True, backend="aot_eager")
    assert torch.equal(traced(w.prepared("sm90")), w.dequantize())


def test_what_no_other_order_helps_stays_as_it_is():
    for format, k, arch in (("int4", 48, "sm90"), ("int8_128", 128, "sm90"), ("nvfp4", 128, "sm120")):
        w = cb.quantize(torch.ones(4, k), format)
        assert w.prepared(arch) is w
    with pytest.raises(ValueError, match=r"quantize\(x, 'int4'\).prepared"):
        cb.quantize(torch.ones(4, 128), "int4_prepared")
    assert "unprepared" in cb.explain(arch="sm100", a="nvfp4", b="nvfp4_prepared").violations[0].message
