"""`moe` against float64: its formats and sizes, its gradients, tracing, and what it refuses."""

from functools import partial

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import cutebuild as cb
from cutebuild import epilogue as e
from cutebuild.testing.experts import exact_moe

sweep = pytest.mark.sweep
BF16, F16 = torch.bfloat16, torch.float16
GPT_OSS = e.swiglu(interleaved=True, alpha=1.702, beta=1, limit=7)
TRAINED = ("x", "w1", "w2", "weights", "bias1", "bias2")


def layer(
    device="cpu", tokens=9, hidden=64, width=32, *, dtype=BF16, gated=True, biases=False, count=3, top=2
):
    """Expert 1 has no token, and some pairs are another rank's, with weights of NaN."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape, scale=1.0):
        return (torch.randn(shape, generator=generator) * scale).to(device, dtype)

    experts = torch.tensor([-1, count, 0, 0, *range(2, count), count - 1])
    experts = experts[torch.randint(len(experts), (tokens, top), generator=generator)].to(device)
    columns, is_here = width * (1 + gated), (experts >= 0) & (experts < count)
    given = {"x": normal(tokens, hidden), "experts": experts}
    given |= {"w1": normal(count, columns, hidden, scale=max(hidden, 1) ** -0.5)}
    given |= {"w2": normal(count, hidden, width, scale=max(width, 1) ** -0.5)}
    given |= {"weights": normal(tokens, top).float().where(is_here, torch.nan)}
    return given | (
        {"bias1": normal(count, columns, scale=4), "bias2": normal(count, hidden)} if biases else {}
    )


def assert_near(found, wanted, share=2**-6):
    """Each element is within that share of its own size and of the typical one's."""
    typical = float(wanted.double().square().mean().sqrt()) if wanted.numel() else 0
    torch.testing.assert_close(found.double(), wanted.double(), rtol=share, atol=2 * share * typical)


def assert_near_in_norm(found, wanted, share=2**-5):
    """For where a value near a tie or a clamp may fall on its other side."""
    assert torch.allclose((found - wanted).norm() / wanted.norm(), wanted.new_zeros(()), atol=share)


def with_gradients(function, given, names=TRAINED, dtype=None):
    inputs = {x: given[x].detach().to(dtype).requires_grad_() for x in names if x in given}
    result = function(**given | inputs)
    grad = (torch.arange(result.numel(), device=result.device) % 7 - 3).view(result.shape).to(result.dtype)
    return {
        "result": result,
        **dict(zip(inputs, torch.autograd.grad(result, [*inputs.values()], grad), strict=True)),
    }


def gpt_oss_in_bf16(before):
    """The backward pass reads the input rounded, as torch's does, and so sees which clamps that one meets."""
    before = before + (before.to(BF16) - before).detach()
    gate, up = before[:, ::2].clamp(max=7), before[:, 1::2].clamp(-7, 7)
    return gate * (1.702 * gate).sigmoid() * (up + 1)


def assert_trains(given, function=cb.moe, names=TRAINED):
    exact = given | ({"activation": gpt_oss_in_bf16} if given.get("activation") is GPT_OSS else {})
    found, wanted = (
        with_gradients(function, given, names),
        with_gradients(exact_moe, exact, names, torch.float64),
    )
    for name, x in found.items():
        assert x.dtype == given.get(name, given["x"]).dtype
        assert_near(x.detach(), wanted[name].detach(), 2**-5)
    return found


@pytest.mark.parametrize(
    ("arch", "activation", "options"),
    [
        ("sm90", "swiglu", {}),
        *(
            pytest.param(arch, *case, marks=sweep)
            for arch in ("sm90", "sm100", "sm120")
            for case in (
                ("swiglu", {"tokens": 150, "hidden": 136, "width": 176, "top": 3}),
                (GPT_OSS, {"tokens": 40, "hidden": 192, "width": 360, "biases": True}),
                ("relu2", {"gated": False, "dtype": F16, "width": 96, "biases": True}),
            )
        ),
        pytest.param("sm90", "geglu", {"hidden": 45, "width": 21, "biases": True}, marks=sweep),
        pytest.param("sm90", None, {"gated": False, "tokens": 1, "top": 11, "count": 40}, marks=sweep),
        pytest.param("sm90", "swiglu", {"tokens": 3, "hidden": 2880, "width": 704}, marks=sweep),
    ],
)
def test_the_result_and_the_gradients(chip, arch, activation, options):
    with chip(arch) as device:
        given = layer(device, **options) | {"activation": activation}
        assert torch.equal(assert_trains(given)["result"], cb.moe(**given))


