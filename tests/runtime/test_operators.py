"""`matmul`, `linear` and `grouped_matmul` take what torch takes, and give what it gives."""

import pytest
import torch
import torch.nn.functional as F
from abi_machine import following_the_abi
from hypothesis import given, settings
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import cutebuild as cb

BF16, E4M3 = torch.bfloat16, torch.float8_e4m3fn
ACTIVATIONS = {
    None: lambda x: x,
    "relu": F.relu,
    "relu2": lambda x: F.relu(x) ** 2,
    "gelu": F.gelu,
    "gelu_tanh": lambda x: F.gelu(x, approximate="tanh"),
    "silu": F.silu,
    "swiglu": lambda x: F.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "geglu_interleaved": lambda x: F.gelu(x[..., ::2]) * x[..., 1::2],
}


@pytest.fixture
def sm90():
    with following_the_abi("sm90") as stand_in:
        yield stand_in


def small(*shape, dtype=BF16):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def ends(*offsets):
    return torch.tensor(offsets, dtype=torch.int32)


@st.composite
def any_view(draw, shape, dtype):
    """Permuted, offset, stepped and expanded at will."""
    order = draw(st.permutations(range(len(shape))))
    cuts = [draw(st.sampled_from([(0, 1), (0, 1), (0, 1), (1, 1), (0, 2), None])) for _ in shape]
    stored = [cut[0] + cut[1] * size if cut else 1 for cut, size in zip(cuts, shape, strict=True)]
    buffer = small(*(stored[axis] for axis in order), dtype=dtype).permute(
        *map(order.index, range(len(shape)))
    )
    return buffer[tuple(slice(cut[0], None, cut[1]) if cut else slice(None) for cut in cuts)].expand(shape)


@settings(max_examples=80)
@given(st.data())
def test_any_view_size_and_address(data):
    draw = data.draw
    dtype = draw(st.sampled_from([BF16, torch.float16, E4M3, torch.int8]))
    m, n, k = (draw(st.sampled_from([0, 1, 16, 16, 27, 32])) for _ in range(3))
    batches = [draw(st.sampled_from([None, (), (), (3,), (2, 1), (2, 3)])) for _ in "ab"]
    a = draw(any_view((k,) if batches[0] is None else (*batches[0], m, k), dtype))
    b = draw(any_view((k,) if batches[1] is None else (*batches[1], k, n), dtype))
    with following_the_abi(draw(st.sampled_from(["sm90", "sm100", "sm120"]))):
        result = cb.matmul(a, b)
        assert result.dtype == {E4M3: BF16, torch.int8: torch.int32}.get(dtype, dtype)
        assert result.is_contiguous()
        assert torch.equal(result.double(), a.double() @ b.double())


@pytest.mark.parametrize(("flip_a", "flip_b"), [(False, False), (False, True), (True, False), (True, True)])
def test_an_aligned_view_is_not_copied(sm90, flip_a, flip_b):
    a, b = small(64, 64)[8:40, 16:48], small(2, 64, 64)[1, :32, :32]
    cb.matmul(a.T if flip_a else a, b.T if flip_b else b)
    assert (sm90.launches[0]["a"], sm90.launches[0]["b"]) == (a.data_ptr(), b.data_ptr())


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_linear_and_its_gradients(sm90, activation):
    ours = [x.requires_grad_() for x in (small(2, 5, 27) / 4, small(20, 27) / 2, small(20))]
    exact = [x.detach().double().requires_grad_() for x in ours]
    results = cb.linear(*ours, activation), ACTIVATIONS[activation](F.linear(*exact))
    for result in results:
        result.backward(small(*result.shape, dtype=result.dtype))
    for got, wanted in zip(
        (results[0], *(x.grad for x in ours)), (results[1], *(x.grad for x in exact)), strict=True
    ):
        assert (got.double() - wanted).norm() <= 2**-7 * wanted.norm()
    assert ours[1].grad.is_contiguous()


