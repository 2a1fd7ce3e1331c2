"""Integers in groups of any size, with and without zero points."""

import io

import pytest
import torch
from abi_machine import following_the_abi
from torch.utils import _pytree as pytree

import cutebuild as cb
from cutebuild.spec.formats import FORMATS

NAMES = ["int4_zp", "int4_16", "int4_f16_zp_48", "int4_zp_row", "int4_row", "int8_f16_100", "int8_zp_17"]


def weights(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)) + 1


@pytest.mark.parametrize("format", NAMES)
@pytest.mark.parametrize("shape", [(200,), (3, 5, 200), (130, 4200), (0, 32), (2, 0)], ids=str)
def test_quantize_is_within_a_step_and_dequantize_is_the_formula(format, shape):
    x, kind = weights(*shape), FORMATS[format]
    q, group = cb.quantize(x, format), torch.arange(shape[-1]) // kind.block
    scales = q.scales_as("linear").float()[..., group].view(shape)
    points = q.zero_points[..., group].view(shape) if kind.zero_points else 0
    values = cb.Quantized(q.data, None, kind.element).dequantize()
    assert q.format == format and torch.equal(q.dequantize(), (values - points) * scales)
    assert ((q.dequantize() - x).abs() <= scales * (0.56 if kind.bits == 4 else 1.5)).all()


def test_zero_points_fit_a_lopsided_group_and_keep_zeros_and_nans():
    x = weights(4, 64).abs()
    x[0, :32], x[1, 0], x[2, 40] = 0, 0, torch.inf
    with_points, without = (cb.quantize(x, name).dequantize() for name in ("int4_zp_32", "int4_32"))
    assert (with_points - x)[3].norm() < 0.6 * (without - x)[3].norm()
    assert not with_points[x == 0].any()
    assert with_points.isnan().sum() == with_points[2, 32:].isnan().sum() == 32


@pytest.mark.parametrize("format", ["int4_zp_48", "int8_f16_zp_row"])
def test_zero_points_stay_with_their_rows(format):
    q, file = cb.quantize(weights(140, 96), format), io.BytesIO()
    torch.save(q, file)
    file.seek(0)
    copies = [
        torch.load(file),
        pytree.tree_map(torch.clone, q),
        cb.Quantized.cat([q[:7], q[7:]]),
        cb.Quantized.stack([q, q])[1],
        q.T.contiguous().T,
        cb.Quantized(q.data, q.scales, format, scale_layout="128x4"),
        *(
            cb.Quantized(q.data, q.scales_as(x), format, scale_layout=x, zero_points=q.zero_points)
            for x in ("linear", "128x4", "8x4")
        ),
    ]
    assert all(torch.equal(copy.dequantize(), q.dequantize()) for copy in copies)


@pytest.mark.sweep
@pytest.mark.parametrize("format", ["int4_zp_48", "int8_zp_row", "s8", "fp8_128x128"])
def test_the_operators_take_it_on_either_side(format):
    x, w = weights(6, 144).bfloat16(), cb.quantize(weights(2, 40, 144), format)
    wanted = x.float() @ w.dequantize().mT
    with following_the_abi("sm90"):
        found = [
            cb.matmul(x, w.mT),
            cb.matmul(w, x.T).mT,
            torch.compile(cb.linear, fullgraph=True, backend="aot_eager")(x, w[1]),
            cb.grouped_matmul(x, w.mT, torch.tensor([2, 6], dtype=torch.int32)),
        ]
    for y, answer in zip(
        found, (wanted, wanted, wanted[1], torch.cat([wanted[0, :2], wanted[1, 2:]])), strict=True
    ):
        torch.testing.assert_close(y, answer.bfloat16(), rtol=0.01, atol=0.2)


@pytest.mark.parametrize(
    ("format", "points", "error", "words"),
    [
        ("int4_zp_32", None, TypeError, "needs zero_points"),
        ("int4_zp_32", torch.zeros(4, 2, dtype=torch.uint8), TypeError, "subtract 8"),
        ("int4_zp_32", torch.zeros(4, 2), TypeError, "signed integers"),
        ("int4_zp_32", torch.full((4, 2), 8), ValueError, "from -8 to 7.*subtract 8"),
        ("int4_zp_32", torch.zeros(2, 4, dtype=torch.int8), ValueError, r"one for each scale, \(4, 2\)"),
        ("int4_f16_zp_32", torch.zeros(4, 2, dtype=torch.int8), TypeError, "int4_zp_32 has bf16 scales"),
        ("int4_32", torch.zeros(4, 2, dtype=torch.int8), ValueError, "has no zero points"),
        ("int4_zp_8", None, ValueError, "groups of 8.*int4_zp_16"),
    ],
)
def test_bad_zero_points_are_refused(format, points, error, words):
    data, scales = torch.zeros(4, 32, dtype=torch.uint8), torch.ones(4, 2).bfloat16()
    with pytest.raises(error, match=words):
        cb.Quantized(data, scales, format, scale_layout="linear", zero_points=points)


@pytest.mark.sweep
@pytest.mark.filterwarnings("error::UserWarning")
def test_a_size_that_is_not_listed_compiles_whole():
    compiled = torch.compile(
        lambda x: cb.quantize(x, "int4_zp_80").dequantize(), fullgraph=True, backend="aot_eager"
    )
    assert torch.equal(compiled(weights(4, 160)), cb.quantize(weights(4, 160), "int4_zp_80").dequantize())


@pytest.mark.sweep
def test_a_kernel_takes_only_its_own_format():
    with following_the_abi("sm90"), pytest.raises(TypeError, match="built for int4_zp"):
        cb.build_gemm(arch="sm90", a="bf16", b="int4_zp_128")(
            weights(4, 128).bfloat16(), cb.quantize(weights(8, 128), "int4").T
        )


@pytest.mark.parametrize(
    "request_",
    [{"a": "s8", "b": "int8_128"}, {"a": "e4m3", "b": "int8_zp_32"}, {"a": "int8_row"}, {"d": "int8_128"}],
)
def test_int8_in_groups_is_only_a_weight(request_):
    with pytest.raises(ValueError, match="only for weights"):
        cb.select(arch="sm90", **request_)
