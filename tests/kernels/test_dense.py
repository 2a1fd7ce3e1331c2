"""Every dense schedule against float64, across types, layouts, clusters, stores and batches."""

import pytest
from proving import label, prove

COOPERATIVE, PINGPONG = "KernelTmaWarpSpecializedCooperative", "KernelTmaWarpSpecializedPingpong"
ONE_SM, TWO_SM = "KernelTmaWarpSpecialized1SmSm100", "KernelTmaWarpSpecialized2SmSm100"
NT = {"layout_a": "col", "layout_b": "row"}
DIRECT = {"epilogue_schedule": "NoSmemWarpSpecialized"}

WGMMA = [
    {"schedule": COOPERATIVE},
    {"schedule": PINGPONG, "a": "f16", "c": "f16", "bias": "f32", "cluster": (1, 2), **NT},
    {"schedule": COOPERATIVE, "tile": (128, 48, 32), "cluster": (2, 2), "layout_b": "row", "layout_d": "col"},
    {"schedule": PINGPONG, "a": "tf32", "tile": (64, 72, 24), "c": "f32", "layout_c": "col", "stages": 2},
    {"a": "e4m3", "b": "e5m2", "d": "e4m3", "tile": (128, 256, 128), "epilogue": "relu"},
    {"a": "e5m2", "fast_accum": True, "tile": (192, 64, 64), "cluster": (3, 1), "align_d": 1, **DIRECT},
    {"a": "s8", "b": "u8", "c": "s32", "bias": "s8", "tile": (64, 96, 128), "warp_policy": "full_col"},
    {"a": "f16", "acc": "f16", "tile": (256, 40, 16), "epilogue": "gelu", "scheduler": "data_parallel", **NT},
]
WARP = [
    {"schedule": COOPERATIVE},
    {"schedule": PINGPONG, "a": "f16", "c": "bf16", "tile": (64, 48, 32), "layout_d": "col", **NT},
    {"a": "f32", "tile": (64, 64, 32), "bias": "f32", "epilogue": "silu", **DIRECT},
    {"schedule": PINGPONG, "a": "e4m3", "b": "e5m2", "d": "f32", "tile": (64, 64, 128)},
    {"a": "u8", "b": "s8", "d": "s8", "tile": (32, 128, 64), "warp_policy": "full_col"},
]
TCGEN05 = [
    {"schedule": ONE_SM},
    {"schedule": TWO_SM},
    {
        "schedule": ONE_SM,
        "a": "f16",
        "tile": (64, 72, 32),
        "cluster": (2, 2),
        "c": "f16",
        "bias": "f16",
        **NT,
    },
    {"schedule": TWO_SM, "a": "tf32", "tile": (128, 64, 32), "cluster": (4, 1), "layout_d": "col", **NT},
    {"schedule": TWO_SM, "a": "e4m3", "b": "e5m2", "tile": (256, 128, 128), "cluster": (2, 2), **NT},
    {"schedule": ONE_SM, "a": "s8", "tile": (128, 32, 64), "epilogue_schedule": "NoSmemWarpSpecialized1Sm"},
    {
        "schedule": ONE_SM,
        "a": "e4m3",
        "acc": "f16",
        "d": "e5m2",
        "tile": (128, 48, 96),
        "epilogue": "gelu_tanh",
    },
]
REQUESTS = [
    *({"arch": "sm90", **request} for request in WGMMA),
    *({"arch": "sm120", "mma": "warp", **request} for request in WARP),
    *({"arch": "sm90", "mma": "warp", **request} for request in WARP[1::2]),
    {"arch": "sm90", "mma": "warp", "tile": (64, 64, 64), "cluster": (2, 2)},
    {"arch": "sm121", "tile": (64, 64, 64)},
    *({"arch": "sm100", **request} for request in TCGEN05),
    {"arch": "sm103", "tile": (128, 64, 64)},
]


@pytest.mark.parametrize(
    ("seed", "request_"), [pytest.param(*case, id=label(case[1])) for case in enumerate(REQUESTS)]
)
def test_matches_float64(chip, seed, request_):
    gemm = prove(chip, request_, seed=seed)
    assert gemm.resources.smem_bytes == gemm.plan.smem_bytes


@pytest.mark.parametrize(
    "request_",
    [
        {"arch": "sm90", "schedule": COOPERATIVE},
        {"arch": "sm120", "mma": "warp", "schedule": COOPERATIVE},
        {"arch": "sm100", "schedule": ONE_SM},
        {"arch": "sm100", "schedule": TWO_SM},
    ],
    ids=label,
)
def test_default_kernels_take_any_size_and_do_not_spill(chip, request_):
    for size in ((1, 1, 1), (256, 256, 256), (3, 20, 700, 2, 2)):
        gemm = prove(chip, request_, size)
    assert gemm.resources.spill_bytes == 0
