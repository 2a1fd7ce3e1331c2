"""Bad operands are refused by name, before any launch."""

import numpy as np
import pytest
import torch
from abi_machine import following_the_abi, uncompiled

import cutebuild as cb


def bf16(*shape):
    return torch.zeros(shape, dtype=torch.bfloat16)


def shifted(rows, columns):
    return bf16(rows * columns + 1)[1:].view(rows, columns)


def nvfp4(*shape, **options):
    return cb.quantize(torch.ones(shape), "nvfp4", **options)


SHARED = bf16(16, 16)
DENSE = {
    "dtype": ({"a": torch.zeros(16, 16)}, TypeError, r"a is a tensor of torch.float32.*built for bf16"),
    "out dtype": ({"out": torch.zeros(16, 16)}, TypeError, r"out is a tensor of torch.float32"),
    "bias dtype": ({"bias": torch.zeros(16)}, TypeError, r"bias is a tensor of torch.float32"),
    "numpy": ({"b": np.zeros((16, 16))}, TypeError, r"b must be a dense torch.Tensor .* not ndarray"),
    "none": ({"a": None}, TypeError, r"a must be .* not NoneType"),
    "sparse": ({"a": bf16(16, 16).to_sparse()}, TypeError, r"a .*(sparse|dense)"),
    "scalar": ({"a": bf16()}, ValueError, r"at least one dimension"),
    "k": ({"b": bf16(8, 16)}, ValueError, r"K is both 16 and 8.*pass its \.T"),
    "batches": ({"a": bf16(2, 16, 16), "b": bf16(3, 16, 16).mT}, ValueError, r"batches do not broadcast"),
    "out shape": ({"out": bf16(8, 16)}, ValueError, r"out has shape \(8, 16\).*\(16, 16\)"),
    "c shape": ({"c": bf16(8, 16), "beta": 1}, ValueError, r"c has shape \(8, 16\)"),
    "bias shape": ({"bias": bf16(8)}, ValueError, r"bias has shape \(8,\)"),
    "bias along m": ({"bias": bf16(16, 1)}, ValueError, r"bias has shape \(16, 1\)"),
    "layout": ({"b": bf16(16, 16)}, ValueError, r"b has strides \(16, 1\).*layout_b='row'"),
    "gaps": ({"a": bf16(16, 32)[:, ::2]}, ValueError, r"a has strides \(32, 2\).*a.contiguous\(\)"),
    "pitch": (
        {"a": bf16(16, 12), "b": bf16(16, 16).T[:12]},
        ValueError,
        r"a has .*16 bytes: pad K from 12 to 16",
    ),
    "batch pitch": ({"a": bf16(2, 260)[:, :256].view(2, 16, 16)}, ValueError, r"a has .*520 bytes"),
    "out pitch": ({"b": bf16(50257, 16).T, "out": bf16(16, 50257)}, ValueError, r"out has .*to 50264"),
    "a address": ({"a": shifted(16, 16)}, ValueError, r"a starts 2 bytes past a 16-byte boundary"),
    "b address": ({"b": shifted(16, 16).T}, ValueError, r"b starts 2 bytes past a 16-byte boundary"),
    "out address": ({"out": shifted(16, 16)}, ValueError, r"out starts 2 bytes past a 16-byte boundary"),
    "expanded out": (
        {"out": bf16(1, 16).expand(16, 16)},
        ValueError,
        r"out has strides \(0, 1\).*share memory",
    ),
    "out is a": ({"a": SHARED, "out": SHARED}, ValueError, r"out shares memory with a"),
    "out is b": ({"b": SHARED.T, "out": SHARED}, ValueError, r"out shares memory with b"),
    "out holds bias": ({"bias": SHARED[3], "out": SHARED}, ValueError, r"out shares memory with bias"),
    "c is a row of out": (
        {"c": SHARED[0], "beta": 1, "out": SHARED},
        ValueError,
        r"out shares memory with c",
    ),
    "beta alone": ({"beta": 0.5}, ValueError, r"beta is 0.5 and there is no c"),
    "tensor alpha": ({"alpha": torch.ones(())}, TypeError, r"alpha must be a number.*item"),
    "unknown keyword": ({"scale": 2}, TypeError, r"scale was given"),
    "grad and out": (
        {"a": bf16(16, 16).requires_grad_(), "out": bf16(16, 16)},
        ValueError,
        r"a requires grad",
    ),
    "quantized": ({"a": nvfp4(16, 16)}, TypeError, r"a is a Quantized of nvfp4.*built for bf16"),
    "too many rows": (
        {"a": bf16(1, 16).expand(2**31, 16), "b": bf16(1, 16).T},
        ValueError,
        r"M is 2147483648.*limit",
    ),
}


