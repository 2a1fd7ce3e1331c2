"""No loop over stages waits for a fence, or empties a cache, beyond its own CTA.

In PTX such a fence can be a mere scope on an mbarrier operation, so these tests read the machine code.
"""

import re

import pytest
import sass
from proving import label

import cutebuild as cb
from cutebuild.runtime.compile import compile_program
from cutebuild.runtime.program import GemmProgram
from cutebuild.spec import geometry, widening

WIDE_FENCE = r"\bMEMBAR\.\w+\.(?!CTA)|\bCCTL\.IVALL|\bUCGABAR|ERRBAR"
WIDENED_STORE = r"\bSTS\.128\b"
TMEM_LOAD = r"\bLDTM\b"
WEIGHT_ONLY, DECODE = {"a": "bf16", "b": "int4"}, {"problem": (16, 4096, 14336)}
BLOCKWISE = {"a": "fp8_1x128", "b": "fp8_128x128"}
QUICK = [
    {"arch": "sm100", **WEIGHT_ONLY},
    {"arch": "sm100", **WEIGHT_ONLY, **DECODE},
    {"arch": "sm103", "a": "nvfp4"},
    {"arch": "sm120", **BLOCKWISE},
    {"arch": "sm90", **DECODE},
]
FAMILIES = [
    {},
    {"a": "e4m3"},
    {"a": "bf16", "b": "nvfp4"},
    {"sparse": True},
    {"grouped": True},
    {"all_reduce": "two_shot", "ranks": 2},
    {"scheduler": "stream_k"},
    WEIGHT_ONLY,
    BLOCKWISE,
]
BLOCK_SCALED = [{"a": "nvfp4"}, {"a": "mxfp8"}, {"a": "nvfp4", "sparse": True}]
ALL = [
    {"arch": arch, **family, **size}
    for arch in ("sm90", "sm100", "sm103", "sm120")
    for family in (
        FAMILIES if arch == "sm90" else BLOCK_SCALED if arch == "sm103" else FAMILIES + BLOCK_SCALED
    )
    for size in ({}, DECODE)
]


def fences(plan, cubin, kind=WIDE_FENCE):
    listing, markers = sass.Listing(cubin), [sass.MMA, sass.LOAD]
    if widening.converted_columns(plan):
        markers.append(sass.TMEM_STORE)
    elif any(widening.converted_tile(plan, x) for x in "ab"):
        markers.append(WIDENED_STORE)
    if plan.mma == "tcgen05" and geometry.scales_int4_sums(plan):
        markers.append(TMEM_LOAD)
    loops = [listing.innermost_loops(marker) for marker in markers]
    assert all(loops)
    inside = (listing.code[at] for each in loops for loop in each for at in loop)
    return {text for text in inside if re.search(kind, text)}


@pytest.mark.parametrize(
    "request_",
    [*QUICK, *(pytest.param(x, marks=pytest.mark.sweep) for x in ALL if x not in QUICK)],
    ids=label,
)
def test_a_default_kernel_has_no_wide_fence_in_a_stage(request_):
    gemm = cb.build_gemm(**request_)
    assert fences(gemm.plan, gemm.cubin) == set()


def test_converting_into_tensor_memory_takes_no_membar_at_all():
    gemm = cb.build_gemm(arch="sm100", **WEIGHT_ONLY, **DECODE)
    assert gemm.plan.parts.mma.name == "TmemAUmma"
    assert fences(gemm.plan, gemm.cubin, "MEMBAR") == set()


@pytest.mark.sweep
@pytest.mark.parametrize("size", [{}, DECODE], ids=["large", "decode"])
@pytest.mark.parametrize("b", ["int4", "int4_96"])
def test_int4_on_sm100s_fp8_mma_takes_no_membar_at_all(b, size):
    gemm = cb.build_gemm(arch="sm100", a="e4m3", b=b, **size)
    assert gemm.plan.widened == "e4m3"
    assert fences(gemm.plan, gemm.cubin, "MEMBAR") == set()


def test_a_release_to_the_cluster_would_be_found(monkeypatch):
    from cutebuild.collectives import pipelines, ptx

    def arrive(barrier, only_if, rank):
        ptx.asm("mbarrier.arrive.release.cluster.shared::cta.b64 _, [$0];", barrier, only_if=only_if)

    monkeypatch.setattr(pipelines, "arrive", arrive)
    plan = cb.select(arch="sm100", **WEIGHT_ONLY, tile=(128, 16, 64))
    assert "MEMBAR.ALL.GPU" in " ".join(fences(plan, compile_program(GemmProgram(plan)).cubin))
