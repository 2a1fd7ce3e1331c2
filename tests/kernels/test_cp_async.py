"""The cp.async loader: on the chips that have no TMA, under CUTLASS's tags, and for small alignments."""

import pytest
import torch
from proving import NT, for_hopper, label, prove

import cutebuild as cb
from cutebuild.ops.kernel_cache import watched
from cutebuild.quantization.recipe import Recipe
from cutebuild.quantization.reference import quantize
from cutebuild.testing import assert_correct

SMALL = {"tile": (64, 64, 32)}
MIXED = "KernelMixedTmaCpAsyncWarpSpecialized"
OLDER = [
    {"arch": "sm80", **SMALL},
    {"arch": "sm80", "a": "f16", **SMALL, **NT, "layout_d": "col", "align_a": 2, "align_b": 4, "c": "e4m3"},
    {"arch": "sm80", "a": "f32", "tile": (32, 64, 16), "align_a": 1, "split_k": 2},
    {"arch": "sm86", "a": "s8", "tile": (64, 32, 64), "d": "e5m2", "align_b": 4},
    {"arch": "sm86", "sparse": True, "tile": (32, 64, 64), "d": "e4m3"},
    {"arch": "sm80", "b": "int4", "tile": (16, 64, 64), "epilogue": "swiglu"},
    {"arch": "sm80", "b": "nvfp4", "swap_ab": True, "tile": (64, 16, 64), "epilogue": "swiglu"},
    {"arch": "sm80", "b": "fp8_128x128", "tile": (16, 64, 128)},
    {"arch": "sm80", "group_by": "m", "gather_a": True, "scatter_d": True, **SMALL},
    {"arch": "sm80", "group_by": "k", **NT, **SMALL, "schedule": "KernelCpAsyncWarpSpecializedPingpong"},
    {"arch": "sm89", "a": "e4m3", "tile": (32, 64, 64)},
    {"arch": "sm89", "a": "fp8_1x128", "b": "fp8_128x128", "tile": (32, 64, 128)},
]
NEWER = [
    {"arch": "sm90", "schedule": "KernelMultistage", **SMALL, "epilogue_schedule": "EpilogueSimtVectorized"},
    {"arch": "sm90", "schedule": "KernelCpAsyncWarpSpecializedPingpong", **SMALL, "cluster": (2, 1)},
    {"arch": "sm90", "a": "f32", "align_a": 2, "align_b": 1, "tile": (64, 32, 16)},
    {"arch": "sm100", "a": "e4m3", **NT, "align_a": 4, "align_b": 4, "tile": (64, 64, 64)},
    {"arch": "sm100", "a": "f32", **NT, "align_a": 1, "tile": (64, 32, 16)},
    {"arch": "sm100", "schedule": f"{MIXED}2SmSm100", "tile": (128, 32, 32), "align_b": 2},
    {"arch": "sm100", "schedule": f"{MIXED}1SmBlockScaledSm100", "a": "nvfp4", "tile": (128, 64, 128)},
    {"arch": "sm120", "a": "e4m3", "align_a": 8, "tile": (32, 32, 64)},
    {"arch": "sm90", "schedule": "KernelMultistage", "mma": "warp", "tile": (128, 128, 32)},  # it is paced
]
MORE = [
    {"arch": "sm80", "group_by": "list", **SMALL},
    {"arch": "sm89", "a": "e4m3", "sparse": True, "tile": (32, 32, 128)},
    {"arch": "sm89", "a": "e4m3", "b": "int4", "tile": (16, 64, 128)},
    {"arch": "sm80", "a": "f32", "gather_a": True, "tile": (32, 32, 16)},
    {"arch": "sm90", "schedule": "KernelCpAsyncWarpSpecializedCooperative", "b": "int4"},
    {"arch": "sm90", "schedule": "KernelCpAsyncWarpSpecializedCooperative", "a": "fp8_1x128"},
    {"arch": "sm90", "schedule": "KernelMultistage", "mma": "warp", "tile": (128, 256, 64)},
    {"arch": "sm90", "schedule": "KernelCpAsyncWarpSpecializedCooperative", "sparse": True},
    *({"arch": arch, "a": a} for arch in ("sm80", "sm86", "sm89") for a in ("bf16", "f32", "s8")),
]


@pytest.mark.parametrize(
    "request_", [*OLDER, *NEWER, *(pytest.param(x, marks=pytest.mark.sweep) for x in MORE)], ids=label
)
def test_matches_float64(chip, request_):
    gemm = prove(chip, request_)
    assert gemm.plan.cp_async and cb.select(**gemm.plan.keywords()) == cb.select(**request_)
    assert ("cp.async.bulk.tensor.3d.shared" in gemm.ptx) == (gemm.plan.cp_async == "b")


@pytest.mark.parametrize(
    "request_",
    [
        {"arch": "sm100", "schedule": "KernelWarpSpecialized1SmSm100", "tile": (128, 8, 64)},
        *(
            pytest.param(x, marks=pytest.mark.sweep)
            for x in (
                {"arch": "sm100", "schedule": f"{MIXED}1SmSm100", "tile": (128, 8, 64)},
                {"arch": "sm100", "schedule": f"{MIXED}2SmSm100", "tile": (128, 32, 32), "cluster": (4, 2)},
                {"arch": "sm100", "gather_a": True, "tile": (128, 32, 32), "cluster": (4, 2)},
                {"arch": "sm90", "schedule": "KernelCpAsyncWarpSpecialized", "tile": (64, 16, 32)},
                {"arch": "sm90", "gather_a": True, "tile": (64, 16, 32)},
                {"arch": "sm90", "gather_a": True, "swap_ab": True, "tile": (64, 16, 32)},
            )
        ),
    ],
    ids=label,
)
def test_a_stage_is_released_only_by_the_ctas_that_read_its_loads(chip, request_):
    prove(chip, {"cluster": (2, 4), "stages": 2} | request_, seed=137)


