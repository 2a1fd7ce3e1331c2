"""Swapping keeps a model working, and a layer is ours only if it runs on our kernels."""

import copy
import io

import pytest
import torch
import torch.nn.functional as F
from abi_machine import following_the_abi
from torch import nn
from torch.nn.utils import parametrizations, parametrize, prune
from torch.utils.flop_counter import FlopCounterMode

import cutebuild as cb
from cutebuild.nn import linear as layers

BF16 = torch.bfloat16


@pytest.fixture
def sm90():
    torch.manual_seed(0)
    layers._report.cache_clear()
    with following_the_abi("sm90") as stand_in:
        yield stand_in


def mlp():
    return nn.Sequential(nn.Linear(32, 16), nn.ReLU(), nn.Linear(16, 16)).to(BF16)


def inputs(*shape):
    return torch.randn(*shape or (5, 32), dtype=BF16)


def ours(model):
    return [name for name, layer in model.named_modules() if isinstance(layer, cb.Linear)]


def close(got, wanted):
    torch.testing.assert_close(got, wanted, rtol=2**-6, atol=2**-6)


def swapped_and_checked(machine, model, x):
    """The layers that were swapped, each of which launched once."""
    with torch.no_grad():
        expected = model(x)
        close(cb.swap_linear_layers(model)(x), expected)
    assert len(machine.launches) == len(ours(model))
    return ours(model)


