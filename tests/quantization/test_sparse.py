"""`prune` and `compress`."""

import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import cutebuild as cb

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float8_e4m3fn, torch.float8_e5m2, torch.int8]
FORMATS = ["e2m1", "e3m2", "nvfp4_32", "mxfp4_32", "mxfp4_64", "mxfp6_e2m3_64", "mxfp8_64"]


def values(w):
    return w.dequantize() if isinstance(w, cb.Quantized) else w.float()


@pytest.mark.parametrize(
    ("pattern", "kept"),
    [
        ("1:2", [0, -6, 0, 4, 3, 0, 0, 2, 1]),
        ("2:4", [0, -6, 0, 4, 3, 3, 0, 0, 1]),
        ("4:8", [1, -6, 0, 0, 3, 3, 0, 0, 1]),
    ],
)
def test_prune_keeps_the_largest_and_the_first_of_equals(pattern, kept):
    w = torch.tensor([1, -6, 0.5, 4, 3, 3, 1, 2, 1])
    assert cb.prune(w, pattern).tolist() == kept
    assert w[0] == 1


def test_the_pattern_follows_the_type():
    w = torch.randn(4, 64)
    found = [w, w.bfloat16(), cb.quantize(w, "e2m1"), cb.quantize(w, "mxfp8_64"), cb.quantize(w, "nvfp4_32")]
    assert [cb.compress(cb.prune(x)).pattern for x in found] == ["1:2", "2:4", "2:4", "2:4", "4:8"]


def test_prune_keeps_nan_and_passes_gradients():
    w = torch.tensor([torch.nan, 1, 2, 3], dtype=torch.bfloat16, requires_grad=True)
    cb.prune(w).sum().backward()
    assert w.grad.tolist() == [1, 0, 0, 1]


@settings(max_examples=60)
@given(
    st.sampled_from(DTYPES + FORMATS),
    st.sampled_from([(), (2,), (0,)]),
    st.integers(0, 140),
    st.integers(0, 300),
    st.booleans(),
)
def test_compress_loses_nothing(kind, batch, rows, depth, by_columns):
    torch.manual_seed(rows)
    w = 3 * torch.randn(*batch, rows, depth) * (torch.rand(*batch, rows, depth) < 0.6)
    if kind in FORMATS:
        w = cb.quantize(w, kind).T.contiguous().T if by_columns else cb.quantize(w, kind)
    else:
        w = w.mT.contiguous().mT.to(kind) if by_columns else w.to(kind)
    pruned = cb.prune(w)
    packed = cb.compress(pruned)
    assert packed.shape == w.shape and packed.T.shape == w.mT.shape
    assert torch.equal(values(packed.decompress()), values(pruned))
    assert torch.equal(values(packed.T.decompress()), values(pruned).mT)
    assert torch.equal(values(cb.prune(pruned)), values(pruned))


def test_metadata_names_the_kept_pair_lower_first():
    pairs = [(0, 1), (0, 2), (1, 2), (0, 3), (1, 3), (2, 3)]
    w = torch.zeros(1, 6, 4, dtype=torch.int8)
    for group, (first, second) in enumerate(pairs):
        w[0, group, first], w[0, group, second] = 1, 2
    packed = cb.compress(w.flatten(1))
    assert packed.metadata[0, 0, :4].tolist() == [0x84, 0xC9, 0xED, 0x44]
    assert packed.values.tolist() == [[1, 2] * 6]


def test_negative_zero_is_zero():
    assert cb.compress(torch.tensor([[-0.0, 1, -0.0, 2]]).half()).values.tolist() == [[1, 2]]


def test_the_first_offending_position_is_named():
    w = cb.prune(torch.randn(2, 9, 22).bfloat16())
    w[1, 7, 0:4] = w[1, 5, 8:11] = 1
    with pytest.raises(ValueError, match=r"not 2:4 sparse.*w\[1, 5, 8:12\].*prune"):
        cb.compress(w)


@pytest.mark.parametrize(
    ("make", "options", "error", "words"),
    [
        (lambda w: w, {}, ValueError, "it is 2:4, so convert it"),
        (lambda w: cb.quantize(w, "mxfp4_64"), {}, ValueError, "pass pattern='2:4'"),
        (lambda w: cb.quantize(w, "nvfp4"), {}, ValueError, "quantise both operands as 'nvfp4_32'"),
        (lambda w: cb.quantize(w, "mxfp8_64").T, {}, ValueError, "pass its .T"),
        (lambda w: cb.quantize(w, "e2m1"), {"arch": "sm90"}, cb.IllegalConfig, "types_arch"),
        (lambda w: w.half(), {"pattern": "4:8"}, ValueError, "in the pattern 2:4"),
        (lambda w: w.half(), {"pattern": "2-4"}, ValueError, "did you mean '2:4'"),
        (lambda w: w.double(), {}, TypeError, "float64"),
        (lambda w: w[0].half(), {}, ValueError, "rows, K"),
        (lambda w: w.numpy(), {}, TypeError, "ndarray"),
    ],
)
def test_refusals(make, options, error, words):
    w = torch.tensor([1.0, 1, 0, 0, 1, 0, 1, 0]).repeat(4, 8)
    with pytest.raises(error, match=words):
        cb.compress(make(w), **options)


def test_it_survives_torch_save():
    packed, file = cb.compress(cb.prune(cb.quantize(torch.randn(8, 64), "nvfp4_32"))), io.BytesIO()
    torch.save(packed, file)
    file.seek(0)
    assert torch.equal(torch.load(file).decompress().dequantize(), packed.decompress().dequantize())
