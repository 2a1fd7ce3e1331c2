"""The programs that cutebuild compiles: a Plan's GEMM, and the quantiser."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from cutebuild.collectives.quantize.job import Job
from cutebuild.runtime.cache import source_digest
from cutebuild.spec.expression import Expr
from cutebuild.spec.parts import stored
from cutebuild.spec.plan import Plan


@dataclass(frozen=True)
class GemmProgram:
    plan: Plan

    @property
    def target(self) -> str:
        return self.plan.target

    @property
    def key(self) -> str:
        decided = {field.name: getattr(self.plan, field.name) for field in fields(self.plan) if field.compare}
        decided["own_parts"] = [(part.kind, stored.digest(part)) for part in self.plan.own_parts]
        source = source_digest("cutebuild.collectives", "cutebuild.spec", without="quantize")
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
class QuantizeProgram:
    job: Job
    arguments: tuple[str, ...]  # the kernel's own: one from an older bundle has others than its job has today

    @property
    def target(self) -> str:
        return self.job.target

    @property
    def key(self) -> str:
        return f"quantize {self.job!r} {source_digest('cutebuild.collectives', 'cutebuild.spec')}"

    def trace(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        from cutebuild.collectives.quantize.kernel import entry

        return entry(self.job)
