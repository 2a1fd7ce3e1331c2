"""An operator's narrow result is as good as quantising the true product, whatever that one's size."""

import pytest
import torch
import torch.nn.functional as F
from abi_machine import following_the_abi

import cutebuild as cb

OFFS = torch.tensor([3, 6], dtype=torch.int32)


def operands(size, device="cpu"):
    """Integers times a power of two, so that f32 holds their sums exactly."""
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randint(-8, 9, (rows, 64), generator=generator).bfloat16() for rows in (8, 64))
    return (size * x).to(device), w.to(device)


def experts(w):
    return w.view(2, 32, 64).mT


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


# Ours, and the true product of f32 operands.
CALLS = {
    "linear": (cb.linear, F.linear),
    "vector": (lambda x, w, **to: cb.matmul(x[0], w.T, **to), lambda x, w: x[0] @ w.T),
    "batch": (lambda x, w, **to: cb.matmul(x, experts(w), **to), lambda x, w: x @ experts(w)),
    "epilogue": (
        lambda x, w, **to: cb.linear(x, w, x[0], "relu", scale_a=0.5, **to),
        lambda x, w: (x @ w.T / 2 + x[0]).relu(),
    ),
    "requires grad": (lambda x, w, **to: cb.linear(x.clone().requires_grad_(), w, **to), F.linear),
    "compiled": (lambda x, w, **to: compiled(cb.linear)(x, w, **to), F.linear),
    "groups with a tail": (
        lambda x, w, **to: cb.grouped_matmul(x, experts(w), OFFS, **to),
        lambda x, w: F.pad(torch.cat([x[:3] @ w[:32].T, x[3:6] @ w[32:].T]), (0, 0, 0, 2)),
    ),
    "groups of K": (
        lambda x, w, **to: cb.grouped_matmul(x.T, w[:8], OFFS, **to),
        lambda x, w: torch.stack([x[:3].T @ w[:3], x[3:6].T @ w[3:6]]),
    ),
    "a list": (lambda x, w, **to: cb.grouped_matmul([w, x], [w.T, w.T], **to)[1], F.linear),
}


@pytest.mark.parametrize(("format", "size"), [("nvfp4", 2.0**-20), ("nvfp4", 2.0**20), ("e2m3", 2.0**-20)])
@pytest.mark.parametrize("name", CALLS)
def test_f07_the_operators_find_the_scale(name, format, size):
    (ours, true), (x, w) = CALLS[name], operands(size)
    with following_the_abi("sm100"):
        got = ours(x, w, out_dtype=format).dequantize()
    product = true(x.float(), w.float())
    assert torch.equal(got, cb.quantize(product, format).dequantize())
    assert (got - product).norm() < 0.2 * product.norm()


@pytest.mark.parametrize("format", ["mxfp8", "e2m1"])
def test_a_list_gives_any_format(format):
    x, w = operands(2.0**-5)
    with following_the_abi("sm100"):
        (got,) = cb.grouped_matmul([x], [w.T], out_dtype=format)
    assert torch.equal(got.dequantize(), cb.quantize(x.float() @ w.float().T, format).dequantize())


@pytest.mark.parametrize("format", ["nvfp4", "e2m1"])
def test_a_batch_invariant_rows_scale_does_not_depend_on_the_other_rows(format):
    x, w = operands(1.0)
    x[1:] *= 1000
    with following_the_abi("sm100"):
        alone, among = (cb.linear(a, w, out_dtype=format, batch_invariant=True) for a in (x[:1], x))
    assert torch.equal(alone.dequantize(), among.dequantize()[:1])


@pytest.mark.parametrize("shape", [(4,), (2, 4), (2, 4, 1)], ids=str)
def test_scale_a_joins_the_global_scale_of_each_row(shape):
    x, w = operands(1.0)
    x, w = cb.quantize(x.view(2, 4, 64), "e4m3", per="row"), w.to(torch.float8_e4m3fn)
    scale = 2.0 ** torch.arange(8.0)[: torch.Size(shape).numel()].view(shape)
    with following_the_abi("sm100"):
        got = cb.linear(x, w, scale_a=scale, out_dtype=torch.float32)
    torch.testing.assert_close(got, x.dequantize() @ w.float().T * scale.view(-1, 4, 1), rtol=1e-4, atol=0.01)


def test_f07_on_a_chip(chip):
    with chip("sm90") as device:
        x, w = operands(2.0**-20, device)
        got = cb.linear(x, w, out_dtype="nvfp4").to("cpu").dequantize()
        wanted = cb.quantize(x.cpu().float() @ w.cpu().float().T, "nvfp4").dequantize()
        torch.testing.assert_close(got, wanted, rtol=1e-6, atol=0)
