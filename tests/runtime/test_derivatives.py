"""In each of torch's modes, a derivative is right or it raises."""

import copy
import gc
import io
import math
import weakref
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from abi_machine import following_the_abi, uncompiled
from torch import func
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import cutebuild as cb
from cutebuild import epilogue as e
from cutebuild.ops import kernel_cache
from cutebuild.runtime import machine
from cutebuild.spec.expression import ACTIVATIONS, GATED_ACTIVATIONS

BF16, F16, F32, E4M3 = torch.bfloat16, torch.float16, torch.float32, torch.float8_e4m3fn
pytestmark = pytest.mark.filterwarnings("ignore:Attempted to insert a get_attr Node")  # in torch's linearize
OFFS = torch.tensor([1, 3], dtype=torch.int32)


@pytest.fixture(autouse=True)
def sm100():
    torch._dynamo.reset()
    with following_the_abi("sm100") as stand_in:
        yield stand_in


def small(*shape, dtype=BF16, seed=0):
    """Quarters from -1/2 to 1/2. vmap refuses random numbers."""
    places = torch.arange(math.prod(shape)).view(shape) + 7 * seed + sum(shape)
    return ((places * places * 31 + places * 17) % 101 % 5 / 4 - 0.5).to(dtype)


def like(x, seed=1):
    return small(*x.shape, dtype=x.dtype, seed=seed)


def backward(f, x, create_graph=False):
    y = f(x := x if x.requires_grad else x.clone().requires_grad_())
    return torch.autograd.grad(y, x, like(y), create_graph=create_graph)[0]


def double_backward(f, x):
    x = x.clone().requires_grad_()
    return backward(lambda x: backward(lambda x: f(x).square(), x, create_graph=True), x)


def dual(f, x):
    f(x), f(x)  # so that a shortcut is there to be taken
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(f(forward_ad.make_dual(x, like(x)))).tangent


def jvp(f, x):
    return func.jvp(f, (x,), (like(x),))[1]


def grad(f, x):
    return func.grad(lambda x: (y := f(x)).mul(like(y)).sum())(x)


def compiled(f):
    return torch.compile(f, fullgraph=True, backend="aot_eager")


def along_two(f, x):
    """As a function of two numbers, to keep Jacobians small."""
    return lambda t: f(x + t[0] * like(x) + t[1] * like(x, 2)).flatten()[:2], x.new_zeros(2)


def compiled_jvp(f, x):
    return compiled(lambda x, t: func.jvp(f, (x,), (t,))[1])(x, like(x))


def compiled_dual(f, x):
    def tangent(x, t):
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(f(forward_ad.make_dual(x, t))).tangent

    return compiled(tangent)(x, like(x))


def jacobian(transform):
    def mode(f, x):
        g, t = along_two(f, x)
        return transform(g)(t)

    return mode


EAGER = {
    "backward": backward,
    "double backward": double_backward,
    "dual": dual,
    "grad": grad,
    "jvp": jvp,
    "jvp of jvp": lambda f, x: jvp(lambda x: jvp(lambda x: f(x).square(), x), x),
    "jvp of grad": lambda f, x: jvp(lambda x: grad(lambda x: f(x).square(), x), x),
    "jvp by two backwards": lambda f, x: torch.autograd.functional.jvp(f, x, like(x))[1],
    "backward of vmap": lambda f, x: backward(func.vmap(f), torch.stack([x, like(x)])),
    "vmap of grad": lambda f, x: func.vmap(lambda x: func.grad(lambda x: f(x).sum())(x))(
        torch.stack([x, -x])
    ),
    "jacrev": jacobian(func.jacrev),
    "jacfwd": jacobian(func.jacfwd),
    "checkpoint": lambda f, x: backward(lambda x: checkpoint(f, x, use_reentrant=False), x),
}
COMPILED = {
    "linearize": lambda f, x: func.linearize(f, x)[1](like(x)),
    "compiled backward": lambda f, x: backward(compiled(f), x),
    "compiled grad": lambda f, x: compiled(func.grad(lambda x: f(x).sum()))(x),
    "compiled jvp": compiled_jvp,
    "compiled dual": compiled_dual,
    "compiled checkpoint": lambda f, x: backward(
        compiled(lambda x: checkpoint(f, x, use_reentrant=False)), x
    ),
}
MODES = EAGER | COMPILED


