"""No kernel that the builder may choose by itself spills more than a few of an epilogue's values.

An accumulator that spills still gives the right answer, at a sixteenth of the speed.
"""

import pytest
from proving import label

import cutebuild as cb
from cutebuild import epilogue as e
from cutebuild.schedules import resolve

FEW_BYTES = 256
SCALED = e.standard(token_scales="f32", channel_scales="f32", bias="bf16")
BLOCKWISE = {"a": "fp8_1x128", "b": "fp8_128x128"}
SPARSE = {"sparse": True, "swap_ab": True}
EVERYWHERE = [
    {},
    {"bias": "bf16", "epilogue": "gelu"},
    {"epilogue": SCALED},
    {"c": "f32", "d": "f32"},
    {"grouped": True},
    {"grouped": True, "bias": "bf16", "epilogue": "swiglu"},
    {"group_by": "list"},
    {"valid_rows": True},
    {"all_reduce": "two_shot", "ranks": 4},
    {"a": "e4m3", "epilogue": SCALED, "grouped": True},
    SPARSE,
    BLOCKWISE,
    BLOCKWISE | {"grouped": True, "d": "fp8_1x128"},
    {"a": "bf16", "b": "int4"},
    {"a": "bf16", "b": "mxfp4", "grouped": True},
]
BLACKWELL = [
    {"a": "nvfp4", "d": "nvfp4", "epilogue": "swiglu"},
    {"a": "mxfp8", "grouped": True},
    SPARSE | {"a": "nvfp4"},
]
REQUESTS = [
    {"arch": arch, **request}
    for arch in ("sm90", "sm100", "sm120")
    for request in EVERYWHERE + BLACKWELL * (arch != "sm90")
]


def values_per_thread(plan):
    return plan.tile[0] * plan.tile[1] // (32 * plan.cta_group * plan.warp_grid[0] * plan.warp_grid[1])


def tightest(request, count):
    """The candidates whose threads hold the most of a tile, one of each shape."""
    plans = resolve.ranked({**request, "problem": (2048, 4096, 4096)})
    shapes = {(x.tile[:2], x.consumer_groups, x.mma, x.split_k > 1): x for x in reversed(list(plans))}
    return sorted(shapes.values(), key=values_per_thread, reverse=True)[:count]


def heavy_spills(plans):
    sizes = {
        (x.schedule, x.tile, x.split_k): cb.build_gemm(**x.keywords()).resources.spill_bytes for x in plans
    }
    return {name: size for name, size in sizes.items() if size > FEW_BYTES}


@pytest.mark.parametrize(
    "request_", [{"grouped": True}, SPARSE, {"all_reduce": "two_shot", "ranks": 4}], ids=str
)
def test_hoppers_tightest_candidate(request_):
    assert heavy_spills(tightest({"arch": "sm90", **request_}, 1)) == {}


@pytest.mark.sweep
@pytest.mark.parametrize("request_", REQUESTS, ids=label)
def test_the_tight_candidates(request_):
    assert heavy_spills(tightest(request_, 5)) == {}


def test_an_accumulator_that_would_spill_is_refused():
    request = {"arch": "sm90", "schedule": "KernelTmaWarpSpecializedPingpong", "tile": (128, 208, 64)}
    assert cb.explain(**request).legal
    assert [each.rule for each in cb.explain(**request, valid_rows=True).violations] == ["registers"]
