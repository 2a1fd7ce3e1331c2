"""Each rule refuses by name, with the values at fault and a change that is legal."""

import pickle
import re
from pathlib import Path

import pytest

import cutebuild as cb
from cutebuild.spec.expression import ACC, Expr, call, sides

ROOT = Path(__file__).parents[2]
TMA = "KernelTmaWarpSpecialized"
ONE_SM, TWO_SM, NVF4 = f"{TMA}1SmSm100", f"{TMA}2SmSm100", f"{TMA}2SmNvf4Sm100"
GROUPED = "KernelPtrArrayTmaWarpSpecialized2SmSm100"
SPARSE = "KernelSparseTmaWarpSpecialized2SmSm100"
SM90, SM100, SM103, SM120 = ({"arch": f"sm{number}"} for number in (90, 100, 103, 120))
TF32 = SM90 | {"a": "f32"}
SWAPPED_HALVES = {"swap_ab": True, "epilogue": "swiglu"}
GATHER, ALONG_K = SM90 | {"gather_a": True}, {"group_by": "k", "layout_a": "col", "layout_b": "row"}

GATE, UP = sides(ACC, interleaved=False)
ROW = Expr("load", name="x", dtype="f32", axes="n")


def fused(expression):
    return SM90 | {"epilogue": expression}


