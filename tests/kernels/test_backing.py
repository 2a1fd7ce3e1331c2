"""Tensors that look like 128 KiB to Blackwell's TMA and have less memory. The simulator checks every map."""

import pytest
import torch
from ptxsim import BadAddress, simulating

import cutebuild as cb
from cutebuild.runtime import backing
from cutebuild.testing import assert_correct

SM100 = {"arch": "sm100", "tile": (128, 32, 64), "cluster": (1, 1)}
K_GROUPS = {"group_by": "k", "layout_a": "col", "layout_b": "row"}
FAR = 1 << 15  # elements: half of the 128 KiB


def small(*shape, device):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(0)).to(device, torch.bfloat16)


def strided(shape, strides, device):
    """With no memory past its last element."""
    count = 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
    return small(count, device=device).as_strided(shape, strides)


VIEWS = {
    "broadcast rows": lambda device: strided((1100, 64), (0, 1), device),
    "overlapping rows": lambda device: strided((1100, 64), (8, 1), device),
    "the last columns of a buffer": lambda device: small(16, 4096, device=device)[:, -64:],
    "distant batches": lambda device: strided((2, 8, 64), (FAR, 64, 1), device),
    "the last of several launches": lambda device: strided((2, 3, 2, 64), (3 * FAR, 64, FAR, 1), device),
}


@pytest.mark.parametrize("view", VIEWS)
def test_an_operand(chip, view):
    with chip("sm100") as device:
        gemm, x, w = cb.build_gemm(**SM100), VIEWS[view](device), small(32, 64, device=device)
        for _ in range(2):
            assert torch.equal(gemm(x, w.T), x @ w.T)
        assert torch.equal(gemm(w, x.mT[..., :8]), w @ x.mT[..., :8])


def test_a_result_keeps_what_lies_between_its_rows(chip):
    with chip("sm100") as device:
        x, w, buffer = (
            small(16, 64, device=device),
            small(32, 64, device=device),
            small(16, 4096, device=device),
        )
        wanted = torch.cat([buffer[:, :-32], x @ w.T], 1)
        cb.build_gemm(**SM100)(x, w.T, out=buffer[:, -32:])
        assert torch.equal(buffer, wanted)


def test_a_list(chip):
    with chip("sm100") as device:
        x, w = VIEWS["the last columns of a buffer"](device), small(32, 64, device=device)
        outs = [strided((16, 32), (4096, 1), device) for _ in range(2)]
        cb.build_gemm(**SM100, group_by="list")([x, x], [w.T, -w.T], out=outs)
        assert torch.equal(outs[0], x @ w.T) and torch.equal(outs[1], -outs[0])


@pytest.mark.parametrize("request_", [SM100, {"arch": "sm120", "tile": (32, 32, 64)}], ids=["sm100", "sm120"])
def test_groups_along_k(chip, request_):
    with chip(request_["arch"]):
        assert_correct(cb.build_gemm(**request_, **K_GROUPS), (40, 24, 100, 3))


def test_a_tensor_with_enough_memory_is_not_moved():
    with simulating("sm100") as simulator:
        x, w = small(17, 4096, device="cpu")[:16, 64:128], small(32, 64, device="cpu")
        cb.build_gemm(**SM100)(x, w.T)
    assert x.data_ptr().to_bytes(8, "little") in simulator.launches[0].parameters[0]


@pytest.mark.parametrize("view", VIEWS)
def test_the_simulator_finds_an_operand_that_is_not_moved(monkeypatch, view):
    monkeypatch.setattr(backing, "needs", lambda *call: [])
    with simulating("sm100"), pytest.raises(BadAddress, match="Blackwell may touch 131,072"):
        cb.build_gemm(**SM100)(VIEWS[view]("cpu"), small(32, 64, device="cpu").T)
