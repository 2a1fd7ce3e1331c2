"""What a call makes of its tensors: shapes, views, batches, and the launches that result."""

import pickle

import pytest
import torch
from abi_machine import following_the_abi, uncompiled
from hypothesis import given, settings
from hypothesis import strategies as st

import cutebuild as cb
from cutebuild.runtime import grid


@pytest.fixture
def sm90():
    with following_the_abi("sm90") as stand_in:
        yield stand_in


def small(*shape, dtype=torch.bfloat16):
    return torch.randint(-3, 4, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


@st.composite
def views(draw, batch, rows, columns, layout):
    """A matrix in a padded buffer whose batch dimensions are permuted, sliced, expanded or of size 1."""
    batch = [draw(st.sampled_from([size, size, 1])) for size in batch[draw(st.integers(0, len(batch))) :]]
    stored = [draw(st.sampled_from([size, size, 2 * size, 1])) for size in batch]
    lines, length = (rows, columns) if layout == "row" else (columns, rows)
    order = draw(st.permutations(range(len(batch) + 1)))
    sizes = [*stored, lines + draw(st.sampled_from([0, 0, 3]))]
    buffer = small(*(sizes[axis] for axis in order), -(-length // 8) * 8 + draw(st.sampled_from([0, 8])))
    buffer = buffer.permute(*(order.index(axis) for axis in range(len(order))), -1)
    view = buffer[tuple(slice(size) for size in (*batch, lines, length))].expand(*batch, lines, length)
    return view if layout == "row" else view.mT


@settings(max_examples=80)
@given(st.data())
def test_any_aligned_view_multiplies_as_in_torch(data):
    draw = data.draw
    layouts = {f"layout_{x}": draw(st.sampled_from(["row", "col"])) for x in "abd"}
    m, n, k = (draw(st.sampled_from([1, 2, 8, 11])) for _ in range(3))
    batch = draw(st.lists(st.integers(1, 3), max_size=3))
    a, b = draw(views(batch, m, k, layouts["layout_a"])), draw(views(batch, k, n, layouts["layout_b"]))
    if layouts["layout_a"] == "row" and draw(st.booleans()):
        a = a[(0,) * (a.ndim - 1)]
    if layouts["layout_b"] == "col" and draw(st.integers(0, 3)) == 0:
        b = b.mT[(0,) * (b.ndim - 1)]
    with following_the_abi("sm90"):
        gemm = uncompiled(d="f32", c="f32", bias="bf16", **layouts)
        first, bias = gemm(a, b), small(2 * (n if b.ndim > 1 else 1))[::2]
        assert torch.equal(first, a.float() @ b.float())
        expected = 2 * first - first + (bias.float() if b.ndim > 1 else bias[0].float())
        assert gemm(a, b, first, alpha=2, beta=-1, bias=bias, out=first) is first
        assert torch.equal(first, expected)


@pytest.mark.parametrize(
    ("a", "b", "launches", "m", "batches"),
    [
        ((2, 3, 5, 16), (8, 16), 1, 30, 1),  # one weight: the batch is more rows
        ((7, 1, 16), (8, 16), 1, 7, 1),
        ((2, 3, 5, 16), (2, 3, 8, 16), 1, 5, 6),
        ((5, 16), (2, 3, 8, 16), 1, 5, 6),
        ((2, 3, 5, 16), (2, 1, 8, 16), 1, 15, 2),  # grouped-query attention
        ((2, 1, 5, 16), (1, 3, 8, 16), 2, 5, 3),
    ],
)
def test_batches_take_the_fewest_launches(sm90, a, b, launches, m, batches):
    a, b = small(*a), small(*b).mT
    assert torch.equal(uncompiled()(a, b), a @ b)
    assert [(each["m"], each["batches"]) for each in sm90.launches] == [(m, batches)] * launches


def test_dimensions_of_size_one_may_have_any_stride(sm90):
    a, b = small(16).as_strided((1, 1, 16), (7, 3, 1)), small(16).as_strided((16, 1), (1, 5))
    assert torch.equal(uncompiled()(a, b), a @ b)


def test_a_result_is_contiguous_unless_its_rows_need_padding(sm90):
    gemm = uncompiled()
    assert gemm(small(3, 5, 16), small(24, 16).T).is_contiguous()
    a, w = small(8, 64), small(50257, 64)  # GPT-2's vocabulary
    logits = gemm(a, w.T)
    assert logits.stride() == (50264, 1)
    assert torch.equal(logits, a @ w.T)


@pytest.mark.parametrize("shapes", [((0, 256), (256, 256)), ((4, 16), (0, 16)), ((0, 4, 16), (8, 16))])
def test_an_empty_result_launches_nothing(sm90, shapes):
    a, w = (small(*shape, dtype=torch.float8_e4m3fn) for shape in shapes)
    result = uncompiled(a="e4m3")(a, w.T)
    assert (result.shape, result.dtype) == ((a.float() @ w.float().T).shape, torch.bfloat16)
    assert sm90.launches == []


@pytest.mark.parametrize(
    ("a", "b"), [((32, 0), (0, 24)), ((2, 5, 0), (0, 24)), ((0,), (0, 24)), ((5, 0), (0,))]
)
@pytest.mark.parametrize("layout", ["row", "col"])
def test_an_empty_k_sums_to_zero(sm90, a, b, layout):
    if 1 in (len(a), len(b)) and layout == "col":
        gemm = uncompiled(layout_a="row" if len(a) == 1 else "col", layout_b="col" if len(b) == 1 else "row")
    else:
        gemm = uncompiled(layout_a=layout)
    assert torch.equal(gemm(small(*a), small(*b)), small(*a) @ small(*b))


def test_beta_zero_does_not_read_c(sm90):
    a, b = small(8, 16), small(8, 16).T
    assert torch.equal(uncompiled(c="bf16")(a, b, torch.full((8, 8), torch.nan).bfloat16()), a @ b)
    assert sm90.launches[0]["c"] == 0


def test_c_broadcasts_as_in_addmm(sm90):
    a, b, c = small(5, 16), small(8, 16).T, small(8)
    assert torch.equal(uncompiled(c="bf16")(a, b, c, beta=2), torch.addmm(c, a, b, beta=2))


def test_out_may_be_other_columns_of_the_buffer_that_holds_a(sm90):
    buffer, b = small(8, 32), small(16, 16).T
    expected = torch.cat([buffer[:, :16], buffer[:, :16] @ b], 1)
    uncompiled()(buffer[:, :16], b, out=buffer[:, 16:])
    assert torch.equal(buffer, expected)


def test_integers_take_integer_scalars(sm90):
    a, b = small(4, 16, dtype=torch.int8), small(8, 16, dtype=torch.int8).T
    assert torch.equal(uncompiled(a="s8")(a, b, alpha=3.0), 3 * a.int() @ b.int())
    assert type(sm90.launches[0]["alpha"]) is int


def test_a_parameter_gives_the_same_result_and_no_silent_gradient(sm90):
    x, layer = small(4, 16), torch.nn.Linear(16, 8, dtype=torch.bfloat16)
    gemm = uncompiled(bias="bf16")
    result = gemm(x, layer.weight.T, bias=layer.bias)
    with torch.inference_mode():
        assert torch.equal(result, gemm(x, layer.weight.T, bias=layer.bias, out=torch.empty(4, 8).bfloat16()))
    with pytest.raises(RuntimeError, match="has no gradient"):
        result.relu_().sum().backward()


def test_autograd_notices_that_out_was_overwritten(sm90):
    out = small(8, 8)
    loss = (torch.ones(8, 8, requires_grad=True, dtype=torch.bfloat16) * out).sum()
    uncompiled()(small(8, 16), small(8, 16).T, out=out)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_the_memory_of_past_calls_is_bounded(sm90, monkeypatch):
    monkeypatch.setattr("cutebuild.runtime.launch.CallCache.CAPACITY", 4)
    gemm, b = uncompiled(), small(8, 16).T
    for m in [*range(1, 12), 1]:
        assert torch.equal(gemm(small(m, 16), b), small(m, 16) @ b)
    assert len(gemm._calls) <= 4


@pytest.mark.parametrize("rows", [8, 9], ids=["same size", "new size"])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (torch.Tensor.half, "was built for bf16"),
        (torch._neg_view, "lazily negated"),
        (torch.Tensor.to_sparse, "sparse"),
        (lambda x: cb.quantize(x, "e4m3", global_scale=1), "was built for bf16"),
        (lambda x: cb.Planar(x, x), "not planar complex"),
    ],
)
def test_an_earlier_call_does_not_vouch_for_another_kind_of_operand(sm90, rows, change, message):
    gemm, b = uncompiled(), small(8, 16).T
    gemm(small(8, 16), b)
    with pytest.raises(TypeError, match=message):
        gemm(change(small(rows, 16)), b)


def test_a_lazily_negated_part_is_refused_after_a_plain_one():
    x, z = cb.Planar(small(8, 16), small(8, 16)), torch.ones(8, dtype=torch.complex64)
    with cb.building_for("sm90"):
        gemm = uncompiled(planar=True, d="f32", bias="f32")
        gemm(x, x.T, bias=cb.Planar(z.real, z.imag))
        with pytest.raises(TypeError, match="lazily negated"):
            gemm(x, x.T, bias=cb.Planar(z.conj().real, z.conj().imag))


def test_a_new_size_is_launched_as_if_it_were_the_first(sm90):
    request = {"tile": (64, 32, 64), "split_k": 2, "reduction": "global", "bias": "bf16"}
    for swap_ab in (False, True):
        used = uncompiled(**request, swap_ab=swap_ab)
        for m, n in [(1, 8), (32, 8), (33, 8), (64, 72), (65, 72), (65, 8), (700, 200)]:
            given = {"a": small(m, 128), "b": small(n, 128).T}
            later, first = (
                x._call_for(given, None)[0] for x in (used, uncompiled(**request, swap_ab=swap_ab))
            )
            order, workspace = grid.size(used.plan, [(m, n)], 1, later.resident)
            assert (later.arguments, later.pointers) == (first.arguments, first.pointers)
            assert later.workspace == workspace
            assert {name: later.arguments[used._positions[name]] for name in order} == order


def test_torch_compile_runs_a_gemm_between_two_graphs(sm90):
    gemm, a, b, graphs = uncompiled(), small(4, 16), small(8, 16).T, []
    compiled = torch.compile(
        lambda x: gemm(x + 1, b).relu(), backend=lambda graph, _: graphs.append(graph) or graph
    )
    assert torch.equal(compiled(a), ((a + 1) @ b).relu())
    assert len(graphs) == 2


def test_a_gemm_can_be_copied_and_pickled_with_its_model(sm90):
    gemm, a, b = uncompiled(), small(4, 16), small(8, 16).T
    assert torch.equal(gemm(a, b), pickle.loads(pickle.dumps(gemm))(a, b))


FORMAT_PAIRS = [("nvfp4", "nvfp4"), ("mxfp4", "mxfp4"), ("mxfp8", "mxfp6_e2m3"), ("e2m1", "e3m2")]


@pytest.mark.parametrize(("a", "b"), FORMAT_PAIRS)
@pytest.mark.parametrize(
    "shapes", [((5, 128), (24, 128)), ((128,), (2, 8, 128)), ((2, 1, 130, 256), (3, 8, 256))]
)
def test_quantized_operands(a, b, shapes):
    x, w = cb.quantize(torch.randn(shapes[0]), a), cb.quantize(torch.randn(shapes[1]), b)
    with following_the_abi("sm100"):
        result = uncompiled(a=a, b=b, d="f32")(x, w.T)
    torch.testing.assert_close(result, (x.dequantize(torch.float64) @ w.T.dequantize(torch.float64)).float())


def test_a_run_time_type_is_taken_from_the_operand():
    with following_the_abi("sm100"):
        gemm = uncompiled(a="type_erased_dynamic_float8_t", d="f32")
        for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
            a, b = small(4, 16, dtype=dtype), small(8, 16, dtype=torch.float8_e5m2).T
            assert torch.equal(gemm(a, b), a.float() @ b.float())


def test_packed_fp4_may_be_a_plain_tensor():
    x, w = (cb.quantize(small(rows, 128).float(), "e2m1", global_scale=1) for rows in (4, 8))
    with following_the_abi("sm100"):
        result = uncompiled(a="e2m1", d="f32")(x.data.view(torch.float4_e2m1fn_x2), w.data.T)
    assert torch.equal(result, x.dequantize() @ w.dequantize().T)
