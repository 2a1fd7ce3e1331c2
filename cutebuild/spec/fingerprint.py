"""The digest by which the kernel cache tells users' functions and parts apart."""

from __future__ import annotations

import dis
import enum
import functools
import hashlib
import inspect
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

_PINNED = (
    "cutlass",
    "builtins",
    "math",
    "operator",
    "_operator",
    "cutebuild",
    "dataclasses",
    "functools",
    "_functools",
    "itertools",
    "typing",
)
_CLASS_MAKERS = ("dataclasses", "collections", "typing", "reprlib")
_HEAP_TYPE = 1 << 9  # of a class's flags: it was not written in C
_UNTRACKED = ("globals", "vars", "eval", "exec", "open", "input", "__import__")


def name_of(function: Callable[..., Any]) -> str:
    """The function's name, and its digest."""
    return f"{getattr(function, '__name__', 'function')}#{digest(function)}"


def digest(x: object) -> str:
    """Of a value, with its code and all that the code can reach at this moment."""
    walk, known = _Walk(), -1
    while known < len(walk.names):  # a module may be handed to a function that reads other names of it
        known, walk.seen = len(walk.names), {}
        facts = list(walk.facts(x))
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:24]


def _is_pinned(module: object) -> bool:
    return str(module).partition(".")[0] in _PINNED


def _is_homeless(x: Any) -> bool:
    """A class that is made under `exec` claims to be a built-in."""
    return x.__module__ == "builtins" and isinstance(x, type) and bool(x.__flags__ & _HEAP_TYPE)


def _refuse(what: str) -> TypeError:
    return TypeError(
        f"an epilogue's function or a part uses {what}, and the kernel cache could not tell when that "
        "changes: use functions, classes, modules, numbers, strings and containers of those, or make it "
        "an input"
    )


def _is_written(name: str, member: object) -> bool:
    """Whether a class's member is its author's, and not made by `dataclass`, `NamedTuple` or `Protocol`."""
    function = getattr(member, "__func__", member)
    if not isinstance(function, FunctionType):
        return not name.startswith(("__", "_abc"))
    home = function.__globals__.get("__name__", "")
    is_generated = function.__code__.co_qualname.startswith("__create_fn__") or home.startswith("namedtuple_")
    return not is_generated and home not in _CLASS_MAKERS


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)


class _Walk:
    def __init__(self) -> None:
        self.names: set[str] = set()  # by which any of the code may read an attribute
        self.seen: dict[int, int] = {}

    def facts(self, x: object) -> Iterator[str]:
        if x is None or x is Ellipsis or isinstance(x, bool | int | float | complex | str | bytes | range):
            yield repr(x)
        elif isinstance(x, tuple | list | dict | frozenset | set):
            yield f"{type(x).__name__}{getattr(x, '_fields', '')} of {len(x)}"
            ordered = x if isinstance(x, tuple | list) else sorted(x, key=repr)
            for item in x.items() if isinstance(x, dict) else ordered:
                yield from self.facts(item)
        elif isinstance(x, functools.partial):
            yield from self.facts((x.func, x.args, x.keywords))
        elif isinstance(x, CodeType):
            arguments = x.co_varnames[: x.co_argcount + x.co_kwonlyargcount]
            yield from self.facts((x.co_code, x.co_exceptiontable, x.co_names, x.co_consts, arguments))
        elif id(x) in self.seen:
            yield f"as number {self.seen[id(x)]}"
        elif isinstance(x, FunctionType):
            self.seen[id(x)] = len(self.seen)
            yield from self.of_function(x)
        elif isinstance(x, ModuleType):
            self.seen[id(x)] = len(self.seen)
            yield from [x.__name__] if _is_pinned(x.__name__) else self.of_attributes(x)
        elif _is_pinned(getattr(x, "__module__", None)) and hasattr(x, "__name__") and not _is_homeless(x):
            yield f"{x.__module__}.{x.__name__}"
        elif isinstance(x, type):
            self.seen[id(x)] = len(self.seen)
            yield from self.of_class(x)
        elif isinstance(x, staticmethod | classmethod):
            yield from self.facts((type(x), x.__func__))
        elif isinstance(x, property | functools.cached_property):
            yield from self.facts(x.fget if isinstance(x, property) else x.func)
        elif isinstance(x, enum.Enum) and _is_pinned(type(x).__module__):
            yield repr(x)
        else:
            raise _refuse(f"a {type(x).__name__}")

    def of_class(self, x: type) -> Iterator[str]:
        """Its bases, and the members that its author wrote."""
        fields = getattr(x, "_fields", ()), [*getattr(x, "__dataclass_fields__", ())]
        members = {
            name: each for name, each in vars(x).items() if _is_written(name, each) and name not in fields[0]
        }
        yield from self.facts((x.__name__, x.__bases__, fields, members))

    def of_attributes(self, x: ModuleType | FunctionType) -> Iterator[str]:
        return self.facts({name: vars(x)[name] for name in sorted(self.names & vars(x).keys())})

    def of_function(self, x: FunctionType) -> Iterator[str]:
        if not _is_pinned(x.__globals__.get("__name__")):  # `functools.wraps` forges `__module__`
            yield from self.of_code(x, x.__code__)
            return
        yield f"{x.__module__}.{x.__qualname__}"
        inner = getattr(x, "__wrapped__", None)
        if isinstance(inner, FunctionType) and not _is_pinned(inner.__globals__.get("__name__")):
            # `cute.jit` compiles the text of a function's file, and then replaces its code by the result.
            yield inspect.getsource(inner)
            yield from self.of_code(inner, getattr(inner, "_original_code", inner.__code__))

    def of_code(self, x: FunctionType, code: CodeType) -> Iterator[str]:
        reached: dict[str, object] = {}
        for each in _with_nested(code):
            self.names.update(each.co_names, (text for text in each.co_consts if isinstance(text, str)))
            for step in dis.get_instructions(each):
                name = step.argval
                if step.opname == "IMPORT_NAME" and not _is_pinned(name):
                    if name not in sys.modules:
                        raise _refuse(f"{name}, a module that it imports only when it is called")
                    reached[f"import {name}"] = sys.modules[name], sys.modules[name.partition(".")[0]]
                elif step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and name in x.__globals__:
                    reached[name] = x.__globals__[name]
                elif step.opname == "LOAD_GLOBAL" and name in _UNTRACKED:
                    raise _refuse(f"{name}()")
        cells = [cell.cell_contents for cell in x.__closure__ or ()]
        yield from self.facts((code, x.__defaults__, x.__kwdefaults__, cells, reached))
        yield from self.of_attributes(x)
