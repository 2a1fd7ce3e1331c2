"""Quantised layers as ordinary modules."""

import copy
import io
import logging
import weakref

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from abi_machine import following_the_abi
from tiny import error
from torch import nn
from torch.autograd import forward_ad

import cutebuild as cb

BF16 = torch.bfloat16
PAIRS = [
    *(("sm90", x, None) for x in ("int4", "int4_f16_zp_48", "int8_128", "s8", "e4m3", "nvfp4", "mxfp4")),
    *(("sm90", *x) for x in (("e4m3", "e4m3"), ("s8", "s8"), ("int4", "e4m3"), ("fp8_128x128", "fp8_1x128"))),
    *(("sm100", *x) for x in (("nvfp4", "nvfp4"), ("mxfp4", "mxfp8"), ("mxfp6_e3m2", "mxfp8"))),
]


def mlp(width=160, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(128, width), nn.Tanh(), nn.Linear(width, 24, bias=False)).to(BF16)


def inputs(*rows):
    return torch.randn(*rows or (2, 3), 128, generator=torch.Generator().manual_seed(1)).to(BF16)


def quantized(weights="int4", activations=None, **sizes):
    return cb.swap_linear_layers(mlp(**sizes), weights=weights, activations=activations)


def in_torch(model, x):
    """With the same rounding of weights and of inputs."""
    for layer in model:
        if not isinstance(layer, cb.QuantizedLinear):
            x = layer(x)
            continue
        if format := layer.activations:
            per = "tensor" if format.startswith(("mx", "fp8_")) else "row"
            x = cb.quantize(x.flatten(0, -2), format, per=per).dequantize().view(x.shape)
        bias = None if layer.bias is None else layer.bias.float()
        x = F.linear(x.float(), layer.quantized.dequantize(), bias).to(BF16)
    return x


def same_state(first, second):
    ours, theirs = (
        {k: x.flatten().view(torch.uint8) for k, x in y.state_dict().items()} for y in (first, second)
    )
    return ours.keys() == theirs.keys() and all(torch.equal(ours[name], theirs[name]) for name in ours)


@pytest.fixture
def sm90():
    torch._dynamo.reset()
    with following_the_abi("sm90") as stand_in:
        yield stand_in


@pytest.mark.parametrize("width", [160, 100])
@pytest.mark.parametrize(("arch", "weights", "activations"), PAIRS)
def test_a_layer_computes_and_survives_whatever_modules_do(arch, weights, activations, width, tmp_path):
    with following_the_abi(arch), torch.no_grad():
        model, x = quantized(weights, activations, width=width), inputs()
        y = model(x)
        assert y.dtype == BF16 and error(y, in_torch(model, x)) < 0.02 and error(y, mlp(width)(x)) < 0.25
        safetensors.torch.save_model(model, tmp_path / "model.safetensors")
        loaded, pickled = quantized(weights, activations, width=width, seed=1), io.BytesIO()
        safetensors.torch.load_model(loaded, tmp_path / "model.safetensors")
        torch.save(model, pickled)
        unpickled = torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)
        for other in (loaded, unpickled, copy.deepcopy(model).float().to("cpu").type(torch.float64).to(BF16)):
            assert same_state(other, model) and torch.equal(other(x), y)
        read = cb.Checkpoint(tmp_path)
        assert read.layers() == ["0", "2"]
        assert torch.equal(read.weight("2").dequantize(), model[2].quantized.dequantize())


def test_it_is_the_same_object_and_lets_its_weight_go(sm90):
    model, calls = mlp(), []
    layer, weight = model[0], weakref.ref(model[0].weight)
    layer.register_forward_hook(lambda *_: calls.append(1))
    cb.swap_linear_layers(model, lambda name, _: name == "0", weights="int4")(inputs())
    assert model[0] is layer and weight() is None and calls == [1] and type(model[2]) is nn.Linear
    assert "weights=int4_prepared" in repr(layer) and [name for name, _ in layer.named_parameters()] == [
        "bias"
    ]