@pytest.mark.parametrize(
    "shapes",
    [((8,), (8,)), ((8,), (2, 8, 3)), ((2, 3, 8), (8,)), ((2, 1, 4, 8), (3, 8, 5)), ((0, 8), (8, 4))],
    ids=str,
)
def test_gradients_of_broadcasts_and_vectors(sm90, shapes):
    inputs = [small(*shape).requires_grad_() for shape in shapes]
    ours, torchs = (
        torch.autograd.grad(product(*inputs).sum(), inputs) for product in (cb.matmul, torch.matmul)
    )
    assert all(map(torch.equal, ours, torchs))


def test_a_gradient_has_a_gradient(sm90):
    def second(product):
        a, b = small(4, 8).requires_grad_(), small(8, 3).requires_grad_()
        (grad,) = torch.autograd.grad(product(a, b).sum(), a, create_graph=True)
        return torch.autograd.grad(grad.square().sum(), b)[0]

    assert torch.equal(second(cb.matmul), second(torch.matmul))


def by_groups(a, b, offs):
    cuts = list(map(slice, [0, *offs[:-1]], offs))
    if b.ndim == 3:
        return torch.cat([a[cut] @ each for cut, each in zip(cuts, b, strict=True)])
    if a.ndim == 3:
        return torch.cat([each @ b[:, cut] for cut, each in zip(cuts, a, strict=True)], 1)
    return torch.stack([a[:, cut] @ b[cut] for cut in cuts])


@pytest.mark.parametrize(
    "shapes", [((11, 12), (3, 12, 5)), ((6, 11), (11, 8)), ((3, 4, 8), (8, 11))], ids=str
)
def test_the_three_forms_of_groups_and_their_gradients(sm90, shapes):
    inputs, offs = [small(*shape).requires_grad_() for shape in shapes], ends(3, 3, 11)
    ours, torchs = cb.grouped_matmul(*inputs, offs), by_groups(*inputs, offs)
    assert torch.equal(ours, torchs)
    assert all(map(torch.equal, *(torch.autograd.grad(y, inputs, small(*y.shape)) for y in (ours, torchs))))


@pytest.mark.parametrize("bias_shape", [(8,), (2, 8)])
def test_experts_with_bias_and_rows_to_spare(sm90, bias_shape):
    inputs = x, w, bias = [small(*shape).requires_grad_() for shape in ((12, 16), (2, 8, 16), bias_shape)]
    ours = cb.grouped_matmul(x, w.mT, ends(4, 9), bias=bias, activation="relu", zero_rest=True)
    by_row = bias.expand(2, 8).repeat_interleave(torch.tensor([4, 5]), 0)
    torchs = F.pad(F.relu(by_groups(x, w.mT, [4, 9]) + by_row), (0, 0, 0, 3))
    assert torch.equal(ours, torchs)
    assert all(map(torch.equal, *(torch.autograd.grad(y, inputs, small(12, 8)) for y in (ours, torchs))))


def test_lists_follow_autocast_and_hold_only_tensors(sm90):
    x = torch.ones(8, 32)
    with torch.autocast("cpu", BF16):
        assert torch.equal(cb.grouped_matmul([x], [x.T])[0], x @ x.T)
    with pytest.raises(TypeError, match="lists hold tensors, not a Quantized"):
        cb.grouped_matmul([cb.quantize(x, "mxfp8")], [x.T])


def test_a_list_of_problems(sm90):
    sizes = [(i % 5, 3 + i, 27 - i) for i in range(22)]
    a, b = [small(m, k).requires_grad_() for m, _, k in sizes], [small(k, n) for _, n, k in sizes]
    results = cb.grouped_matmul(a, b)
    assert [each["batches"] for each in sm90.launches] == [16, 1]
    assert all(torch.equal(y, p @ q) for y, p, q in zip(results, a, b, strict=True))
    sum(y.sum() for y in results).backward()
    assert all(torch.equal(p.grad, q.sum(1).expand_as(p)) for p, q in zip(a, b, strict=True))


