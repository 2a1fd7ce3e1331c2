"""The operator for a product with an epilogue expression, and its derivatives.

Like the other operators it changes no argument: it returns the epilogue's outputs, which are then copied.
A derivative computes the product again, in f32, and follows the expression's meaning in torch from there.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from cutebuild.derivatives import origins
from cutebuild.derivatives.operators import Named, define
from cutebuild.epilogue import evaluate
from cutebuild.ops import autograd, library, narrow
from cutebuild.ops.expressions import Fused, from_text, parse
from cutebuild.ops.product import product
from cutebuild.ops.request import Options, problem_of
from cutebuild.quantization.elements import STORAGE
from cutebuild.runtime import aux_tensors
from cutebuild.runtime.guards import NO_DERIVATIVE
from cutebuild.runtime.problem import Problem
from cutebuild.spec.fusion import AuxTensor, steps
from cutebuild.spec.indexing import INDICES

_ROUNDS = (
    "this epilogue casts to an integer or to fewer than 16 bits, which has no derivative: detach its inputs"
)
_OUTPUT = (
    "this output of an epilogue has no gradient or tangent: detach it. Only a sum, or a store of bf16, f16 "
    "or f32, has them, in a product that has them itself and has no groups"
)


def _call_of(epilogue: str, tensors: Any, scalars: Any, **named: Any) -> tuple[Fused, Named, Options, Named]:
    """The epilogue, every operand and tensor by name, the options, and the numbers by name."""
    given, options = narrow.call_of(fused := from_text(epilogue), **named)
    given |= zip((*fused.inputs, *fused.outputs), tensors, strict=True)
    return fused, given, options, dict(zip(fused.scalars, scalars, strict=True))


def _matmul(**named: Any) -> list[Tensor]:
    fused, given, options, scalars = _call_of(**named)
    for name in fused.outputs:
        before, given[name] = given[name], given[name].new_empty(given[name].shape)
        if not _is_overwritten(fused, name, given):
            given[name].copy_(before)
        elif name in fused.added:
            given[name].zero_()
    outputs = [given[name] for name in fused.outputs]
    return [*outputs, *narrow.tensors_of(product(given, options, None, scalars))]


def _is_overwritten(fused: Fused, name: str, given: Mapping[str, Any]) -> bool:
    """Whether the operator's output owes nothing to the tensor's values. A sum is added to them later."""
    return name in fused.stores + fused.sums and "offs" not in given


def _fake_matmul(**named: Any) -> list[Tensor]:
    fused, given, options, _ = _call_of(**named)
    outputs = [given[name].new_empty(given[name].shape) for name in fused.outputs]
    return [*outputs, *narrow.fake_result(given, options)]


def _refusal(fused: Fused, given: Named, d: str) -> str | None:
    if not (
        isinstance(given["a"], Tensor) and isinstance(given["b"], Tensor) and d in ("bf16", "f16", "f32")
    ):
        return NO_DERIVATIVE
    if any(name in given for name in INDICES):
        return NO_DERIVATIVE
    scales = {name: given.get(name) for name in ("scale_a", "scale_b")}
    return _ROUNDS if fused.rounds else autograd.refusal(given["a"], given["b"], STORAGE[d], **scales)


def _has_derivative(fused: Fused, name: str, given: Mapping[str, Any]) -> bool:
    return _is_overwritten(fused, name, given) and given[name].dtype in autograd.DIFFERENTIABLE


class _InTorch:
    """A call that has derivatives, as a function of some of its tensors."""

    def __init__(self, named: Named) -> None:
        fused, self.given, _, self.scalars = _call_of(**named)
        self.fused, self.expression = fused, parse(named["epilogue"])
        self.places = {"a": ("a", 0), "b": ("b", 0), "bias": ("others", 0)}
        self.places |= {name: ("tensors", i) for i, name in enumerate(fused.inputs)}
        self.results = [name for name in fused.outputs if _has_derivative(fused, name, self.given)] + ["d"]

    def picked(self, nested: Named) -> dict[str, Any]:
        """The variables' values, by name, out of what is nested as the operator's arguments are."""
        values = {name: nested[argument][i] for name, (argument, i) in self.places.items()}
        return {name: x for name, x in values.items() if x is not None and x is not False}

    def __call__(self, variables: dict[str, Tensor]) -> dict[str, Tensor]:
        given = self.given | variables
        a, b, bias, offs = given["a"], given["b"], given.get("bias"), given.get("offs")
        problem = problem_of(a, b, self.fused, offs)
        if offs is None:
            acc = library.matmul(a, b, bias, out_dtype=torch.float32)
        else:
            acc = library.grouped_matmul(a, b, offs, bias, out_dtype=torch.float32)
        group = None
        if offs is not None and problem.group_by == "m":
            group = torch.searchsorted(offs, torch.arange(problem.m, device=a.device), right=True)[:, None]
        loads = {node: side for node, side, _ in steps(self.expression) if node.op == "load"}
        inputs = {}
        for node, side in loads.items():
            aux = AuxTensor.of(node, side is not None)
            inputs[node.name] = _lined_up(aux, given[node.name].float(), problem, group)
        values = evaluate(self.expression, problem.as_matrix(acc), **inputs, **self.scalars)
        if group is not None:
            values["d"] = values["d"].where(group < problem.batch[0], 0.0)
        shapes = {x: problem.result if x == "d" else given[x].shape for x in self.results}
        for name in self.fused.sums:
            if name in shapes and values[name].numel() != given[name].numel():  # the batches share it
                values[name] = values[name].reshape(-1, given[name].numel()).sum(0)
        return {name: values[name].reshape(shape) for name, shape in shapes.items()}


def _lined_up(aux: AuxTensor, x: Tensor, problem: Problem, group: Tensor | None) -> Tensor:
    """An input as `evaluate` takes it. With groups of rows, `group` is each row's, as a column."""
    x = aux_tensors.as_read(aux, x, problem)
    if aux.axes == "m":
        x = x[..., None]
    elif aux.axes != "mn" and x.ndim:
        x = x[..., None, :] if group is None else x[group[:, 0].clamp(max=len(x) - 1)]
    if group is not None:  # rows past the last group take no part, even where their slope is not finite
        x = x.where(group < problem.batch[0], x.detach())
    return x[..., 0] if aux.axes == "m" else x


