"""The programs that cutebuild compiles: a Plan's GEMM, and the smaller kernels of jobs."""

import importlib
from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from cutebuild.collectives.quantize.job import Job
from cutebuild.collectives.routing.job import Combine, Sort
from cutebuild.runtime.cache import source_digest
from cutebuild.runtime.compile import require_compiler
from cutebuild.spec.expression import Expr
from cutebuild.spec.parts import stored
from cutebuild.spec.plan import Plan

AnyJob = Job | Sort | Combine


@dataclass(frozen=True)
class GemmProgram:
    plan: Plan

    @property
    def target(self) -> str:
        return self.plan.target

    @property
    def key(self) -> str:
        decided = {field.name: getattr(self.plan, field.name) for field in fields(self.plan) if field.compare}
        if any(not isinstance(part, stored.StoredPart) for part in self.plan.own_parts):
            require_compiler("the cache knows a kernel with a user's part by that part's device code")
        decided["own_parts"] = [(part.kind, stored.digest(part)) for part in self.plan.own_parts]
        source = source_digest("cutebuild.collectives", "cutebuild.spec", without=("quantize", "routing"))
        return f"gemm {decided!r} {source}"

    def trace(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        from cutebuild.collectives.kernel import entry

        if isinstance(epilogue := self.plan.epilogue, Expr):
            if lost := [node for node in epilogue.find("function") if node.function is None]:
                raise ValueError(
                    f"the epilogue calls {lost[0]}, whose code a saved plan does not hold: build from the "
                    "expression itself, or load an export"
                )
            if epilogue.as_of_now() != epilogue:
                raise ValueError(
                    "a function of the epilogue, or a value that it refers to, has changed since the plan "
                    "was selected: select again"
                )
        return entry(self.plan)


@dataclass(frozen=True)
class JobProgram:
    job: AnyJob
    arguments: tuple[str, ...]  # the kernel's own: one from an older bundle has others than its job has today

    @property
    def target(self) -> str:
        return self.job.target

    @property
    def key(self) -> str:
        return f"job {self.job!r} {source_digest('cutebuild.collectives', 'cutebuild.spec')}"

    def trace(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        return importlib.import_module(self.job.module).kernel(self.job).trace()
