"""A result that we allocate is zero past its last group or valid row. A caller's `out` keeps those rows."""

import pytest
import torch
from abi_machine import following_the_abi, without_arguments
from exact import ends, product, small
from proving import label

import cutebuild as cb
from cutebuild.runtime import allocate


@pytest.fixture(autouse=True)
def leftovers(monkeypatch):
    """New results hold what an earlier tensor left behind."""
    allocator = allocate.allocator

    def dirty(*arguments, **keywords):
        make = allocator(*arguments, **keywords)

        def made():
            result = make()
            data = getattr(result, "data", result)
            data.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[data.itemsize]).fill_(0x77)
            return result

        return made

    monkeypatch.setattr(allocate, "allocator", dirty)


def test_f05_the_tail_does_not_set_a_later_scale(chip):
    with chip("sm90") as device:
        x, w = small(8, 64, device=device), small(2, 32, 64, device=device)
        expected = torch.cat([product(x[:3], w[0].T), product(x[3:6], w[1].T), x.new_zeros(2, 32)])
        result = cb.grouped_matmul(x, w.mT, ends(device, 3, 6))
        assert torch.equal(result, expected)
        assert torch.equal(*(cb.quantize(y.cpu(), "nvfp4").dequantize() for y in (result, expected)))
        assert torch.equal(cb.grouped_matmul(w, x.T, ends(device, 3, 6)), expected.T)
        untouched = cb.grouped_matmul(x, w.mT, ends(device, 3, 6), zero_rest=False)[6:]
        assert torch.equal(untouched.view(torch.int16), torch.full((2, 32), 0x77, device=device).short())


REQUESTS = [
    {"arch": "sm90", "group_by": "m", "d": "f32", "align_d": 1, "epilogue": "swiglu"},
    {"arch": "sm90", "valid_rows": True, "layout_d": "col", "tile": (64, 64, 64)},
    {"arch": "sm100", "group_by": "m", "d": "mxfp8", "scheduler": "clc", "tile": (128, 64, 64)},
    {"arch": "sm120", "valid_rows": True, "d": "mxfp4", "layout_d": "col"},
]


@pytest.mark.parametrize("request_", REQUESTS, ids=label)
def test_kernels_zero_the_tail_themselves(chip, request_):
    with chip(request_["arch"]) as device:
        gemm, m = cb.build_gemm(**request_), 5000 if device == "cuda" else 300
        x, w = small(m, 64, device=device), small(2, 74, 64, device=device)
        for first, last in ((0, 0), (5, 141), (m, m)):
            counts = ends(device, first, last)
            result = gemm(x, w.mT, **{gemm.plan.counts: counts})
            values = result.dequantize() if isinstance(result, cb.Quantized) else result
            if gemm.plan.group_by:
                head, tails = values[:last], [values[last:]]
            else:
                head, tails = values[1, :last], [values[0, first:], values[1, last:]]
            assert all(torch.equal(tail, torch.zeros_like(tail)) for tail in tails)
            assert torch.equal(head.isfinite().all(-1) & head.any(-1), torch.ones(last, device=device).bool())


def test_out_keeps_its_tail_and_an_older_export_is_cleared_by_the_host():
    x, w, offs = small(8, 64), small(2, 32, 64), ends("cpu", 3, 6)
    with following_the_abi("sm90"):
        for lacking in ((), ("zero_rest", "fault_word")):
            gemm = without_arguments(lacking, group_by="m")
            assert gemm(x, w.mT, offs=offs).any(-1).tolist() == [True] * 6 + [False] * 2
            assert gemm(x, w.mT, offs=offs, zero_rest=False)[6:].all()
            assert gemm(x, w.mT, offs=offs, out=x.new_ones(8, 32))[6:].all()
            with pytest.raises(TypeError, match="zero out first"):
                gemm(x, w.mT, offs=offs, out=x.new_ones(8, 32), zero_rest=True)


def test_a_repeated_call_keeps_its_own_zero_rest():
    x, w, offs = small(8, 64), small(2, 32, 64), ends("cpu", 3, 6)
    with following_the_abi("sm90"):
        for zero_rest in (False, True, False, True):
            assert cb.grouped_matmul(x, w.mT, offs, zero_rest=zero_rest)[6:].any() != zero_rest


def test_no_groups_and_no_k():
    with following_the_abi("sm90"):
        assert not cb.grouped_matmul(small(8, 64), small(0, 64, 32), ends("cpu")).any()
        result = cb.grouped_matmul(small(8, 0), small(2, 0, 32), ends("cpu", 3, 6), bias=torch.ones(32))
        assert result[:, 0].tolist() == [1] * 6 + [0] * 2
