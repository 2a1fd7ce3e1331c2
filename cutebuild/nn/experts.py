"""transformers' expert modules on `moe`. Importing this registers the implementation "cutebuild"."""

from __future__ import annotations

import copy
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from cutebuild import epilogue as e
from cutebuild.derivatives.origins import constant_in_a_trace
from cutebuild.nn.layers import routed
from cutebuild.ops import autocast
from cutebuild.ops.functional import grouped_matmul
from cutebuild.ops.moe import moe
from cutebuild.spec.expression import ACTIVATIONS, GATED_ACTIVATIONS, Expr

NAME = "cutebuild"


class Form(NamedTuple):
    """A module keeps its own, so unpickling it imports this file."""

    activation: Expr | str


def names(layer: Any) -> tuple[str, str]:
    """Those of its two weights."""
    return "gate_up_proj" if layer.has_gate else "up_proj", "down_proj"


def why_not(layer: Any) -> str | None:
    if getattr(layer, "has_post_expert_norm", False):
        return "it has a norm after each expert"
    if _activation(layer) is None:
        return "its activation is none that is known here"
    return None


def activation_of(layer: Any) -> Expr | str:
    if "cutebuild_form" not in vars(layer):
        if reason := why_not(layer):
            raise TypeError(f"cutebuild cannot run {type(layer).__name__}, as {reason}: use 'grouped_mm'")
        layer.cutebuild_form = Form(_activation(layer) or "")
    return layer.cutebuild_form.activation


def _activation(layer: Any) -> Expr | str | None:
    """Models write theirs in many ways, so it is the first candidate that gives the module's own values."""
    own = layer._apply_gate if layer.has_gate else layer.act_fn
    if isinstance(inner := getattr(layer, "act_fn", None), torch.nn.Module) and inner.state_dict():
        return None
    sizes = torch.cat([torch.linspace(0, 4, 17, device="cpu"), torch.logspace(-2, 4, 19, device="cpu")])
    probe = torch.cartesian_prod(*[torch.cat([sizes, -sizes])] * 2)
    probe = torch.cat([probe, probe.roll(101, 0)], 1)
    wanted = own(probe.clone())
    for candidate in _candidates(layer) if layer.has_gate else ACTIVATIONS:
        found = e.evaluate(candidate, probe)["d"]
        scale = probe.abs().amax(-1, keepdim=True) + wanted.abs()
        if found.shape == wanted.shape and ((found - wanted).abs() <= 1e-5 * scale).all():
            return candidate
    return None


def _candidates(layer: Any) -> Iterator[Expr | str]:
    settings = vars(layer) | getattr(getattr(layer, "act_fn", None), "__dict__", {})
    limits, alphas = (
        [float(x) for name, x in settings.items() if word in name and isinstance(x, int | float)]
        for word in ("limit", "alpha")
    )
    yield from GATED_ACTIVATIONS
    for interleaved in (False, True):
        gate, up = e.gate_and_up(interleaved=interleaved)
        for name in ACTIVATIONS:
            yield e.activate(name, gate) * up
            for limit in limits:
                yield e.activate(name, e.minimum(gate, limit)) * e.clamp(up, -limit, limit)
                yield e.minimum(e.activate(name, gate), limit) * e.clamp(up, -limit, limit)
        for alpha, bound in itertools.product(alphas, [*limits, None]):
            yield e.swiglu(interleaved=interleaved, alpha=alpha, beta=1, limit=bound)


def swap(layer: Any) -> None:
    """Other layers and other models may share its configuration, so it gets a copy."""
    activation_of(layer)
    layer.config = copy.copy(layer.config)
    layer.config._experts_implementation_internal = NAME


def is_swapped(layer: Any) -> bool:
    return layer.config._experts_implementation == NAME


_activation_in_a_trace = constant_in_a_trace(lambda layer: activation_of(layer))


def forward(layer: Any, *arguments: Tensor, **keywords: Tensor) -> Tensor:
    x, ids, weights = routed(arguments, keywords)
    w1, w2 = [
        getattr(layer, name).mT if layer.is_transposed else getattr(layer, name) for name in names(layer)
    ]
    bias1, bias2 = [getattr(layer, f"{name}_bias") if layer.has_bias else None for name in names(layer)]
    activation = _activation_in_a_trace(layer)
    if autocast.cast(x, None, None)[0].dtype != torch.float32:
        return moe(x, w1, w2, ids, weights, activation=activation, bias1=bias1, bias2=bias2).to(x.dtype)
    # `moe` gathers no f32, which multiplies as TF32.
    owners, order = ids.flatten().sort(stable=True)
    offs = torch.searchsorted(owners, torch.arange(len(w1), device=x.device), right=True, out_int32=True)
    hidden = grouped_matmul(x[order // ids.shape[1]], w1.mT, offs, bias=bias1, epilogue=activation)
    rows = grouped_matmul(hidden, w2.mT, offs, bias=bias2)
    return (rows[order.argsort().view(ids.shape)] * weights[..., None]).sum(1)


ALL_EXPERTS_FUNCTIONS.register(NAME, forward)