@pytest.mark.parametrize("pair", [("int4", None), ("e4m3", "e4m3")], ids=str)
def test_inputs_as_they_come(sm90, pair):
    model, x = quantized(*pair).requires_grad_(False), inputs(6)
    y = model(x)
    assert torch.equal(model(x[2]), y[2]) and torch.equal(model(x.T.contiguous().T), y)
    assert model(x[:0]).shape == (0, 24)
    for dtype in (torch.float16, torch.float32):
        found = copy.deepcopy(model).to(dtype)(x.to(dtype))
        assert found.dtype == dtype and error(found.float(), y.float()) < 0.05
    with torch.autocast("cpu", BF16):
        assert torch.equal(model(x.float()), y)
    with pytest.raises(ValueError, match=r"takes \[\.\.\., 128\]"):
        model(x[:, :64])


def test_a_state_of_another_chip_loads_and_one_of_another_format_does_not(sm90):
    ours, theirs = quantized(seed=1), cb.swap_linear_layers(mlp(), weights="int4", arch="sm100")
    ours.load_state_dict(theirs.state_dict())
    assert same_state(ours, quantized()) and not same_state(ours, theirs)
    theirs.load_state_dict(quantized(seed=1).state_dict())
    assert torch.equal(theirs[0].quantized.dequantize(), quantized(seed=1)[0].quantized.dequantize())
    bare = {name: x for name, x in theirs.state_dict().items() if not name.endswith("weight")}
    for state, message in (
        (quantized("mxfp4").state_dict(), "weights='mxfp4'"),
        (mlp().state_dict(), "before swap_linear_layers"),
        (bare, "0.weight is missing"),
    ):
        with pytest.raises(RuntimeError, match=message):
            ours.load_state_dict(state, strict=False)
        assert same_state(ours, quantized())
    with pytest.raises(RuntimeError, match="size mismatch"):
        mlp().load_state_dict(ours.state_dict(), strict=False)


def test_a_model_on_the_meta_device_takes_a_state(sm90):
    with torch.device("meta"):
        empty = quantized("nvfp4")
    empty.to_empty(device="cpu").load_state_dict(quantized("nvfp4").state_dict())
    assert torch.equal(empty(inputs()), quantized("nvfp4")(inputs()))


@pytest.mark.parametrize("pair", [("int4", None), ("e4m3", "e4m3")], ids=str)
@pytest.mark.parametrize("form", ["eager", "compiled", "exported"])
def test_the_input_and_the_bias_have_gradients(sm90, pair, form):
    layer, x = quantized(*pair)[0], inputs().requires_grad_()
    run = torch.compile(layer, fullgraph=True, backend="aot_eager") if form == "compiled" else layer
    run = torch.export.export(layer, (x,)).module() if form == "exported" else run
    y, bias = run(x), next(run.parameters())
    with torch.no_grad():
        assert torch.equal(y, layer(x)) and torch.equal(y, run(x))
    wanted = F.linear(x, layer.quantized.dequantize(BF16), bias)
    found = [torch.autograd.grad(each, (x, bias), y.detach()) for each in (y, wanted)]
    torch.testing.assert_close(*found)


def test_a_tangent_is_right_or_raises(sm90):
    layer, x = quantized()[0], inputs()
    with forward_ad.dual_level():
        dual = forward_ad.make_dual(x, x)
        torch.testing.assert_close(forward_ad.unpack_dual(layer(dual)).tangent, F.linear(x, layer.weight))
        with pytest.raises(RuntimeError), torch.no_grad():
            layer(dual)


def test_a_frozen_model_exports_with_dynamic_rows(sm90):
    model, file = quantized("e4m3", "e4m3").requires_grad_(False), io.BytesIO()
    torch.export.save(
        torch.export.export(model, (inputs(6),), dynamic_shapes=[{0: torch.export.Dim.AUTO}]), file
    )
    assert torch.equal(torch.export.load(io.BytesIO(file.getvalue())).module()(inputs(9)), model(inputs(9)))


def test_its_weight_can_be_read_and_not_changed(sm90):
    layer = quantized()[0]
    assert (layer.weight.dtype, layer.weight.shape, layer.half().weight.dtype) == (
        BF16,
        (160, 128),
        torch.half,
    )
    assert torch.equal(layer.weight.data * 1, layer.quantized.dequantize(torch.half))
    for change in (lambda: layer.weight.data.add_(1), lambda: nn.init.zeros_(layer.weight)):
        with pytest.raises(RuntimeError, match="cannot be changed"):
            change()


