"""An operator's `epilogue=`: the expression as constants that a graph can hold, and its keywords."""

from __future__ import annotations

import json
import numbers
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch.compiler import is_dynamo_compiling

from cutebuild.derivatives.origins import constant_in_a_trace
from cutebuild.schedules.select import select
from cutebuild.spec.expression import GATED_ACTIVATIONS, MAX_DEPTH, MAX_NODES, OUTPUTS, Expr
from cutebuild.spec.widths import Widths, widths

# An expression may use these keywords of the call as its own. In a kernel they then have other names,
# because an operand's global scale also becomes a `scale_a` or a `scale_b`.
_RENAMED = {name: f"epilogue_{name}" for name in ("bias", "scale_a", "scale_b")}
_KEYWORDS = {inner: name for name, inner in _RENAMED.items()}

_PLAIN = Widths()
_with_functions: dict[str, Expr] = {}  # by their text, which has only a name for each function


class Fused(NamedTuple):
    text: str
    widths: tuple[Any, ...]  # the fields of `Widths`
    scalars: tuple[str, ...]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    stores: tuple[str, ...]
    sums: tuple[str, ...]
    added: tuple[str, ...]  # the sums that do not overwrite
    rounds: bool  # to a type so narrow that it has no derivative


Activation = str | Fused | None


def widths_of(activation: Activation) -> Widths:
    if isinstance(activation, Fused):
        return Widths(*activation.widths)
    if activation not in GATED_ACTIVATIONS:
        return _PLAIN
    return Widths("interleaved" if GATED_ACTIVATIONS[activation][1] else "halves", True, False, 0)


def gating_of(activation: Activation) -> str | None:
    own = widths_of(activation)
    return own.pairing if own.gated else None


def is_expression(activation: str | None) -> bool:
    """An operator takes an activation as a name, or as an expression's text, which is a JSON object."""
    return activation is not None and activation.startswith("{")


@lru_cache(maxsize=1024)
def parse(text: str) -> Expr:
    """In a process that has only loaded a program, a function has no code: its kernel must be at hand."""
    return _with_functions.get(text) or Expr.from_json(json.loads(text)["epilogue"])


def from_text(text: str) -> Fused:
    """A graph's backward pass has a function's old values in it, so the forward may not take new ones."""
    fused = describe(parse(text))
    if text in _with_functions and fused.text != text:
        raise ValueError(
            "a function of the epilogue, or a value that it refers to, has changed since this call was "
            "traced or made: compile again after torch.compiler.reset(), or pass the value as a scalar"
        )
    return fused


def describe(epilogue: Expr) -> Fused:
    """A function is read as it is now: a variable of its may have changed since the last call."""
    if epilogue.size > MAX_NODES or epilogue.depth > MAX_DEPTH:
        select(arch="sm100", epilogue=epilogue)  # which refuses it before anything walks it
    if is_dynamo_compiling():
        return Fused(*_describe_in_a_trace(_as_tuples(epilogue)))
    functions = tuple((id(x.function), id(x.reference)) for x in epilogue._nodes() if x.function)
    return _describe(epilogue.as_of_now() if functions else epilogue, functions)


@lru_cache(maxsize=1024)
def _describe(epilogue: Expr, functions: tuple[tuple[int, int], ...]) -> Fused:
    epilogue = _renamed(epilogue)
    select(arch="sm100", epilogue=epilogue)  # that chip takes every expression that any does
    text = json.dumps({"epilogue": epilogue.to_json(), "functions": functions})
    if functions:
        _with_functions[text] = epilogue

    def names(*ops: str) -> tuple[str, ...]:
        return tuple(node.name for node in epilogue.find(*ops))

    added = tuple(node.name for node in epilogue.find("sum") if not node.overwrite)
    rounds = any(node.dtype not in ("f32", "f16", "bf16") for node in epilogue.find("cast"))
    return Fused(
        text,
        tuple(widths(epilogue)),
        names("scalar"),
        names("load"),
        names(*OUTPUTS),
        names("store"),
        names("sum"),
        added,
        rounds,
    )


def _renamed(node: Expr) -> Expr:
    name = _RENAMED.get(node.name, node.name) if node.op in ("scalar", "load", *OUTPUTS) else node.name
    return replace(node, name=name, args=tuple(map(_renamed, node.args)))


def _as_tuples(node: Expr) -> tuple[Any, ...]:
    """A trace guards on each field that it reads, so another expression makes another graph."""
    from torch.fx.experimental.symbolic_shapes import guard_scalar

    fields = node.name, node.dtype, node.axes, guard_scalar(node.value), node.function, node.reference
    ranges = tuple([guard_scalar(x) for x in node.columns]), guard_scalar(node.align), node.overwrite
    return node.op, tuple([_as_tuples(arg) for arg in node.args]), *fields, *ranges


@constant_in_a_trace
def _describe_in_a_trace(tree: tuple[Any, ...]) -> tuple[Any, ...]:
    def expression(op: str, args: tuple[Any, ...], *fields: Any) -> Expr:
        return Expr(op, tuple(expression(*arg) for arg in args), *fields)

    return tuple(describe(expression(*tree)))


def bind(
    epilogue: Expr | str | None, activation: str | None, given: dict[str, Any], named: dict[str, Any]
) -> tuple[Activation, dict[str, float]]:
    """What follows the product, and its numbers. Its tensors move from `named` to `given`."""
    if epilogue is None and not named:
        return activation, {}
    if epilogue is not None and activation is not None:
        raise TypeError("activation and epilogue were both given: put the activation in the epilogue")
    if not (epilogue is None or isinstance(epilogue, (Expr, str))):
        raise TypeError(f"epilogue is an expression of cutebuild.epilogue, not {type(epilogue).__name__}")
    fused = describe(epilogue) if isinstance(epilogue, Expr) else None
    scalars = {}
    for name in (*fused.scalars, *fused.inputs, *fused.outputs) if fused else ():
        keyword = _KEYWORDS.get(name, name)
        value = (given if name in _KEYWORDS else named).pop(keyword, None)
        assert fused
        if value is None:
            verb = "writes" if name in fused.outputs else "reads"
            fix = f"pass {keyword}=..., or rename it if the call has such a keyword of its own"
            raise TypeError(f"this epilogue {verb} {keyword}: {fix}")
        if name not in fused.scalars:
            given[name] = value
        elif isinstance(value, (float, int, numbers.Real, torch.SymFloat, torch.SymInt)):
            scalars[name] = float(value)
        else:
            raise TypeError(f"{keyword} must be a number, not {type(value).__name__}: see device_scalar")
    if named:
        raise TypeError(f"{', '.join(named)}: no keyword of this call, and no name in its epilogue")
    return fused or epilogue or activation, scalars  # type: ignore[return-value]
