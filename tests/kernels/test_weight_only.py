"""Narrow weights against 16-bit or FP8 activations, against float64."""

import pytest
from problems import label, prove

WARP = {"arch": "sm90", "mma": "warp"}
REQUESTS = [
    {**WARP, "a": "bf16", "b": "int4", "tile": (16, 256, 256)},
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
    {"arch": "sm90", "a": "e4m3", "b": "e2m1", "tile": (128, 128, 64)},
    {"arch": "sm90", "a": "bf16", "b": "e4m3", "tile": (128, 128, 64), "grouped": True},
    {
        "arch": "sm100",
        "a": "bf16",
        "b": "nvfp4",
        "tile": (256, 192, 64),
        "cluster": (2, 2),
        "epilogue": "swiglu",
    },
    {"arch": "sm100", "a": "int4_64", "b": "f16", "tile": (128, 16, 128), "grouped": True},
    {"arch": "sm120", "a": "e4m3", "b": "mxfp4", "tile": (64, 128, 64)},
    {"arch": "sm120", "a": "f16", "b": "mxfp8_e5m2", "tile": (64, 64, 128)},
]


@pytest.mark.parametrize("request_", REQUESTS, ids=label)
def test_matches_float64(chip, request_):
    gemm = prove(chip, request_)
    assert (gemm.plan.operands, gemm.resources.spill_bytes) == ("weight_only", 0)
