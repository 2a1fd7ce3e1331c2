"""TF32 operands that are not contiguous along K, which wgmma takes through its A's registers."""

import pytest
import torch
from proving import label, prove

import cutebuild as cb
from cutebuild.bench.cases import allowing_tf32
from cutebuild.ops import operands
from cutebuild.testing.expressions import EXPRESSIONS

TF32 = {"arch": "sm90", "a": "f32"}
PINGPONG = "KernelTmaWarpSpecializedPingpong"
REQUESTS = [
    {"layout_b": "row", "tile": (128, 24, 32), "cluster": (1, 2), "bias": "f32"},
    {"layout_a": "col", "tile": (128, 16, 48), "schedule": PINGPONG, "d": "bf16"},
]
MORE = [
    {"layout_b": "row"},
    {"layout_a": "col", "d": "bf16", "c": "f32"},
    {"layout_b": "row", "tile": (192, 64, 16), "split_k": 2, "reduction": "cluster"},
    {"layout_b": "row", "tile": (64, 64, 64), "warp_policy": "full_col", "scheduler": "stream_k"},
    {"layout_b": "row", "tile": (256, 128, 32), "epilogue": EXPRESSIONS["row_amax"]},
    {"layout_a": "col", "tile": (64, 32, 32), "epilogue": "swiglu", "valid_rows": True},
]


@pytest.mark.parametrize(
    "request_", [*REQUESTS, *(pytest.param(x, marks=pytest.mark.sweep) for x in MORE)], ids=label
)
def test_matches_float64(chip, request_):
    gemm = prove(chip, TF32 | request_)
    assert gemm.plan.parts.mma.name == "TransposingWgmma"
    assert gemm.plan.swap_ab == ("layout_b" in request_)


def test_it_rounds_to_the_nearest_as_shared_memory_does(chip):
    """An MMA by itself would cut off the last 13 bits."""
    values = torch.randn(32, 24, generator=torch.Generator().manual_seed(0))
    bits = values.view(torch.int32)
    nearest = (bits + 0xFFF + (bits >> 13 & 1) & ~0x1FFF).view(torch.float32)
    with chip("sm90") as device:
        gemm, bias = cb.build_gemm(**TF32, **REQUESTS[0]), torch.zeros(24, device=device)
        assert torch.equal(gemm(torch.eye(32, device=device), values.to(device), bias=bias).cpu(), nearest)


@pytest.mark.parametrize(
    ("layouts", "copied"),
    [
        ("rr", []),
        *(pytest.param(*x, marks=pytest.mark.sweep) for x in (("cc", []), ("cr", ["a"]))),
    ],
)
def test_the_operators_copy_only_the_smaller_of_two_transposed_operands(chip, monkeypatch, layouts, copied):
    seen, copy = [], operands._copy
    monkeypatch.setattr(operands, "_copy", lambda spec, *rest: seen.append(spec.keyword) or copy(spec, *rest))
    with chip("sm90") as device, allowing_tf32():
        a, b = (torch.randint(-9, 9, shape).float().to(device) for shape in ((8, 40), (40, 72)))
        views = [
            x if layout == "r" else x.T.contiguous().T for x, layout in zip((a, b), layouts, strict=True)
        ]
        assert torch.equal(cb.matmul(*views), a @ b)
    assert seen == copied
