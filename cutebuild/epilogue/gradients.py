"""An activation's derivative as an expression, for the epilogue of a backward pass."""

from __future__ import annotations

import math
from collections.abc import Callable

from cutebuild.spec.expression import ACC, SIDES, Expr, as_expression, call, check_activation, named

_GELU_SCALE = 2 * math.sqrt(2 / math.pi)  # GELU with tanh is x·sigmoid(this·(x + 0.044715·x³))


def _tree(activation: Expr | str) -> Expr:
    if isinstance(activation, Expr):
        return activation
    if not isinstance(activation, str):
        raise TypeError(f"an activation is a name or an expression of acc, not {activation!r:.60}")
    check_activation(activation)
    return named(activation)


def activate(activation: Expr | str, x: Expr | float) -> Expr:
    """An activation of x. It is a name such as "swiglu", or an expression in which `acc` stands for x."""
    return _tree(activation).replace(ACC, as_expression(x))


def _gated_slope(x: Expr, inner: Expr, inner_slope: Expr | None = None) -> Expr:
    """Of x·sigmoid(inner)."""
    sigmoid = call("sigmoid", inner)
    return sigmoid * (1 + (x if inner_slope is None else x * inner_slope) * (1 - sigmoid))


def _gelu_tanh_slope(x: Expr) -> Expr:
    cubic = 0.044715 * _GELU_SCALE * (x * x)
    return _gated_slope(x, x * (_GELU_SCALE + cubic), _GELU_SCALE + 3 * cubic)


def _chosen(grad: Expr, second_leads: Expr) -> tuple[Expr, Expr]:
    return call("where", second_leads, 0.0, grad), call("where", second_leads, grad, 0.0)


# The gradient of each argument, from the result's gradient g, the result y and the arguments.
_RULES: dict[str, Callable[..., tuple[Expr, ...]]] = {
    "add": lambda g, y, a, b: (g, g),
    "sub": lambda g, y, a, b: (g, -g),
    "mul": lambda g, y, a, b: (g * b, g * a),
    "div": lambda g, y, a, b: (g / b, -(g * y) / b),
    "max": lambda g, y, a, b: _chosen(g, b - a),
    "min": lambda g, y, a, b: _chosen(g, a - b),
    "where": lambda g, y, sign, a, b: (as_expression(0.0), *_chosen(g, sign)[::-1]),
    "abs": lambda g, y, x: (call("where", x, g, call("where", -x, -g, 0.0)),),
    "exp": lambda g, y, x: (g * y,),
    "sqrt": lambda g, y, x: (0.5 * g * call("rsqrt", x),),
    "rsqrt": lambda g, y, x: (-0.5 * g * (y * y * y),),
    "tanh": lambda g, y, x: (g * (1 - y * y),),
    "sigmoid": lambda g, y, x: (g * (y * (1 - y)),),
    "relu": lambda g, y, x: (call("where", x, g, 0.0),),
    "relu2": lambda g, y, x: (2 * g * call("relu", x),),
    "gelu": lambda g, y, x: (g * call("gelu_slope", x),),
    "gelu_tanh": lambda g, y, x: (g * _gelu_tanh_slope(x),),
    "silu": lambda g, y, x: (g * _gated_slope(x, x),),
    "cast": lambda g, y, x: (g,),
}


def gradient(activation: Expr | str, x: Expr | float, grad: Expr | float) -> Expr:
    """The gradient of x, given that of `activate(activation, x)`. For a gated one it is a `join`.

    Where the arguments of a maximum or a minimum are equal, the first gets it all, as in `torch.clamp`.
    """
    tree, x = _tree(activation), as_expression(x)
    grads = {tree: as_expression(grad)}

    def add(node: Expr, term: Expr) -> None:
        grads[node] = grads[node] + term if node in grads else term

    for node in reversed(list(tree.walk())):
        for pairing in ("halves", "interleaved"):
            sides = [grads.get(Expr(side, (node,), pairing)) for side in SIDES]
            if any(sides):
                add(node, call("join", *[each or 0.0 for each in sides], name=pairing))
        if node.op in ("acc", *SIDES) or not node.find("acc"):
            continue
        if node.op not in _RULES or (node.op == "cast" and node.dtype not in ("f32", "f16", "bf16")):
            what = f"a cast to {node.dtype}" if node.op == "cast" else node.op
            raise ValueError(
                f"the activation has {what}, which gradient has no rule for: leave it out of the activation, "
                "or write the derivative as an expression"
            )
        values = [each.replace(ACC, x) for each in (node, *node.args)]
        for arg, term in zip(node.args, _RULES[node.op](grads[node], *values), strict=True):
            add(arg, term)
    if ACC not in grads:
        raise ValueError("the activation does not use acc, which stands for its input")
    return grads[ACC]
