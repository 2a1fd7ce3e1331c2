"""An expression in torch: what its kernel must compute."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from cutebuild.spec.expression import BY_COLUMN, OUTPUTS, SIDES, Expr, named
from cutebuild.spec.formats import LARGEST
from cutebuild.spec.widths import uses, widths

if TYPE_CHECKING:
    import torch


def evaluate(epilogue: Expr | str, acc: torch.Tensor, /, **inputs: Any) -> dict[str, torch.Tensor]:
    """The result under "d", and each `store`, `amax` and `sum` under its name, all in `acc`'s type.

    `acc` is [..., M, N]. The inputs broadcast against it, but for a column vector, which is [..., M].
    An `amax` or a `sum` is that of each matrix: [...], [..., M] or [..., N].
    """
    values: dict[Expr, torch.Tensor] = {}
    expression, outputs = named(epilogue) if isinstance(epilogue, str) else epilogue, {}
    for node in expression.walk():
        values[node] = value_of(expression, node, [values[arg] for arg in node.args], acc, inputs)
        if node.op in OUTPUTS:
            outputs[node.name] = _output(in_full(expression, node, values[node], acc), node)
    return {"d": in_full(expression, expression, values[expression], acc), **outputs}


def _width(expression: Expr, acc: torch.Tensor) -> int:
    if widths(expression).gated and acc.shape[-1] % 2:
        raise ValueError(f"a gated epilogue pairs columns, and there are {acc.shape[-1]}")
    return acc.shape[-1] // 2 if widths(expression).gated else acc.shape[-1]


def _matrix(x: torch.Tensor, acc: torch.Tensor, columns: int) -> torch.Tensor:
    import torch

    return torch.broadcast_tensors(x, acc.new_empty(()).expand(*acc.shape[:-1], columns))[0]


def in_full(expression: Expr, node: Expr, x: torch.Tensor, acc: torch.Tensor) -> torch.Tensor:
    """The value of an output or of the result, with all of its rows and columns."""
    if node.op == "first_columns":
        return x
    return _matrix(x, acc, _width(expression, acc) * (1 + ((node, True) in uses(expression))))


def value_of(
    expression: Expr, node: Expr, args: list[torch.Tensor], acc: torch.Tensor, inputs: Mapping[str, Any]
) -> torch.Tensor:
    """The value of one of the expression's nodes, given those of its arguments."""
    import torch

    if node.op in ("scalar", "load", "constant"):
        if node.name and node.name not in inputs:
            raise TypeError(f"this epilogue reads {node.name}: pass {node.name}=...")
        value = torch.as_tensor(inputs.get(node.name, node.value), dtype=acc.dtype, device=acc.device)
        if node.columns:
            columns = torch.arange(_width(expression, acc), device=acc.device)
            return _matrix(value, acc, node.columns[1])[..., columns % node.columns[1]]
        return value[..., None] if node.axes == "m" else value
    if node.op in SIDES:
        x, side = _matrix(args[0], acc, 2 * _width(expression, acc)), SIDES.index(node.op)
        return x[..., side::2] if node.name == "interleaved" else x.chunk(2, -1)[side]
    if node.op in ("join", *BY_COLUMN):
        return _by_column(
            node, *torch.broadcast_tensors(*(_matrix(x, acc, _width(expression, acc)) for x in args))
        )
    if node.op in ("also", *OUTPUTS):
        return args[0]
    if node.op == "cast":
        return rounded(args[0], node.dtype)
    return acc if node.op == "acc" else (node.reference or _functions()[node.op])(*args)


def _functions() -> dict[str, Callable[..., Any]]:
    import torch
    from torch.nn import functional

    def lost(*_: Any) -> Any:
        raise ValueError("a stored expression has only the name of a user's function: compose it again")

    return {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "abs")},
        **{name: getattr(torch, name) for name in ("div", "relu", "sigmoid", "tanh", "exp", "sqrt", "rsqrt")},
        "where": lambda sign, x, y: torch.where(sign > 0, x, torch.where(sign <= 0, y, math.nan)),
        "gelu_slope": lambda x: torch.special.ndtr(x) + x * torch.exp(-x * x / 2) / math.sqrt(2 * math.pi),
        "max": torch.maximum,
        "min": torch.minimum,
        "relu2": lambda x: torch.relu(x) ** 2,
        "gelu": functional.gelu,
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
        "silu": functional.silu,
        "function": lost,
    }


def _by_column(node: Expr, x: torch.Tensor, y: Any = None) -> torch.Tensor:
    import torch

    columns = torch.arange(x.shape[-1], device=x.device)
    if node.op == "join":
        return torch.stack([x, y], -1 if node.name == "interleaved" else -2).flatten(-2)
    if node.op == "first_columns":
        return x[..., : node.columns[1]]
    if node.op == "in_columns":
        return x.where((node.columns[0] <= columns) & (columns < node.columns[1]), y)
    if x.shape[-1] % 2:
        raise ValueError(f"the epilogue pairs columns, and there are {x.shape[-1]}")
    if node.op == "interleave":
        return x.where(columns % 2 == 0, y)
    return x[..., columns - columns % 2 + int(node.op == "odd")]


def _output(value: torch.Tensor, node: Expr) -> torch.Tensor:
    if node.op == "store":
        return rounded(value[..., slice(*node.columns or [None])], node.dtype)
    axes = {"m": (-1,), "n": (-2,), "": (-2, -1)}[node.axes]
    return value.abs().amax(axes) if node.op == "amax" else value.sum(axes)


def rounded(x: torch.Tensor, element: str) -> torch.Tensor:
    """To the nearest value of the type, with ties to even. Narrow types make NaN of an infinity."""
    import torch

    if element in ("s8", "u8", "s32"):
        limits = torch.iinfo({"s8": torch.int8, "u8": torch.uint8, "s32": torch.int32}[element])
        return x.round().clamp(limits.min, limits.max) + 0 * x
    if element in ("f32", "tf32", "f16", "bf16"):
        return x.to({"f16": torch.float16, "bf16": torch.bfloat16}.get(element, torch.float32)).to(x.dtype)
    exponent_bits, mantissa_bits = int(element[1]), int(element[3])
    x = x.clamp(-LARGEST[element], LARGEST[element]) + 0 * x
    exponent = (torch.frexp(x).exponent - 1).clamp(min=2 - 2 ** (exponent_bits - 1))
    unit = torch.exp2((exponent - mantissa_bits).to(x.dtype))
    return (x / unit).round() * unit
