"""Structured sparsity against float64, on every MMA that has it."""

import pytest
import torch
from proving import label, prove

import cutebuild as cb

TMA, SPARSE = "KernelTmaWarpSpecialized", "KernelSparseTmaWarpSpecialized"
NT = {"layout_a": "col", "layout_b": "row"}

HOPPER = [
    {"tile": (128, 128, 128)},
    {"schedule": f"{TMA}Pingpong", "a": "f16", "tile": (128, 48, 64), "cluster": (1, 2), **NT},
    {"a": "f32", "tile": (192, 64, 32), "cluster": (1, 3), "split_k": 3},
    {"a": "e4m3", "b": "e5m2", "tile": (128, 256, 128), "bias": "f32", "swap_ab": True},
    {"a": "s8", "b": "u8", "tile": (64, 64, 64)},
    {"mma": "warp", "tile": (64, 64, 64)},
    {"mma": "warp", "a": "f16", "tile": (32, 48, 128), **NT},
    {"mma": "warp", "a": "tf32", "tile": (64, 32, 64)},
    {"mma": "warp", "a": "e4m3", "tile": (64, 64, 128)},
    {"mma": "warp", "a": "u8", "b": "s8", "tile": (32, 64, 64)},
]
BLACKWELL = [
    {"schedule": f"{SPARSE}2SmSm100", "tile": (256, 256, 64), "cluster": (2, 2)},
    {"schedule": f"{SPARSE}1SmSm100", "a": "tf32", "tile": (128, 64, 64), **NT},
    {"schedule": f"{SPARSE}1SmSm100", "a": "e2m3", "b": "e4m3", "tile": (128, 64, 256)},
    {"schedule": f"{SPARSE}2SmNvf4Sm100", "tile": (256, 192, 256)},
    {"schedule": f"{SPARSE}1SmMxf8f6f4Sm100", "a": "mxfp4", "b": "mxfp8", "tile": (128, 128, 256)},
    {"schedule": f"{SPARSE}Nvf4Sm120", "tile": (64, 64, 128)},
    {"schedule": f"{SPARSE}Mxf8f6f4Acc2x4Sm120", "a": "mxfp8", "tile": (128, 128, 256)},
]
REQUESTS = [*({"arch": "sm90", "sparse": True, **request} for request in HOPPER), *BLACKWELL]


@pytest.mark.parametrize(
    ("seed", "request_"), [pytest.param(*case, id=label(case[1])) for case in enumerate(REQUESTS)]
)
def test_matches_float64(chip, seed, request_):
    gemm = prove(chip, request_, seed=seed)
    assert gemm.plan.sparse and gemm.resources.smem_bytes == gemm.plan.smem_bytes


@pytest.mark.parametrize("size", [(1, 1, 1), (5, 9, 67, 2, 2), (3, 8, 0)], ids=str)
def test_any_size(chip, size):
    prove(chip, REQUESTS[0], size)


@pytest.mark.parametrize("tile", [(256, 128, 256), (128, 128, 128)])
def test_sparse_nvfp4_on_a_geforce_builds_or_names_tiles_that_do(tile):
    request = {"arch": "sm_120", "a": "nvfp4", "sparse": True, "tile": tile}
    answer = cb.explain(**request)
    fix = {} if answer.legal else next(fix for fix in answer.fixes if "tile" in fix)
    assert "mma.sp" in cb.build_gemm(**request | fix).ptx


def test_linear_takes_a_compressed_weight(chip):
    with chip("sm90", sms=2) as device:
        torch.manual_seed(0)
        x, w, bias = (
            torch.randint(-2, 3, shape).bfloat16().to(device) for shape in ((2, 5, 70), (72, 70), (72,))
        )
        w = cb.prune(w)
        want = torch.nn.functional.linear(x.double(), w.double(), bias.double()).relu().bfloat16()
        packed = cb.compress(w)
        assert torch.equal(cb.linear(x, packed, bias, "relu"), want)
        compiled = torch.compile(
            lambda x: cb.linear(x, packed, bias, "relu"), fullgraph=True, backend="aot_eager"
        )
        assert torch.equal(compiled(x), want)


def test_the_wrong_operands_are_refused(chip):
    with chip("sm90", sms=2) as device:
        sparse, dense = cb.build_gemm(**REQUESTS[0]), cb.build_gemm(arch="sm90")
        w = cb.prune(torch.ones(64, 64, dtype=torch.bfloat16, device=device))
        for gemm, a, b, words in [
            (sparse, w, w.T, "a is not compressed"),
            (sparse, cb.compress(w).T, w.T, "sparse along M"),
            (sparse, cb.compress(w.half()), w.T, "a Compressed of f16"),
            (sparse, cb.compress(w), cb.compress(w).T, "swap_ab=True"),
            (dense, cb.compress(w), w.T, "build with sparse=True"),
        ]:
            with pytest.raises((TypeError, ValueError), match=words):
                gemm(a, b)
