"""Users' own functions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from cutebuild.spec.expression import Expr, call
from cutebuild.spec.fingerprint import name_of


def function(device: Callable[..., Any], reference: Callable[..., Any] | None = None) -> Callable[..., Expr]:
    """Make a CuTe DSL function of `Float32` values usable in expressions. Also works as a decorator.

    `reference` is the same function on torch tensors, for `evaluate`. Plain arithmetic needs none. What the
    function refers to is read when a request is made of the expression.
    """

    def use(*args: Expr | float) -> Expr:
        if not args:
            raise TypeError("a function in an epilogue takes at least one value")
        return call("function", *args, name=name_of(device), function=device, reference=reference or device)

    return use