def _gradient(named: Named, grads: list[Tensor], wanted: Named) -> Named:
    call = _InTorch(named)
    _, back = torch.func.vjp(call, {name: call.given[name] for name in call.picked(wanted)})[:2]
    by_name = dict(zip((*call.fused.outputs, "d"), grads, strict=True))
    found = {name: [None] * len(x) for name, x in named.items() if isinstance(x, list)}
    for name, grad in back({name: by_name[name].float() for name in call.results})[0].items():
        argument, i = call.places[name]
        found[argument][i] = grad
    return found


def _tangent(named: Named, tangents: Named) -> list[Tensor | None]:
    call = _InTorch(named)
    along = {name: (call.given[name], x) for name, x in call.picked(tangents).items()}
    results = call(
        {name: torch._make_dual(x, tangent.to(x.dtype), 0) for name, (x, tangent) in along.items()}
    )
    found = {name: torch._unpack_dual(x, 0).tangent for name, x in results.items()}
    of_d = torch.zeros_like(results["d"]) if found["d"] is None else found["d"]

    def of_output(name: str) -> Tensor | None:
        """Autograd needs one for every float. The caller detaches the outputs that really have none."""
        x, tangent = call.given[name], found.get(name)
        if not x.is_floating_point():
            return None
        return x.new_zeros(x.shape) if tangent is None else tangent.to(x.dtype)

    return [*map(of_output, call.fused.outputs), of_d.to(STORAGE[named["d"]])]


# `tensors` are the epilogue's inputs, and then its outputs as they were before.
_operator = define(
    f"fused_matmul({narrow.OPERANDS}, str epilogue, Tensor[] tensors, float[] scalars, {narrow.OPTIONS}) "
    "-> Tensor[]",
    _matmul,
    _fake_matmul,
    lambda **named: _refusal(*_call_of(**named)[:2], named["d"]),
    _gradient,
    _tangent,
)
library.count_flops(_operator, narrow.flops_of)


def matmul(given: dict[str, Any], options: Options, scalars: Mapping[str, float]) -> Any:
    fused, named = options.activation, narrow.arguments_of(given, options)
    assert isinstance(fused, Fused)
    tensors = [given[name] for name in fused.inputs]
    for name in fused.outputs:  # a backward pass keeps these, so they are not the tensors that change
        x = given[name].detach()
        tensors.append(x.new_empty(()).expand(x.shape) if _is_overwritten(fused, name, given) else x.clone())
    results = _operator(
        **named, epilogue=fused.text, tensors=tensors, scalars=[scalars[x] for x in fused.scalars]
    )
    sources = [x for x in (*named["a"], *named["b"], *named["others"]) if x is not None]
    sources += [given[name] for name in fused.inputs]
    for i, name in enumerate(fused.outputs):
        output = results[i]
        if _refusal(fused, given, named["d"]) or not _has_derivative(fused, name, given):
            output = origins.refuse(output.detach(), [*sources, given[name]], _OUTPUT)
        if name in fused.added and _is_overwritten(fused, name, given):
            given[name].add_(output)
        else:
            given[name].copy_(output)
    return narrow.result_of(results[len(fused.outputs) :], given, options)
