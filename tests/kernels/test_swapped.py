"""Gated and grouped products with A and B swapped: gates pair the MMA's rows, and groups cut its N."""

import pytest
from proving import label, prove

from cutebuild.testing.expressions import EXPRESSIONS

WGMMA = {"arch": "sm90", "tile": (128, 24, 64), "cluster": (1, 1)}
PAIR = {"arch": "sm100", "tile": (256, 32, 64), "cluster": (2, 1)}
WARP = {"arch": "sm120", "tile": (64, 32, 64)}
BLOCKWISE = {"a": "fp8_1x128", "b": "fp8_128x128", "tile": (128, 32, 128)}
EXPERTS = {"group_by": "m", "epilogue": "swiglu"}

QUICK = [
    WGMMA | EXPERTS | {"b": "int4", "a": "bf16", "bias": "bf16"},
    PAIR | {"epilogue": EXPRESSIONS["limited_swiglu"], "valid_rows": True},
    WARP | EXPERTS | {"a": "mxfp8", "tile": (64, 32, 128), "c": "bf16"},
]
GATED = [
    {"epilogue": EXPRESSIONS["scaled_swiglu"], "group_by": "m", "c": "f16"},
    {"epilogue": EXPRESSIONS["reglu"], "layout_d": "col", "split_k": 2},
    {"epilogue": "geglu", "d": "e4m3", "group_by": "list"},
    {"epilogue": "swiglu_interleaved", "group_by": "k", "layout_a": "col", "layout_b": "row"},
    {"epilogue": EXPRESSIONS["row_amax"], "valid_rows": True, "layout_d": "col", "d": "f32"},
    EXPERTS | BLOCKWISE | {"cluster": (1, 1)},
    EXPERTS | {"a": "bf16", "b": "nvfp4"},
]
MORE = [
    *(mainloop | options for mainloop in (WGMMA, PAIR, WARP) for options in GATED),
    WGMMA | EXPERTS | {"tile": (192, 64, 64), "cluster": (2, 2)},
    WGMMA | EXPERTS | {"a": "bf16", "b": "mxfp4", "tile": (192, 16, 128)},
    WGMMA | EXPERTS | {"a": "e4m3", "b": "int4"},
    WGMMA | EXPERTS | {"a": "int4", "b": "bf16", "epilogue": EXPRESSIONS["pre_activation"]},
    WGMMA | BLOCKWISE | {"a": "fp8_128x128", "group_by": "m"},
    WGMMA | {"a": "f32", "layout_b": "row", "group_by": "m", "epilogue": "swiglu_interleaved"},
    WGMMA | {"sparse": True, "tile": (128, 32, 128), "epilogue": "swiglu_interleaved"},
    WGMMA | EXPERTS | {"mma": "warp", "a": "bf16", "b": "int4", "tile": (128, 16, 128)},
    {
        "arch": "sm100",
        "a": "nvfp4",
        "d": "nvfp4",
        "tile": (128, 64, 256),
        "group_by": "m",
        "epilogue": "swiglu_interleaved",
    },
    {"arch": "sm120", "a": "nvfp4", "tile": (128, 32, 128), "warp_policy": "full_col", "epilogue": "swiglu"},
]


@pytest.mark.parametrize(
    "request_", [*QUICK, *(pytest.param(x, marks=pytest.mark.sweep) for x in MORE)], ids=label
)
def test_matches_float64(chip, request_):
    prove(chip, request_ | {"swap_ab": True})