@sweep
@pytest.mark.parametrize(("activation", "biases"), [("swiglu", False), (GPT_OSS, True)])
def test_a_layer_of_many_tiles(chip, activation, biases):
    with chip("sm90", simulate=False) as device:
        given = layer(device, 2000, 2048, 768, count=12, top=6, biases=biases) | {"activation": activation}
        found, again = with_gradients(cb.moe, given), with_gradients(cb.moe, given)
        for name, wanted in with_gradients(exact_moe, given, dtype=torch.float64).items():
            assert torch.equal(found[name], again[name])
            assert_near_in_norm(found[name], wanted)


@sweep
def test_gpt_oss_as_transformers_has_it(chip):
    modeling = pytest.importorskip("transformers.models.gpt_oss.modeling_gpt_oss")
    with chip("sm90") as device:
        given = layer(device, biases=True)
        given |= {"experts": given["experts"].clamp(0, 2), "weights": given["weights"].nan_to_num(1.0)}
        given |= {name: given[name].mT.contiguous().mT for name in ("w1", "w2")}  # as it stores them
        config = modeling.GptOssConfig(hidden_size=64, intermediate_size=32, num_local_experts=3)
        theirs = {"gate_up_proj": given["w1"].mT, "gate_up_proj_bias": given["bias1"]}
        theirs |= {"down_proj": given["w2"].mT, "down_proj_bias": given["bias2"]}
        inputs = given["x"].double(), given["experts"], given["weights"].double()
        parameters = {name: x.double() for name, x in theirs.items()}
        found = assert_trains(given | {"activation": GPT_OSS})
        assert_near(
            found["result"], torch.func.functional_call(modeling.GptOssExperts(config), parameters, inputs)
        )
        assert all(found[name].stride() == given[name].stride() for name in ("w1", "w2"))


def quantized(given, format, **how):
    stacks = {x: cb.Quantized.stack([cb.quantize(w, format, **how) for w in given[x]]) for x in ("w1", "w2")}
    return given | stacks


def by_row(x, format):
    return cb.quantize(x, format, per="tensor" if format.startswith(("mx", "fp8_")) else "row")


ON_EVERY_CHIP = [
    *((weights, None, 96) for weights in ("e4m3", "e5m2", "int4_32", "nvfp4")),
    ("mxfp4", None, 360),
    ("int4", None, 352),
    ("fp8_128x128", None, 128),
    ("e4m3", "e4m3", 176),
    ("int4", "e4m3", 128),
    ("fp8_128x128", "fp8_1x128", 256),
    ("fp8_128x128", "fp8_1x128", 176),
]
ON_BLACKWELL = [
    ("nvfp4", "nvfp4", 176),
    ("mxfp8", "mxfp8", 96),
    ("mxfp4", "mxfp8", 360),
    ("mxfp4", "mxfp4", 352),
]


@sweep
@pytest.mark.parametrize(
    ("arch", "weights", "tokens", "width"),
    [
        (arch, *case)
        for arch in ("sm90", "sm100", "sm120")
        for case in ON_EVERY_CHIP + ON_BLACKWELL * (arch != "sm90")
    ],
)
def test_narrow_formats(chip, arch, weights, tokens, width):
    with chip(arch) as device:
        given = quantized(layer(device, 20, 256, width, biases=True), weights)
        given["activation"] = GPT_OSS if width == 360 else "swiglu"
        found, exact = cb.moe(**given, quantize=tokens), exact_moe
        if tokens:
            given["x"] = by_row(given["x"], tokens)
            assert torch.equal(found, cb.moe(**given))
            via = (
                torch.float32 if tokens.startswith(("mx", "fp8_")) else torch.bfloat16
            )  # before one more pass
            exact = partial(exact, rounded=lambda h, _: by_row(h.cpu().to(via), tokens).dequantize().to(h))
        assert_near_in_norm(found, exact(**given))


@sweep
@pytest.mark.parametrize(
    ("arch", "format", "scales"),
    [
        ("sm90", "e4m3", 0.25),
        ("sm90", "e4m3", [0.01, 9, 0.5]),
        ("sm100", "nvfp4", [0.02, 9, 0.1]),
        ("sm120", "nvfp4", 0.05),
    ],
)
def test_a_calibrated_scale_is_applied_by_the_first_product(chip, arch, format, scales):
    def rounded(hidden, expert):
        scale = scales[expert] if isinstance(scales, list) else scales
        return cb.quantize(hidden.cpu(), format, global_scale=scale).dequantize().to(hidden)

    with chip(arch) as device:
        given = quantized(layer(device, 20, 128, 96, biases=True), format)
        given["x"] = cb.quantize(given["x"], format, global_scale=0.01)
        scale = torch.tensor(scales, device=device) if isinstance(scales, list) else scales
        found = cb.moe(**given, hidden_scale=scale, out_dtype=F16)
        assert found.dtype == F16
        assert_near(found, exact_moe(**given, rounded=rounded))


