"""`evaluate` is the kernels' reference, so here it is held to plain torch."""

import functools
import pickle

import pytest
import torch
import torch.nn.functional as F

import cutebuild as cb
from cutebuild import epilogue as e
from cutebuild.testing.expressions import EXPRESSIONS


def randn(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(sum(shape)))


X = 4 * randn(2, 5, 6)
GATE, UP = X[..., :3], X[..., 3:]


@pytest.mark.parametrize(
    ("expression", "wanted"),
    [
        ("relu2", X.relu() ** 2),
        ("gelu", X * (1 + torch.erf(X / 2**0.5)) / 2),
        ("gelu_tanh", X * (1 + torch.tanh((2 / torch.pi) ** 0.5 * (X + 0.044715 * X**3))) / 2),
        ("swiglu", F.silu(GATE) * UP),
        ("geglu_interleaved", F.gelu(X[..., ::2]) * X[..., 1::2]),
        (e.geglu(tanh=True, limit=2), F.gelu(GATE.clamp(max=2), approximate="tanh") * UP.clamp(-2, 2)),
        (e.swiglu(alpha=1.702, beta=1), GATE * torch.sigmoid(1.702 * GATE) * (UP + 1)),
        (1 - e.clamp(e.acc, max=1) / 2 + 3 / abs(-e.acc), 1 - X.clamp(max=1) / 2 + 3 / X.abs()),
        (e.exp(e.tanh(e.acc)), X.tanh().exp()),
    ],
    ids=lambda x: "" if isinstance(x, torch.Tensor) else str(x)[:30],
)
def test_functions(expression, wanted):
    torch.testing.assert_close(e.evaluate(expression, X)["d"], wanted)


@pytest.mark.parametrize(("name", "dtype"), [("e4m3", torch.float8_e4m3fn), ("e5m2", torch.float8_e5m2)])
def test_a_cast_rounds_as_torch_does_and_saturates(name, dtype):
    values, top = randn(64, 64).float() * 2.0 ** torch.arange(-32, 32), torch.finfo(dtype).max
    assert torch.equal(
        e.evaluate(e.cast(e.acc, name), values)["d"], values.clamp(-top, top).to(dtype).float()
    )


@pytest.mark.parametrize(("along", "shape"), [("n", (6,)), ("m", (5,)), ("mn", (5, 6))])
def test_the_standard_layer(along, shape):
    tokens, channels, bias = randn(2, 5), randn(6), randn(*shape)
    layer = e.standard(
        "swiglu",
        **dict.fromkeys(("token_scales", "channel_scales", "bias", "pre_activation"), "f32"),
        **dict.fromkeys(("activation_scale", "amax", "output_scale"), True),
        bias_along=along,
    )
    inputs = {"token_scales": tokens, "channel_scales": channels, "bias": bias}
    got = e.evaluate(layer, X, **inputs, activation_scale=0.5, output_scale=3)
    before = X * tokens[..., None] * channels + (bias[:, None] if along == "m" else bias)
    after = F.silu(0.5 * before[..., :3]) * before[..., 3:]
    wanted = {"d": 3 * after, "pre_activation": before.float().double(), "amax": after.abs().amax((1, 2))}
    torch.testing.assert_close(got, wanted)
    assert cb.explain(arch="sm100", a="e4m3", epilogue=layer).legal


@pytest.mark.parametrize("name", EXPRESSIONS)
def test_a_plan_with_an_expression_survives_json_and_pickle(name):
    plan = cb.select(arch="sm90", epilogue=EXPRESSIONS[name])
    assert cb.Plan.from_json(plan.to_json()) == plan == pickle.loads(pickle.dumps(plan))


def test_a_function_is_told_apart_by_all_that_it_reaches(monkeypatch):
    def scaled(factor):
        return e.function(lambda x: x * factor)(e.acc)

    def through_a_global():
        return e.function(lambda x: helper(x))(e.acc)

    assert scaled(2) == scaled(2) != scaled(3)
    assert e.function(functools.partial(max, 1))(e.acc) != e.function(functools.partial(max, 2))(e.acc)
    before = through_a_global()
    monkeypatch.setitem(globals(), "OFFSET", 2)
    assert through_a_global() != before


OFFSET = 1


def helper(x):
    return x + OFFSET


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda: e.acc * X, TypeError, "declare a tensor"),
        (lambda: e.row_vector(X), TypeError, "give a name"),
        (lambda: e.row_vector("y", "bf61"), ValueError, "bf16"),
        (lambda: e.standard("swiglue"), ValueError, "swiglu"),
        (lambda: e.function(lambda x: x * X)(e.acc), TypeError, "uses a Tensor"),
        (lambda: e.evaluate(e.acc * e.scalar("gain"), X), TypeError, "pass gain="),
        (lambda: e.evaluate("swiglu", X[..., :5]), ValueError, "pairs columns"),
    ],
)
def test_mistakes_are_named(make, error, message):
    with pytest.raises(error, match=message):
        make()
