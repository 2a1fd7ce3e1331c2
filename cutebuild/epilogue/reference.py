"""An expression in torch: what its kernel must compute."""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from cutebuild.spec.expression import SIDES, Expr, named
from cutebuild.spec.formats import LARGEST

if TYPE_CHECKING:
    import torch


def evaluate(epilogue: Expr | str, acc: torch.Tensor, /, **inputs: Any) -> dict[str, torch.Tensor]:
    """The result under "d", and each `store` and `amax` under its name, all in `acc`'s type.

    `acc` is [..., M, N]. The inputs broadcast against it, but for a column vector, which is [..., M].
    """
    values: dict[Expr, torch.Tensor] = {}
    expression, outputs = named(epilogue) if isinstance(epilogue, str) else epilogue, {}
    for node in expression.walk():
        values[node] = value_of(node, [values[arg] for arg in node.args], acc, inputs)
        if node.op in ("store", "amax"):
            outputs[node.name] = _output(values[node], node, acc)
    return {"d": values[expression], **outputs}


def value_of(
    node: Expr, args: list[torch.Tensor], acc: torch.Tensor, inputs: Mapping[str, Any]
) -> torch.Tensor:
    """One node's value, given those of its arguments."""
    import torch

    if node.op in ("scalar", "load", "constant"):
        if node.name and node.name not in inputs:
            raise TypeError(f"this epilogue reads {node.name}: pass {node.name}=...")
        value = torch.as_tensor(inputs.get(node.name, node.value), dtype=acc.dtype, device=acc.device)
        return value[..., None] if node.axes == "m" else value
    if node.op in SIDES:
        return _side(args[0].expand(torch.broadcast_shapes(args[0].shape, acc.shape)), node)
    if node.op in ("store", "amax"):
        return args[0]
    if node.op == "cast":
        return _rounded(args[0], node.dtype)
    return acc if node.op == "acc" else (node.reference or _functions()[node.op])(*args)


def _functions() -> dict[str, Callable[..., Any]]:
    import torch
    from torch.nn import functional

    def lost(*_: Any) -> Any:
        raise ValueError("a stored expression has only the name of a user's function: compose it again")

    return {
        **{name: getattr(operator, name) for name in ("add", "sub", "mul", "abs")},
        **{name: getattr(torch, name) for name in ("div", "relu", "sigmoid", "tanh", "exp")},
        "max": torch.maximum,
        "min": torch.minimum,
        "relu2": lambda x: torch.relu(x) ** 2,
        "gelu": functional.gelu,
        "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
        "silu": functional.silu,
        "function": lost,
    }


def _side(x: torch.Tensor, node: Expr) -> torch.Tensor:
    if x.shape[-1] % 2:
        raise ValueError(f"a gated epilogue pairs columns, and there are {x.shape[-1]}")
    side = SIDES.index(node.op)
    return x[..., side::2] if node.name == "interleaved" else x.chunk(2, -1)[side]


def _output(value: torch.Tensor, node: Expr, acc: torch.Tensor) -> torch.Tensor:
    value = value + acc.new_zeros((*acc.shape[:-1], 1))
    if node.op == "store":
        return _rounded(value, node.dtype)
    return value.abs().amax(-1 if node.axes else (-2, -1))


def _rounded(x: torch.Tensor, element: str) -> torch.Tensor:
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