@sweep
@pytest.mark.parametrize(
    ("arch", "format"), [("sm90", None), ("sm90", "e4m3"), ("sm100", None), ("sm120", "nvfp4")]
)
def test_a_token_has_the_same_bits_in_any_batch(chip, arch, format):
    with chip(arch) as device:
        given = layer(device, 200, 512, 64)
        run = partial(
            cb.moe, **quantized(given, format) if format else given, quantize=format, batch_invariant=True
        )
        assert torch.equal(run()[5:8], run(**{x: given[x][5:8] for x in ("x", "experts", "weights")}))


def test_results_repeat_and_take_tensors_as_they_come(chip):
    with chip("sm90") as device:
        first = with_gradients(cb.moe, given := layer(device))
    with chip("sm90", seed=1):
        given["x"], given["weights"] = given["x"].repeat(1, 2)[:, 64:], given["weights"].T.contiguous().T
        given |= {x: given[x].unflatten(0, (3, 3)) for x in ("x", "experts", "weights")}
        again = with_gradients(cb.moe, given | {"experts": given["experts"].to(torch.int8)})
        assert again["result"].shape == (3, 3, 64)
        assert all(torch.equal(x.flatten(), again[name].flatten()) for name, x in first.items())


@pytest.mark.parametrize("options", [{"tokens": 0}, {"top": 0}, {"hidden": 0}])
def test_an_empty_layer_gives_zeros(chip, options):
    with chip("sm90") as device:
        given = layer(device, biases=True, **options)
        for name, x in with_gradients(cb.moe, given).items():
            assert torch.equal(x, torch.zeros_like(given.get(name, given["x"])))


def test_a_rank_may_have_no_pairs(chip):
    with chip("sm90") as device:
        given = layer(device)
        given["experts"].fill_(3)
        assert all(torch.equal(x, torch.zeros_like(x)) for x in with_gradients(cb.moe, given).values())


def test_a_bad_id_raises_and_is_never_read_through(chip):
    with chip("sm90") as device:
        given = layer(device)
        given["experts"][4, 1] = 1 << 20
        if not chip.build_only:
            with pytest.raises(RuntimeError, match=r"the id 1048576 in experts\[4\]"):
                cb.moe(**given).cpu()
                cb.check()


def test_it_compiles_whole_and_keeps_no_gathered_copy(chip):
    with chip("sm90") as device:
        given, kept = layer(device), []
        compiled = torch.compile(cb.moe, fullgraph=True, dynamic=True, backend="aot_eager")
        with torch.autograd.graph.saved_tensors_hooks(lambda x: kept.append(x) or x, lambda x: x):
            eager = with_gradients(cb.moe, given)
        assert all(torch.equal(x, eager[name]) for name, x in with_gradients(compiled, given).items())
        inputs = {x.data_ptr() for x in given.values()}
        assert [x.shape for x in kept if x.is_floating_point() and x.data_ptr() not in inputs] == [
            (18, 2 * 32)
        ]


@sweep
@pytest.mark.parametrize("format", [None, "fp8_128x128"])
def test_inductor_compiles_it(chip, format):
    def model(**given):
        activation = e.swiglu(interleaved=True, alpha=1.702, beta=1, limit=7)
        return 2 * cb.moe(**given, activation=activation, quantize=format and "fp8_1x128")

    with chip("sm90") as device:
        given, compiled = layer(device, 9, 128, 128, biases=True), torch.compile(model, fullgraph=True)
        if format:
            assert torch.equal(compiled(**quantized(given, format)), model(**quantized(given, format)))
        else:
            eager = with_gradients(model, given)
            assert all(torch.equal(x, eager[name]) for name, x in with_gradients(compiled, given).items())


def test_a_graph_replays_it_with_new_routing(chip):
    with chip("sm90", simulate=False) as device:
        with_gradients(cb.moe, given := layer(device))
        if device == "cuda":
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                captured = with_gradients(cb.moe, given)
            given["experts"].clamp_(max=0)
            given["weights"].nan_to_num_(1.0)
            graph.replay()
            assert all(torch.equal(x, captured[name]) for name, x in with_gradients(cb.moe, given).items())


