"""Block-scaled and narrow operands and outputs against float64, with a different scale in each block."""

import random

import pytest
import torch
from configs import as_request, rows
from proving import label, prove

import cutebuild as cb
from cutebuild.testing import assert_correct
from cutebuild.testing.operands import Operands
from cutebuild.testing.reference import double

TMA = "KernelTmaWarpSpecialized"
NT = {"layout_a": "col", "layout_b": "row"}

TCGEN05 = [
    {"schedule": f"{TMA}2SmNvf4Sm100"},  # N = 256, where the accumulators overlap
    {
        "schedule": f"{TMA}1SmNvf4Sm100",
        "tile": (128, 64, 128),
        "cluster": (2, 2),
        "d": "nvfp4",
        "bias": "bf16",
    },
    {"schedule": f"{TMA}1SmMxf4Sm100", "tile": (128, 192, 256), "d": "mxfp8", "epilogue": "relu"},
    {"schedule": f"{TMA}2SmMxf8f6f4Sm100", "a": "mxfp8", "b": "mxfp4", "tile": (256, 128, 128), "d": "mxfp4"},
    {
        "schedule": f"{TMA}1SmBlockScaledSm100",
        "a": "mxfp6_e3m2",
        "b": "mxfp8_e5m2",
        "tile": (128, 128, 128),
        **NT,
    },
    {"schedule": f"{TMA}2SmSm100", "a": "e2m1", "b": "e2m3", "tile": (128, 64, 128), "d": "mxfp6_e2m3"},
]
WARP = [
    {"schedule": f"{TMA}Nvf4Sm120", "d": "nvfp4"},
    {"schedule": f"{TMA}PingpongMxf4Sm120", "tile": (64, 48, 128), "d": "mxfp6_e3m2", "layout_d": "col"},
    {"schedule": f"{TMA}Mxf8f6f4Sm120", "a": "mxfp6_e2m3", "b": "mxfp4", "tile": (64, 64, 128)},
    {
        "schedule": "KernelScheduleF8f6f4Sm120",
        "arch": "sm121",
        "a": "e2m1",
        "b": "e5m2",
        "tile": (64, 64, 128),
    },
]
REQUESTS = TCGEN05 + WARP


@pytest.mark.parametrize(
    ("seed", "request_"), [pytest.param(*case, id=label(case[1])) for case in enumerate(REQUESTS)]
)
def test_matches_float64(chip, seed, request_):
    gemm = prove(chip, request_, seed=seed)
    assert (gemm.resources.smem_bytes, gemm.resources.spill_bytes) == (gemm.plan.smem_bytes, 0)


def test_one_kernel_takes_each_run_time_type(chip):
    with chip("sm100", sms=2) as device:
        gemm = cb.build_gemm(arch="sm100", a="mxfp8_dynamic", b="mxfp6_dynamic", d="f32", tile=(128, 64, 128))
        for a in ("mxfp8", "mxfp8_e5m2"):
            for b in ("mxfp6_e2m3", "mxfp6_e3m2"):
                x, w = (Operands(device).operand(name, (40, 256)) for name in (a, b))
                assert torch.equal(gemm(x, w.T).double(), double(x) @ double(w).T)


def test_an_sm100_request_builds_for_sm103_and_neither_kernel_runs_on_the_other(chip):
    request = {"schedule": f"{TMA}1SmNvf4Sm100", "tile": (128, 64, 256)}
    assert ".target sm_103a" in prove(chip, request | {"arch": "sm_103"}, (9, 9, 64)).ptx
    with chip("sm103"), pytest.raises(ValueError, match=r"built for sm_100a.*arch='sm103'"):
        assert_correct(cb.build_gemm(**request, arch="sm_100"), (9, 9, 64))


@pytest.mark.parametrize("request_", [TCGEN05[0], WARP[0]], ids=label)
def test_a_shard_whose_n_is_no_whole_atom(chip, request_):
    prove(chip, request_, (8, 464, 256))


LEAVES = {"Nvf4": "nvfp4", "Mxf4": "mxfp4", "Mxf8f6f4": "mxfp8"}
DEFAULTS = [
    *(
        {"schedule": f"{TMA}{ctas}Sm{leaf}Sm100", "a": a}
        for ctas in (1, 2)
        for leaf, a in (*LEAVES.items(), ("BlockScaled", "nvfp4"))
    ),
    *(
        {"schedule": f"{TMA}{team}{leaf}Sm120", "a": a}
        for team in ("", "Pingpong")
        for leaf, a in LEAVES.items()
    ),
    *(
        {"schedule": f"{TMA}{ctas}SmBlockScaledMxNvf4UltraVs{size}Sm103"}
        for ctas in (1, 2)
        for size in (16, 32)
    ),
    *({"arch": arch, "a": a} for arch in ("sm100", "sm120") for a in ("mxfp6_e2m3", "e2m1", "e4m3")),
]


@pytest.mark.sweep
@pytest.mark.parametrize("request_", DEFAULTS, ids=label)
def test_a_default_kernel_is_right_and_does_not_spill(chip, request_):
    assert prove(chip, request_).resources.spill_bytes == 0


@pytest.mark.sweep
@pytest.mark.ground_truth
@pytest.mark.parametrize("draw", range(50))
def test_a_configuration_of_cutlass_own_tests(chip, ground_truth, draw):
    def is_narrow(row):
        types = row["a"] + row["b"]
        return "BlockScaled" in row["op_class"] or any(x in types for x in ("e2m", "e3m2", "type_erased"))

    dense = [
        row
        for row in rows(ground_truth, "legal_configs")
        if is_narrow(row) and "Sparse" not in row["op_class"] and "PtrArray" not in row["schedule"]
    ]
    legal = [request for request in map(as_request, dense) if cb.explain(**request).legal]
    prove(chip, random.Random(0).sample(legal, 50)[draw], seed=draw)
