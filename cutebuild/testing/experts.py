"""An expert layer in float64."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cutebuild.epilogue import evaluate
from cutebuild.spec.expression import ACC


def _double(x: Any) -> Tensor:
    return x.double() if isinstance(x, Tensor) else x.dequantize(torch.float64)


def exact_moe(
    x: Any,
    w1: Any,
    w2: Any,
    experts: Tensor,
    weights: Tensor,
    *,
    activation: Any = "swiglu",
    bias1: Tensor | None = None,
    bias2: Tensor | None = None,
    rounded: Callable[[Tensor, int], Tensor] = lambda hidden, expert: hidden,
) -> Tensor:
    """What `moe` computes, one expert at a time. `rounded` stands between the two products.

    The activation may also be a function of a tensor.
    """
    x, weights = _double(x), weights.double()
    result = torch.zeros_like(x)
    first, second = (
        w.unbind() if isinstance(w, Tensor) else [w[i] for i in range(w.shape[0])] for w in (w1, w2)
    )
    for expert in range(len(first)):
        tokens, turns = (experts == expert).nonzero(as_tuple=True)
        before = x[tokens] @ _double(first[expert]).T + (0 if bias1 is None else bias1[expert])
        hidden = activation(before) if callable(activation) else evaluate(activation or ACC, before)["d"]
        hidden = rounded(hidden, expert)
        rows = hidden @ _double(second[expert]).T + (0 if bias2 is None else bias2[expert])
        result = result.index_add(0, tokens, rows * weights[tokens, turns, None])
    return result
