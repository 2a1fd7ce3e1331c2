"""A global scale stays with its data, and every product applies it or refuses the operand."""

import pytest
import torch
from abi_machine import following_the_abi, uncompiled, without_arguments
from exact import ends, product, small

import cutebuild as cb

F32 = torch.float32


def normal(*shape, size=1.0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(sum(shape))) * size


def error(got, wanted):
    got = got.dequantize() if isinstance(got, cb.Quantized) else got
    return float((got.double() - wanted).norm() / wanted.norm())


@pytest.fixture
def gpu():
    with following_the_abi("sm100") as stand_in:
        yield stand_in


@pytest.mark.parametrize("size", [1e-4, 1e6])
@pytest.mark.parametrize(
    ("format", "allowed"),
    {"e4m3": 0.03, "e5m2": 0.06, "e2m3": 0.05, "e3m2": 0.06, "e2m1": 0.15, "s8": 0.012, "s4": 0.18}.items(),
)
def test_f09_quantising_finds_a_scale(format, allowed, size):
    x = normal(16, 64, size=size)
    whole = cb.quantize(x, format)
    assert whole.global_scale.shape == ()
    assert error(whole, x) < allowed
    x = x * torch.logspace(-6, 6, 16)[:, None]
    rows = cb.quantize(x, format, per="row")
    assert rows.global_scale.shape == (16,)
    assert max(map(error, rows.dequantize(), x)) < 1.5 * allowed


def test_f09_a_given_scale_and_the_plain_cast():
    x = normal(16, 64)
    plain = cb.quantize(x, "e4m3", global_scale=1)
    assert plain.global_scale is None
    assert torch.equal(plain.data.float(), x.to(torch.float8_e4m3fn).float())
    scaled = cb.quantize(x / 4096, "e4m3", global_scale=torch.tensor([2.0**-12]))
    assert torch.equal(scaled.dequantize() * 4096, plain.dequantize())
    for keywords in ({"format": "mxfp8", "per": "row"}, {"format": "e4m3", "per": "row", "global_scale": 2}):
        with pytest.raises(ValueError, match="leave"):
            cb.quantize(x, **keywords)
    with pytest.raises(ValueError, match="row"):
        cb.quantize(x, "e4m3", per="rows")


@pytest.mark.parametrize("per", ["tensor", "row"])
@pytest.mark.parametrize("format", ["e4m3", "e2m1", "s8"])
def test_the_operators_apply_any_scale(gpu, format, per):
    w = cb.quantize(normal(3, 32, 128, size=300), format, per=per)
    for size in (1e-4, 1e-2, 1):  # the later ones repeat a remembered launch
        x = cb.quantize(normal(32, 128, size=size), format, per=per)
        wanted = product(x, w.mT, F32)
        torch.testing.assert_close(cb.linear(x, w[0], out_dtype=F32), wanted[0])
        torch.testing.assert_close(cb.linear(x, x), product(x, x.T))
        torch.testing.assert_close(cb.linear(x, w[1]), wanted[1].bfloat16())
        torch.testing.assert_close(cb.matmul(x, w.mT, scale_a=2.0, out_dtype=F32), 2 * wanted)
        grouped = cb.grouped_matmul(x, w.mT, ends("cpu", 5, 5, 32), out_dtype=F32)
        torch.testing.assert_close(grouped, torch.cat([wanted[0, :5], wanted[2, 5:]]))


def test_under_the_compiler(gpu):
    def layer(x, scale):
        w = cb.quantize(x, "e4m3", global_scale=scale)
        return (
            cb.linear(cb.quantize(x, "e4m3", per="row"), w),
            cb.quantize(x, "s8").global_scale,
            w.global_scale,
        )

    x, scale = normal(32, 128, size=1e-4), torch.tensor(1e-6)
    compiled, eager = torch.compile(layer, backend="aot_eager", fullgraph=True)(x, scale), layer(x, scale)
    scale.mul_(2)
    assert all(map(torch.equal, compiled, eager))
    assert error(eager[0], x @ x.T) < 0.05


def test_a_scale_that_runs_along_k(gpu):
    x, w = cb.quantize(normal(32, 32), "e4m3"), normal(32, 32).flip(0)
    torch.testing.assert_close(cb.matmul(x.T, x), product(x.T, x))
    for call in (cb.matmul, uncompiled(a="e4m3", layout_b="row")):
        with pytest.raises(ValueError, match=r"b has a global scale for each place along K.*\[N, K\]"):
            call(x, cb.quantize(w, "e4m3", per="row"))


