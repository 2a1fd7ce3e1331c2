"""The GEMM of a Plan, as a program to compile."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any

from cutebuild.runtime.cache import source_digest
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
        source = source_digest("cutebuild.collectives", "cutebuild.spec", without="quantize")
        return f"gemm {decided!r} {source}"

    def trace(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        from cutebuild.collectives.assemble import entry

        return entry(self.plan)
