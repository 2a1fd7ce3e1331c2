"""The benchmark's whole layers: what is checked, what is timed, and how it is reported."""

from dataclasses import asdict, replace
from functools import partial

import pytest
import torch
from abi_machine import following_the_abi

import cutebuild as cb
from cutebuild.bench import layers, report, timing
from cutebuild.bench.rivals import Rival, of_torch


def mlp(linear, x, w):
    return linear(linear(x, w).relu(), w)


MLP = layers.Layer(
    {"small": (8, 64)},
    lambda make, m, n: (make.normal(m, n), make.normal(n, n)),
    lambda *operands: partial(mlp, cb.linear, *operands),
    lambda x, w: mlp(torch.nn.functional.linear, x.double(), w.double()),
    (
        of_torch("captured", partial(mlp, torch.nn.functional.linear)),
        Rival("profiled", lambda *operands: partial(mlp, cb.linear, *operands), captures=False),
        of_torch("wrong", lambda x, w: x),
    ),
)


@pytest.fixture
def clock(monkeypatch):
    """A product of ours takes 4 µs, and a contender that is more than its products 2 µs more."""
    with following_the_abi("sm90") as gpu:

        def us(run, *arguments):
            gpu.launches.clear()
            return 2 * (run(*arguments) is not None) + 4 * len(gpu.launches)

        monkeypatch.setattr(timing, "device_us", lambda runs, each: {x: us(runs[x], *each) for x in runs})
        monkeypatch.setattr(timing, "kernels_us", lambda run: us(run) + 5)
        yield


def test_a_layer_is_timed_beside_its_products_and_the_rivals_that_are_right(clock, capsys):
    row = layers.measure(MLP, "small", (8, 64), "cpu")
    assert (row.us, row.ratios, row.peer) == (10, {"captured": 0.2, "profiled": 1.5}, "captured")
    report.Printer().layer("mlp", {"rows": [asdict(row)]})
    printed = capsys.readouterr().out
    assert "20.0%" in printed and "Left out, small: wrong: result 0 differs" in printed


def test_a_wrong_layer_is_not_timed(clock):
    row = layers.measure(replace(MLP, ours=lambda x, w: lambda: x * torch.nan), "small", (8, 64), "cpu")
    assert row.us is None and "by nan of its norm" in row.failure