def test_swapped_layers_keep_their_parameters_hooks_and_autocast(sm90):
    class Doubled(nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = nn.Sequential(nn.Linear(27, 16), Doubled(16, 16), nn.Linear(16, 3), nn.Linear(3, 3))
    model[0].register_forward_hook(lambda *arguments: arguments[-1].abs())
    parameters, x = list(model.parameters()), torch.randn(5, 27)
    with torch.autocast("cpu", BF16):
        expected = model(x)
        assert cb.swap_linear_layers(model, only=lambda name, layer: name != "3") is model
        torch.testing.assert_close(result := model(x), expected, rtol=0, atol=2**-7)
    result.sum().backward()
    assert [type(layer) for layer in model] == [cb.Linear, Doubled, cb.Linear, nn.Linear]
    assert all(
        p is q and p.grad.dtype == torch.float32 for p, q in zip(model.parameters(), parameters, strict=True)
    )


@pytest.mark.parametrize("swap_first", [False, True])
def test_r50_torchao_keeps_its_values(sm90, swap_first):
    quantization = pytest.importorskip("torchao.quantization")
    model, x = mlp(), inputs()
    stock = copy.deepcopy(model)
    for each in (cb.swap_linear_layers(model) if swap_first else model, stock):
        quantization.quantize_(each, quantization.Float8WeightOnlyConfig(), lambda _, name: name == "0")
    close(cb.swap_linear_layers(model)(x), stock(x))
    assert (ours(model), len(sm90.launches)) == (["2"], 2) and isinstance(model[0], cb.QuantizedLinear)


def test_a_torchao_tensor_that_no_format_holds_is_left_alone(sm90, caplog):
    q, model = pytest.importorskip("torchao.quantization"), mlp()
    weight = q.Int8Tensor.from_hp(model[0].weight.data, q.PerRow(), q.MappingType.ASYMMETRIC)
    model[0].weight = nn.Parameter(weight, requires_grad=False)
    wanted = model(x := inputs())
    close(cb.swap_linear_layers(model)(x), wanted)
    assert len(sm90.launches) == 1 and "left alone 0: its weight is a Int8Tensor" in caplog.text


class Halved(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return result.as_subclass(torch.Tensor) / 2 if function is F.linear else result


class Labelled(torch.Tensor):
    pass


def with_weight(change):
    def prepare(layer):
        layer.weight = nn.Parameter(change(layer.weight.detach()), requires_grad=False)

    return prepare


def with_wrapper(layer):
    inner = layer.forward
    layer.forward = lambda x: inner(x) + 1


def in_f64(layer):
    layer.double().register_forward_pre_hook(lambda _, given: given[0].double())
    layer.register_forward_hook(lambda *given: given[-1].to(BF16))


@pytest.mark.parametrize(
    ("prepare", "reason"),
    [
        (with_weight(lambda w: w.as_subclass(Halved)), "its weight is a Halved"),
        (in_f64, "its weight is of torch.float64"),
        (with_wrapper, "its forward was replaced"),
        (with_weight(lambda w: w.as_subclass(Labelled)), None),
        (parametrizations.weight_norm, None),
        (parametrizations.spectral_norm, None),
        (lambda layer: prune.l1_unstructured(layer, "weight", 0.5), None),
        (lambda layer: setattr(layer, "forward", layer.forward), None),
    ],
)
def test_a_layer_runs_on_our_kernels_or_is_left_and_logged(sm90, caplog, prepare, reason):
    model = mlp()
    prepare(model[0])
    assert swapped_and_checked(sm90, model.eval(), inputs()) == (["2"] if reason else ["0", "2"])
    assert caplog.messages == ([f"swap_linear_layers left alone 0: {reason}"] if reason else [])


def test_a_sparse_weight_is_left_and_f32_on_the_cpu_is_swapped():
    model = mlp().float()
    model[0].weight = nn.Parameter(model[0].weight.to_sparse())
    assert ours(cb.swap_linear_layers(model)) == ["2"]
    with pytest.raises(ValueError, match="is on cpu"):
        model[2](torch.ones(16))


def test_a_parametrized_layer_is_swapped_without_its_copies(sm90):
    stock = parametrizations.weight_norm(nn.Linear(32, 16).to(BF16))
    layer = cb.swap_linear_layers(copy.deepcopy(stock))
    layer(inputs()).sum().backward()
    assert all(x.grad.any() for x in layer.parameters())
    assert not isinstance(stock, cb.Linear)
    assert type(parametrize.remove_parametrizations(layer, "weight")) is cb.Linear


def test_accelerates_hooks_call_our_layers(sm90):
    hooks = pytest.importorskip("accelerate.hooks")
    model = mlp()
    hooks.attach_align_device_hook(model, "cpu", offload=True, weights_map=copy.deepcopy(model.state_dict()))
    assert model[0].weight.is_meta
    assert swapped_and_checked(sm90, model, inputs()) == ["0", "2"]


@pytest.mark.parametrize("swap_first", [False, True])
def test_pefts_adapters_train(sm90, swap_first):
    peft = pytest.importorskip("peft")
    model = cb.swap_linear_layers(mlp()) if swap_first else mlp()
    config = peft.LoraConfig(r=8, target_modules=["0"], init_lora_weights=False)
    model = cb.swap_linear_layers(peft.get_peft_model(model, config, autocast_adapter_dtype=False))
    result = model(x := inputs())
    assert len(sm90.launches) == len(ours(model)) == 4
    result.sum().backward()
    assert all(p.grad.any() for p in model.parameters() if p.requires_grad)
    close(model.merge_and_unload()(x), result)


@pytest.mark.parametrize("batch_first", [False, True])
def test_torchs_transformer_layer_is_claimed_only_where_it_calls(sm90, caplog, batch_first):
    layer = nn.TransformerEncoderLayer(32, 2, 16, batch_first=batch_first, dtype=BF16).eval()
    layer.self_attn.out_proj = nn.Linear(32, 32, dtype=BF16)
    assert swapped_and_checked(sm90, layer, inputs(2, 3, 32)) == (
        [] if batch_first else ["linear1", "linear2"]
    )
    assert "self_attn.out_proj: MultiheadAttention reads its weight, and never calls it" in caplog.text


def test_a_layer_that_its_owner_only_reads_is_left(sm90):
    class Owner(nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.called, self.named = (nn.Linear(32, 32, dtype=BF16) for _ in range(3))
            nn.init.eye_(self.named.weight)

        def forward(self, x):
            return self.rest(F.linear(x, self.read.weight, self.read.bias).to(self.called.weight.dtype))

        def rest(self, x):
            return sum(getattr(self, name)(self.called(x)) for name in ["named"])

    assert swapped_and_checked(sm90, Owner(), inputs()) == ["called", "named"]


def test_a_foreign_tensor_at_the_call_is_left_to_torch(sm90, caplog):
    stock, x = nn.Linear(32, 16, dtype=BF16), inputs()
    layer = cb.swap_linear_layers(copy.deepcopy(stock))
    state = {"weight": stock.weight.detach().as_subclass(Halved)}
    assert torch.equal(torch.func.functional_call(layer, state, x), stock(x) / 2)
    assert torch.equal(layer(x.as_subclass(Halved)), stock(x) / 2)
    assert torch.equal(layer(x.to_sparse()), stock(x.to_sparse()))
    assert (sm90.launches, len(caplog.messages)) == ([], 3)
    close(layer(x.as_subclass(Labelled)), stock(x.as_subclass(Labelled)))
    assert len(sm90.launches) == 1


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
@pytest.mark.parametrize("layout", [torch.strided, torch.jagged])
def test_nested_inputs_and_their_gradients(sm90, layout):
    stock, x = mlp(), torch.nested.nested_tensor([inputs(3, 32), inputs(5, 32)], layout=layout)
    model = cb.swap_linear_layers(copy.deepcopy(stock))
    results = [each(x) for each in (model, stock)]
    assert len(sm90.launches) == 2
    close(*(y.unbind() for y in results))
    close((results[0] - results[1]).unbind()[1], torch.zeros(5, 16, dtype=BF16))  # the same ragged axis
    for y in results:
        torch.nested.to_padded_tensor(y, 0.0).sum().backward()
    close(model[0].weight.grad, stock[0].weight.grad)


def exported(model, x, strict):
    program = torch.export.export(model, (x,), dynamic_shapes=[{0: torch.export.Dim("rows")}], strict=strict)
    torch.export.save(program.run_decompositions(), file := io.BytesIO())
    return torch.export.load(file).module()


def pickled(model, x):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


CAPTURES = {
    "export": lambda model, x: exported(model, x, strict=False),
    "strict export": lambda model, x: exported(model, x, strict=True),
    "compile": lambda model, x: torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager"),
    "fx": lambda model, x: torch.fx.symbolic_trace(model),
    "trace": torch.jit.trace,
    "script": lambda model, x: torch.jit.script(model),
    "pickle": pickled,
}


@pytest.mark.parametrize("how", CAPTURES)
def test_a_swapped_model_is_captured_as_the_stock_one_is(sm90, how):
    stock = mlp()
    captured = CAPTURES[how](cb.swap_linear_layers(copy.deepcopy(stock)), inputs())
    sm90.launches.clear()
    x = inputs(9, 32).requires_grad_()
    results = captured(x), stock(x)
    assert len(sm90.launches) == 2
    close(*results)
    close(*(torch.autograd.grad(y.sum(), x) for y in results))


@pytest.mark.parametrize("how", ["export", "script"])
def test_a_captured_model_follows_autocast(sm90, how):
    stock, x = mlp().float(), inputs().float()
    captured = CAPTURES[how](cb.swap_linear_layers(copy.deepcopy(stock)), x)
    with torch.autocast("cpu", BF16):
        close(captured(x), stock(x))
    assert len(sm90.launches) == 2


def test_unusual_tensors_compile_whole(sm90):
    stock = mlp()
    model = cb.swap_linear_layers(copy.deepcopy(stock))
    x = torch.nested.nested_tensor([inputs(3, 32), inputs(5, 32)], layout=torch.jagged)
    close(torch.compile(model, fullgraph=True, backend="aot_eager")(x).values(), stock(x).values())
    assert len(sm90.launches) == 2


def test_a_number_of_rows_that_depends_on_the_data(sm90):
    stock, x = mlp(), inputs(2, 5, 32).requires_grad_()
    model = cb.swap_linear_layers(copy.deepcopy(stock))
    routed = torch.compile(lambda x: model(x[x[..., 0] > 0]), fullgraph=True, backend="aot_eager")
    results = routed(x), stock(x[x[..., 0] > 0])
    close(*results)
    close(*(torch.autograd.grad(y.sum(), x) for y in results))


def flops_of(work):
    with FlopCounterMode(display=False) as counter:
        work()
    return counter.get_total_flops()


def test_flops_are_counted_as_torch_counts_them(sm90):
    stock, x = mlp(), inputs(2, 5, 32).requires_grad_()
    model = cb.swap_linear_layers(copy.deepcopy(stock))
    assert flops_of(lambda: model(x).sum().backward()) == flops_of(lambda: stock(x).sum().backward())
    a, b, offs = inputs(6, 32), inputs(2, 32, 16), torch.tensor([2, 6], dtype=torch.int32)
    assert flops_of(lambda: cb.grouped_matmul(a, b, offs)) == 2 * 6 * 32 * 16
    assert flops_of(lambda: cb.grouped_matmul([a, a], list(b))) == 2 * 12 * 32 * 16
    w = cb.quantize(inputs(16, 64).to("meta"), "mxfp8")
    assert flops_of(lambda: cb.linear(w, w, activation="swiglu")) == 2 * 16 * 16 * 64
