"""`nn.Linear` on our kernels."""

from __future__ import annotations

from collections.abc import Callable
from typing import TypeVar

import torch

from cutebuild.ops.functional import linear

Model = TypeVar("Model", bound=torch.nn.Module)


class Linear(torch.nn.Linear):
    """`torch.nn.Linear`, with the same parameters and state."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return linear(input, self.weight, self.bias)

    def _get_name(self) -> str:
        return "cutebuild.Linear"


def swap_linear_layers(model: Model, only: Callable[[str, torch.nn.Linear], bool] | None = None) -> Model:
    """Make the model's `nn.Linear` layers, or `only(name, layer)` ones, `cutebuild.Linear`, and return it.

    Each stays the same object, so its hooks, tied weights and optimiser state hold. A subclass of `nn.Linear`
    has its own arithmetic, and is left alone.
    """
    for name, layer in model.named_modules():
        if type(layer) is torch.nn.Linear and (only is None or only(name, layer)):
            layer.__class__ = Linear
    return model
