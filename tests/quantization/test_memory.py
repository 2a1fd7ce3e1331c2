"""Work in plain torch goes a tile at a time: its temporaries stay small, and its results are the same."""

import itertools

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.profiler import ProfilerActivity, profile

import cutebuild as cb
from cutebuild.quantization import tiles

KINDS = [torch.bfloat16, torch.float32, torch.float8_e4m3fn, "nvfp4_32", "mxfp6_e2m3_64"]


def size(x):
    """In bytes."""
    parts = [x] if isinstance(x, torch.Tensor) else [x.data, x.scales, getattr(x, "metadata", None)]
    return sum(part.nbytes for part in parts if part is not None)


def with_peak(function, *arguments):
    """The result, and the most bytes that torch held for the call."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        result = function(*arguments)
    events = [x for x in profiler.profiler.kineto_results.events() if x.name() == "[memory]"]
    return result, max(itertools.accumulate(x.nbytes() for x in sorted(events, key=lambda x: x.start_ns())))


def weight(kind, shape):
    """128 random rows, repeated."""
    rows = torch.randn(128, shape[-1], generator=torch.Generator().manual_seed(0))
    if isinstance(kind, str):
        return cb.Quantized.cat([cb.quantize(rows, kind)] * (shape[0] // 128))
    return rows.to(kind).repeat(shape[0] // 128, 1)


def check_peaks(w):
    pruned, peak = with_peak(cb.prune, w)
    assert size(w) / 2 < peak <= 3 * size(w)
    packed, peak = with_peak(cb.compress, pruned)
    assert peak <= 3 * size(w)
    del pruned
    assert with_peak(packed.decompress)[1] <= 3 * size(w)
    if isinstance(w, cb.Quantized):
        result, peak = with_peak(w.dequantize, torch.bfloat16)
        assert peak <= size(result) + 2 * size(w)


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_f18_peaks_with_small_tiles(monkeypatch, kind):
    monkeypatch.setattr(tiles, "_ON_CPU", 1 << 15)
    check_peaks(weight(kind, (1024, 2048)))


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("kind", "rows", "transposed"),
    [
        (torch.bfloat16, 5120, False),  # 80 MiB
        (torch.bfloat16, 5120, True),
        (torch.bfloat16, 51200, False),
        ("nvfp4_32", 20480, False),
    ],
    ids=str,
)
def test_f18_peaks_at_full_size(kind, rows, transposed):
    w = weight(kind, (rows, 8192))
    check_peaks(w.T if transposed else w)


def everything(w):
    pruned = cb.prune(w)
    packed = cb.compress(pruned)
    dense = (w, pruned, packed.values, packed.decompress())
    return [packed.metadata, *(x.dequantize() if isinstance(x, cb.Quantized) else x.float() for x in dense)]


@settings(max_examples=25)
@given(
    st.sampled_from(KINDS),
    st.sampled_from([(130, 700), (300, 256), (3, 140, 300), (2, 40000), (70, 4, 256)]),
    st.booleans(),
)
def test_tiles_change_no_result(kind, shape, by_columns):
    w = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    if isinstance(kind, str):
        w = cb.quantize(w, kind).mT.contiguous().mT if by_columns else cb.quantize(w, kind)
    else:
        w = (w.mT.contiguous().mT if by_columns else w).to(kind)
    whole = everything(w)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiles, "_ON_CPU", 1 << 15)
        assert len(tiles.tiles(w.shape, w.device)) > 1
        assert all(map(torch.equal, everything(w), whole))


def test_a_dense_group_in_a_later_tile_is_named():
    w = torch.zeros(300, 4096, dtype=torch.bfloat16)
    w[200, 8:11] = w[130, 4000:4003] = 1
    with pytest.raises(ValueError, match=r"w\[130, 4000:4004\]"):
        cb.compress(w)
