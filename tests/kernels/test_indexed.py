"""Gather and scatter, with each kind of operand, mainloop and store."""

import pytest
from proving import label, prove

from cutebuild import epilogue as e

GATHER, SCATTER = {"gather_a": True}, {"scatter_d": True}
BOTH = GATHER | SCATTER
EXPERTS = {"group_by": "m", "bias": "bf16", "epilogue": "swiglu"}
ALONG_K = {"group_by": "k", "layout_a": "col", "layout_b": "row"}
BLOCKWISE = {"a": "fp8_1x128", "b": "fp8_128x128"}
DIRECT = {"align_d": 1}
ROW_SCALES = {"a": "e4m3", "epilogue": e.standard(token_scales="f32")}
QUICK = [
    {"arch": "sm90", "tile": (128, 64, 64), "cluster": (2, 1), **BOTH, **EXPERTS},
    {"arch": "sm90", "tile": (64, 16, 128), "b": "int4", "swap_ab": True, **BOTH, **EXPERTS},
    {"arch": "sm90", "tile": (64, 128, 64), "gather_b": True, **ALONG_K},
    {"arch": "sm90", "tile": (64, 128, 128), "d": "fp8_1x128", "group_by": "m", **BOTH, **BLOCKWISE},
    {"arch": "sm100", "tile": (256, 64, 256), "a": "nvfp4", "group_by": "m", **BOTH},
    {"arch": "sm120", "tile": (32, 32, 128), **ROW_SCALES, **BOTH, **DIRECT},
]
ANY_CHIP = [
    BOTH,
    BOTH | DIRECT | {"d": "f32", "c": "bf16"},
    BOTH | EXPERTS,
    BOTH | EXPERTS | {"problem": (16, 1536, 2048, 8)},
    BOTH | EXPERTS | {"b": "int4"},
    BOTH | EXPERTS | {"b": "fp8_128x128"},
    BOTH | EXPERTS | BLOCKWISE,
    BOTH | ROW_SCALES | {"swap_ab": True, "d": "e4m3"},
    GATHER | {"a": "e4m3", "b": "int4", "group_by": "m"},
    GATHER | {"layout_b": "row", "group_by": "m"},
    GATHER | {"sparse": True, "swap_ab": True},
    GATHER | {"scheduler": "stream_k"},
    BOTH | {"valid_rows": True, "split_k": 2},
    GATHER | ALONG_K,
    BOTH | ALONG_K | {"gather_b": True},
]
BLACKWELL = [
    BOTH | {"a": "nvfp4", "d": "nvfp4", "group_by": "m", "epilogue": "swiglu"},
    BOTH | {"a": "mxfp8", "b": "mxfp4", "group_by": "m", "swap_ab": True, "scheduler": "clc"},
]
ALL = [
    {"arch": arch, **request}
    for arch in ("sm90", "sm100", "sm120")
    for request in ANY_CHIP + BLACKWELL * (arch != "sm90")
]


@pytest.mark.parametrize(
    "request_", [*QUICK, *(pytest.param(x, marks=pytest.mark.sweep) for x in ALL)], ids=label
)
def test_an_indexed_product(chip, request_):
    prove(chip, request_)
