"""CUTLASS's collective builder in Python: check a GEMM request, select CuTe DSL parts, compile, run.

The names are listed in `__init__.pyi`. They load on first use, so `select`, `explain` and the rules import
neither torch nor the DSL.
"""

from cutebuild.spec.exports import from_stub

__version__ = "0.1.0"
__getattr__, __dir__ = from_stub(globals())
__all__ = [name for name in __dir__() if name not in ("collectives", "epilogue", "rules", "schedules")]