# (the only rule that the request breaks, the request, words of the message, the nearest fix)
CASES = [
    ("unknown_keyword", SM90 | {"stage": 3}, "did you mean 'stages'", {"stage": None, "stages": 3}),
    ("unknown_name", {"schedule": f"{TMA}2SmSm10"}, f"did you mean '{TWO_SM}'", {"schedule": TWO_SM}),
    ("unknown_name", SM90 | {"a": "bfloat61"}, "did you mean 'bfloat16'", {"a": "bf16"}),
    ("unknown_name", SM90 | {"epilogue": "gleu"}, "did you mean", None),
    ("bad_value", SM90 | {"tile": (128, 128)}, "not of the form (M, N, K)", None),
    ("bad_value", SM90 | {"stages": 2.5}, "2.5 is not an integer", None),
    ("loader_types", {"schedule": "KernelWarpSpecialized1SmSm100", "a": "e2m1"}, "unpacked by TMA", None),
    ("fast_fp32", SM100 | {"a": "bf16", "fast_fp32": True}, "two f32 or two c64", None),
    ("complex_types", SM100 | {"conj_a": True}, "not complex", {"conj_a": False}),
    ("complex_form", SM100 | {"a": "c64", "epilogue": "relu"}, "in one pass", None),
    ("sparse_terms", SM100 | {"a": "c64", "sparse": True}, "dense", {"sparse": False}),
    ("schedule_kind", {"schedule": f"{TMA}Sm100"}, "is a dispatch policy", None),
    ("schedule_arch", SM90 | {"schedule": ONE_SM}, "no tcgen05", {"schedule": f"{TMA}Cooperative"}),
    (
        "schedule_arch",
        SM100 | {"schedule": f"{TMA}2SmBlockScaledMxNvf4UltraVs16Sm103"},
        "no FP4 MMA with K = 96",
        {"schedule": NVF4},
    ),
    ("schedule_types", {"schedule": NVF4, "a": "bf16"}, "not bf16 x bf16", {"schedule": TWO_SM}),
    ("schedule_types", {"schedule": NVF4, "a": "mxfp4"}, "one scale for 16 elements, not for 32", None),
    (
        "epilogue_schedule",
        {"schedule": TWO_SM, "epilogue_schedule": "TmaWarpSpecialized1Sm"},
        "reads a 1SM accumulator",
        {"epilogue_schedule": "TmaWarpSpecialized2Sm"},
    ),
    ("mma_arch", SM120 | {"mma": "wgmma"}, "sm120 has no wgmma", {"mma": "warp"}),
    ("mma_schedule", {"schedule": TMA, "mma": "warp"}, "is a wgmma schedule", {"mma": "wgmma"}),
    ("warp_policy", SM100 | {"warp_policy": "square"}, "one thread issues", {"warp_policy": None}),
    (
        "scheduler_arch",
        SM90 | {"scheduler": "clc"},
        "CLUSTER_LAUNCH_CONTROL, which sm90 lacks",
        {"scheduler": "persistent"},
    ),
    ("operand_types", SM100 | {"a": "f16", "b": "bf16"}, "f16 x bf16", {"b": "f16"}),
    ("operand_types", SM100 | {"a": "mxfp8", "b": "e4m3"}, "scales on both", {"b": "mxfp8"}),
    ("operand_types", SM100 | {"a": "f8_dynamic", "b": "e4m3"}, "at run time", {"a": "e4m3"}),
    ("types_arch", SM90 | {"a": "e2m1"}, "sm90's tensor cores", {"arch": "sm100"}),
    ("types_arch", SM103 | {"a": "s8"}, "no tcgen05 MMA for integers", {"arch": "sm100"}),
    ("types_arch", SM120 | {"a": "f8_dynamic"}, "only tcgen05", {"a": "e4m3"}),
    ("scale_formats", SM100 | {"a": "nvfp4", "b": "mxfp4"}, "one scale type", {"b": "nvfp4"}),
    ("operand_layout", {"schedule": NVF4, "layout_b": "row"}, "cannot transpose", {"layout_b": "col"}),
    ("operand_layout", SM90 | {"a": "e4m3", "layout_a": "col"}, "only 16-bit", {"layout_a": "row"}),
    ("operand_layout", TF32 | {"layout_b": "row", "swap_ab": False}, "only as its A", {"layout_b": "col"}),
    ("operand_layout", TF32 | {"layout_a": "col", "layout_b": "row"}, "only as its A", {"layout_b": "col"}),
    ("operand_layout", TF32 | {"layout_a": "col", "mma": "warp"}, "only 16-bit", {"layout_a": "row"}),
    (
        "operand_layout",
        TF32 | {"layout_b": "row", "tile": (32, 64, 32)},
        "warp MMA",
        {"tile": (128, 256, 32)},
    ),
    ("tile_k", TF32 | {"layout_a": "col", "tile": (64, 64, 24)}, "while another", {"tile": (64, 64, 32)}),
    ("align_a", SM100 | {"align_a": 1}, "multiple of 2 elements", {"align_a": 2}),
    ("align_b", SM100 | {"a": "mxfp8", "b": "mxfp4", "align_b": 32}, "runs of 128", {"align_b": 128}),
    (
        "align_d",
        SM90 | {"align_d": 1, "epilogue_schedule": "TmaWarpSpecialized"},
        "multiple of 8 elements",
        {"epilogue_schedule": "NoSmemWarpSpecialized"},
    ),
    ("accumulator_type", SM100 | {"a": "f16", "acc": "s32"}, "in f32 or f16", {"acc": "f32"}),
    ("c_type", SM100 | {"c": "e2m1"}, "the epilogue reads", {"c": "bf16"}),
    ("bias_type", SM100 | {"bias": "nvfp4"}, "the epilogue reads", {"bias": "bf16"}),
    ("d_type", SM100 | {"d": "f8_dynamic"}, "cannot be set at run time", {"d": "e4m3"}),
    (
        "fast_accum",
        {"schedule": f"{TMA}PingpongFP8FastAccum", "a": "e4m3", "fast_accum": False},
        "never promotes",
        {"fast_accum": True},
    ),
    ("tile_m", {"schedule": ONE_SM, "tile": (96, 128, 64)}, "must be 64 or 128", {"tile": (128, 128, 64)}),
    ("tile_n", {"schedule": NVF4, "tile": (256, 96, 256)}, "64, 128, 192 or 256", {"tile": (256, 128, 256)}),
    ("tile_k", SM90 | {"tile": (128, 128, 24)}, "multiple of 16", {"tile": (128, 128, 32)}),
    (
        "tile_unpacking",
        {"schedule": ONE_SM, "a": "e2m1", "b": "e4m3", "tile": (128, 128, 64)},
        "runs of 128",
        {"tile": (128, 128, 128)},
    ),
    (
        "tile_transposed",
        {"schedule": ONE_SM, "a": "e4m3", "layout_b": "row", "tile": (128, 24, 128)},
        "units of 16 bytes",
        {"tile": (128, 32, 128)},
    ),
    ("cluster_pair", {"schedule": TWO_SM, "cluster": (3, 1)}, "must be even", {"cluster": (2, 1, 1)}),
    ("cluster_k", SM90 | {"cluster": (2, 1, 2)}, "its K is 1", {"cluster": (2, 1, 1)}),
    ("cluster_size", {"schedule": TWO_SM, "cluster": (8, 4)}, "at most 16", {"cluster": (8, 2, 1)}),
    ("cluster_size", SM120 | {"cluster": (2, 1)}, "no TMA multicast", {"cluster": (1, 1, 1)}),
    ("warp_partition", SM120 | {"tile": (16, 8, 64)}, "do not divide it", None),
    ("registers", SM90 | {"tile": (256, 256, 64)}, "256 accumulator registers", None),
    ("stages", SM90 | {"stages": 1}, "at least 2", {"stages": 2}),
    ("smem_capacity", {"schedule": ONE_SM, "tile": (128, 128, 64), "stages": 16}, "232,448", {"stages": 7}),
    ("store_shape", {"schedule": ONE_SM, "d": "mxfp8", "tile": (128, 24, 64)}, "blocks of 32", None),
    ("schedule_form", {"schedule": TWO_SM, "grouped": True}, "one dense problem", {"schedule": GROUPED}),
    ("schedule_form", {"schedule": GROUPED, "grouped": False}, "is grouped", {"grouped": True}),
    ("schedule_form", {"schedule": TWO_SM, "sparse": True}, "its twin", {"schedule": SPARSE}),
    ("no_kernel", {"schedule": SPARSE, "grouped": True}, "both sparse and grouped", None),
    (
        "schedule_arch",
        SM120 | {"schedule": SPARSE},
        "no tcgen05",
        {"schedule": f"{TMA}Cooperative", "sparse": True},
    ),
    ("scale_formats", SM100 | {"a": "nvfp4_32"}, "doubled length", {"sparse": True}),
    ("align_a", {"schedule": SPARSE, "align_a": 8}, "half of which are stored", {"align_a": 16}),
    ("tile_k", {"schedule": SPARSE, "tile": (256, 128, 96)}, "atoms of metadata", {"tile": (256, 128, 128)}),
    ("tile_m", {"schedule": SPARSE, "tile": (128, 128, 64)}, "2SM sparse", {"tile": (256, 128, 64)}),
    ("group_layout", SM90 | {"group_by": "m", "layout_d": "col"}, "layout_d='row'", {"layout_d": "row"}),
    ("group_layout", SM90 | {"group_by": "k"}, "layout_a='col'", {"layout_a": "col", "layout_b": "row"}),
    (
        "group_types",
        SM100 | {"group_by": "k", "a": "mxfp8", "layout_a": "col", "layout_b": "row"},
        "blocks of mxfp8",
        {"group_by": "list"},
    ),
    ("valid_rows", SM90 | {"grouped": True, "valid_rows": True}, "already say", {"valid_rows": False}),
    ("stream_k", SM90 | {"scheduler": "stream_k", "split_k": 2}, "for itself", {"scheduler": "persistent"}),
    ("stream_k", SM90 | {"scheduler": "stream_k", "batch_invariant": True}, "depend on M", None),
    ("split_k", SM90 | {"split_k": 65}, "limit is 64", {"split_k": 64}),
    ("split_k", SM90 | {"reduction": "cluster"}, "split_k is 1", {"split_k": 2}),
    ("cluster_size", SM120 | {"split_k": 2, "reduction": "cluster", "tile": (32, 64, 64)}, "2 layers", None),
    ("fallback_cluster", SM90 | {"fallback_cluster": (1, 1)}, "one size only", {"fallback_cluster": None}),
    ("fallback_cluster", {"schedule": TWO_SM, "fallback_cluster": (2, 1)}, "smaller", {"cluster": (4, 1, 1)}),
    ("swap_ab", SM90 | SWAPPED_HALVES | {"layout_b": "row"}, "contiguous along K", {"layout_b": "col"}),
    ("swap_ab", SM90 | SWAPPED_HALVES | {"sparse": True}, "metadata", {"swap_ab": False}),
    ("swap_ab", SM100 | SWAPPED_HALVES | {"a": "nvfp4"}, "atoms of nvfp4 scales", {"swap_ab": False}),
    (
        "group_layout",
        SM90 | {"swap_ab": True, "group_by": "m", "layout_d": "col"},
        "layout_d='row'",
        {"layout_d": "row"},
    ),
    ("align_a", SM90 | {"swap_ab": True, "align_a": 1}, "exchanged", {"align_a": 2}),
    (
        "operand_layout",
        SM90 | {"swap_ab": True, "a": "s8", "layout_b": "row"},
        "exchanged",
        {"layout_b": "col"},
    ),
    (
        "tile_gated",
        {"schedule": NVF4, "epilogue": "swiglu", "tile": (256, 128, 256)},
        "must be 256",
        {"tile": (256, 256, 256)},
    ),
    ("index_form", GATHER | {"group_by": "list"}, "take no index vectors", {"group_by": "m"}),
    ("index_form", GATHER | {"all_reduce": "two_shot", "ranks": 2}, "with an all-reduce", None),
    ("index_form", GATHER | {"sparse": True}, "metadata of a sparse A", {"sparse": False}),
    ("index_form", SM90 | {"gather_b": True}, "group_by='k', not None", ALONG_K),
    (
        "index_form",
        SM90 | ALONG_K | {"gather_b": True, "epilogue": "swiglu"},
        "in halves",
        {"epilogue": None},
    ),
    ("index_layout", GATHER | {"layout_a": "col", "swap_ab": True}, "reads whole rows", {"layout_a": "row"}),
    ("index_layout", SM90 | {"scatter_d": True, "layout_d": "col"}, "writes whole rows", {"layout_d": "row"}),
    ("gather_type", GATHER | {"a": "f32"}, "TMA rounds f32", {"a": "bf16"}),
    ("gather_type", GATHER | SM100 | {"a": "mxfp4", "b": "mxfp8"}, "TMA unpacks", {"a": "mxfp8"}),
    ("gather_type", GATHER | {"a": "s4", "b": "bf16"}, "stand for -8", {"a": "int4_row"}),
    ("gather_type", GATHER | {"a": "fp8_128x128"}, "128 rows share each scale", {"a": "fp8_1x128"}),
    ("gather_type", GATHER | {"a": "fp8_1x128", "b": "bf16"}, "format of a weight", {"a": "bf16"}),
    ("epilogue_expression", fused(call("erf", ACC)), "is no operation", {"epilogue": None}),
    ("epilogue_expression", fused(ROW + 1), "does not use acc", None),
    ("epilogue_type", fused(call("cast", ACC, dtype="e2m1")), "on sm90 it takes", None),
    ("epilogue_name", fused(ACC * Expr("scalar", name="alpha")), "kernel's own", None),
    ("epilogue_name", fused(ACC * Expr("scalar", name="my scale")), "identifier", None),
    ("epilogue_name", fused(ACC * Expr("scalar", name="x") + ROW), "2 different things", None),
    ("epilogue_gating", fused(GATE * UP + ACC), "twice as many columns", None),
    ("epilogue_gating", fused(GATE * sides(ACC, interleaved=True)[1]), "in one way", None),
    ("epilogue_gating", fused(sides(ACC + ROW, False)[0] * ROW), "inside and outside", None),
]