@pytest.mark.parametrize("by_row", [True, False])
def test_scales_come_before_the_bias(sm90, by_row):
    x, w, bias = small(2, 5, 32, dtype=E4M3), small(8, 32, dtype=E4M3), small(8)
    scales = (small(2, 5, 1).float(), small(8).float()) if by_row else (0.5, torch.tensor([3.0]))
    result = cb.linear(x, w, bias, scale_a=scales[0], scale_b=scales[1], out_dtype=torch.float32)
    assert torch.equal(result, x.float() @ w.float().T * scales[0] * scales[1] + bias)


@pytest.mark.parametrize(
    ("a", "b", "k"), [("nvfp4", "nvfp4", 464), ("mxfp8", "mxfp4", 2880), ("mxfp4", "mxfp4", 33)]
)
def test_r09_quantised_operands_are_padded_unseen(a, b, k):
    x, w = cb.quantize(torch.randn(8, k), a), cb.quantize(torch.randn(24, k), b)
    x.data, w.data = x.data.contiguous(), w.data.contiguous()
    with following_the_abi("sm100"):
        result = cb.linear(x, w, out_dtype=torch.float32)
    torch.testing.assert_close(result, x.dequantize() @ w.dequantize().T, rtol=0, atol=1e-3)


def test_a_column_of_scales_is_for_rows_even_when_the_batch_is_as_long(sm90):
    x, w, scales = small(2, 2, 16), small(8, 16), torch.tensor([[1.0], [4.0]])
    assert torch.equal(cb.linear(x, w, scale_a=scales), (x @ w.T * scales).bfloat16())


def test_a_quantised_product_has_no_silent_gradient():
    x = cb.quantize(small(8, 64), "nvfp4")
    with following_the_abi("sm100"), pytest.raises(RuntimeError, match="has no gradient"):
        cb.linear(x, x, small(8).requires_grad_()).sum().backward()


def test_torchs_own_fp4_and_fractions_of_integers():
    x, integers = small(8, 128), small(8, 16, dtype=torch.int8)
    packed = cb.quantize(x, "e2m1", global_scale=1).data.view(torch.float4_e2m1fn_x2)
    with following_the_abi("sm100"):
        assert torch.equal(cb.linear(packed, packed, activation="ReLU"), (x @ x.T).relu())
        result = cb.linear(integers, integers, torch.full((8,), 0.5))
        assert torch.equal(result, integers.bfloat16() @ integers.T.bfloat16() + 0.5)


def test_a_repeated_call_is_checked_afresh(sm90):
    w, buffer = small(8, 16), small(66)
    for start in (0, 0, 1, 1, 0):
        x = buffer[start : start + 64].view(4, 16)
        assert torch.equal(cb.linear(x, w), x @ w.T)
        assert torch.equal(cb.linear(x, w, None, "relu"), (x @ w.T).relu())
        assert torch.equal(cb.linear(x[:, :0], w[:, :0]), x[:, :0] @ w.T[:0])
    assert cb.linear(x, w.requires_grad_()).grad_fn
    with torch.no_grad(), torch.autocast("cpu", torch.float16):
        assert cb.linear(x, w).dtype == torch.float16


def test_out_may_be_any_view(sm90):
    a, b = small(8, 16), small(16, 24)
    for out in (small(8, 24), small(24, 8).T, small(8, 25)[:, 1:], small(8, 24).float()):
        assert cb.matmul(a, b, out=out) is out
        assert torch.equal(out, (a @ b).to(out.dtype))


