"""FastFP32 and complex products."""

import pytest
import torch
from proving import NT, label, prove

import cutebuild as cb

FAST, PLANAR = {"fast_fp32": True}, {"planar": True, "a": "f16"}
PAIR = {"cluster": (2, 1)}
FAST_KERNELS = [
    {"arch": "sm90", **FAST, "tile": (64, 32, 32)},
    {"arch": "sm100", **FAST, "tile": (128, 32, 32)},
    {"arch": "sm80", **FAST, "tile": (32, 32, 16)},
    {"arch": "sm110", **FAST, "tile": (128, 32, 16)},
]
REQUESTS = [
    {"arch": "sm110", "a": "c64", **FAST, "tile": (64, 16, 16), "conj_a": True},
    {"arch": "sm90", **FAST, **NT, "tile": (128, 48, 16), "split_k": 2, "epilogue": "relu"},
    {"arch": "sm100", "schedule": "KernelTmaWarpSpecialized2SmFastFP32Sm100", "tile": (128, 32, 16), **NT},
    {"arch": "sm90", "a": "c64", "tile": (64, 16, 8), "conj_a": True, "c": "c64", "layout_b": "row"},
    {
        "arch": "sm120",
        "a": "c64",
        **FAST,
        "tile": (32, 16, 16),
        "conj_b": True,
        "layout_d": "col",
        "bias": "c64",
    },
    {"arch": "sm100", "a": "c64", "tile": (256, 32, 8), **PAIR, "group_by": "m"},
    {"arch": "sm100", **PLANAR, "tile": (128, 32, 16), "conj_a": True, "conj_b": True, "c": "f32", **NT},
    {"arch": "sm90", **PLANAR, "tile": (64, 16, 16), "d": "f32", "layout_d": "col", "valid_rows": True},
    {"arch": "sm86", **PLANAR, "tile": (32, 16, 16), "bias": "bf16", "align_a": 2},
]


@pytest.mark.parametrize("request_", REQUESTS, ids=label)
def test_matches_float64(chip, request_):
    plan = prove(chip, request_).plan
    assert cb.select(**plan.keywords()) == cb.select(**request_)


@pytest.mark.parametrize("request_", FAST_KERNELS, ids=label)
def test_fast_fp32_has_f32s_accuracy(chip, request_):
    torch.manual_seed(0)
    with chip(request_["arch"]) as device:
        a, b = torch.randn(40, 512, device=device), torch.randn(24, 512, device=device).T
        exact = a.double() @ b.double()
        error = (cb.build_gemm(**request_)(a, b) - exact).norm() / exact.norm()
    assert chip.build_only or error < 2.5e-7  # summed one by one in f32, it is 4e-7


@pytest.mark.parametrize("mean", [0, 1])
def test_fast_fp32_is_as_near_to_float64_as_cublas(chip, mean):
    """Only silicon cuts sums short, and that shows most where all the products have one sign."""
    torch.manual_seed(0)
    with chip("sm90", simulate=False) as device:
        a, b = (torch.randn(4096, 4096, device=device) + mean for _ in "ab")
        ours = cb.matmul(a, b)
        if not chip.build_only:
            exact = a.double() @ b.double()
            assert (ours - exact).norm() <= (a @ b - exact).norm()


@pytest.mark.parametrize("request_", FAST_KERNELS, ids=label)
def test_fast_fp32_at_the_ends_of_the_range(chip, request_):
    """Each result is one product, as the other elements of K are zeros."""
    inf, largest, odd = torch.inf, torch.finfo(torch.float32).max, 1 + 2.0**-12 + 2.0**-23
    values = [
        inf,
        -inf,
        torch.nan,
        0,
        1,
        -(2.0**20),
        2.0**100,
        largest,
        odd,
        -odd * 2.0**100,
        odd * 2.0**-126,
    ]
    with chip(request_["arch"]) as device:
        a, b = torch.zeros(13, 4, device=device), torch.zeros(7, 4, device=device)
        a[:, 0] = torch.tensor([*values, 2.0**-149, -(2.0**-127) - 2.0**-140 - 2.0**-149])
        b[:, 0] = torch.tensor(values[:7])
        gemm, wanted = cb.build_gemm(**request_), a[:, :1] * b[:, 0]
        wanted[11, :2] = torch.nan  # the one stated limit: an infinity times what is below 2^-133
        for got in (gemm(a, b.T), gemm(b, a.T).T):
            torch.testing.assert_close(got, wanted, rtol=0, atol=0, equal_nan=True)


