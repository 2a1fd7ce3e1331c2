"""Epilogues to test with: some that between them use every kind of node, and random ones."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from cutebuild import epilogue as e
from cutebuild.spec.expression import Expr

Pick = Callable[[Sequence[Any]], Any]  # it chooses one of the values, and the first is the simplest


@e.function
def softsign_squared(x: Any, width: Any) -> Any:
    return x * x / (x * x + width)


_gate, _up = e.gate_and_up(e.amax(e.acc + e.tensor("wide", "bf16"), "largest"), interleaved=True)

EXPRESSIONS = {
    "row_scales": e.acc * e.column_vector("x") * e.row_vector("y", "bf16"),
    "residual": e.gelu(e.acc) * e.scalar("gain") + e.tensor("residual", "f16"),
    "clamped": e.clamp(e.acc - e.column_vector("shift", "s8"), -4, e.device_scalar("top", "f16")) / 4,
    "casts": e.cast(e.acc, "e4m3") + e.cast(e.acc, "s8") - abs(e.cast(e.acc, "bf16")),
    "curves": e.tanh(e.acc / 8) + e.sigmoid(-e.acc) * e.exp(-e.relu2(e.acc / 16)),
    "own_function": softsign_squared(e.acc, 2) + e.relu(e.acc),
    "pre_activation": e.amax(e.silu(e.store(e.acc, "before", "bf16")), "largest"),
    "row_amax": e.store(e.amax(e.acc + e.row_vector("y", "e4m3"), "largest", per_row=True), "copy", "e5m2"),
    "scaled_swiglu": e.swiglu(e.store(e.acc * e.row_vector("y"), "before", "f32")) + e.row_vector("after"),
    "limited_swiglu": e.swiglu(
        e.store(e.acc, "before", "f16"), interleaved=True, alpha=1.702, beta=1, limit=7
    ),
    "reglu": e.relu(_gate) * _up * e.tensor("narrow"),
}

_INPUTS = (e.row_vector, e.column_vector, e.tensor, e.device_scalar)
_FUNCTIONS = (
    *(e.relu, e.gelu, e.gelu_tanh, e.silu, e.sigmoid, e.tanh, abs),
    lambda x: e.relu2(e.minimum(x, 16)),
    lambda x: e.exp(-abs(x)),
    lambda x: x / (abs(x) + 1),
    lambda x: softsign_squared(x, 2),
)
_OPERATORS = (operator.add, operator.sub, operator.mul, e.maximum, e.minimum)


def draw_expression(pick: Pick) -> Expr:
    """One of `EXPRESSIONS`, or a few random steps from the accumulator, with at most one gate among them."""
    if pick((False, False, True)):
        return pick(list(EXPRESSIONS.values()))
    count = pick(range(1, 6))
    gate_at, values = pick((None, None, pick(range(count)))), [e.acc]
    for i in range(count):
        if i == gate_at:
            gate, up = e.gate_and_up(values[-1], interleaved=pick((False, True)))
            values = [pick(_FUNCTIONS)(gate) * up]  # the earlier values have twice its columns
        else:
            values.append(_step(pick, values, f"x{i}"))
    return values[-1]


def _step(pick: Pick, values: list[Expr], name: str) -> Expr:
    x = values[-1]
    steps = (
        lambda: pick(_FUNCTIONS)(x),
        lambda: pick(_OPERATORS)(x, pick(_INPUTS)(name, pick(("f32", "bf16", "f16", "e4m3", "s8")))),
        lambda: pick(_OPERATORS)(pick((1.5, -3, e.scalar(name))), x),
        lambda: pick((operator.add, e.maximum))(x, pick(values)),
        lambda: e.cast(x, pick(("bf16", "e4m3", "e5m2", "s8"))),
        lambda: e.store(x, name, pick(("f32", "bf16", "f16", "e4m3"))),
        lambda: e.amax(x, name, per_row=pick((False, True))),
    )
    return pick(steps)()
