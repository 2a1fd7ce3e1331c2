"""Spellings, defaults and the automatic choices."""

import subprocess
import sys

import pytest
from hypothesis import given

import cutebuild as cb
from cutebuild import schedules
from cutebuild.spec import local
from cutebuild.testing.strategies import legal_requests

TMA = "KernelTmaWarpSpecialized"
TWO_SM = f"{TMA}2SmSm100"


@pytest.mark.parametrize(
    ("key", "resolved", "spellings"),
    [
        ("arch", "sm100", ["Sm100", "sm_100a", "cutlass::arch::Sm100", 100, (10, 0), "10.0"]),
        ("schedule", TWO_SM, [f"cutlass::gemm::{TWO_SM}", TWO_SM.lower(), getattr(schedules, TWO_SM)]),
        ("a", "e4m3", ["E4M3", "float_e4m3_t", "cutlass::float_e4m3_t", "torch.float8_e4m3fn"]),
        ("a", "nvfp4", ["NVFP4", "nv_float4_t<float_e2m1_t>", "cute::tuple<float_e2m1_t, float_ue4m3_t>"]),
        ("a", "mxfp4", ["mx_float4_t<float_e2m1_t>", "tuple<float_e2m1_t,float_ue8m0_t>"]),
        ("a", "mxfp4_16", ["tuple<float_e2m1_t,float_ue8m0_t,Int<16>>"]),
        ("a", "f8_dynamic", ["type_erased_dynamic_float8_t"]),
        ("a", "mxfp6_dynamic", ["mx_float6_t<type_erased_dynamic_float6_t>"]),
        ("c", None, ["void", None]),
        ("layout_a", "col", ["ColumnMajor", "cutlass::layout::ColumnMajor", "COL"]),
        ("tile", (128, 64, 32), [[128, 64, 32], "128x64x32", "128, 64, 32", "(128, 64, 32)"]),
        ("cluster", (2, 1, 1), [(2, 1), [2, 1, 1], "2x1"]),
    ],
)
def test_spellings(key, resolved, spellings):
    for spelling in spellings:
        assert getattr(cb.select(**{"arch": "sm100", key: spelling}), key) == resolved, spelling


@pytest.mark.parametrize(
    ("request_", "types"),
    [
        ({"schedule": TWO_SM}, ("bf16", "bf16", "f32", "bf16")),
        ({"schedule": f"{TMA}1SmNvf4Sm100"}, ("nvfp4", "nvfp4", "f32", "bf16")),
        ({"schedule": f"{TMA}PingpongMxf4Sm120"}, ("mxfp4", "mxfp4", "f32", "bf16")),
        ({"arch": "sm90", "a": "f16"}, ("f16", "f16", "f32", "f16")),
        ({"arch": "sm90", "a": "tf32"}, ("tf32", "tf32", "f32", "f32")),
        ({"arch": "sm90", "a": "e5m2"}, ("e5m2", "e5m2", "f32", "bf16")),
        ({"arch": "sm120", "a": "u8"}, ("u8", "u8", "s32", "s32")),
    ],
)
def test_default_types(request_, types):
    plan = cb.select(**request_)
    assert (plan.a, plan.b, plan.acc, plan.d) == types
    assert (plan.layout_a, plan.layout_b, plan.layout_c, plan.layout_d) == ("row", "col", "row", "row")
    assert (plan.c, plan.bias, plan.fast_accum) == (None, None, False)


def test_the_plan_says_that_f32_multiplies_as_tf32():
    assert "multiply as TF32" in str(cb.select(arch="sm100", a="f32"))


@pytest.mark.parametrize(
    ("here", "schedule", "arch"),
    [
        ("sm90", None, "sm90"),
        ("sm103", TWO_SM, "sm103"),
        ("sm90", TWO_SM, "sm100"),
        (None, f"{TMA}Nvf4Sm120", "sm120"),
        ("sm121", f"{TMA}Pingpong", "sm121"),
        (None, f"{TMA}Pingpong", None),
        ("sm80", None, "sm80"),
        ("sm75", None, None),
    ],
)
def test_the_default_chip_is_the_local_one_and_else_the_tags(monkeypatch, here, schedule, arch):
    monkeypatch.setattr(local, "probe", lambda: here)
    answer = cb.explain(schedule=schedule)
    assert answer.plan.arch == arch if arch else [each.rule for each in answer.violations] == ["arch_needed"]


