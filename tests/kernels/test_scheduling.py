"""What the schedulers promise beyond one right answer."""

import pytest
import torch
from proving import label, prove

import cutebuild as cb
from cutebuild.testing import assert_correct
from cutebuild.testing.operands import Operands

SMALL = {"arch": "sm90", "tile": (128, 32, 32), "cluster": (1, 1)}


def integers(*shape, device):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).to(device).bfloat16()


@pytest.mark.parametrize("options", [{"group_by": "m"}, {"valid_rows": True}], ids=label)
def test_more_groups_than_a_warp_reads_at_once(chip, options):
    prove(chip, SMALL | options, (300 if "group_by" in options else 20, 24, 16, 70))


def test_a_list_longer_than_one_launch_takes(chip):
    prove(chip, SMALL | {"group_by": "list"}, (40, 40, 40, 19))


@pytest.mark.parametrize(
    "options",
    [{"split_k": 5}, {"split_k": 3, "reduction": "cluster"}, {"scheduler": "stream_k"}],
    ids=label,
)
def test_a_split_sum_repeats_bit_for_bit_whoever_finishes_first(chip, options):
    results = []
    for seed in range(3):
        with chip("sm90", sms=6, seed=seed) as device:
            torch.manual_seed(0)
            a, b = (torch.randn(rows, 400).bfloat16().to(device) for rows in (100, 32))
            results.append(cb.build_gemm(**SMALL, d="f32", **options)(a, b.T))
            assert torch.equal(results[-1], results[0])
            torch.testing.assert_close(results[-1], a.float() @ b.float().T, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("depth", [1, 3, 12])
def test_stores_held_for_the_next_tile_leave_however_short_that_is(chip, depth):
    with chip("sm90"):
        assert_correct(
            cb.build_gemm(arch="sm90", tile=(128, 256, 16), cluster=(1, 1)),
            (250, 517, 16 * depth),
            max_sms=2,
        )


def test_rows_loaded_in_place_of_those_past_the_edge_count_for_nothing(chip):
    """They are the operand's first rows, and here the only large ones."""
    fused = cb.epilogue.amax(cb.epilogue.acc * cb.epilogue.column_vector("keep"), "largest")
    with chip("sm90") as device:
        a, b, largest = (
            torch.ones(140, 16, device=device),
            torch.ones(40, 16, device=device),
            torch.zeros((), device=device),
        )
        a[:128] = 1000
        keep = (torch.arange(140, device=device) >= 128).float()
        gemm = cb.build_gemm(**SMALL, epilogue=fused)
        gemm(Operands(device).matrix(a, "bf16", "row"), b.bfloat16().T, keep=keep, largest=largest)
        assert torch.equal(largest, torch.tensor(16.0, device=device))


@pytest.mark.parametrize(
    "request_",
    [
        {"arch": "sm100", "d": "mxfp8", "layout_d": "col", "tile": (128, 64, 16)},
        {"arch": "sm120", "d": "mxfp8", "layout_d": "col", "tile": (64, 64, 16), "swap_ab": True},
        {"arch": "sm120", "sparse": True, "tile": (64, 64, 128)},
        pytest.param({"arch": "sm120", "sparse": True, "tile": (128, 256, 64)}, marks=pytest.mark.sweep),
        pytest.param({"arch": "sm100", "sparse": True, "tile": (128, 64, 128)}, marks=pytest.mark.sweep),
    ],
    ids=label,
)
def test_a_count_of_rows_moves_no_scales_or_metadata(chip, request_):
    """Their layouts follow from the tensor's own M."""
    with chip(request_["arch"]) as device:
        count = torch.tensor([40], dtype=torch.int32, device=device)
        assert_correct(cb.build_gemm(**request_, valid_rows=True), (288, 136, 256, 1), valid_rows=count)
