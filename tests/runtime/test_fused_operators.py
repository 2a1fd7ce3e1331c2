"""`epilogue=` on `matmul`, `linear` and `grouped_matmul`: eager, differentiated, compiled and exported."""

import io

import pytest
import torch
import torch.nn.functional as F
from abi_machine import following_the_abi
from exact import small
from torch.autograd import forward_ad

import cutebuild as cb
from cutebuild import epilogue as e

F32 = torch.float32
RESIDUAL = e.tanh(e.acc * e.row_vector("columns") * e.column_vector("rows")) * e.scalar("gain") + e.tensor(
    "r"
)
KEPT = e.amax(e.relu(e.store(e.acc + 0.5, "before", "f32")), "top")


@pytest.fixture
def sm90():
    torch._dynamo.reset()
    with following_the_abi("sm90") as stand_in:
        yield stand_in


def operands(*batch, m=8, device="cpu"):
    sizes = {"columns": (24,), "rows": (*batch, m), "r": (*batch, m, 24)}
    named = {name: small(*size, dtype=F32, device=device) / 8 for name, size in sizes.items()}
    return {"x": small(*batch, m, 32, device=device), "w": small(24, 32, device=device), **named}


def ours(x, w, **named):
    return cb.linear(x, w, epilogue=RESIDUAL, gain=3, out_dtype=F32, **named)


def theirs(x, w, columns, rows, r):
    return torch.tanh(x.float() @ w.float().T * columns * rows[..., None]) * 3 + r


def keeping(x, w, before, top):
    return cb.linear(x, w, epilogue=KEPT, before=before, top=top, out_dtype=F32)


def close(got, expected):
    """A gradient is rounded to bf16 before its products."""
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    assert (got - expected).abs().max() <= 0.02 * expected.abs().max()


def gradients(function, given):
    leaves = {name: x.clone().requires_grad_() for name, x in given.items()}
    y = function(**leaves)
    return y, *torch.autograd.grad(y, list(leaves.values()), small(*y.shape, dtype=y.dtype, device=y.device))


def assert_same_gradients(function, reference, given):
    for got, expected in zip(gradients(function, given), gradients(reference, given), strict=True):
        close(got, expected)


def test_kernels_read_and_write_any_view(chip):
    with chip("sm90") as device:
        given = operands(device=device)
        for r in (given["r"], given["r"].mT.contiguous().mT, given["r"][:, :1], given["r"][0]):
            torch.testing.assert_close(
                ours(**given | {"r": r}), theirs(**given | {"r": r}), atol=5e-3, rtol=0
            )
        x, w = given["x"], given["w"]
        expected = x.float() @ w.float().T + 0.5
        for function in (keeping, torch.compile(keeping, fullgraph=True, backend="aot_eager")):
            for before in (torch.zeros(8, 24, device=device), torch.zeros(24, 8, device=device).T):
                for start in (0.0, 1000.0):
                    top = torch.tensor(start, device=device)
                    assert torch.equal(function(x, w, before.zero_(), top), expected.relu())
                    assert torch.equal(before, expected) and torch.equal(top, expected.max().clamp(min=start))


@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_gradients_and_tangents(sm90, batch):
    given = operands(*batch)
    assert_same_gradients(ours, theirs, given)
    with forward_ad.dual_level():
        duals = {name: forward_ad.make_dual(x, x.flip(-1)) for name, x in given.items()}
        close(*(forward_ad.unpack_dual(function(**duals)).tangent for function in (ours, theirs)))


def test_second_derivatives_and_transforms(sm90):
    given = operands()

    def curvature(function):
        slope = torch.func.grad(lambda rows: function(**given | {"rows": rows}).sum())
        return torch.stack([each(slope)(given["rows"]) for each in (torch.func.jacrev, torch.func.jacfwd)])

    close(curvature(ours), curvature(theirs))
    close(*(torch.func.jvp(lambda x, f=f: f(**x), (given,), (given,))[1] for f in (ours, theirs)))


def test_a_vector_operand_and_a_gate(sm90):
    gated = e.swiglu(e.acc * e.row_vector("wide")) + e.tensor("r")
    given = {"x": small(32), "w": small(48, 32), "wide": small(48, dtype=F32) / 8, "r": small(24, dtype=F32)}

    def reference(x, w, wide, r):
        gate, up = (w.float() @ x.float() * wide).chunk(2)
        return F.silu(gate) * up + r

    assert_same_gradients(lambda **x: cb.linear(**x, epilogue=gated, out_dtype=F32), reference, given)


def test_groups_of_rows_with_rows_to_spare(sm90):
    fused, offs = e.row_vector("v") / (abs(e.acc) + e.column_vector("rows")), torch.tensor([3, 3, 6]).int()
    rows = torch.tensor([1.0] * 6 + [0.0] * 2)
    given = {"a": small(8, 32), "b": small(3, 32, 24), "v": small(3, 24, dtype=F32), "rows": rows}

    def reference(a, b, v, rows):
        parts = [
            v[g] / ((a[at].float() @ b[g].float()).abs() + rows[at, None])
            for g, at in ((0, slice(3)), (2, slice(3, 6)))
        ]
        return torch.cat([*parts, torch.zeros(2, 24)])

    assert_same_gradients(
        lambda **x: cb.grouped_matmul(**x, offs=offs, epilogue=fused, out_dtype=F32), reference, given
    )


