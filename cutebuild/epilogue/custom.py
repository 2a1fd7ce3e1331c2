"""Users' own functions, and the digest by which the kernel cache tells them apart."""

from __future__ import annotations

import functools
import hashlib
import inspect
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from cutebuild.spec.expression import Expr, call

_PINNED = ("cutlass", "builtins", "math", "operator", "_operator", "cutebuild")


def function(device: Callable[..., Any], reference: Callable[..., Any] | None = None) -> Callable[..., Expr]:
    """Make a CuTe DSL function of `Float32` values usable in expressions. Also works as a decorator.

    `reference` is the same function on torch tensors, for `evaluate`. Plain arithmetic needs none.
    """

    def use(*args: Expr | float) -> Expr:
        if not args:
            raise TypeError("a function in an epilogue takes at least one value")
        digest = hashlib.sha256("\n".join(_facts(device, set())).encode()).hexdigest()[:24]
        name = f"{getattr(device, '__name__', 'function')}#{digest}"
        return call("function", *args, name=name, function=device, reference=reference or device)

    return use


def _facts(x: object, seen: set[int], names: tuple[str, ...] = ()) -> Iterator[str]:
    """All that decides what a function computes: its code, and whatever that can reach by `names`."""
    home = x.__name__ if isinstance(x, ModuleType) else getattr(x, "__module__", None) or ""
    if x is None or isinstance(x, bool | int | float | complex | str | bytes):
        yield repr(x)
    elif isinstance(x, tuple | list | dict | frozenset | set):
        items = (
            x.items() if isinstance(x, dict) else x if isinstance(x, tuple | list) else sorted(x, key=repr)
        )
        yield f"{type(x).__name__} of {len(x)}"
        for item in items:
            yield from _facts(item, seen, names)
    elif isinstance(x, functools.partial):
        yield from _facts((x.func, x.args, x.keywords), seen)
    elif home.partition(".")[0] in _PINNED and hasattr(x, "__name__"):
        yield f"{home}.{x.__name__}"
    elif isinstance(x, ModuleType):
        for name in names:
            if name in vars(x) and (key := hash((x, name))) not in seen:
                seen.add(key)
                yield from _facts((name, vars(x)[name]), seen, names)
    elif isinstance(x, CodeType):
        yield from _facts((x.co_code, x.co_names, x.co_consts), seen)
    elif isinstance(x, FunctionType):
        if id(x) not in seen:
            seen.add(id(x))
            yield from _function_facts(inspect.unwrap(x), seen)
    else:
        raise TypeError(
            f"an epilogue's function uses a {type(x).__name__}, and the kernel cache could not tell when "
            "that changes: use functions, modules, numbers, strings and containers of those, or make it "
            "an input"
        )


def _function_facts(x: FunctionType, seen: set[int]) -> Iterator[str]:
    def names_in(code: CodeType) -> Iterator[str]:
        yield from code.co_names
        for constant in code.co_consts:
            yield from names_in(constant) if isinstance(constant, CodeType) else ()

    names = tuple(names_in(x.__code__))
    reached = [x.__globals__[name] for name in names if name in x.__globals__]
    cells = [cell.cell_contents for cell in x.__closure__ or ()]
    yield from _facts((x.__code__, x.__defaults__, x.__kwdefaults__, cells, reached), seen, names)
