"""Epilogues to test with: some that between them use every kind of node, and random ones."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from cutebuild import epilogue as e
from cutebuild.spec.expression import ACTIVATIONS, Expr

Pick = Callable[[Sequence[Any]], Any]  # it chooses one of the values, and the first is the simplest


@e.function
def softsign_squared(x: Any, width: Any) -> Any:
    return x * x / (x * x + width)


_gate, _up = e.gate_and_up(e.amax(e.acc + e.tensor("wide", "bf16"), "largest"), interleaved=True)
_stream = e.acc + e.tensor("residual", "bf16", align=8)
_norm = e.rsqrt(abs(e.column_vector("squares")) + 0.25)
_saved = e.tensor("saved", "bf16", align=8)
_LIMITED = e.swiglu(interleaved=True, alpha=1.702, beta=1, limit=2)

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
    "sums": e.sum(e.sum(e.sum(e.acc + 0.25, "total"), "by_row", per_row=True), "by_column", per_column=True),
    "residual_and_squares": e.also(
        _stream, e.sum(_stream * _stream, "squares", per_row=True, overwrite=True)
    ),
    "wide_sums": e.geglu(
        e.sum(e.sum(e.amax(e.acc, "largest", per_column=True), "by_row", True), "by_column", per_column=True)
    ),
    "qkv": e.split(
        e.rotary(e.acc * _norm, "turns", 16, "bf16", columns=(0, 48)), 32, "bf16", key=16, value=16, align=8
    ),
    "odd_ranges": e.store(e.rotary(e.acc, "turns", 6, columns=(2, 14)), "some", "f16", columns=(3, 21)),
    "expert_backward": e.also(
        e.sum(e.gradient("swiglu", _saved, e.acc * e.column_vector("weights")), "of_bias", per_column=True),
        e.store(e.activate("swiglu", _saved), "again", "bf16", align=8),
        e.sum(e.acc * e.activate("swiglu", _saved), "of_weights", per_row=True, overwrite=True),
    ),
    "limited_backward": e.gradient(_LIMITED, _saved, e.acc),
    "recomputed_backward": e.sum(e.gradient("geglu", e.acc, e.tensor("grad")), "total", overwrite=True),
    "saving_interleaved": e.swiglu(e.store(e.acc, "before", "bf16", align=8), interleaved=True),
}

_INPUTS = (e.row_vector, e.column_vector, e.tensor, e.device_scalar)
_FUNCTIONS = (
    *(e.relu, e.gelu, e.gelu_tanh, e.silu, e.sigmoid, e.tanh, abs),
    lambda x: e.relu2(e.minimum(x, 16)),
    lambda x: e.exp(-abs(x)),
    lambda x: x / (abs(x) + 1),
    lambda x: softsign_squared(x, 2),
    lambda x: e.sqrt(abs(x) + 1),
    lambda x: e.where(x, x, x / 8),
)
_KEPT_AXES: tuple[dict[str, bool], ...] = ({}, {"per_row": True}, {"per_column": True})
_OPERATORS = (operator.add, operator.sub, operator.mul, e.maximum, e.minimum)


def draw_expression(pick: Pick) -> Expr:
    """One of `EXPRESSIONS`, or a few random steps from the accumulator, with at most one gate among them.

    A join or a split may end it.
    """
    if pick((False, False, True)):
        return pick(list(EXPRESSIONS.values()))
    count = pick(range(1, 6))
    gate_at, values = pick((None, None, pick(range(count)))), [e.acc]
    interleaved = pick((False, True))
    for i in range(count):
        if i == gate_at:
            gate, up = e.gate_and_up(values[-1], interleaved=interleaved)
            values = [pick(_FUNCTIONS)(gate) * up]  # the earlier values have twice its columns
        else:
            by_column = (gate_at is None or i > gate_at) and pick((False, False, False, True))
            values.append((_step_by_column if by_column else _step)(pick, values, f"x{i}"))
    x, gated = values[-1], e.swiglu(interleaved=interleaved)
    endings = (
        *[lambda: x] * 4,
        lambda: _step(pick, [e.join(x, pick(values) + 1, interleaved=interleaved)], "joined"),
        lambda: e.gradient(pick((gated, *ACTIVATIONS)), _matrix(pick, "saved"), x),
        lambda: e.split(x, pick((8, 20, 64)), pick(("bf16", "f32")), rest=pick((4, 24)), align=pick((0, 4))),
    )
    return pick(endings)()


def _matrix(pick: Pick, name: str) -> Expr:
    return e.tensor(name, pick(("bf16", "f32", "f16")), align=pick((0, 2, 4, 8)))


def _step_by_column(pick: Pick, values: list[Expr], name: str) -> Expr:
    x, columns = values[-1], pick(((0, 16), (8, 40), (5, 18)))
    steps = (
        lambda: e.rotary(x, name, pick((16, 8, 12, 2)), pick(("f32", "bf16")), columns=pick((None, columns))),
        lambda: e.interleave(e.pairs(x)[1], pick(values)),
        lambda: e.in_columns(columns, x, e.tensor(name, "f16", period=pick((3, 8)))),
        lambda: e.store(x, name, pick(("bf16", "f32", "e4m3")), columns=columns),
    )
    return pick(steps)()


def _step(pick: Pick, values: list[Expr], name: str) -> Expr:
    x = values[-1]
    steps = (
        lambda: pick(_FUNCTIONS)(x),
        lambda: pick(_OPERATORS)(x, pick(_INPUTS)(name, pick(("f32", "bf16", "f16", "e4m3", "s8")))),
        lambda: pick(_OPERATORS)(pick((1.5, -3, e.scalar(name))), x),
        lambda: pick((operator.add, e.maximum))(x, pick(values)),
        lambda: e.cast(x, pick(("bf16", "e4m3", "e5m2", "s8"))),
        lambda: e.store(x, name, pick(("f32", "bf16", "f16", "e4m3"))),
        lambda: e.amax(x, name, **pick(_KEPT_AXES)),
        lambda: e.sum(x, name, **pick(_KEPT_AXES), overwrite=pick((False, True))),
        lambda: e.also(x, e.sum(x * x, name, **pick(_KEPT_AXES))),
        lambda: pick(_OPERATORS)(x, _matrix(pick, name)),
        lambda: e.store(x, name, pick(("bf16", "f32", "f16")), align=pick((2, 4, 8))),
    )
    return pick(steps)()
