"""Ready-made epilogues."""

from __future__ import annotations

from cutebuild.epilogue import nodes
from cutebuild.epilogue.nodes import Value
from cutebuild.spec.expression import ACC, GATED_ACTIVATIONS, Expr, call, check_activation
from cutebuild.spec.spelling import UnknownName

_BIASES = {"m": nodes.column_vector, "n": nodes.row_vector, "mn": nodes.tensor}


def _limited(gate: Expr, up: Expr, limit: Value | None) -> tuple[Expr, Expr]:
    return (gate, up) if limit is None else (nodes.minimum(gate, limit), nodes.clamp(up, -limit, limit))


def swiglu(
    x: Value = ACC,
    *,
    interleaved: bool = False,
    alpha: Value | None = None,
    beta: Value | None = None,
    limit: Value | None = None,
) -> Expr:
    """gate * sigmoid(alpha * gate) * (up + beta), once gate is at most `limit` and up within ±`limit`.

    gpt-oss has `interleaved=True, alpha=1.702, beta=1, limit=7`.
    """
    gate, up = _limited(*nodes.gate_and_up(x, interleaved=interleaved), limit)
    activated = nodes.silu(gate) if alpha is None else gate * nodes.sigmoid(alpha * gate)
    return activated * (up if beta is None else up + beta)


def geglu(
    x: Value = ACC, *, interleaved: bool = False, tanh: bool = False, limit: Value | None = None
) -> Expr:
    """gelu(gate) * up."""
    gate, up = _limited(*nodes.gate_and_up(x, interleaved=interleaved), limit)
    return (nodes.gelu_tanh if tanh else nodes.gelu)(gate) * up


def standard(
    activation: str | None = None,
    *,
    token_scales: object = None,
    channel_scales: object = None,
    bias: object = None,
    bias_along: str = "n",
    pre_activation: object = None,
    activation_scale: bool = False,
    amax: bool = False,
    output_scale: bool = False,
) -> Expr:
    """An inference layer's usual steps, in the order of these keywords, each named as its tensor is.

    output_scale * activation(activation_scale * (acc * token_scales * channel_scales + bias))

    A dtype asks for a vector or a matrix, and True for an f32 device scalar. In a gated activation only the
    gate has `activation_scale`. `amax` is that of the result before `output_scale`.
    """
    if bias_along not in _BIASES:
        raise UnknownName("an axis for a bias", bias_along, _BIASES)
    check_activation(activation)
    x, up = ACC, None
    if token_scales:
        x *= nodes.column_vector("token_scales", token_scales)
    if channel_scales:
        x *= nodes.row_vector("channel_scales", channel_scales)
    if bias:
        x += _BIASES[bias_along]("bias", bias)
    if pre_activation:
        x = nodes.store(x, "pre_activation", pre_activation)
    if activation in GATED_ACTIVATIONS:
        activation, interleaved = GATED_ACTIVATIONS[activation]
        x, up = nodes.gate_and_up(x, interleaved=interleaved)
    if activation_scale:
        x *= nodes.device_scalar("activation_scale")
    x = call(activation, x) if activation else x
    x = x * up if up else x
    x = nodes.amax(x, "amax") if amax else x
    return x * nodes.device_scalar("output_scale") if output_scale else x
