"""Epilogue expressions: a tree of plain data that the device code and torch both evaluate."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from cutebuild.spec.fingerprint import name_of
from cutebuild.spec.spelling import UnknownName

ACTIVATIONS = ("relu", "relu2", "gelu", "gelu_tanh", "silu")
GATED_ACTIVATIONS = {  # the gate's activation, and whether gate and up columns alternate
    "swiglu": ("silu", False),
    "geglu": ("gelu", False),
    "swiglu_interleaved": ("silu", True),
    "geglu_interleaved": ("gelu", True),
}
SIDES = ("gate", "up")
OUTPUTS = ("store", "amax", "sum")
BY_COLUMN = ("even", "odd", "interleave", "in_columns", "first_columns")  # they know a value's column
MAX_NODES = 2000  # counting a shared node each time that it is used
MAX_DEPTH = 100


def _operator(op: str) -> tuple[Callable[[Expr, Expr | float], Expr], Callable[[Expr, float], Expr]]:
    """Its method, and the reflected one."""
    return lambda x, y: call(op, x, y), lambda y, x: call(op, x, y)


@dataclass(frozen=True)
class Expr:
    """One node. `op` says which of the other fields it uses.

    | op | fields |
    |---|---|
    | acc, constant | a constant's `value` |
    | scalar | `name`: a number passed at the call |
    | load | `name`, `dtype`, `axes`: a device tensor that varies along "", "m", "n" or "mn" |
    | | A matrix may have an `align`, and as `columns` those that it repeats along N |
    | store, amax, sum | the same, for an output. Their value is their argument's |
    | | A store may take only some `columns`, and a sum may `overwrite` |
    | also | none. Its value is its first argument's |
    | cast | `dtype` |
    | gate, up | `name`: "halves" or "interleaved". Their argument has twice as many columns as they have |
    | join | the same `name`. It has twice as many columns as its arguments, a gate and an up |
    | in_columns, first_columns | `columns`: where they start and stop |
    | function | `function`, its torch `reference`, and in `name` a digest of what it computes |
    """

    op: str
    args: tuple[Expr, ...] = ()
    name: str = ""
    dtype: str = ""
    axes: str = ""
    value: float = 0.0
    function: Callable[..., Any] | None = field(default=None, compare=False, repr=False)
    reference: Callable[..., Any] | None = field(default=None, compare=False, repr=False)
    columns: tuple[int, ...] = ()
    align: int = 0
    overwrite: bool = False
    size: int = field(init=False, compare=False, repr=False)
    depth: int = field(init=False, compare=False, repr=False)

    def __post_init__(self) -> None:
        """Written so that `torch.compile` can trace it."""
        object.__setattr__(self, "size", 1 + sum([arg.size for arg in self.args]))
        object.__setattr__(self, "depth", 1 + max([0, *[arg.depth for arg in self.args]]))

    def __getstate__(self) -> dict[str, Any]:
        """A compiled kernel no longer needs a user's function, which pickle may be unable to name."""
        return {**vars(self), "function": None, "reference": None}

    def __bool__(self) -> bool:
        return True

    __add__, __radd__ = _operator("add")
    __sub__, __rsub__ = _operator("sub")
    __mul__, __rmul__ = _operator("mul")
    __truediv__, __rtruediv__ = _operator("div")

    def __neg__(self) -> Expr:
        return call("mul", self, -1.0)

    def __abs__(self) -> Expr:
        return call("abs", self)

    def __str__(self) -> str:
        args = [str(arg) for arg in self.args]
        if self.op in _SYMBOLS:
            return f"({f' {_SYMBOLS[self.op]} '.join(args)})"
        if not args:
            index = f"[{', '.join(self.axes)}]" if self.axes else ""
            return f"{self.value:g}" if self.op == "constant" else (self.name or self.op) + index
        if self.op == "function":
            return f"{self.name.partition('#')[0]}({', '.join(args)})"
        detail = self.name if self.op in OUTPUTS else self.dtype
        return f"{self.op}({', '.join(filter(None, [*args, detail, ':'.join(map(str, self.columns))]))})"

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
        return new if self == old else replace(self, args=tuple(arg.replace(old, new) for arg in self.args))

    def as_of_now(self) -> Expr:
        """The same, with each function named for what it computes now: a variable of its may have changed."""
        names = {id(node.function): name_of(node.function) for node in self._nodes() if node.function}

        def renamed(node: Expr) -> Expr:
            return replace(
                node, args=tuple(map(renamed, node.args)), name=names.get(id(node.function), node.name)
            )

        return renamed(self) if names else self

    def _nodes(self) -> Iterator[Expr]:
        """Equal nodes too, since they may hold different functions."""
        yield self
        for arg in self.args:
            yield from arg._nodes()

    def to_json(self) -> dict[str, Any]:
        fields = {"name": self.name, "dtype": self.dtype, "axes": self.axes, "value": self.value}
        fields |= {"columns": list(self.columns), "align": self.align, "overwrite": self.overwrite}
        args = [arg.to_json() for arg in self.args]
        return {"op": self.op, **{key: value for key, value in {"args": args, **fields}.items() if value}}

    @staticmethod
    def from_json(data: object) -> Expr:
        """What `to_json` wrote, or a person did."""
        if not isinstance(data, Mapping) or "op" not in data:
            raise TypeError(f'a node is an object such as {{"op": "acc"}}, not {data!r:.60}')
        op = _json_field("op", data["op"])
        legal = ("op", "args", *_FIELDS.get(op, ()))
        if op in (*ARITIES, "function") and (strays := [key for key in data if key not in legal]):
            raise TypeError(f"{op} has the fields {', '.join(legal)}, and no {strays[0]!r:.40}")
        return Expr(**{key: _json_field(key, value) for key, value in data.items() if key in legal})