def modes_of(cases, compiled_in_ci):
    """Tracing takes up to a second, so the rest are for the sweep."""
    return [
        pytest.param(name, mode, marks=[] if mode in EAGER or name in compiled_in_ci else [pytest.mark.sweep])
        for name in cases
        for mode in MODES
    ]


def swiglu(x):
    return F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1]


W = small(8, 16)
# Ours and torch's, of an x of [4, 16] from which every operand is made.
PRODUCTS = {
    "constant weight": (lambda x: cb.linear(x, W), lambda x: F.linear(x, W.to(x.dtype))),
    "swiglu": (lambda x: cb.linear(x, x, x[0, :4], "swiglu"), lambda x: swiglu(F.linear(x, x, x[0, :4]))),
    "bias alone": (
        lambda x: cb.linear(W, W, x[0, :8], "gelu", out_dtype=F32),
        lambda x: F.gelu(F.linear(W.to(x.dtype), W.to(x.dtype), x[0, :8])),
    ),
    "vectors": (
        lambda x: cb.matmul(x[0, :4], x) + cb.matmul(x.T, x[1, :4]),
        lambda x: x[0, :4] @ x + x.T @ x[1, :4],
    ),
    "groups of rows": (
        lambda x: cb.grouped_matmul(x, x.view(2, 16, 2), OFFS, bias=x[0, :2], zero_rest=True),
        lambda x: F.pad(
            torch.cat([x[:1] @ x.view(2, 16, 2)[0], x[1:3] @ x.view(2, 16, 2)[1]]) + x[0, :2], (0, 0, 0, 1)
        ),
    ),
    "groups of K": (
        lambda x: cb.grouped_matmul(x.T, x, OFFS),
        lambda x: torch.stack([x[:1].T @ x[:1], x[1:3].T @ x[1:3]]),
    ),
    "a list": (lambda x: cb.grouped_matmul([W, x], [W.T, x.T])[1], lambda x: x @ x.T),
    "prune": (
        lambda x: cb.prune(x + 8 * (torch.arange(16) % 2)) / 8,
        lambda x: (x + 8) * (torch.arange(16) % 2) / 8,
    ),
}


@pytest.mark.parametrize(("name", "mode"), modes_of(PRODUCTS, ["swiglu", "prune"]))
def test_a_derivative_is_right(name, mode):
    (ours, torchs), x = PRODUCTS[name], small(4, 16)
    got, wanted = MODES[mode](ours, x), MODES[mode](torchs, x.double())
    assert (got.double() - wanted).norm() <= 2**-5 * wanted.norm() > 0


X = small(8, 64)
FROZEN, FP8 = cb.quantize(small(8, 64, seed=3), "mxfp8"), small(8, 64, dtype=E4M3)


def mx(x):
    return cb.quantize(x, "mxfp8")


def gemm(**request):
    return uncompiled(arch="sm100", **request)


WIDE_GEMM, MX_GEMM = gemm(a="bf16"), gemm(a="mxfp8", d="bf16")
# Each takes an x of [8, 64].
STEPS = {
    "r46": lambda x: cb.linear(mx(x), FROZEN),
    "quantised weight": lambda x: cb.linear(FROZEN, mx(x)),
    "bias of a quantised product": lambda x: cb.linear(FROZEN, FROZEN, x[0, :8]),
    "scaled product": lambda x: cb.linear(x, X, scale_a=2.0),
    "scale": lambda x: cb.linear(FP8, FP8, scale_b=x[0, :8].float()),
    "FP8 operand": lambda x: cb.linear(x.to(E4M3), FP8),
    "FP8 result": lambda x: cb.linear(x, X, out_dtype=E4M3).to(BF16),
    "found scale": lambda x: cb.linear(x, X, out_dtype="nvfp4").dequantize(),
    "dequantize": lambda x: cb.quantize(x, "nvfp4").dequantize(),
    "views": lambda x: cb.quantize(x, "mxfp4")[2:6].T.contiguous().to("cpu").mT.dequantize(),
    "cat": lambda x: cb.Quantized.cat([FROZEN, mx(x)]).dequantize(),
    "stack": lambda x: cb.Quantized.stack([mx(x), FROZEN])[0].dequantize(),
    "global scale": lambda x: cb.quantize(X, "nvfp4", global_scale=1 + x[0, 1].float()).dequantize(),
    "wrapped data": lambda x: cb.Quantized(x.to(E4M3), None, "e4m3").dequantize(),
    "wrapped global scale": lambda x: cb.Quantized(FP8, None, "e4m3", global_scale=1 + x[:, 0]).dequantize(),
    "wrapped scales": lambda x: cb.Quantized(
        FP8, 1 + x[:, :1], "fp8_1x128", scale_layout="linear"
    ).dequantize(),
}
EAGER_STEPS = {
    "pruned FP8": lambda x: cb.prune(x.to(E4M3)).to(BF16),
    "pruned codes": lambda x: cb.prune(mx(x)).dequantize(),
    "compressed": lambda x: cb.compress(cb.prune(x)).T.to("cpu").decompress(),
    "compressed codes": lambda x: cb.compress(cb.prune(cb.quantize(x, "mxfp8_64"))).decompress().dequantize(),
    "copy": lambda x: copy.copy(mx(x)).dequantize(),
    "out": lambda x: cb.linear(mx(x), FROZEN, out=torch.empty(8, 8, dtype=BF16)),
    "Gemm": lambda x: WIDE_GEMM(x, X.T),
    "quantised Gemm": lambda x: MX_GEMM(mx(x), FROZEN.T),
    "Gemm's out": lambda x: MX_GEMM(mx(x), FROZEN.T, out=torch.empty_like(X[:, :8])),
}
REFUSAL = "has no gradient or tangent"