@sweep
@pytest.mark.parametrize("name", TRAINED)
def test_each_gradient_alone(chip, name):
    with chip("sm90") as device:
        assert_trains(layer(device, biases=True), names=[name])


@sweep
def test_a_gradient_that_the_call_could_not_foresee(chip):
    """Inside `vmap` no tensor says that it needs one, so the activation's input is computed again."""

    def mapped(x, **rest):
        return torch.vmap(lambda each: cb.moe(each, **rest))(x[None])[0]

    with chip("sm90") as device:
        assert_trains(layer(device), mapped, ["x"])


@sweep
def test_autocast_gives_gradients_of_the_parameters_type(chip):
    with chip("sm90") as device:
        given = layer(device)
        found = with_gradients(torch.autocast(device, BF16)(cb.moe), given, dtype=torch.float32)
        assert (found["result"].dtype, found["w1"].dtype) == (BF16, torch.float32)
        assert torch.equal(found["w1"], with_gradients(cb.moe, given)["w1"].float())


def test_other_derivatives_raise(chip):
    with chip("sm90") as device:
        given = layer(device)
        x, *others = (given[name].requires_grad_() for name in TRAINED[:4])
        result = cb.moe(**given)
        grads = torch.autograd.grad(result, [x, *others], torch.ones_like(result), create_graph=True)
        for grad in grads:
            with pytest.raises(RuntimeError, match="no second derivative"):
                torch.autograd.grad(grad.sum(), x, retain_graph=True)
        with pytest.raises(RuntimeError, match="no tangent"):
            torch.func.jvp(lambda x: cb.moe(**given | {"x": x}), (x,), (x,))
        with torch.autograd.forward_ad.dual_level(), pytest.raises(RuntimeError, match="no tangent"):
            torch.autograd.grad(
                result, [x, *others], torch.autograd.forward_ad.make_dual(x.detach(), x.detach())
            )


@sweep
@pytest.mark.parametrize("name", ["x", "w1", "weights"])
def test_a_narrow_layer_has_no_gradient(chip, name):
    with chip("sm90") as device:
        given = layer(device)
        given[name].requires_grad_()
        result = cb.moe(**quantized(given, "int4_32"))
        with pytest.raises(RuntimeError, match="has no gradient"):
            result.sum().backward()


def test_shapes_and_operations_are_known_with_no_memory():
    given = layer("meta")
    with FlopCounterMode(display=False) as counter:
        found = with_gradients(cb.moe, given)
    assert all(x.shape == given.get(name, given["x"]).shape for name, x in found.items())
    assert counter.get_total_flops() == 3 * 2 * 18 * 3 * 32 * 64


GOOD = layer()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"w2": GOOD["w2"].mT}, r"w2 has shape \(3, 32, 64\).*\[E, H, I\].*Pass .mT"),
        ({"activation": "gelu"}, r"w1 has shape.*\[E, I, H\] = \(3, 32, 64\)"),
        ({"w1": GOOD["w1"][0]}, "a matrix for each expert"),
        ({"w1": GOOD["w1"][:0], "w2": GOOD["w2"][:0]}, "has 0 experts"),
        ({"experts": GOOD["experts"][1:]}, r"experts has shape \(8, 2\).*\(9, 2\)"),
        ({"weights": GOOD["weights"][:, :1]}, r"weights has shape \(9, 1\)"),
        ({"experts": GOOD["weights"], "weights": GOOD["experts"]}, "experts holds integer ids"),
        ({"experts": GOOD["experts"].tolist()}, "experts must be a dense tensor, and it is a list"),
        ({"weights": GOOD["weights"].to("meta")}, "weights is on meta"),
        ({"bias2": torch.zeros(64)}, r"bias2 has shape \(64,\).*\[E, H\]"),
        ({"x": GOOD["x"].float()}, "convert it to bf16 or f16"),
        ({"w2": GOOD["w2"].half()}, "w2 is torch.float16, and x is torch.bfloat16"),
        ({"activation": "swigloo"}, "swiglu"),
        ({"activation": torch.relu}, "a name or an expression"),
        ({"activation": e.swiglu(limit=e.scalar("limit"))}, "names limit"),
        ({"quantize": "e4m3"}, "quantise it too"),
        ({"quantize": "int4"}, "is for weights"),
        ({"hidden_scale": 0.5}, "format with a global scale"),
        ({"out_dtype": torch.float32}, "between bf16 and f16"),
        ({}, "only on a GPU"),
    ],
)
def test_refusals(change, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cb.moe(**GOOD | change)