def _json_field(key: str, value: object) -> Any:
    if key == "args" and isinstance(value, list | tuple):
        return tuple(map(Expr.from_json, value))
    if key == "value" and (type(value) is float or (type(value) is int and value.bit_length() < 1024)):
        return float(value) + 0.0
    if key == "columns" and isinstance(value, list | tuple) and all(type(x) is int for x in value):
        return tuple(value)
    if (key, type(value)) in (("align", int), ("overwrite", bool)):
        return value
    if key not in _KINDS and isinstance(value, str):
        return value if key == "name" else value.strip().lower()
    raise TypeError(f"a node's {key} is {_KINDS.get(key, 'text')}, not {value!r:.40}")


_KINDS = {"args": "a list", "value": "a number", "columns": "a list of integers", "align": "an integer"}
_KINDS |= {"overwrite": "true or false"}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}
ARITIES = {
    **dict.fromkeys(("acc", "constant", "scalar", "load"), 0),
    **dict.fromkeys((*ACTIVATIONS, *SIDES, "sigmoid", "tanh", "exp", "abs", "cast", *OUTPUTS), 1),
    **dict.fromkeys(("sqrt", "rsqrt", "gelu_slope", "even", "odd", "first_columns"), 1),
    **dict.fromkeys((*_SYMBOLS, "max", "min", "also", "join", "interleave", "in_columns"), 2),
    "where": 3,
}
_FIELDS = {
    "constant": ("value",),
    "cast": ("dtype",),
    **dict.fromkeys(("scalar", "function", "join", *SIDES), ("name",)),
    **dict.fromkeys(("load", "store"), ("name", "dtype", "axes", "columns", "align")),
    "amax": ("name", "dtype", "axes"),
    "sum": ("name", "dtype", "axes", "overwrite"),
    **dict.fromkeys(("in_columns", "first_columns"), ("columns",)),
}
ACC = Expr("acc")


def as_expression(x: object) -> Expr:
    if isinstance(x, Expr):
        return x
    if not isinstance(x, numbers.Real):
        raise TypeError(
            f"an epilogue is made of expressions and numbers, not {type(x).__name__}: declare a tensor with "
            "row_vector, column_vector, tensor or device_scalar, and pass it at the call"
        )
    return Expr("constant", value=float(x) + 0.0)


def call(op: str, *args: Expr | float, **fields: Any) -> Expr:
    return Expr(op, tuple(map(as_expression, args)), **fields)


def sides(x: Expr, interleaved: bool) -> tuple[Expr, Expr]:
    gate, up = (call(side, x, name="interleaved" if interleaved else "halves") for side in SIDES)
    return gate, up


def check_activation(name: str | None) -> None:
    if name not in (None, *ACTIVATIONS, *GATED_ACTIVATIONS):
        raise UnknownName("an activation", name, (*ACTIVATIONS, *GATED_ACTIVATIONS))


def named(activation: str) -> Expr:
    """The expression that an activation's name stands for."""
    if activation not in GATED_ACTIVATIONS:
        return call(activation, ACC)
    function, interleaved = GATED_ACTIVATIONS[activation]
    gate, up = sides(ACC, interleaved)
    return call(function, gate) * up
