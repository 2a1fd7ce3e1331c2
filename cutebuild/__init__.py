"""CUTLASS's collective builder in Python: check a GEMM request, select CuTe DSL parts, compile, run.

The names are listed in `__init__.pyi`. They load on first use, so `select`, `explain` and the rules import
neither torch nor the DSL.
"""

import ast
import importlib
from pathlib import Path
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    alias.name: statement.module
    for statement in ast.parse(Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom)
    for alias in statement.names
}
__all__ = [name for name, home in _HOMES.items() if home != __name__]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'cutebuild' has no attribute {name!r}")
    if _HOMES[name] == __name__:
        return importlib.import_module(f"cutebuild.{name}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return list(_HOMES)