def test_each_product_is_within_the_stated_bound(chip):
    torch.manual_seed(0)
    a, b = torch.zeros(256, 4), torch.zeros(32, 4)
    a[:, 0] = (1 + torch.rand(256)) * 2.0 ** torch.linspace(-149, -110, 256).double()
    b[:, 0] = (1 + torch.rand(32)) * 2.0**60
    with chip("sm90") as device:
        got = cb.build_gemm(**FAST_KERNELS[0])(a.to(device), b.to(device).T).cpu()
        a, b = a[:, :1].double(), b[:, 0].double()
        error = (got - a * b) / (a.clamp(min=2.0**-126) * b)
        left_out, rounding = 2.0**-21, 2.0**-22
        torch.testing.assert_close(error, torch.zeros_like(error), rtol=0, atol=left_out + rounding)


def test_the_operators_follow_torchs_precision(chip):
    with chip("sm90") as device:
        a, b = torch.full((8, 8), 1 + 2.0**-20, device=device), torch.eye(8, device=device)
        assert torch.equal(cb.matmul(a, b), a)
        torch.set_float32_matmul_precision("high")
        try:
            assert torch.equal(cb.matmul(a, b), torch.ones_like(a))
        finally:
            torch.set_float32_matmul_precision("highest")
        assert torch.equal(cb.matmul(a, b), a)


def test_complex64_and_its_gradients(chip):
    torch.manual_seed(0)
    with chip("sm90") as device:
        shapes = (5, 6), (4, 6), (4,), (5, 4)
        *inputs, grad = (
            torch.randn(x, dtype=torch.complex64, device=device, requires_grad=True) for x in shapes
        )
        ours, theirs = (f(inputs[0].conj(), *inputs[1:]) for f in (cb.linear, torch.nn.functional.linear))
        torch.testing.assert_close(ours, theirs)
        torch.testing.assert_close(*(torch.autograd.grad(y, inputs, grad) for y in (ours, theirs)))


def test_a_gemm_takes_a_conjugated_view_by_its_values(chip):
    with chip("sm90") as device:
        gemm = cb.build_gemm(**REQUESTS[3])
        a, b, c = (torch.full((4, 4), x, device=device) for x in (1 + 2j, 3 - 1j, 1j))
        for x in (a, a.conj(), a):
            torch.testing.assert_close(gemm(x, b, c.conj(), alpha=1j, beta=2j), 1j * x.conj() @ b + 2)
        with pytest.raises(ValueError, match="lazily conjugated"):
            gemm(a, b, out=c.conj())


def test_planar_operands(chip):
    with chip("sm100") as device:
        gemm = cb.build_gemm(**REQUESTS[6])
        x = cb.Planar(*(torch.full((8, 8), value, dtype=torch.float16, device=device) for value in (1, 2)))
        torch.testing.assert_close(gemm(x.T, x).to_complex(), x.to_complex().mH @ x.to_complex().conj())
        empty = cb.Planar(x.real[:0], x.imag[:0])
        assert torch.equal(gemm(empty.T, empty).imag, torch.zeros_like(x.imag))
        with pytest.raises(TypeError, match=r"pass b as cutebuild\.Planar"):
            gemm(x.T, x.real)
        with pytest.raises(ValueError, match=r"out\.imag shares memory"):
            gemm(x.T, x, out=cb.Planar(torch.empty_like(x.real), x.imag))
    with pytest.raises(ValueError, match="one type, shape and device"):
        cb.Planar(x.real, x.imag[:4])


@pytest.mark.parametrize(
    ("request_", "rule"),
    [
        ({"a": "bf16", **FAST}, "fast_fp32"),
        ({"schedule": "KernelTmaWarpSpecialized1SmFastFP32Sm100", "a": "f16"}, "fast_fp32"),
        ({"schedule": "KernelTmaWarpSpecialized1SmFastFP32Sm100", "arch": "sm90"}, "schedule_arch"),
        ({"schedule": "KernelTmaWarpSpecialized1SmSm100", "a": "c64"}, "schedule_types"),
        (
            {"schedule": "KernelTmaWarpSpecialized1SmInterleavedComplexTF32Sm100", "a": "f32"},
            "schedule_types",
        ),
        ({"a": "c64", "b": "f32"}, "operand_types"),
        ({"a": "c64", "d": "f32"}, "complex_types"),
        ({"d": "c64"}, "complex_types"),
        ({"conj_a": True}, "complex_types"),
        ({"a": "e4m3", "planar": True}, "complex_types"),
        ({"a": "c64", "epilogue": "relu"}, "complex_form"),
        ({"a": "c64", "split_k": 2}, "complex_form"),
        ({**FAST, "sparse": True}, "sparse_terms"),
        ({**PLANAR, "tile": (256, 192, 32)}, "tmem_capacity"),
    ],
    ids=str,
)
def test_a_refusal_has_a_fix_that_works(request_, rule):
    request_ = {"arch": "sm100", **request_}
    answer = cb.explain(**request_)
    assert rule in [each.rule for each in answer.violations], answer
    assert answer.fixes and all(cb.explain(**request_ | fix).legal for fix in answer.fixes)
