"""The simulator against an H100: the same kernel on the same bytes gives the same bits."""

import random

import pytest
import torch
from proving import label
from ptxsim import simulating
from simulator import vouching

import cutebuild as cb
from cutebuild.spec import geometry
from cutebuild.testing.check import Trial
from cutebuild.testing.operands import Operands
from cutebuild.testing.problems import ragged_size

WGMMA, WARP = {"mma": "wgmma"}, {"mma": "warp"}
NT = {"layout_a": "col", "layout_b": "row"}
SPARSE = {"sparse": True}
REQUESTS = [
    {**WGMMA, "tile": (128, 64, 64), "cluster": (2, 1), "bias": "f32", "epilogue": "relu"},
    {
        **WGMMA,
        "tile": (64, 64, 32),
        "a": "f16",
        "c": "e4m3",
        "d": "e5m2",
        "split_k": 2,
        "reduction": "global",
    },
    {
        **WGMMA,
        "tile": (64, 32, 16),
        "a": "f16",
        "acc": "f16",
        "split_k": 2,
        "reduction": "cluster",
        "layout_d": "col",
    },
    {**WGMMA, "tile": (64, 32, 32), **NT},
    {**WGMMA, "tile": (64, 16, 32), "c": "e5m2", "d": "e4m3", **NT},
    {**WGMMA, "tile": (64, 8, 32), "d": "f32", **NT},
    {**WGMMA, "tile": (64, 64, 32), "a": "f32", "scheduler": "stream_k"},
    {**WGMMA, "tile": (64, 64, 16), "a": "f32"},
    {**WGMMA, "tile": (64, 64, 8), "a": "f32"},
    {**WGMMA, "tile": (64, 64, 128), "a": "e4m3", "b": "e5m2"},
    {**WGMMA, "tile": (64, 64, 64), "a": "e4m3", "acc": "f16", "fast_accum": True},
    {**WGMMA, **SPARSE, "a": "e5m2", "acc": "f16", "fast_accum": True},
    {**WGMMA, "tile": (64, 64, 128), "a": "s8", "b": "u8"},
    {**WARP, "tile": (64, 64, 64), **NT},
    {**WARP, "tile": (64, 64, 32), "a": "f16", "acc": "f16"},
    {**WARP, "tile": (64, 64, 32), "a": "f32"},
    {**WARP, "tile": (64, 64, 128), "a": "e5m2", "b": "e4m3"},
    {**WARP, "tile": (64, 64, 64), "a": "e4m3", "acc": "f16"},
    {**WARP, "tile": (64, 64, 128), "a": "u8", "b": "s8"},
    {
        **WGMMA,
        "tile": (64, 64, 64),
        "c": "bf16",
        "layout_c": "col",
        "epilogue": cb.epilogue.amax(cb.epilogue.acc, "most"),
    },
    {**WGMMA, "tile": (64, 64, 64), "d": "f32", "layout_d": "col"},
    {**WGMMA, "tile": (64, 64, 64), "d": "f32", "layout_d": "col", "align_d": 2},
    {**WGMMA, "tile": (64, 64, 64), "d": "e4m3", "layout_d": "col"},
    {**WGMMA, "tile": (64, 64, 64), "gather_a": True},
    {**WGMMA, "tile": (64, 32, 128), "a": "int4", "b": "bf16"},
    {**WGMMA, "tile": (64, 32, 128), "a": "fp8_1x128", "b": "fp8_128x128"},
    *(
        {**mma, **SPARSE, **types}
        for mma in (WGMMA, WARP)
        for types in ({}, {"a": "f16", "acc": "f16"}, {"a": "f32"}, {"a": "e4m3"}, {"a": "s8"})
    ),
]
REQUESTS = [{"arch": "sm90", "swap_ab": False, **request} for request in REQUESTS]


def trial_of(plan):
    return Trial(plan, ragged_size(plan, random.Random(0)), Operands("cpu", 0))


def simulated(request):
    """(D with the margins around it, the forms that computing it took)."""
    plan = cb.select(**request)
    trial = trial_of(plan)
    with simulating("sm90", sms=3 * geometry.cluster_size(plan)) as simulator:
        result = cb.build_gemm(**request)(**trial.call)
    frame = trial.buffers["out"].clone()  # verifying poisons it again
    trial.verify(result)
    return frame, simulator.forms


def on_gpu(value):
    """With its strides, and with whatever lies around it."""
    if not isinstance(value, torch.Tensor):
        return value.to("cuda") if hasattr(value, "to") else value
    empty = torch.empty(0, dtype=value.dtype, device="cuda")
    return empty.set_(value.untyped_storage().cuda(), value.storage_offset(), value.shape, value.stride())


@pytest.mark.parametrize("request_", REQUESTS, ids=label)
def test_the_same_bits_on_an_h100(chip, request_):
    with chip("sm90", simulate=False) as device:
        # When only building, this leaves in the cache what simulating needs.
        expected, _ = simulated(request_)
        if device == "cuda":
            gemm = cb.build_gemm(**request_)
            keywords = {name: on_gpu(value) for name, value in trial_of(gemm.plan).call.items()}
            got = torch.empty(0, dtype=torch.uint8, device="cuda").set_(gemm(**keywords).untyped_storage())
            torch.testing.assert_close(got.cpu(), expected.flatten())


@pytest.mark.sweep
def test_those_kernels_have_every_form_that_silicon_vouches_for():
    covered = vouching.forms(set().union(*(simulated(request)[1] for request in REQUESTS)))
    assert vouching.vouched_by("silicon") <= covered
