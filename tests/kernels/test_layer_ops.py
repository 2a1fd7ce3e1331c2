"""Sums, column pairs and ranges, joins and aligned matrices: each with every mainloop and form of groups."""

import pytest
import torch
from proving import MAINLOOPS, NT, label, prove, tagged

import cutebuild as cb
from cutebuild.testing.expressions import EXPRESSIONS

OPTIONS = [
    ("sums", {}),
    ("sums", {"group_by": "m", "swap_ab": True}),
    ("sums", {"group_by": "list", "layout_d": "col"}),
    ("sums", {"group_by": "k", "split_k": 2, **NT}),
    ("residual_and_squares", {"swap_ab": True, "scheduler": "stream_k"}),
    ("wide_sums", {"valid_rows": True}),
    ("qkv", {}),
    ("qkv", {"swap_ab": True}),
    ("odd_ranges", {"layout_c": "col", "layout_d": "col"}),
    ("expert_backward", {"group_by": "m", "layout_b": "row"}),
    ("expert_backward", {"group_by": "m", "swap_ab": True}),
    ("limited_backward", {}),
    ("limited_backward", {"swap_ab": True, "d": "f32"}),
    ("recomputed_backward", {"bias": "bf16"}),
    ("saving_interleaved", {"group_by": "m"}),
]
IN_EVERY_RUN = [4, 0, 2, 3, 0, 5, 0, 3, 2, 0, 4, 1, 3, 5, 1]  # each option's mainloop


def cases():
    for i, (name, options) in enumerate(OPTIONS):
        for j, mainloop in enumerate(MAINLOOPS):
            request, marks = tagged(mainloop | options), () if j == IN_EVERY_RUN[i] else pytest.mark.sweep
            yield pytest.param(i + j, name, request, id=f"{name}-{label(request)}", marks=marks)


@pytest.mark.parametrize(("seed", "name", "request_"), list(cases()))
def test_matches_float64(chip, seed, name, request_):
    prove(chip, request_ | {"epilogue": EXPRESSIONS[name]}, seed=seed)


@pytest.mark.parametrize("name", ["sums", "residual_and_squares", "qkv", "expert_backward"])
@pytest.mark.parametrize("m", [1, 2000])
def test_the_kernels_that_are_chosen_for_large_products(chip, name, m):
    if chip.simulates("sm90"):
        pytest.skip("needs an sm90 GPU")
    request = {"arch": "sm90", "epilogue": EXPRESSIONS[name], "problem": (m, 4096, 2048)}
    prove(chip, request, request["problem"])


def test_sums_repeat_bit_for_bit_whichever_tile_comes_last(chip):
    """There are so many tiles that the records are added in more than one level."""
    m, n = (70, 1200) if chip.simulates("sm90") else (5000, 9000)
    request = {"arch": "sm90", "tile": (64, 16, 32), "cluster": (1, 1), "swap_ab": False, "d": "f32"}
    runs = []
    for sms in (1, 5) if chip.simulates("sm90") else (7, 64, 132, 132):
        with chip("sm90", sms=sms, seed=sms) as device:
            torch.manual_seed(0)
            a, b = (torch.randn(rows, 32).to(device, torch.bfloat16) for rows in (m, n))
            shapes = {"total": (), "by_row": (m,), "by_column": (n,)}
            sums = {name: torch.zeros(shape, device=device) for name, shape in shapes.items()}
            d = cb.build_gemm(**request, epilogue=EXPRESSIONS["sums"])(a, b.T, **sums, max_sms=sms).double()
            wanted = {"total": d.sum(), "by_row": d.sum(1), "by_column": d.sum(0)}
            torch.testing.assert_close(sums, wanted, rtol=1e-5, atol=1e-2, check_dtype=False)
            runs.append(sums)
            torch.testing.assert_close(sums, runs[0], rtol=0, atol=0)
