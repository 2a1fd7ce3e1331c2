"""`Quantized` and `Compressed` pass through pytrees, `torch.compile` and `torch.export`."""

import copy
import io

import pytest
import torch
from abi_machine import following_the_abi
from exact import small
from torch.utils import _pytree as pytree

import cutebuild as cb

OPERANDS = {
    "nvfp4": lambda w: cb.quantize(w, "nvfp4"),
    "mxfp6, transposed": lambda w: cb.quantize(w, "mxfp6_e2m3").T,
    "e2m1 of odd length": lambda w: cb.quantize(w[:, :33], "e2m1", global_scale=1),
    "e3m2 of ragged length": lambda w: cb.quantize(w[:, :33], "e3m2", per="row"),
    "blockwise": lambda w: cb.quantize(w, "fp8_1x128"),
    "int4": lambda w: cb.quantize(w, "int4"),
    "sparse": lambda w: cb.compress(cb.prune(w)).T,
    "sparse e4m3": lambda w: cb.compress(cb.quantize(cb.prune(w), "e4m3")),
}


def dense(x):
    x = x.decompress() if isinstance(x, cb.Compressed) else x
    return x.dequantize() if isinstance(x, cb.Quantized) else x.float()


def reloaded(program):
    torch.export.save(program, file := io.BytesIO())
    file.seek(0)
    return torch.export.load(file).module()


class Module(torch.nn.Module):
    def __init__(self, function, held=None):
        super().__init__()
        self.function, self.held = function, held

    def forward(self, *inputs):
        return self.function(*inputs) if self.held is None else self.function(*inputs, self.held)


@pytest.fixture(autouse=True)
def sm100():
    torch._dynamo.reset()
    with following_the_abi("sm100"):
        yield


@pytest.mark.parametrize("name", OPERANDS)
def test_the_leaves_are_its_tensors(name):
    x = OPERANDS[name](small(16, 128))
    leaves, spec = pytree.tree_flatten(x)
    assert leaves and all(type(leaf) is torch.Tensor for leaf in leaves)
    assert pytree.treespec_loads(pytree.treespec_dumps(spec)) == spec
    mapped = pytree.tree_map(torch.clone, x)
    assert (type(mapped), mapped.shape, mapped.format) == (type(x), x.shape, x.format)
    assert torch.equal(dense(mapped), dense(x))
    for placeholder in (None, "any"):
        assert pytree.tree_structure(pytree.tree_map(lambda _, value=placeholder: value, x)) == spec


@pytest.mark.parametrize("name", OPERANDS)
def test_a_derivative_through_the_leaves_still_raises(name):
    source = small(16, 128).requires_grad_()
    x = OPERANDS[name](source)
    mapped = pytree.tree_map(lambda leaf: leaf, x)
    assert mapped.requires_grad
    with pytest.raises(RuntimeError, match="has no gradient"):
        dense(mapped).sum().backward()


def layer(x, w):
    y = cb.linear(x, w)
    return y, cb.quantize(y, "nvfp4"), w


def assert_same(got, expected):
    for x, y in zip(got, expected, strict=True):
        assert (type(x), x.shape) == (type(y), y.shape)
        assert torch.equal(dense(x), dense(y))


def rows(count):
    return cb.quantize(small(count, 128), "nvfp4")


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("way", ["compile", "export", "strict export"])
def test_quantized_inputs_outputs_and_attributes(way, held):
    w = cb.quantize(small(32, 128), "nvfp4")
    module, rest = Module(layer, w if held else None), () if held else (w,)
    if way == "compile":
        traced = torch.compile(module, fullgraph=True, backend="aot_eager")
    else:
        traced = reloaded(torch.export.export(module, (rows(8), *rest), strict=way != "export"))
    x = cb.quantize(small(8, 128).flip(0), "nvfp4")
    assert_same(traced(x, *rest), layer(x, w))


@pytest.mark.parametrize("held", [False, True])
@pytest.mark.parametrize("way", ["compile", "export", "strict export"])
@pytest.mark.parametrize("format", [None, "e4m3"])
def test_compressed_inputs_outputs_and_attributes(way, held, format, monkeypatch):
    def launch(self, kernel, gpu, arguments, tensors):
        """The stand-in cannot multiply sparse operands, so the result is a sum of all that was passed."""
        result = next(x for x in tensors if x.shape == (8, 32))
        result.fill_(
            sum(x.view(-1).view(torch.uint8).sum() for x in map(torch.Tensor.contiguous, tensors[:3])) % 251
        )

    monkeypatch.setattr("abi_machine.AbiMachine.launch", launch)
    x, w = small(8, 128), cb.prune(small(32, 128))
    x, w = (cb.quantize(x, format, global_scale=1), cb.quantize(w, format)) if format else (x, w)
    w = cb.compress(w)
    module, rest = Module(lambda x, w: (cb.linear(x, w), w.T), w if held else None), () if held else (w,)
    if way == "compile":
        traced = torch.compile(module, fullgraph=True, backend="aot_eager")
    else:
        traced = reloaded(torch.export.export(module, (x, *rest), strict=way != "export"))
    assert_same(traced(x, *rest), module(x, *rest))


def test_an_export_takes_any_number_of_rows():
    w, x = cb.quantize(small(32, 128), "nvfp4"), rows(300)
    shapes = torch.export.ShapesCollection()
    shapes[x.data] = shapes[x.scales] = {0: torch.export.Dim.DYNAMIC}
    program = reloaded(torch.export.export(Module(layer, w), (x,), dynamic_shapes=shapes))
    for count in (5, 130):
        assert_same(program(rows(count)), layer(rows(count), w))


def test_a_derivative_through_an_export_raises():
    x = small(8, 128).requires_grad_()
    quantise = reloaded(torch.export.export(Module(lambda x: cb.quantize(x, "nvfp4")), (x.detach(),)))
    multiply = reloaded(torch.export.export(Module(cb.linear, rows(32)), (rows(8),)))
    for result in (quantise(x).dequantize(), multiply(cb.quantize(x, "nvfp4")), multiply(quantise(x))):
        with pytest.raises(RuntimeError, match="has no gradient"):
            result.sum().backward()


def test_a_weight_that_was_quantised_from_a_parameter_is_exported():
    source = torch.nn.Parameter(small(32, 128))
    module = Module(cb.linear, cb.quantize(source, "nvfp4"))
    program = reloaded(torch.export.export(module, (rows(8),)))
    assert torch.equal(program(rows(8)), copy.deepcopy(module)(rows(8)))
    with pytest.raises(RuntimeError, match="has no gradient"):
        module(rows(8)).sum().backward()