def with_residual(step):
    return lambda x: x[0, 0] + step(x).float()


@pytest.mark.parametrize(("name", "mode"), modes_of(STEPS, ["r46"]))
def test_r46_a_step_with_no_derivative_raises(name, mode):
    # The vmap of torch 2.11 cannot view a tensor as another type, so there `dequantize` raises sooner.
    with pytest.raises(RuntimeError, match=f"{REFUSAL}|Batching rule not implemented for aten::view.dtype"):
        MODES[mode](with_residual(STEPS[name]), X)


@pytest.mark.parametrize("mode", ["backward", "double backward", "dual", "checkpoint"])
@pytest.mark.parametrize("name", EAGER_STEPS)
def test_an_eager_step_with_no_derivative_raises(name, mode):
    with pytest.raises(RuntimeError, match=REFUSAL):
        MODES[mode](with_residual(EAGER_STEPS[name]), X)


@pytest.mark.parametrize("name", STEPS | EAGER_STEPS)
def test_inference_needs_no_no_grad(name):
    step = (STEPS | EAGER_STEPS)[name]
    assert torch.equal(step(X.clone().requires_grad_()), step(X))
    assert not step(X).requires_grad


def test_a_compiled_step_raises_only_if_the_loss_uses_it():
    x = X.clone().requires_grad_()
    both = compiled(lambda x: (2 * x, STEPS["r46"](x), STEPS["scaled product"](x), mx(x)))
    assert torch.equal(both(x)[1], STEPS["r46"](X))
    assert torch.equal(torch.autograd.grad(both(x)[0].sum(), x)[0], torch.full_like(x, 2))
    with pytest.raises(RuntimeError, match=REFUSAL):
        cb.linear(both(x)[3], FROZEN).sum().backward()
    for history in (x, 2 * x):
        with pytest.raises(RuntimeError, match=REFUSAL):
            compiled(lambda w: cb.linear(FROZEN, w))(mx(history)).sum().backward()


def test_an_export_of_constants_still_raises():
    class Layer(torch.nn.Module):
        forward = staticmethod(with_residual(STEPS["r46"]))

    with torch.no_grad():
        program = torch.export.export(Layer(), (X,)).module()
    with pytest.raises(RuntimeError, match=REFUSAL):
        backward(program, X)


def test_a_gemms_second_output_raises():
    kernel, second = (
        gemm(a="bf16", epilogue=e.relu(e.store(e.acc, "second", "bf16"))),
        torch.empty(8, 8, dtype=BF16),
    )
    with machine.using(machine.Absent.like("sm100")):
        kernel(X.clone().requires_grad_(), X.T, second=second)
    with pytest.raises(RuntimeError, match=REFUSAL):
        second.sum().backward()


def test_a_tangent_whose_sum_is_zero_raises():
    with pytest.raises(RuntimeError, match=REFUSAL):
        torch.autograd.functional.jvp(STEPS["r46"], X, X - X.flip(0))


def test_a_scale_that_requires_grad_later_raises():
    w = cb.quantize(X, "nvfp4")
    cb.linear(w, w), cb.linear(w, w)
    w.global_scale.requires_grad_()
    for result in (cb.linear(w, w), w.dequantize(), w[:4].dequantize()):
        with pytest.raises(RuntimeError, match=REFUSAL):
            result.sum().backward()


