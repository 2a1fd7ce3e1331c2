"""The kinds of layer that we run, told apart without importing transformers."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor, nn


def is_conv1d(layer: nn.Module) -> bool:
    return isinstance(layer, getattr(sys.modules.get("transformers.pytorch_utils"), "Conv1D", ()))


def is_experts(layer: nn.Module) -> bool:
    """Whether it is one of those that transformers runs by `ALL_EXPERTS_FUNCTIONS`, with its own weights."""
    has_interface = {"has_gate", "is_transposed", "config"} <= vars(layer).keys()
    return has_interface and isinstance(getattr(layer, "down_proj", None), Tensor)


def is_layer(layer: nn.Module) -> bool:
    return isinstance(layer, nn.Linear) or is_conv1d(layer) or is_experts(layer)


def experts() -> Any:
    return importlib.import_module("cutebuild.nn.experts")


def weight_names(layer: nn.Module) -> tuple[str, ...]:
    return experts().names(layer) if is_experts(layer) else ("weight",)


def is_transposed(layer: Any) -> bool:
    """Whether its weights are [..., in, out]."""
    return is_conv1d(layer) or (is_experts(layer) and layer.is_transposed)


def matrices(layer: nn.Module) -> list[Tensor]:
    """Its weights, as [..., out, in]."""
    weights = [getattr(layer, name) for name in weight_names(layer)]
    return [w.mT for w in weights] if is_transposed(layer) else weights


def routed(arguments: Sequence[Tensor], keywords: Mapping[str, Tensor]) -> tuple[Tensor, Tensor, Tensor]:
    """An expert module's tokens, ids and routing weights. Models have their own names for the last two."""
    x, *rest = [*arguments, *keywords.values()] if arguments else [keywords["hidden_states"]]
    first, second = rest or [each for name, each in keywords.items() if name != "hidden_states"]
    return (x, second, first) if first.is_floating_point() else (x, first, second)