A = small(8, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: cb.matmul(A, A[:4]), "K is both 8 and 4"),
        (lambda: cb.matmul(A, A.half()), "bf16 x f16"),
        (lambda: cb.matmul(A.double(), A.double()), "torch.float64"),
        (lambda: cb.matmul(A, None), "b must be a dense tensor, and it is a NoneType"),
        (lambda: cb.matmul(A.to_sparse(), A), "a must be a dense tensor"),
        (lambda: cb.matmul(A, A, out=A), "out shares memory with"),
        (lambda: cb.matmul(A, A, out=A[:4]), r"out has shape \(4, 8\)"),
        (lambda: cb.matmul(A, A, out_global_scale=2.0), "out_global_scale was given"),
        (lambda: cb.matmul(A, A, scale_a=torch.ones(3)), r"scale_a has shape \(3,\)"),
        (lambda: cb.linear(A, A, activation="gleu"), "did you mean 'ge"),
        (lambda: cb.linear(A, A[:3], activation="swiglu"), "N = 3 must be even"),
        (lambda: cb.linear(A, A[None]), "w must be a matrix"),
        (lambda: cb.grouped_matmul(A, A[None], ends(8).long()), "offs is a tensor of torch.int64"),
        (lambda: cb.grouped_matmul(A, A[None], ends(0, 8)), r"b is \[2, K, N\]"),
        (lambda: cb.grouped_matmul(A, A[None]), "offs is for when"),
        (lambda: cb.grouped_matmul([A], [A, A]), "equally long"),
    ],
)
def test_refusals(sm90, call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()
    assert sm90.launches == []


def test_cpu_tensors_are_refused():
    with pytest.raises(ValueError, match="a is on cpu"):
        cb.matmul(A, A)


def test_meta_and_fake_tensors_give_shapes():
    assert cb.linear(A.to("meta"), A[:6].to("meta"), activation="swiglu").shape == (8, 3)
    with FakeTensorMode():
        x = cb.quantize(torch.empty(5, 64), "nvfp4")
        assert cb.linear(x, x, out_dtype="mxfp4").scales.shape == (128, 4)


def tracked(*shape):
    return small(*shape).requires_grad_()


OPERATOR_CALLS = {
    "matmul": (tracked(2, 5, 27), tracked(27, 6), tracked(6), "swiglu"),
    "linear": (tracked(5, 16), tracked(7, 16), tracked(7)),
    "grouped_matmul": (tracked(9, 16), tracked(2, 16, 8), ends(4, 9)),
    "list_matmul": ([tracked(3, 8), tracked(4, 5)], [tracked(8, 2), tracked(5, 6)]),
}


@pytest.mark.parametrize("name", OPERATOR_CALLS)
def test_opcheck(sm90, name):
    assert cb.matmul  # registers the operators
    results = torch.library.opcheck(getattr(torch.ops.cutebuild, name).default, OPERATOR_CALLS[name])
    assert set(results.values()) == {"SUCCESS"}


def test_compiles_whole_with_dynamic_shapes(sm90):
    def experts(x, w, bias, down, offs):
        return cb.grouped_matmul(cb.linear(x, w, bias, "swiglu"), down, offs)

    graphs = []
    compiled = torch.compile(
        experts, fullgraph=True, dynamic=True, backend=lambda g, _: graphs.append(g) or g
    )
    for rows in (9, 21):
        inputs = (tracked(rows, 27), tracked(12, 27), tracked(12), tracked(2, 6, 8), ends(4, rows))
        assert torch.equal(compiled(*inputs), experts(*inputs))
    assert len(graphs) == 1


@pytest.mark.parametrize("dynamic", [False, True])
def test_quantised_operands_compile_whole(dynamic):
    w = cb.quantize(torch.randn(24, 80), "nvfp4")

    def layer(x):
        return cb.linear(cb.quantize(x, "nvfp4"), w, activation="relu")

    x = torch.randn(7, 80)
    with following_the_abi("sm100"):
        assert torch.equal(
            torch.compile(layer, fullgraph=True, dynamic=dynamic, backend="aot_eager")(x), layer(x)
        )