@pytest.mark.parametrize(("rule", "request_", "words", "fix"), CASES, ids=[case[0] for case in CASES])
def test_a_rule(rule, request_, words, fix):
    with pytest.raises(cb.IllegalConfig) as caught:
        cb.select(**request_)
    error, answer = caught.value, cb.explain(**request_)
    assert [violation.rule for violation in error.violations] == [rule]
    assert words in str(error) and f"[{rule}]" in str(error)
    assert fix in (None, error.fixes[0])
    assert all(cb.explain(**request_ | each).legal for each in error.fixes)
    assert (answer.legal, answer.violations, answer.fixes) == (False, error.violations, error.fixes)
    assert str(answer) == str(error)


def test_every_broken_rule_is_listed_at_once():
    request = {"layout_a": "col", "align_b": 8, "tile": (128, 100, 256), "stages": 40, "cluster": (3, 1)}
    answer = cb.explain(schedule=NVF4, **request)
    broken = ["operand_layout", "align_b", "tile_m", "tile_n", "smem_capacity", "cluster_pair"]
    assert [violation.rule for violation in answer.violations] == broken
    assert {cb.select(**{"schedule": NVF4} | request | fix).a for fix in answer.fixes} == {"nvfp4"}


@pytest.mark.parametrize("grow", [lambda x: x + 1, lambda x: x * x], ids=["deep", "shared"])
def test_an_expression_past_the_limits_is_refused_without_being_walked(grow):
    expression = ACC
    for _ in range(3000):
        expression = grow(expression)
    answer = cb.explain(**fused(expression))
    assert ([each.rule for each in answer.violations], answer.fixes) == (
        ["epilogue_size"],
        [{"epilogue": None}],
    )