@pytest.mark.parametrize("compiled", [False, True])
def test_a_store_has_a_derivative_and_an_amax_raises(sm90, compiled):
    function = torch.compile(keeping, fullgraph=True, backend="aot_eager") if compiled else keeping
    x, w, before, top = small(8, 32).requires_grad_(), small(24, 32), torch.zeros(8, 24), torch.zeros(())
    y = function(x, w, before, top)
    expected = x.float() @ w.float().T + 0.5
    close(
        *(torch.autograd.grad((p + 2 * q).sum(), x)[0] for p, q in ((y, before), (expected.relu(), expected)))
    )
    if not compiled:
        with (
            forward_ad.dual_level(),
            pytest.raises(RuntimeError, match="output of an epilogue has no gradient"),
        ):
            function(forward_ad.make_dual(x, x), w, torch.zeros(8, 24), torch.zeros(()))
    y = function(x, w, torch.zeros(8, 24), top := torch.zeros(()))
    with pytest.raises(RuntimeError, match="output of an epilogue has no gradient"):
        (y / top).sum().backward()


def test_rounding_and_quantised_operands_have_no_silent_derivative(sm90):
    x, w, r = small(8, 32).requires_grad_(), small(24, 32), small(8, 24, dtype=F32).requires_grad_()
    x8, w8 = (cb.quantize(each.detach(), "e4m3") for each in (x, w))
    cb.linear(
        x8, w8, epilogue=e.store(e.acc + e.tensor("r"), "kept", "f32"), r=r, kept=(kept := torch.zeros(8, 24))
    )
    for y in (
        cb.linear(x, w, epilogue=e.cast(e.acc, "e4m3")),
        cb.linear(x8, w8, epilogue=e.acc + e.tensor("r"), r=r),
        kept,
    ):
        with pytest.raises(RuntimeError, match=r"no gradient|no derivative"):
            y.sum().backward()


def test_an_expression_may_own_the_bias_beside_global_scales(sm90):
    x, w, v = small(8, 32), small(24, 32), small(24, dtype=F32)
    x8, w8 = (cb.quantize(each, "e4m3", global_scale=0.5) for each in (x, w))
    fused = e.relu(e.acc) * e.row_vector("scale_b") + e.row_vector("bias")
    y = cb.linear(x8, w8, v, scale_b=v, epilogue=fused, out_dtype=F32)
    assert torch.equal(y, (x.float() @ w.float().T).relu() * v + v)


def test_one_graph_serves_every_size_and_follows_the_expression(sm90):
    assert_same_gradients(
        torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager"), theirs, operands()
    )
    x, w = small(8, 32), small(24, 32)

    @torch.compile(fullgraph=True, backend="aot_eager")
    def two(fused, gain):
        inline = e.relu(e.acc) * e.scalar("gain") + e.row_vector("v", "bf16")
        return cb.linear(x, w, epilogue=fused), cb.linear(x, w, epilogue=inline, gain=gain, v=w[:, 0])

    for factor in (2.0, 4.0, 0.5):
        first, second = two(e.acc * factor, factor)
        assert torch.equal(first, F.linear(x, w) * factor)
        assert torch.equal(second, F.linear(x, w).relu() * factor + w[:, 0])


FACTOR = 2.0


def test_a_users_function_is_read_at_each_call(sm90, monkeypatch):
    fused, x, w = e.function(lambda v: v * FACTOR)(e.acc), small(8, 32), small(24, 32)
    compiled = torch.compile(lambda x: cb.linear(x, w, epilogue=fused), fullgraph=True, backend="aot_eager")
    for factor in (2.0, 4.0):
        monkeypatch.setitem(globals(), "FACTOR", factor)
        cb.linear(x, w, epilogue=fused)
        if factor != 2.0:
            with pytest.raises(ValueError, match="has changed since this call was traced"):
                compiled(x.clone().requires_grad_())
            torch.compiler.reset()
        assert_same_gradients(compiled, lambda x: F.linear(x, w) * FACTOR, {"x": x})
        assert {plan.epilogue for plan in sm90.plans if plan.epilogue} == {fused.as_of_now()}
        sm90.plans.clear()


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_is_saved_and_loaded(sm90, strict):
    class Layer(torch.nn.Module):
        def forward(self, x, w, columns, rows, r):
            return ours(x, w, columns=columns, rows=rows, r=r)

    m = {0: torch.export.Dim("m")}
    program = torch.export.export(
        Layer(), (), operands(), dynamic_shapes=(m, None, None, m, m), strict=strict
    )
    torch.export.save(program, file := io.BytesIO())
    assert_same_gradients(torch.export.load(io.BytesIO(file.getvalue())).module(), theirs, operands(m=5))


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"activaton": "relu"}, "activaton: no keyword of this call"),
        ({"epilogue": e.acc, "activation": "relu"}, "both given"),
        ({"epilogue": torch.relu}, "is an expression"),
        ({"epilogue": e.acc + e.tensor("r")}, "reads r: pass r="),
        ({"epilogue": e.acc + e.tensor("r"), "r": small(24, 8).T}, "r is a tensor of torch.bfloat16"),
        ({"epilogue": e.acc + e.tensor("r"), "r": torch.ones(8, 23)}, "does not broadcast"),
        ({"epilogue": e.acc * e.scalar("s"), "s": torch.ones(())}, "s must be a number"),
        ({"epilogue": e.acc * e.scalar("offs")}, "rename it"),
    ],
)
def test_refusals(sm90, keywords, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cb.linear(small(8, 32), small(24, 32), **keywords)