def test_an_older_chips_kernel_runs_on_hopper(chip):
    with chip("sm90"):
        gemm = for_hopper(cb.select(**OLDER[0]))
        assert_correct(gemm)
    assert not any(x in gemm.ptx for x in ("stmatrix", "try_wait", "setmaxnreg", "griddepcontrol", "bulk"))


@pytest.mark.parametrize("request_", [OLDER[2], NEWER[2], NEWER[4]], ids=label)
def test_f32_is_rounded_to_tf32_not_cut_short(chip, request_):
    with chip(request_["arch"]) as device:
        gemm = cb.build_gemm(**request_)
        a, b = torch.full((40, 40), 1 + 2.0**-10 - 2.0**-14, device=device), torch.eye(40, device=device)
        a, b = (a.T, b) if gemm.plan.layout_a == "col" else (a, b.T)
        assert torch.equal(gemm(a, b), torch.full_like(a, 1 + 2.0**-10))


def test_the_operators_read_a_misaligned_weight_in_place_where_it_is_read_once(chip):
    seen = []
    with (
        chip("sm90") as device,
        watched(lambda _, gemm, call: seen.append((gemm.plan.cp_async, call["b"].data_ptr()))),
    ):
        w = torch.randint(-2, 3, (304, 34), device=device).bfloat16()
        for rows in (3, 300):
            x = torch.randint(-2, 3, (rows, 40), device=device).bfloat16()[:, :34]
            assert torch.equal(cb.linear(x, w), x @ w.T)
    assert [(loads, address == w.data_ptr()) for loads, address in seen] == [("ab", True), ("", False)]


def test_the_expert_layer_and_the_quantiser_on_ampere(chip):
    torch.manual_seed(0)
    with chip("sm80") as device:
        x, w1, w2 = (
            torch.randn(*size, device=device).bfloat16() / 4 for size in ((9, 32), (3, 32, 32), (3, 32, 16))
        )
        routing = torch.rand(9, 3, device=device).topk(2)
        got = cb.moe(x, w1, w2, routing.indices, routing.values)
        gate, up = torch.einsum("th,teih->tei", x.float(), w1[routing.indices].float()).chunk(2, -1)
        hidden = torch.nn.functional.silu(gate) * up * routing.values[..., None]
        wanted = torch.einsum("tei,tehi->th", hidden, w2[routing.indices].float())
        torch.testing.assert_close(got.float(), wanted, atol=0.01, rtol=0.02)
        ours = cb.quantize(x, "nvfp4")
    theirs = quantize(x.cpu(), Recipe.of(x, "nvfp4", None, None, "tensor"))
    assert torch.equal(ours.dequantize().cpu(), theirs.dequantize())


@pytest.mark.parametrize("name", ["e4m3", "e5m2"])
def test_ampere_converts_fp8_as_the_instructions_do(chip, name):
    """Every code is read, and every f16, which has all the ties, is written."""
    dtype = {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}[name]
    with chip("sm80") as device:
        a, b = (torch.zeros(256, 16, dtype=torch.bfloat16, device=device) for _ in "ab")
        codes = torch.arange(256, device=device).to(torch.uint8).view(dtype).expand(16, 256).contiguous()
        read = cb.build_gemm(c=name, d="f32", tile=(16, 64, 16))(a[:16], b.T, codes, beta=1.0)
        torch.testing.assert_close(read, codes.float(), rtol=0, atol=0, equal_nan=True)
        values = torch.arange(1 << 16, device=device).short().view(torch.float16).view(256, 256)
        written = cb.build_gemm(c="f16", d=name, tile=(64, 64, 16))(a, b.T, values, beta=1.0)
        finite = values.float().where(values.isfinite(), torch.nan)
        wanted = finite.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max).to(dtype)
        torch.testing.assert_close(written.float(), wanted.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("request_", "rule", "words"),
    [
        ({"arch": "sm80", "align_a": 1}, "align_a", "4, 8 or 16"),
        ({"arch": "sm90", "align_b": 2, "schedule": "KernelTmaWarpSpecializedPingpong"}, "align_b", "TMA"),
        ({"arch": "sm100", "schedule": f"{MIXED}1SmSm100", "align_a": 2}, "align_a", "TMA"),
        (
            {"arch": "sm100", "schedule": "KernelWarpSpecialized1SmSm100", "a": "e2m1"},
            "loader_types",
            "unpacked",
        ),
        ({"arch": "sm90", "schedule": "KernelMultistage", "mma": "wgmma"}, "mma_schedule", "warp MMA"),
        ({"arch": "sm90", "align_b": 2, "gather_a": True}, "index_form", "cp.async"),
        ({"arch": "sm80", "align_a": 2, "gather_a": True}, "index_layout", "16 aligned bytes"),
        ({"arch": "sm80", "all_reduce": "one_shot", "ranks": 2}, "all_reduce_arch", "sm80 lacks"),
        ({"arch": "sm80", "tile": (128, 256, 32)}, "registers", "fit without spilling"),
        ({"arch": "sm75"}, "bad_value", "no such target"),
        ({"arch": "gfx942"}, "bad_value", "AMD"),
    ],
    ids=str,
)
def test_a_refusal_has_a_fix_that_works(request_, rule, words):
    answer = cb.explain(**request_)
    assert [each for each in answer.violations if each.rule == rule and words in each.message], answer
    assert answer.fixes and all(cb.explain(**request_ | fix).legal for fix in answer.fixes)