def test_a_refusal_is_a_value_error_that_crosses_processes():
    with pytest.raises(ValueError, match="stages") as caught:
        cb.select(arch="sm90", stages=1)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (str(copy), copy.violations, copy.fixes) == (
        str(caught.value),
        caught.value.violations,
        caught.value.fixes,
    )


def test_the_manual_lists_every_rule():
    source = "".join(
        x.read_text() for home in ("schedules", "cutebuild/spec/parts") for x in (ROOT / home).rglob("*.py")
    )
    named = set(re.findall(r'(?:(?:refuse|Violation)\(\s*|rule=)"(\w+)"', source)) | {
        case[0] for case in CASES
    }
    manual = (ROOT / "docs/rules.md").read_text()
    assert {rule for rule in named if f"`{rule}`" not in manual} == set()


def test_too_many_stages_for_a_geforce():
    answer = cb.explain(arch="sm_120", a="e4m3", tile=(128, 128, 128), stages=4)
    needed = int(re.search(r"need ([\d,]+) bytes", str(answer))[1].replace(",", ""))
    assert needed >= 131_072 and "101,376" in str(answer)
    assert answer.fixes[0] == {"stages": 3}


@pytest.mark.parametrize("arch", ["sm_120", "sm_121"])
@pytest.mark.parametrize(
    ("request_", "counterpart"),
    [
        ({"schedule": NVF4}, f"{TMA}Nvf4Sm120"),
        ({"schedule": f"{TMA}1SmMxf4Sm100"}, f"{TMA}Mxf4Sm120"),
        ({"schedule": f"{TMA}1SmMxf8f6f4Sm100", "a": "mxfp8", "b": "mxfp4"}, f"{TMA}Mxf8f6f4Sm120"),
        ({"schedule": TWO_SM, "a": "e4m3", "tile": (256, 256, 128), "cluster": (2, 1)}, f"{TMA}Cooperative"),
    ],
)
def test_a_tcgen05_schedule_on_a_geforce_names_its_counterpart(arch, request_, counterpart):
    answer = cb.explain(arch=arch, **request_)
    assert "no tcgen05 MMA and no tensor memory" in answer.violations[0].message
    assert answer.fixes[0]["schedule"] == counterpart and counterpart in str(answer)
