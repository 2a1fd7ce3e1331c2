"""CUTLASS's collective builder in Python: check a GEMM request, select CuTe DSL parts, compile, run.

Names load on first use, so `select`, `explain` and the rules import neither torch nor the DSL.
"""

import importlib
from typing import Any

__version__ = "0.1.0"

_HOMES = {
    "select": "cutebuild.schedules.select",
    "explain": "cutebuild.schedules.select",
    "explore": "cutebuild.views.table",
    "save_request": "cutebuild.schedules.files",
    "load_request": "cutebuild.schedules.files",
    "read_gemm_options": "cutebuild.trtllm.reader",
    "Plan": "cutebuild.spec.plan",
    "IllegalConfig": "cutebuild.spec.errors",
    "build_gemm": "cutebuild.api",
    "build_mainloop": "cutebuild.api",
    "build_epilogue": "cutebuild.api",
    "building_for": "cutebuild.api",
    "load": "cutebuild.api",
    "Gemm": "cutebuild.runtime.gemm",
    "check": "cutebuild.runtime.faults",
    "Peers": "cutebuild.runtime.peers",
    "team": "cutebuild.ops.team",
    "Quantized": "cutebuild.quantization.quantized",
    "Checkpoint": "cutebuild.quantization.checkpoints",
    "quantize": "cutebuild.ops.functional",
    "matmul": "cutebuild.ops.functional",
    "linear": "cutebuild.ops.functional",
    "grouped_matmul": "cutebuild.ops.functional",
    "build_ahead": "cutebuild.ops.ahead",
    "tune": "cutebuild.bench.tune",
    "export_bundle": "cutebuild.ops.bundles",
    "load_bundle": "cutebuild.ops.bundles",
    "Linear": "cutebuild.nn.linear",
    "swap_linear_layers": "cutebuild.nn.swap",
    "Compressed": "cutebuild.quantization.sparse",
    "compress": "cutebuild.quantization.sparse",
    "prune": "cutebuild.quantization.sparse",
}
_MODULES = ("collectives", "epilogue", "rules", "schedules")
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"cutebuild.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'cutebuild' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_HOMES[name]), name)
    return value


def __dir__() -> list[str]:
    return [*__all__, *_MODULES]