@pytest.mark.parametrize(
    ("request_", "kind"),
    [
        ({"arch": "sm100", "a": "nvfp4"}, "mxf4nvf4"),
        ({"arch": "sm100", "a": "mxfp4"}, "mxf4"),
        ({"arch": "sm100", "a": "mxfp4", "layout_a": "col"}, "mxf8f6f4"),
        ({"schedule": f"{TMA}1SmMxf8f6f4Sm100", "a": "mxfp4"}, "mxf8f6f4"),
        ({"arch": "sm120", "a": "mxfp6_e2m3", "b": "mxfp8"}, "mxf8f6f4"),
        ({"arch": "sm100", "a": "e2m1", "b": "e3m2"}, "f8f6f4"),
        ({"arch": "sm120", "a": "e4m3"}, "mxf8f6f4"),
        ({"schedule": "KernelScheduleF8f6f4Sm120", "a": "e4m3"}, "f8f6f4"),
        ({"arch": "sm90", "a": "e4m3", "mma": "warp"}, "f8f6f4"),
    ],
)
def test_the_instruction(request_, kind):
    assert cb.select(**request_).kind == kind


@pytest.mark.parametrize(
    ("request_", "group_by", "schedule"),
    [
        ({"arch": "sm100", "grouped": True, "a": "nvfp4"}, "m", "2SmNvf4Sm100"),
        ({"arch": "sm90", "layout_a": "RowMajor*", "layout_d": "ColumnMajor*"}, "list", "Cooperative"),
        ({"arch": "sm120", "group_by": "k", "layout_a": "col", "layout_b": "row"}, "k", "Cooperative"),
        ({"schedule": "KernelPtrArrayTmaWarpSpecializedPingpongSm120<2>"}, "m", "Pingpong"),
    ],
)
def test_groups(request_, group_by, schedule):
    plan = cb.select(**request_)
    assert (plan.grouped, plan.group_by) == (True, group_by)
    assert plan.schedule == f"KernelPtrArrayTmaWarpSpecialized{schedule}"


def test_a_swapped_plan_keeps_the_callers_operands():
    plan = cb.select(arch="sm100", a="mxfp8", b="mxfp4", swap_ab=True, problem=(8, 4096, 1024))
    assert (plan.a, plan.b, plan.align_a, plan.align_b) == ("mxfp8", "mxfp4", 16, 128)
    assert (plan.layout_a, plan.layout_d, plan.problem) == ("row", "row", (8, 4096, 1024))


def test_hopper_falls_to_warp_mma_below_64_rows():
    assert [cb.select(arch="sm90", tile=(m, 128, 64)).mma for m in (32, 64)] == ["warp", "wgmma"]


def test_a_d_that_tma_cannot_take_is_stored_directly():
    assert [cb.select(arch="sm100", align_d=each).store for each in (1, 8)] == ["direct", "tma"]


@given(legal_requests(arch="sm120"))
def test_what_sm120_takes_sm121_takes(request):
    if cb.select(**request).arch == "sm120":
        assert cb.select(**request | {"arch": "sm_121"}).target == "sm_121a"


@given(legal_requests(family="block_scaled", arch="sm100"))
def test_what_sm100_takes_of_block_scaled_types_sm103_takes(request):
    if cb.select(**request).arch == "sm100":
        assert cb.select(**request | {"arch": "sm_103"}).target == "sm_103a"


def test_selection_imports_neither_torch_nor_the_dsl():
    code = (
        "import sys; sys.modules.update(torch=None, cutlass=None, numpy=None, pandas=None)\n"
        "import cutebuild as cb\n"
        "print(cb.select(arch='sm100').mainloop, cb.explain(arch='sm90', stages=1).legal)"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert done.stdout.split() == ["tcgen05_2sm", "False"]