def test_a_quantised_weight_is_a_constant_once_its_source_is_one():
    weight = torch.nn.Parameter(X.clone())
    w = mx(weight)
    torch.save(w, file := io.BytesIO())
    stored = torch.load(io.BytesIO(file.getvalue()))
    assert [x.requires_grad for x in (w, w.detach(), stored, copy.deepcopy(w))] == [True, False, False, False]
    weight.requires_grad_(False)
    assert not cb.linear(w, w).requires_grad
    gone = weakref.ref(weight.requires_grad_())
    del weight
    gc.collect()
    assert gone() is None
    assert torch.equal(compiled(cb.linear)(w, w), cb.linear(stored, stored))


def test_a_straight_through_derivative_is_the_users_to_write():
    def layer(x):
        return cb.linear(x + (mx(x).dequantize(BF16) - x).detach(), X)

    assert torch.equal(backward(layer, X), backward(lambda x: F.linear(x, X), X))


WIDE = {
    "linear": (lambda x, w, **to: cb.linear(x, w, **to), lambda x, w: x @ w.T),
    "relu2": (lambda x, w, **to: cb.linear(x, w, None, "relu2", **to), lambda x, w: (x @ w.T).relu() ** 2),
    "groups of rows": (
        lambda x, w, **to: cb.grouped_matmul(x, w.view(2, 16, 2), OFFS, zero_rest=True, **to),
        lambda x, w: F.pad(
            torch.cat([x[:1] @ w.view(2, 16, 2)[0], x[1:3] @ w.view(2, 16, 2)[1]]), (0, 0, 0, 1)
        ),
    ),
    "groups of K": (
        lambda x, w, **to: cb.grouped_matmul(x.T, w, OFFS, **to),
        lambda x, w: torch.stack([x[:1].T @ w[:1], x[1:3].T @ w[1:3]]),
    ),
    "a list": (lambda x, w, **to: cb.grouped_matmul([x], [w.T], **to)[0], lambda x, w: x @ w.T),
}


@pytest.mark.parametrize(("size", "incoming"), [(2.0**14, 1e-8), (2.0**-10, 1e6)])
@pytest.mark.parametrize("out_dtype", [F32, BF16])
@pytest.mark.parametrize("name", WIDE)
def test_f11_a_wide_gradient_keeps_its_range(name, out_dtype, size, incoming):
    if name == "relu2":
        size = size**0.5 * 4 if size > 1 else 2.0**-4
    found = []
    for product, dtype, to in zip(
        WIDE[name], (F16, torch.float64), ({"out_dtype": out_dtype}, {}), strict=True
    ):
        inputs = [(size * small(4, 16, dtype=dtype, seed=seed)).requires_grad_() for seed in (0, 1)]
        y = product(*inputs, **to)
        found.append(torch.autograd.grad(y, inputs, (incoming * like(y)).to(out_dtype).to(y.dtype)))
    for got, wanted in zip(*found, strict=True):
        assert (got.double() - wanted).norm() <= 2**-9 * wanted.norm() > 0


def test_f11_rows_of_different_sizes_and_a_second_derivative():
    x, w = small(4, 16, dtype=F16).requires_grad_(), 1024 * small(8, 16, dtype=F16)
    incoming = (torch.tensor([[1e-8], [1.0], [1e-4], [8.0]]) * small(4, 8, dtype=F32)).requires_grad_()
    (first,) = torch.autograd.grad(cb.linear(x, w, out_dtype=F32), x, incoming, create_graph=True)
    torch.testing.assert_close(first, (incoming @ w.float()).half(), rtol=2**-7, atol=2**-23)
    (second,) = torch.autograd.grad(first, incoming, like(first))
    assert torch.equal(second, like(first).float() @ w.float().T)


def test_f11_a_backward_pass_under_autocast_keeps_the_forward_passs_types():
    x, w = small(4, 16, dtype=F16).requires_grad_(), 1 + small(8, 16, dtype=F16) / 256
    y = cb.linear(x, w)
    with torch.autocast("cpu", BF16):
        y.backward(like(y))
    assert torch.equal(x.grad, (like(y).double() @ w.double()).half())


def test_an_f32_bias_sums_its_gradient_in_f32():
    bias, x = torch.zeros(8, requires_grad=True), small(8, 16, dtype=F16)
    cb.linear(x, x, bias).backward(torch.full((8, 8), 2.0**15, dtype=F16))
    assert bias.grad.tolist() == [2.0**18] * 8