def test_a_pair_that_the_chip_lacks_is_refused_with_fixes_that_work(sm90):
    model = mlp()
    for pair in ({"weights": "nvfp4", "activations": "nvfp4"}, {"weights": "e4m3", "activations": "int4"}):
        with pytest.raises(cb.IllegalConfig) as refusal:
            cb.swap_linear_layers(model, **pair)
        assert type(model[0]) is nn.Linear and refusal.value.fixes
        for fix in refusal.value.fixes:
            assert error(quantized(**pair | fix)(inputs()), model(inputs())) < 0.25
    with pytest.raises(ValueError, match="give weights too"):
        cb.swap_linear_layers(model, activations="e4m3")


def test_tied_and_computed_weights_stay_as_they_are(sm90, caplog):
    caplog.set_level(logging.INFO, "cutebuild")
    model = nn.Sequential(*(nn.Linear(32, 32) for _ in range(4))).to(BF16)
    model[1].weight = model[0].weight
    nn.utils.parametrizations.weight_norm(model[2])
    cb.swap_linear_layers(model, weights="e4m3")
    assert [isinstance(x, cb.Linear) for x in model] == [True, True, True, False]
    assert "0, 1: not quantised, as its weight is tied" in caplog.text and "2: not quantised" in caplog.text
    assert "100.0% of the matrix weights run on cutebuild" in caplog.text


def torchao_configs():
    q, mx = (
        pytest.importorskip(f"torchao.{x}") for x in ("quantization", "prototype.mx_formats.nvfp4_tensor")
    )
    return {
        "e4m3": lambda w: q.Float8Tensor.from_hp(w),
        "fp8_128x128": lambda w: q.Float8Tensor.from_hp(w, granularity=q.PerBlock([128, 128])),
        "s8": lambda w: q.Int8Tensor.from_hp(w, q.PerRow()),
        "int4_32": lambda w: q.IntxUnpackedToInt8Tensor.from_hp(w, (1, 32), torch.int4),
        "nvfp4": mx.NVFP4Tensor.to_nvfp4,
    }


@pytest.mark.parametrize("format", ["e4m3", "fp8_128x128", "s8", "int4_32", "nvfp4"])
def test_torchaos_tensors_are_weights(sm90, format):
    layer, x = mlp(256)[0], inputs()
    layer.weight = nn.Parameter(torchao_configs()[format](layer.weight.data), requires_grad=False)
    wanted = F.linear(x, layer.weight.dequantize().to(BF16), layer.bias)
    with torch.no_grad():
        assert error(cb.linear(x, layer.weight, layer.bias), wanted) < 0.01
    cb.swap_linear_layers(layer)
    assert layer.quantized.unprepared().format == format and error(layer(x), wanted) < 0.01


@pytest.mark.parametrize(
    "pair",
    [("int4", None), ("e4m3", "e4m3"), *(pytest.param(x[1:], marks=pytest.mark.sweep) for x in PAIRS[1:11])],
    ids=str,
)
def test_on_the_kernels(chip, pair):
    with chip("sm90") as device:
        model, x = cb.swap_linear_layers(mlp()[:1].to(device), weights=pair[0], activations=pair[1]), inputs()
        y = model(x.to(device)).detach().cpu()
    assert chip.build_only or error(y, in_torch(model.cpu(), x)) < 0.01


@pytest.mark.parametrize("pair", [("int4", None), ("nvfp4", None), ("e4m3", "e4m3")], ids=str)
def test_inductor_and_a_cuda_graph(chip, pair):
    with chip("sm90", simulate=False) as device, torch.no_grad():
        model, x = quantized(*pair).to(device), inputs().to(device)
        wanted = model(2 * x)
        if not chip.build_only:
            compiled, graph = torch.compile(model, fullgraph=True), torch.cuda.CUDAGraph()
            compiled(x)
            with torch.cuda.graph(graph):
                results = model(x), compiled(x)
            x *= 2
            graph.replay()
            assert torch.equal(results[0], wanted) and error(results[1], wanted) < 0.02
