"""A package's public names, which its `__init__.pyi` lists and which load on first use."""

import ast
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from typing import Any


def from_stub(namespace: dict[str, Any]) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The package's `__getattr__` and `__dir__`, given its globals."""
    package, stub = namespace["__name__"], Path(namespace["__file__"]).with_suffix(".pyi")
    imports = (each for each in ast.parse(stub.read_bytes()).body if isinstance(each, ast.ImportFrom))
    homes = {alias.name: str(each.module) for each in imports for alias in each.names}

    def load(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        if homes[name] == package:
            return import_module(f"{package}.{name}")
        return namespace.setdefault(name, getattr(import_module(homes[name]), name))

    return load, lambda: list(homes)
