"""SM103's FP4 MMA with K = 96, against float64."""

import pytest
from proving import label, prove
from ptxsim import Race, simulating

import cutebuild as cb
from cutebuild.spec import geometry
from cutebuild.testing import assert_correct

ULTRA = "KernelTmaWarpSpecialized{}SmBlockScaledMxNvf4UltraVs{}Sm103"
REQUESTS = [
    {"schedule": ULTRA.format(2, 16)},
    {"schedule": ULTRA.format(1, 32), "tile": (128, 192, 768), "cluster": (2, 2), "stages": 2},
    pytest.param({"schedule": ULTRA.format(2, 32), "tile": (256, 256, 768)}, marks=pytest.mark.sweep),
    pytest.param({"schedule": ULTRA.format(1, 16), "tile": (128, 192, 768)}, marks=pytest.mark.sweep),
]


@pytest.mark.parametrize("request_", REQUESTS, ids=label)
def test_matches_float64(chip, request_):
    gemm = prove(chip, request_, (300, 400, 2 * 768 + 96))
    assert (gemm.plan.target, gemm.plan.instruction_k, gemm.resources.spill_bytes) == ("sm_103a", 96, 0)


@pytest.mark.parametrize("depth", [32, 512, 768, 768 + 256, 768 + 480])
def test_whatever_is_left_of_k(chip, depth):
    request = {"schedule": ULTRA.format(1, 16), "a": "mxfp4_16", "tile": (128, 128, 768)}
    prove(chip, request, (130, 130, depth), seed=depth)


def test_the_rest_of_k_would_race_without_its_wait(monkeypatch, tmp_path):
    monkeypatch.setenv("CUTEBUILD_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(
        "cutebuild.collectives.pipelines.Pipeline.wait_released", lambda pipeline, state: None
    )
    with simulating("sm103"), pytest.raises(Race, match="another shape"):
        assert_correct(
            cb.build_gemm(schedule=ULTRA.format(1, 32), tile=(128, 128, 768), stages=3),
            (8, 8, 1024),
        )


@pytest.mark.parametrize("problem", [None, (1, 4096, 4096), (64, 4096, 4096), (4096, 4096, 4096)], ids=str)
@pytest.mark.parametrize("a", ["nvfp4", "mxfp4"])
def test_a_default_plan_has_stages_of_256_and_at_least_five(a, problem):
    plan = cb.select(arch="sm103", a=a, problem=problem)
    assert (geometry.stage_k(plan), plan.stages >= 5) == (256, True)


def test_the_automatic_choice_takes_it_where_it_pays():
    def instruction_k(**request):
        return cb.select(**{"arch": "sm103", "a": "nvfp4"} | request).instruction_k

    assert instruction_k() == instruction_k(a="mxfp4", problem=(4096, 4096, 4096)) == 96
    assert instruction_k(problem=(4096, 4096, 512)) == instruction_k(tile=(128, 128, 256)) == 64
    assert instruction_k(arch="sm100") == instruction_k(schedule="KernelTmaWarpSpecialized2SmNvf4Sm100") == 64