def test_a_gemm_applies_a_matrix_s_scale_and_refuses_the_others(gpu):
    x, experts = cb.quantize(normal(3, 64, size=1e-4), "e4m3"), [normal(16, 64, size=x) for x in (1, 30, 900)]
    w, gemm = cb.Quantized.stack([cb.quantize(each, "e4m3") for each in experts]), uncompiled(a="e4m3")
    torch.testing.assert_close(gemm(x, w.mT), product(x, w.mT))
    torch.testing.assert_close(gemm(x[1:], w[2].T), product(x, w[2].T)[1:])
    by_row = cb.quantize(normal(3, 64), "e4m3", per="row")  # as many rows as w has matrices
    with pytest.raises(ValueError, match="a has a global scale for each row"):
        gemm(by_row, w.mT)
    older = without_arguments(("a_global_scale", "b_global_scale"), a="e4m3")
    with pytest.raises(ValueError, match=r"a has a global scale.*older release"):
        older(x, w.mT)
    plain = cb.quantize(small(16, 64), "e4m3", global_scale=1)
    assert torch.equal(older(plain, plain.T), product(plain, plain.T))
    integers = cb.quantize(normal(16, 64), "s8")
    for call in (uncompiled(a="s8"), lambda a, b: cb.matmul(a, b, out_dtype=torch.int32)):
        with pytest.raises(ValueError, match=r"b has a global scale.*s32"):
            call(integers.data, integers.T)


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_f09_kernels_apply_the_scale(chip, arch):
    with chip(arch) as device:
        x, w = (cb.quantize(normal(rows, 128, size=1e-4), "e4m3").to(device) for rows in (40, 24))
        gemm = cb.build_gemm(arch=arch, a="e4m3", c="bf16", bias="bf16", tile=(128, 128, 128))
        torch.testing.assert_close(gemm(x, w.T), product(x, w.T), rtol=0.01, atol=1e-9)


def test_sparse_weights_keep_their_scale(chip):
    with chip("sm90") as device:
        x, w = (
            cb.quantize(normal(8, 128), "e4m3", per="row"),
            cb.prune(cb.quantize(normal(64, 128, size=1e-4), "e4m3", per="row")),
        )
        result = cb.linear(x.to(device), cb.compress(w).to(device))
        torch.testing.assert_close(result.cpu(), product(x, w.T), rtol=0.01, atol=1e-5)


def test_f07_a_gemm_asks_for_the_scale_of_an_nvfp4_result(gpu):
    with pytest.raises(TypeError, match="pass out_global_scale="):
        uncompiled(d="nvfp4")(small(8, 64), small(16, 64).T)


def test_f08_a_result_keeps_the_scale_that_it_was_written_with(chip):
    with chip("sm100") as device:
        gemm = cb.build_gemm(arch="sm100", d="nvfp4", tile=(128, 64, 64))
        x, w = small(8, 64, device=device), small(32, 64, device=device)
        scale = torch.tensor(0.125, device=device)
        new, quantised = gemm(x, w.T, out_global_scale=scale), cb.quantize(x, "nvfp4", global_scale=scale)
        expected, before = new.dequantize(), quantised.dequantize()
        torch.testing.assert_close(expected, product(x, w.T, F32), rtol=0.25, atol=4)
        scale.mul_(100)
        assert torch.equal(new.dequantize(), expected)
        assert torch.equal(quantised.dequantize(), before)

        buffer = cb.quantize(torch.ones(8, 32), "nvfp4").to(device)
        for keywords in (
            {"out_global_scale": 0.125},
            {"out_global_scale": torch.full((8, 1), 0.125).to(device)},
            {},
        ):
            buffer.data.zero_()
            assert gemm(x, w.T, out=buffer, **keywords) is buffer
            assert torch.equal(buffer.dequantize(), expected)

        batch = cb.quantize(torch.ones(2, 8, 32), "nvfp4", global_scale=0.125).to(device)
        with pytest.raises(ValueError, match=r"out is a view.*leave out_global_scale out"):
            gemm(x, w.T, out=batch[1], out_global_scale=2)
        gemm(x, w.T, out=batch[1])
        assert torch.equal(batch.dequantize()[1], expected)