@pytest.mark.parametrize(("changes", "error", "message"), DENSE.values(), ids=DENSE)
def test_dense(changes, error, message):
    good = {"a": bf16(16, 16), "b": bf16(16, 16).T}
    with following_the_abi("sm90") as stand_in:
        gemm = uncompiled(c="bf16", bias="bf16")
        gemm(**good)
        gemm(**good, out=bf16(16, 16))  # a remembered call must not excuse the next
        with pytest.raises(error, match=message):
            gemm(**good | changes)
    assert len(stand_in.launches) == 2


def wrapped(rows, k):
    scales = torch.zeros(rows, k // 16, dtype=torch.uint8)
    return cb.Quantized(torch.zeros(rows, k // 2, dtype=torch.uint8), scales, "nvfp4", scale_layout="linear")


MX = cb.quantize(torch.ones(64, 64), "mxfp4")
QUANTIZED = {
    "plain": ({"a": bf16(64, 64)}, TypeError, r"a is a tensor of torch.bfloat16.*cutebuild.quantize"),
    "no scales": ({"a": nvfp4(64, 64).data}, TypeError, r"pass a Quantized of nvfp4"),
    "format": ({"a": MX}, TypeError, r"a is a Quantized of mxfp4.*built for nvfp4"),
    "blocks along n": ({"b": nvfp4(64, 64)}, ValueError, r"b has its scale blocks along N.*with \.T"),
    "blocks along m": ({"a": nvfp4(64, 64).T}, ValueError, r"a has its scale blocks along M"),
    "packed along m": ({"a": nvfp4(64, 64).T.contiguous().T}, ValueError, r"contiguous along K"),
    "232-byte rows": ({"a": wrapped(8, 464), "b": wrapped(256, 464).T}, ValueError, r"pad K from 464 to 480"),
    "odd k": ({"a": nvfp4(8, 33), "b": nvfp4(8, 33).T}, ValueError, r"pad K with zeros to 34"),
    "undeclared c": ({"c": bf16(64, 64)}, TypeError, r"c was given.*did not declare"),
    "undeclared bias": ({"bias": bf16(64)}, TypeError, r"bias was given.*did not declare"),
    "undeclared scale": ({"out_global_scale": 2.0}, TypeError, r"out_global_scale was given"),
    "reserved keyword": ({"a_global_scale": torch.ones(())}, TypeError, r"a_global_scale was given"),
}


@pytest.mark.parametrize(("changes", "error", "message"), QUANTIZED.values(), ids=QUANTIZED)
def test_quantized(changes, error, message):
    good = {"a": nvfp4(64, 64), "b": nvfp4(64, 64).T}
    with following_the_abi("sm100") as stand_in, pytest.raises(error, match=message):
        uncompiled(a="nvfp4")(**good | changes)
    assert stand_in.launches == []


def test_unpacked_fp4_needs_runs_of_128():
    x, w = cb.quantize(torch.ones(8, 2880), "mxfp8"), cb.quantize(torch.ones(8, 2880), "mxfp4")
    with following_the_abi("sm100"), pytest.raises(ValueError, match=r"b has K = 2880.*to 2944"):
        uncompiled(a="mxfp8", b="mxfp4")(x, w.T)


def test_an_integer_kernel_refuses_a_fractional_alpha():
    a = torch.zeros(16, 16, dtype=torch.int8)
    with following_the_abi("sm90"), pytest.raises(ValueError, match=r"alpha is 0\.5.*integers"):
        uncompiled(a="s8")(a, a.T, alpha=0.5)


def test_cpu_tensors_are_refused_even_after_a_stand_in_took_them():
    gemm, a = uncompiled(arch="sm90"), bf16(16, 16)
    with following_the_abi("sm90"):
        gemm(a, a.T)
    with pytest.raises(ValueError, match="a is on cpu"):
        gemm(a, a.T)


@pytest.mark.parametrize(("built", "local"), [("sm100", "sm103"), ("sm120", "sm121"), ("sm100", "sm90")])
def test_another_chip_is_refused(built, local):
    a = bf16(16, 16)
    with following_the_abi(local), pytest.raises(ValueError, match=f"build it with arch='{local}'"):
        uncompiled(arch=built)(a, a.T)


def test_tensors_on_two_gpus_are_refused():
    a, w = bf16(16, 16), bf16(16, 16)
    with following_the_abi("sm90") as stand_in:
        stand_in.elsewhere[w.data_ptr()] = 1
        with pytest.raises(ValueError, match="a is on cuda:0 and b is on cuda:1"):
            uncompiled()(a, w.T)
