"""A plan as Python source: the call that builds it."""

from __future__ import annotations

import json
import math
from collections.abc import Mapping
from typing import Any

from cutebuild.schedules.resolve import resolve
from cutebuild.spec.expression import ACTIVATIONS, Expr
from cutebuild.spec.plan import Plan

_E = "cb.epilogue"
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
_LOADS = {"": "device_scalar", "m": "column_vector", "n": "row_vector", "mn": "tensor"}
_KEPT_LONGEST = (("a", "tile"), ("a", "problem"), ("schedule", "epilogue_schedule"))
_PLAIN = {op: op for op in (*ACTIVATIONS, "sigmoid", "tanh", "exp", "sqrt", "rsqrt", "where", "also")}
_PLAIN |= {"interleave": "interleave", "max": "maximum", "min": "minimum"}


def shortest_call(plan: Plan) -> str:
    """`arch` always stays, as its default depends on the machine."""
    spelt = {key: value for key, value in plan.keywords().items() if value is not None}
    unset = {key: value for key, value in spelt.items() if value is not False}
    spelt = unset if _selects(unset, plan) else spelt
    unsized = {key: value for key, value in spelt.items() if key != "problem"}
    starts = [unsized, spelt] if plan.problem else [spelt]
    requests = [_pruned(x, plan, kept) for x in starts if _selects(x, plan) for kept in _KEPT_LONGEST]
    return min(map(call_of, requests or [spelt]), key=len)


def call_with(request: Mapping[str, Any], plan: Plan) -> str:
    """The call with the keywords of a request that selects the plan, in their usual spelling."""
    given = {key: value for key, value in request.items() if value is not None}
    spelt = {key: value for key, value in plan.keywords().items() if key == "arch" or key in given}
    return call_of(spelt) if _selects(spelt, plan) else shortest_call(plan)


def _selects(request: Mapping[str, Any], plan: Plan) -> bool:
    return resolve(request) == plan


def _pruned(request: dict[str, Any], plan: Plan, last: tuple[str, ...]) -> dict[str, Any]:
    """Without each keyword that the builder would choose anyway. Those of `last` are tried last."""
    needed = len(request) + 1
    while len(request) < needed:
        needed = len(request)
        for key in sorted((key for key in request if key != "arch"), key=last.__contains__):
            without = {other: value for other, value in request.items() if other != key}
            request = without if _selects(without, plan) else request
    return request


def call_of(request: Mapping[str, Any]) -> str:
    return f"cb.build_gemm({', '.join(f'{key}={_literal(value)}' for key, value in request.items())})"


def _literal(value: Any) -> str:
    if isinstance(value, Expr):
        return _source(value, whole=True)
    if isinstance(value, float) and not math.isfinite(value):
        return f'float("{value}")'
    return json.dumps(value) if isinstance(value, str) and value.isascii() else repr(value)


def _call(function: str, *arguments: Any, **keywords: Any) -> str:
    """Keywords that are false or empty are the defaults."""
    texts = [_source(x) if isinstance(x, Expr) else _literal(x) for x in arguments]
    texts += [f"{key}={_literal(value)}" for key, value in keywords.items() if value]
    return f"{_E}.{function}({', '.join(texts)})"


def _source(x: Expr, whole: bool = False) -> str:
    interleaved, are_numbers = x.name == "interleaved", all(arg.op == "constant" for arg in x.args)
    match x.op:
        case "acc":
            return f"{_E}.acc"
        case "constant" if not whole:
            return _literal(x.value)
        case op if op in _SYMBOLS and not are_numbers:
            left, right = (f"({_source(a)})" if a.op in _SYMBOLS else _source(a) for a in x.args)
            return f"{left} {_SYMBOLS[op]} {right}"
        case "abs" if not are_numbers:
            return f"abs({_source(x.args[0])})"
        case op if op in _PLAIN:
            return _call(_PLAIN[op], *x.args)
        case "scalar":
            return _call("scalar", x.name)
        case "load":
            period = x.columns[1] if x.columns else None
            return _call(_LOADS[x.axes], x.name, x.dtype, align=x.align, period=period)
        case "store":
            return _call("store", *x.args, x.name, x.dtype, columns=x.columns, align=x.align)
        case "amax" | "sum":
            axes = {"per_row": x.axes == "m", "per_column": x.axes == "n"}
            return _call(x.op, *x.args, x.name, **axes, overwrite=x.overwrite)
        case "cast":
            return _call("cast", *x.args, x.dtype)
        case "gate" | "up":
            return f"{_call('gate_and_up', *x.args, interleaved=interleaved)}[{int(x.op == 'up')}]"
        case "even" | "odd":
            return f"{_call('pairs', *x.args)}[{int(x.op == 'odd')}]"
        case "join":
            return _call("join", *x.args, interleaved=interleaved)
        case "in_columns":
            return _call("in_columns", x.columns, *x.args)
        case "first_columns":
            return _call("first_columns", *x.args, x.columns[1])
        case "function":
            return f"{_E}.function({x.name.partition('#')[0]})({', '.join(map(_source, x.args))})"
    return _call("Expr.from_json", x.to_json())
