"""What is remembered under a key serves only the calls that the key describes."""

import functools
import itertools
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from abi_machine import following_the_abi, forget, uncompiled
from exact import product, small

import cutebuild as cb
from cutebuild import epilogue as e
from cutebuild.ops import kernel_cache, tuning_results
from cutebuild.runtime import machine
from cutebuild.runtime.program import GemmProgram

X8, W8 = (small(rows, 64, dtype=torch.float8_e4m3fn) for rows in (8, 32))
ALIKE = [  # calls whose requests print the same
    {"activation": activation, "scale_b": small(32, dtype=scales) / 8, "bias": small(32, dtype=bias)}
    for activation, scales, bias in itertools.product(
        ("swiglu", "swiglu_interleaved"), (torch.float32, torch.bfloat16), (torch.float32, torch.bfloat16)
    )
]


def test_f02_a_bundle_tells_apart_requests_that_print_alike(empty_cache, tmp_path):
    with following_the_abi("sm90"):
        expected = [cb.linear(X8, W8, **keywords) for keywords in ALIKE]
        cb.export_bundle(tmp_path / "all.bundle")
    forget()
    with following_the_abi("sm90"):
        cb.load_bundle(tmp_path / "all.bundle")
        assert len(kernel_cache.bundled) == len(ALIKE)
        for keywords, wanted in zip(ALIKE, expected, strict=True):
            assert torch.equal(cb.linear(X8, W8, **keywords), wanted)
        assert kernel_cache.chosen == kernel_cache.bundled


def test_f02_a_kernel_of_format_1_serves_the_request_that_it_was_built_for(empty_cache):
    with following_the_abi("sm90"):
        asked = []
        with kernel_cache.watched(lambda query, gemm, _: asked.append((query, gemm.plan))):
            for keywords in ALIKE:
                cb.linear(X8, W8, **keywords)
    old = [
        query.tuning_key._replace(request=tuning_results.format_1_text(query.request)) for query, _ in asked
    ]
    assert len(set(old)) < len(old)
    for key, (query, plan) in zip(old, asked, strict=True):
        assert tuning_results.from_format_1(key, plan) == query.tuning_key


def key(expression):
    return GemmProgram(cb.select(arch="sm90", epilogue=expression)).key


FACTOR = 2.0


def test_f03_a_function_is_keyed_on_its_values_when_it_is_built(monkeypatch):
    scaled = e.function(lambda v: v * FACTOR)
    early, doubles = scaled(e.acc), key(scaled(e.acc))
    plan = cb.select(arch="sm90", epilogue=early)
    monkeypatch.setitem(globals(), "FACTOR", 3.0)
    assert key(early) == key(scaled(e.acc)) != doubles
    with pytest.raises(ValueError, match="has changed since the plan was selected"):
        GemmProgram(plan).trace()
    monkeypatch.undo()
    assert key(early) == doubles


def test_f03_kernels_follow_the_value(chip, monkeypatch):
    pytest.importorskip(
        "cutlass", reason="a cache knows a function by the bytecode of the Python that filled it"
    )
    with chip("sm90") as device:
        x, scaled = small(8, 64, device=device), e.function(lambda v: v * FACTOR)
        early = scaled(e.acc)
        for factor, expression in ((3.0, early), (2.0, scaled(e.acc))):
            monkeypatch.setitem(globals(), "FACTOR", factor)
            gemm = cb.build_gemm(arch="sm90", d="f32", tile=(64, 16, 64), epilogue=expression)
            assert torch.equal(gemm(x, x.T), factor * product(x, x.T, torch.float32))


def through_a_module(value):
    settings = types.ModuleType("settings")
    settings.factor = value
    return lambda v: v * settings.factor


def through_a_helper(value):
    def helper(v):
        return v * value

    return lambda v: helper(v) + 1


def through_an_attribute(value):
    def function(v):
        return v * function.factor

    function.factor = value
    return function


WAYS = [
    through_a_module,
    through_a_helper,
    through_an_attribute,
    lambda value: lambda v, factor=value: v * factor,
    lambda value: functools.partial(lambda factors, v: v * factors["k"][0], {"k": [value]}),
]


@pytest.mark.parametrize("make", WAYS)
def test_every_way_to_reach_a_value_is_in_the_key(make):
    two, again, three, integer = (key(e.function(make(value))(e.acc)) for value in (2.0, 2.0, 3.0, 2))
    assert two == again
    assert len({two, three, integer}) == 3


def test_a_value_that_cannot_be_followed_is_refused():
    settings = types.SimpleNamespace(factor=2.0)
    with pytest.raises(TypeError, match="uses a SimpleNamespace"):
        key(e.function(lambda v: v * settings.factor)(e.acc))


def test_a_remembered_launch_is_not_used_for_a_negated_or_freed_tensor():
    x, pairs = small(8, 64), torch.complex(small(8).float(), small(1, 8)[0].float())
    with following_the_abi("sm90"):
        for bias in (pairs.imag, pairs.imag, pairs.conj().imag):
            assert torch.equal(cb.linear(x, x, bias), product(x, x.T) + bias.bfloat16())
        cb.linear(x, x)
        (freed := x.clone()).untyped_storage().resize_(0)
        with pytest.raises(ValueError, match="a has no memory"):
            cb.linear(freed, x)


def test_f04_building_for_belongs_to_its_thread():
    x, inside, done = small(8, 64), threading.Event(), threading.Event()

    def build():
        with cb.building_for("sm100"):
            inside.set()
            done.wait(60)
            return machine.current()

    with following_the_abi("sm90") as stand_in, ThreadPoolExecutor() as pool:
        other = pool.submit(build)
        inside.wait(60)
        result = cb.linear(x, x)
        done.set()
        assert other.result().local_gpu().arch == "sm100"
        assert machine.current() is stand_in
    assert torch.equal(result, product(x, x.T))


def test_a_repeated_call_into_out_is_checked_as_the_first_is():
    x, bias = small(64, 64), small(64)
    with following_the_abi("sm90"):
        gemm = uncompiled(a="bf16", bias="bf16")
        for alpha, keywords in itertools.product((2.0, 1.0, 2.0), ({}, {"bias": bias})):
            out = torch.empty_like(x)
            assert gemm(x, x.T, out=out, alpha=alpha, **keywords) is out and out._version == 1
            assert torch.equal(out, gemm(x, x.T, alpha=alpha, **keywords))
        with pytest.raises(ValueError, match="out shares memory with a"):
            gemm(x, x.T, out=x)
        with pytest.raises(ValueError, match="out starts 2 bytes past"):
            gemm(x, x.T, out=x.new_empty(64 * 64 + 1)[1:].view(64, 64))
