"""The operator for a product with an epilogue expression, and its derivatives.

Like the other operators it changes no argument: it returns the epilogue's outputs, which are then copied.
A derivative computes the product again, in f32, and follows the expression's meaning in torch from there.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from cutebuild.derivatives import origins
from cutebuild.derivatives.operators import define
from cutebuild.epilogue import evaluate
from cutebuild.ops import autograd, library, narrow
from cutebuild.ops.expressions import Fused, from_text, parse
from cutebuild.ops.product import product
from cutebuild.ops.request import Options, problem_of, result_format
from cutebuild.quantization.elements import STORAGE
from cutebuild.runtime import aux_tensors
from cutebuild.runtime.guards import NO_DERIVATIVE
from cutebuild.runtime.problem import Problem
from cutebuild.spec.fusion import AuxTensor, steps

_ROUNDS = (
    "this epilogue casts to an integer or to fewer than 16 bits, which has no derivative: detach its inputs"
)
_OUTPUT = (
    "this output of an epilogue has no gradient or tangent: detach it. Only a store of bf16, f16 or f32 has "
    "them, in a product that has them itself and has no groups"
)
_A, _B, _OTHERS, _TEXT, _TENSORS, _SCALARS, _D = 0, 3, 6, 7, 8, 9, 10  # among the operator's arguments


def _matmul(
    a: Sequence[Tensor | None],
    a_format: str | None,
    a_facts: Sequence[int],
    b: Sequence[Tensor | None],
    b_format: str | None,
    b_facts: Sequence[int],
    others: Sequence[Tensor | None],  # up to here, as in `narrow`
    epilogue: str,
    tensors: Sequence[Tensor],  # its inputs, and then its outputs as they were before
    scalars: Sequence[float],
    d: str,
    fast_accum: bool,
    batch_invariant: bool,
    zero_rest: bool,
) -> list[Tensor]:
    fused, given = _call_of(a, a_format, a_facts, b, b_format, b_facts, others, epilogue, tensors)
    for name in fused.outputs:
        before, given[name] = given[name], given[name].new_empty(given[name].shape)
        if not _is_overwritten(fused, name, given):
            given[name].copy_(before)
    outputs = [given[name] for name in fused.outputs]
    options = Options(fused, d, fast_accum, batch_invariant, zero_rest)
    result = product(given, options, None, dict(zip(fused.scalars, scalars, strict=True)))
    return [*outputs, *narrow.tensors_of(result)]


def _call_of(*arguments: Any) -> tuple[Fused, dict[str, Any]]:
    """The epilogue, and every operand and tensor by name."""
    fused, given = from_text(arguments[_TEXT]), narrow.given_of(*arguments)
    return fused, given | dict(zip((*fused.inputs, *fused.outputs), arguments[_TENSORS], strict=True))


def _is_overwritten(fused: Fused, name: str, given: Mapping[str, Any]) -> bool:
    return name in fused.stores and "offs" not in given


def _fake_matmul(*arguments: Any) -> list[Tensor]:
    fused, given = _call_of(*arguments)
    outputs = [given[name].new_empty(given[name].shape) for name in fused.outputs]
    return [*outputs, *narrow.fake_result(given, fused, arguments[_D])]


def _refusal(given: Mapping[str, Any], fused: Fused, d: str) -> str | None:
    a, b = given["a"], given["b"]
    if not (isinstance(a, Tensor) and isinstance(b, Tensor) and d in ("bf16", "f16", "f32")):
        return NO_DERIVATIVE
    scales = given.get("scale_a"), given.get("scale_b")
    return _ROUNDS if fused.rounds else autograd.refusal(a, b, STORAGE[d], *scales)


def _has_derivative(fused: Fused, name: str, given: Mapping[str, Any]) -> bool:
    return _is_overwritten(fused, name, given) and given[name].dtype in autograd.DIFFERENTIABLE


class _InTorch:
    """A call that has derivatives, as a function of some of its tensors."""

    def __init__(self, arguments: list[Any]) -> None:
        self.expression = parse(arguments[_TEXT])
        fused, self.given = _call_of(*arguments)
        self.fused = fused
        self.scalars = dict(zip(fused.scalars, arguments[_SCALARS], strict=True))
        self.places = {"a": (_A, 0), "b": (_B, 0), "bias": (_OTHERS, 0)}
        self.places |= {name: (_TENSORS, i) for i, name in enumerate(fused.inputs)}
        self.results = [name for name in fused.outputs if _has_derivative(fused, name, self.given)] + ["d"]

    def picked(self, nested: list[Any]) -> dict[str, Any]:
        """The variables' values, by name, out of a list that is nested as the operator's arguments are."""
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
            aux = AuxTensor("load", node.name, node.dtype, node.axes, side is not None, "row", 1)
            inputs[node.name] = _lined_up(aux, given[node.name].float(), problem, group)
        values = evaluate(self.expression, problem.as_matrix(acc), **inputs, **self.scalars)
        if group is not None:
            values["d"] = values["d"].where(group < problem.batch[0], 0.0)
        return {x: values[x].reshape(problem.result if x == "d" else given[x].shape) for x in self.results}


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


def _gradient(arguments: list[Any], grads: list[Tensor], wanted: list[Any]) -> list[Any]:
    call = _InTorch(arguments)
    _, back = torch.func.vjp(call, {name: call.given[name] for name in call.picked(wanted)})[:2]
    by_name = dict(zip((*call.fused.outputs, "d"), grads, strict=True))
    found = [[None] * len(x) if isinstance(x, list) else None for x in arguments]
    for name, grad in back({name: by_name[name].float() for name in call.results})[0].items():
        argument, i = call.places[name]
        found[argument][i] = grad  # type: ignore[index]
    return found


def _tangent(arguments: list[Any], tangents: list[Any]) -> list[Tensor | None]:
    call = _InTorch(arguments)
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

    return [*map(of_output, call.fused.outputs), of_d.to(STORAGE[arguments[_D]])]


_operator = define(
    "fused_matmul",
    _matmul,
    _fake_matmul,
    lambda x: _refusal(narrow.given_of(*x[:_TEXT]), from_text(x[_TEXT]), x[_D]),
    _gradient,
    _tangent,
)
library.count_flops(_operator, narrow.flops_of)


def matmul(given: dict[str, Any], options: Options, scalars: Mapping[str, float]) -> Any:
    fused, d = options.activation, result_format(given, options)
    assert isinstance(fused, Fused)
    operands, tensors = narrow.arguments_of(given), [given[name] for name in fused.inputs]
    for name in fused.outputs:  # a backward pass keeps these, so they are not the tensors that change
        x = given[name].detach()
        tensors.append(x.new_empty(()).expand(x.shape) if _is_overwritten(fused, name, given) else x.clone())
    flags = options.fast_accum, options.batch_invariant, options.zero_rest
    results = _operator(*operands, fused.text, tensors, [scalars[x] for x in fused.scalars], d, *flags)
    sources = [x for x in (*operands[_A], *operands[_B], *operands[_OTHERS]) if x is not None]
    sources += [given[name] for name in fused.inputs]
    for i, name in enumerate(fused.outputs):
        output = results[i]
        if _refusal(given, fused, d) or not _has_derivative(fused, name, given):
            output = origins.refuse(output.detach(), [*sources, given[name]], _OUTPUT)
        given[name].copy_(output)
    return narrow.result_of(results[len(fused.outputs) :], given, options)
