"""What only a complex kernel's call has: complex numbers, and lazily conjugated tensors."""

from __future__ import annotations

import numbers
from collections.abc import Mapping
from typing import Any

import torch


def with_parts(scalars: Mapping[str, Any]) -> dict[str, Any]:
    """alpha and beta as the kernel's two numbers each. What is no number is left for the usual error."""
    found = dict(scalars)
    for name in ("alpha", "beta"):
        if isinstance(value := scalars[name], numbers.Complex):
            found |= {name: value.real, f"{name}_imag": value.imag}
    return found


def resolve_conjugates(given: dict[str, Any]) -> None:
    """A tensor counts by its values. `conj_a` and `conj_b` conjugate an operand with no copy."""
    for name, x in given.items():
        if isinstance(x, torch.Tensor) and x.is_conj():
            if name == "out":
                raise ValueError("out is a lazily conjugated view: pass out.conj(), and conjugate the inputs")
            given[name] = x.resolve_conj()
