"""int4 weights against e4m3 on the FP8 MMA."""

import pytest
import torch
from proving import label, prove

import cutebuild as cb

INSTRUCTIONS = {
    "sm90": "k32.f32.e4m3.e4m3",
    **dict.fromkeys(("sm100", "sm103"), "kind::f8f6f4"),
    **dict.fromkeys(("sm120", "sm121"), "kind::mxf8f6f4.block_scale.block32.f32.e4m3.e4m3"),
}
EXPERTS = {"grouped": True, "epilogue": "swiglu"}
WARP = {"arch": "sm120", "a": "e4m3"}
TMEM = {"arch": "sm100", "a": "e4m3", "swap_ab": True}
QUICK = [
    {**WARP, "b": "int4_96", "tile": (32, 64, 128), **EXPERTS},
    {**TMEM, "b": "int4_96", "tile": (128, 16, 128), **EXPERTS},
]
PATHS = [
    {**WARP, "tile": (64, 128, 128)},
    {**WARP, "tile": (16, 128, 256), "epilogue": "swiglu"},
    {**WARP, "tile": (128, 24, 128), "swap_ab": True, **EXPERTS},
    {**TMEM, "tile": (256, 128, 256)},
    {**TMEM, "tile": (128, 48, 128), "cluster": (1, 2), "epilogue": "swiglu"},
    {**TMEM, "tile": (256, 32, 256), **EXPERTS},
]
SLOW = [
    *(path | {"b": b} for b in ("int4_32", "int4_f16_96", "int4", "int4_row") for path in PATHS),
    {**WARP, "b": "int4", "tile": (128, 128, 128), "grouped": True},
    {**WARP, "b": "int4_prepared", "tile": (16, 192, 384), "split_k": 2, "stages": 2},
    {**WARP, "b": "int4_32_prepared", "tile": (64, 16, 256), "swap_ab": True, "scheduler": "stream_k"},
    {**WARP, "b": "s4", "tile": (128, 128, 128), "arch": "sm121"},
    {**WARP, "b": "int4_256", "tile": (32, 64, 128), "schedule": "KernelTmaWarpSpecializedPingpong"},
    {"arch": "sm121", "a": "int4_64", "b": "e4m3", "tile": (64, 64, 128), **EXPERTS},
    {**TMEM, "b": "int4", "tile": (128, 96, 128), "grouped": True, "scheduler": "clc"},
    {**TMEM, "b": "int4_prepared", "tile": (128, 16, 384), "split_k": 2, "reduction": "cluster", "stages": 2},
    {**TMEM, "b": "int4_32_prepared", "tile": (128, 96, 128), "scheduler": "stream_k", "arch": "sm103"},
    {**TMEM, "b": "s4", "tile": (256, 192, 128), "arch": "sm103"},
    {**TMEM, "b": "int4_256", "tile": (256, 64, 128), "cluster": (2, 2), "fallback_cluster": (2, 1)},
    {"arch": "sm103", "a": "int4_64", "b": "e4m3", "tile": (128, 80, 128), "grouped": True},
]


@pytest.mark.parametrize(
    "request_", [*QUICK, *(pytest.param(x, marks=pytest.mark.sweep) for x in SLOW)], ids=label
)
def test_matches_float64(chip, request_):
    gemm = prove(chip, request_)
    assert (gemm.plan.widened, gemm.resources.spill_bytes) == ("e4m3", 0)


@pytest.mark.sweep
@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("b", ["int4", "int4_64"])
def test_stages_copies_and_scales_wrap_around_apart(chip, b, seed):
    request = {**TMEM, "b": b, "tile": (256, 32, 128), "cluster": (2, 1), "stages": 7}
    prove(chip, request, (70, 300, 13 * 128 - 32), seed)


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["int4_32", "int4_96_prepared"])
@pytest.mark.parametrize("arch", ["sm100", "sm120"])
def test_no_weight_is_rounded(chip, arch, format):
    """Against an identity, with a K that ends within a stage. A code times a scale has up to 11 bits."""
    w = cb.quantize(
        torch.randn(136, 416, generator=torch.Generator().manual_seed(0)), format.removesuffix("_prepared")
    )
    wanted = w.dequantize(torch.float32)
    assert not torch.equal(wanted, w.dequantize(torch.bfloat16).float())
    w = w.prepared("sm90") if format.endswith("_prepared") else w
    with chip(arch) as device:
        gemm = cb.build_gemm(arch=arch, a="e4m3", b=format, d="f32", problem=(16, 136, 416), split_k=1)
        result = gemm(torch.eye(416).to(device, torch.float8_e4m3fn), w.to(device).T)
        assert torch.equal(result.T.cpu(), wanted)


@pytest.mark.parametrize("b", ["int4", "int4_32", "int4_f16_96", "int4_row", "s4", "int4_prepared"])
@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_it_is_the_default(arch, b):
    for problem in (None, (1, 4096, 4096), (1024, 4096, 4096)):
        plan = cb.select(arch=arch, a="e4m3", b=b, problem=problem)
        assert plan.widened == "e4m3" and INSTRUCTIONS[arch] in plan.instruction


@pytest.mark.parametrize(
    "request_",
    [
        {**WARP, "b": "int4", "tile": (64, 64, 64)},
        {**WARP, "b": "int4", "tile": (128, 160, 128)},
        {**WARP, "b": "int4", "stages": 8},
        {**WARP, "b": "int4_zp"},
        {**WARP, "b": "int4_48"},
        {**WARP, "b": "int4", "arch": "sm90", "mma": "warp"},
        *(
            {**TMEM, "b": "int4", "tile": x}
            for x in ((64, 64, 128), (128, 24, 128), (128, 160, 128), (128, 64, 64))
        ),
        {**TMEM, "b": "int4", "swap_ab": False},
        {**TMEM, "b": "int4", "schedule": "KernelTmaWarpSpecialized1SmMixedInputSmemSm100"},
    ],
    ids=label,
)
def test_what_does_not_suit_it_is_converted_to_16_bits(request_):
    plan = cb.select(**request_)
    assert plan.kind == "f16" and cb.select(**plan.keywords()) == plan
