"""The parts of a kernel, and what it takes to write one or to use ours in a kernel of your own.

The descriptions are pure Python. The names of device code load on first use, as they import the CuTe DSL.
"""

import pkgutil
from typing import TYPE_CHECKING, Any

from cutebuild.spec.arch import Capability
from cutebuild.spec.errors import Violation
from cutebuild.spec.parts.base import (
    Barriers,
    Buffer,
    Loader,
    Mainloop,
    Number,
    Part,
    Scheduler,
    Store,
    Vector,
    Warps,
)
from cutebuild.spec.parts.epilogues import DirectStore, TmaStore
from cutebuild.spec.parts.loaders import TmaLoader
from cutebuild.spec.parts.mainloops import RegisterMainloop, TmemMainloop

if TYPE_CHECKING:
    from cutebuild.collectives import flow, pipelines, ptx
    from cutebuild.collectives.contracts import Context, Role, TileScheduler, Work
    from cutebuild.collectives.epilogue.direct import DirectWrite
    from cutebuild.collectives.epilogue.tma_store import TmaWrite
    from cutebuild.collectives.load.tma import TmaLoad
    from cutebuild.collectives.mainloop.register import RegisterLoop
    from cutebuild.collectives.mainloop.tmem import TmemLoop
    from cutebuild.collectives.pipelines import Pipeline, PipelineState
    from cutebuild.collectives.standalone import CollectiveEpilogue, CollectiveMainloop, Params

_HOMES = {
    **{name: name for name in ("flow", "pipelines", "ptx")},
    **{name: f"contracts:{name}" for name in ("Context", "Role", "TileScheduler", "Work")},
    **{name: f"pipelines:{name}" for name in ("Pipeline", "PipelineState")},
    **{name: f"standalone:{name}" for name in ("CollectiveEpilogue", "CollectiveMainloop", "Params")},
    "DirectWrite": "epilogue.direct:DirectWrite",
    "TmaWrite": "epilogue.tma_store:TmaWrite",
    "TmaLoad": "load.tma:TmaLoad",
    "RegisterLoop": "mainloop.register:RegisterLoop",
    "TmemLoop": "mainloop.tmem:TmemLoop",
}
__all__ = [
    "Barriers",
    "Buffer",
    "Capability",
    "CollectiveEpilogue",
    "CollectiveMainloop",
    "Context",
    "DirectStore",
    "DirectWrite",
    "Loader",
    "Mainloop",
    "Number",
    "Params",
    "Part",
    "Pipeline",
    "PipelineState",
    "RegisterLoop",
    "RegisterMainloop",
    "Role",
    "Scheduler",
    "Store",
    "TileScheduler",
    "TmaLoad",
    "TmaLoader",
    "TmaStore",
    "TmaWrite",
    "TmemLoop",
    "TmemMainloop",
    "Vector",
    "Violation",
    "Warps",
    "Work",
    "flow",
    "pipelines",
    "ptx",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    home = _HOMES[name]
    return pkgutil.resolve_name(f"{__name__}.{home}" if ":" in home else f"{__name__}.{home}:")


def __dir__() -> list[str]:
    return __all__
