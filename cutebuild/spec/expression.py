"""Epilogue expressions: a tree of plain data that the device code and torch both evaluate."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

ACTIVATIONS = ("relu", "relu2", "gelu", "gelu_tanh", "silu")


@dataclass(frozen=True)
class Expr:
    """One node. `op` says which of the other fields it uses.

    Leaves: "acc"; "constant" (`value`); "scalar" (`name`: a number passed at the call); "load"
    (`name`, `dtype`, `axes`: a device tensor that varies along "", "m", "n" or "mn").
    """

    op: str
    args: tuple[Expr, ...] = ()
    name: str = ""
    dtype: str = ""
    axes: str = ""
    value: float = 0.0

    def __add__(self, other: Expr | float) -> Expr:
        return call("add", self, other)

    def __radd__(self, other: float) -> Expr:
        return call("add", other, self)

    def __sub__(self, other: Expr | float) -> Expr:
        return call("sub", self, other)

    def __rsub__(self, other: float) -> Expr:
        return call("sub", other, self)

    def __mul__(self, other: Expr | float) -> Expr:
        return call("mul", self, other)

    def __rmul__(self, other: float) -> Expr:
        return call("mul", other, self)

    def __truediv__(self, other: Expr | float) -> Expr:
        return call("div", self, other)

    def __rtruediv__(self, other: float) -> Expr:
        return call("div", other, self)

    def __neg__(self) -> Expr:
        return call("mul", self, -1.0)

    def walk(self) -> Iterator[Expr]:
        """Every distinct node, each after its arguments."""
        seen: dict[Expr, None] = {}

        def visit(node: Expr) -> None:
            if node not in seen:
                for arg in node.args:
                    visit(arg)
                seen[node] = None

        visit(self)
        return iter(seen)

    def find(self, *ops: str) -> list[Expr]:
        return [node for node in self.walk() if node.op in ops]

    def replace(self, old: Expr, new: Expr) -> Expr:
        if self == old:
            return new
        args = tuple(arg.replace(old, new) for arg in self.args)
        return Expr(self.op, args, self.name, self.dtype, self.axes, self.value)

    def to_json(self) -> dict[str, Any]:
        fields = {"name": self.name, "dtype": self.dtype, "axes": self.axes, "value": self.value}
        args = [arg.to_json() for arg in self.args]
        return {"op": self.op, **{key: value for key, value in {"args": args, **fields}.items() if value}}

    @staticmethod
    def from_json(data: dict[str, Any]) -> Expr:
        return Expr(**{**data, "args": tuple(map(Expr.from_json, data.get("args", ())))})


ACC = Expr("acc")


def call(op: str, *args: Expr | float) -> Expr:
    return Expr(op, tuple(x if isinstance(x, Expr) else Expr("constant", value=float(x)) for x in args))
