"""Epilogue expressions, schedulers and groups: each with every mainloop, and with each other."""

import pytest
from proving import MAINLOOPS, NT, label, prove, tagged

from cutebuild.testing.expressions import EXPRESSIONS

OPTIONS = [
    {"epilogue": EXPRESSIONS["row_scales"], "scheduler": "stream_k", "swap_ab": True, "bias": "f32"},
    {"epilogue": EXPRESSIONS["residual"], "split_k": 3, "raster": "m", "swizzle": 2},
    {"epilogue": EXPRESSIONS["clamped"], "group_by": "m", "bias": "bf16", "c": "f16"},
    {"epilogue": EXPRESSIONS["casts"], "group_by": "k", "split_k": 2, **NT},
    {"epilogue": EXPRESSIONS["curves"], "valid_rows": True, "layout_d": "col", "d": "f32"},
    {"epilogue": EXPRESSIONS["own_function"], "group_by": "list", "bias": "f16"},
    {
        "epilogue": EXPRESSIONS["pre_activation"],
        "valid_rows": True,
        "d": "e4m3",
        "scheduler": "data_parallel",
    },
    {"epilogue": EXPRESSIONS["row_amax"], "swap_ab": True, "c": "bf16"},
    {"epilogue": EXPRESSIONS["scaled_swiglu"], "group_by": "m"},
    {"epilogue": EXPRESSIONS["limited_swiglu"], "layout_d": "col", "bias": "bf16"},
    {"epilogue": EXPRESSIONS["reglu"], "scheduler": "stream_k", "layout_c": "col"},
    {"epilogue": "geglu", "layout_b": "row", "c": "f32"},
]
IN_EVERY_RUN = [3, 5, 1, 0, 2, 1, 0, 5, 4, 3, 2, 4]  # each option's mainloop
PARTICULAR = [
    {"arch": "sm90", "tile": (128, 128, 64), "cluster": (1, 1), "split_k": 2, "reduction": "cluster"},
    {**MAINLOOPS[0], "split_k": 3, "reduction": "cluster", "epilogue": "swiglu"},
    {**MAINLOOPS[1], "a": "s8", "tile": (64, 32, 64), "split_k": 4, "reduction": "cluster", "swap_ab": True},
    {**MAINLOOPS[2], "split_k": 2, "reduction": "cluster", "group_by": "m"},
    {**MAINLOOPS[5], "split_k": 2, "reduction": "cluster", "scheduler": "clc"},
    {**MAINLOOPS[3], "scheduler": "clc", "group_by": "m"},
    {**MAINLOOPS[4], "scheduler": "clc", "cluster": (2, 2), "fallback_cluster": (1, 2), "split_k": 2},
    {**MAINLOOPS[5], "scheduler": "stream_k", "cluster": (4, 1), "fallback_cluster": (2, 1)},
    {"arch": "sm100", "a": "nvfp4", "d": "nvfp4", "group_by": "m", "epilogue": "swiglu"},
    {"arch": "sm100", "a": "mxfp8", "tile": (128, 256, 128), "scheduler": "stream_k"},
    {"arch": "sm120", "a": "mxfp4", "tile": (64, 64, 128), "group_by": "m", "epilogue": "swiglu"},
    {"arch": "sm120", "a": "mxfp8", "b": "mxfp4", "tile": (64, 64, 128), "d": "mxfp8", "swap_ab": True},
]


def cases():
    """Each option runs with one of the mainloops in every test run, and with the others in the sweep."""
    for i, options in enumerate(OPTIONS):
        for j, mainloop in enumerate(MAINLOOPS):
            request = tagged(mainloop | options)
            marks = () if j == IN_EVERY_RUN[i] else pytest.mark.sweep
            yield pytest.param(i + j, request, id=label(request), marks=marks)
    yield from (pytest.param(i, tagged(request), id=label(request)) for i, request in enumerate(PARTICULAR))


@pytest.mark.parametrize(("seed", "request_"), list(cases()))
def test_matches_float64(chip, seed, request_):
    gemm = prove(chip, request_, seed=seed)
    assert gemm.resources.smem_bytes == gemm.plan.smem_bytes
