"""Hypothesis strategies for requests and epilogues. Any keyword of a request may be fixed."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any, TypeVar

from cutebuild.spec.expression import Expr
from cutebuild.testing.expressions import Pick, draw_expression
from cutebuild.testing.families import Keywords
from cutebuild.testing.space import RequestSpace

try:
    from hypothesis import strategies as st
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("the strategies need Hypothesis: pip install 'cutebuild[testing]'") from error

__all__ = ["expressions", "legal_requests", "requests", "sample"]

T = TypeVar("T")


def requests(*, family: str | None = None, **fixed: Any) -> st.SearchStrategy[Keywords]:
    """Requests with the fixed keywords. The others take values that the chip has, in any combination.

    `family` is one of `families.FAMILIES`. Raises `IllegalConfig` if it finds no legal request among them.
    """
    return _picking(RequestSpace(family, fixed).draw)


def legal_requests(*, family: str | None = None, **fixed: Any) -> st.SearchStrategy[Keywords]:
    """Those of `requests`, with the keywords that are not fixed changed until `select` accepts them."""
    return _picking(RequestSpace(family, fixed).draw_legal)


def expressions() -> st.SearchStrategy[Expr]:
    """Epilogues with every kind of node. They stay finite on the operands that `assert_correct` makes."""
    return _picking(draw_expression)


def sample(count: int, *, seed: int = 0, family: str | None = None, **fixed: Any) -> list[Keywords]:
    """So many legal requests, for `pytest.mark.parametrize`. A longer sample starts with the shorter one."""
    space, generator = RequestSpace(family, fixed), random.Random(f"{family} {fixed.get('arch')} {seed}")
    return [space.draw_legal(generator.choice) for _ in range(count)]


def _picking(function: Callable[[Pick], T]) -> st.SearchStrategy[T]:
    return st.composite(lambda draw: function(lambda values: draw(st.sampled_from(values))))()