@pytest.mark.parametrize("dims", [(0, None, None), (None, 1, None), (1, 0, 0), (None, None, 0)], ids=str)
@pytest.mark.parametrize(
    "shapes", [((8,), (8,)), ((8,), (2, 8, 4)), ((2, 5, 8), (8,)), ((5, 8), (2, 8, 4))], ids=str
)
def test_vmap_of_vectors_and_batches(shapes, dims):
    shapes = (*shapes, shapes[1][-1:] if len(shapes[1]) > 1 else ())
    given = [
        small(*x) if at is None else small(3, *x).movedim(0, at) for x, at in zip(shapes, dims, strict=True)
    ]
    got = func.vmap(lambda a, b, bias: cb.matmul(a, b, bias=bias), dims)(*given)
    assert torch.equal(got, func.vmap(lambda a, b, bias: a @ b + bias, dims)(*given))


@pytest.mark.parametrize("shape", [(16,), (8, 16), (2, 4, 16)], ids=str)
@pytest.mark.parametrize("activation", [None, "SwiGLU"])
def test_an_eager_call_records_what_the_operator_does(shape, activation):
    given = [x.requires_grad_() for x in (small(*shape), small(32, 16, seed=1), small(32, seed=2))]
    ours = cb.linear(*given, activation).mul_(2)
    theirs = torch.ops.cutebuild.linear(*given, activation and activation.lower()).mul_(2)
    grads = torch.stack([like(ours), like(ours, 2)]).detach()
    for grad, is_batched in ((grads[0], False), (grads, True)):
        found = [
            torch.autograd.grad(y, given, grad, retain_graph=True, is_grads_batched=is_batched)
            for y in (ours, theirs)
        ]
        torch.testing.assert_close(*found, rtol=0, atol=0)


EXPERTS = small(2, 16, 8, seed=1)
RECORDED = {  # a product, and its operands
    "linear": (cb.linear, small(8, 16), small(32, 16, seed=1), small(32)),
    "an f32 result": (partial(cb.matmul, out_dtype=F32), small(8, 16, dtype=F16), small(16, 8, dtype=F16)),
    "groups of rows": (
        lambda a, b, bias: cb.grouped_matmul(a, b, OFFS, bias=bias, activation="swiglu"),
        *(small(4, 16), EXPERTS, small(2, 8)),
    ),
    "groups of K": (lambda a, b: cb.grouped_matmul(a.T, b, OFFS), small(4, 16), small(4, 8)),
}


@pytest.mark.parametrize("autocast", [False, True])
@pytest.mark.parametrize("name", RECORDED)
def test_repeated_calls_record_without_the_dispatcher_what_it_would(name, autocast):
    product, *given = RECORDED[name]
    given = [x.to(F32 if autocast else x.dtype, copy=True).requires_grad_() for x in given]
    with torch.autocast("cpu", F16, enabled=autocast):
        with FlopCounterMode(display=False):
            theirs, recomputed = product(*given), checkpoint(product, *given, use_reentrant=False)
        ours = [product(*given) for _ in range(3)]
    assert {y.grad_fn.name() for y in ours} == {"ProductBackward"} != {theirs.grad_fn.name()}
    wanted = theirs, torch.autograd.grad(theirs, given, like(theirs))
    for y in (*ours, recomputed):
        torch.testing.assert_close((y, torch.autograd.grad(y, given, like(y))), wanted, rtol=0, atol=0)


@pytest.mark.parametrize("offs", [None, OFFS], ids=["dense", "grouped"])
@pytest.mark.parametrize("activation", [*ACTIVATIONS, *GATED_ACTIVATIONS])
def test_an_activations_derivative_and_the_bias_gradient_are_in_an_epilogue(activation, offs):
    groups = () if offs is None else (2,)
    given = [x.requires_grad_() for x in (small(4, 16), small(*groups, 16, 12, seed=1), small(*groups, 12))]
    a, b, bias = given
    product = cb.matmul if offs is None else partial(cb.grouped_matmul, offs=offs)
    y, epilogues = product(a, b, bias=bias, activation=activation), []
    with kernel_cache.watched(lambda _, gemm, __: epilogues.append(gemm.plan.epilogue)):
        ours = torch.autograd.grad(y, given, like(y), retain_graph=True)
    assert len(epilogues) == 3 and epilogues[0].find("sum")
    in_torch = torch.autograd.grad(y, given, like(y), create_graph=True)
    torch.testing.assert_close(ours, in_torch, rtol=2**-6, atol=2**-7)
