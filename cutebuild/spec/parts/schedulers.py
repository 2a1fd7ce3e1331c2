"""The orders of tiles, and the tile schedulers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from cutebuild.spec import geometry
from cutebuild.spec.arch import Capability
from cutebuild.spec.errors import Violation
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.parts.base import Argument, Barriers, Derived, Order, Scheduler
from cutebuild.spec.plan import Plan

_HOME = "cutebuild.collectives.scheduler"


class Batches(Order):
    """Equal problems, one after the other."""

    device = f"{_HOME}.order:Batches"


class Ragged(Order):
    """Its problems differ in size."""

    def arguments(self, plan: Plan) -> Iterator[Argument]:
        if plan.counts:
            yield from (Derived(plan.counts, "i64"), Derived(f"{plan.counts}_pitch", "i64"))
            if plan.has_ragged_rows and not plan.scatter_d:
                yield Derived("zero_rest", "i32")
            yield Derived("fault_word", "i64")


class ValidRows(Ragged):
    """Batches that each have their own count of rows, on the device."""

    device = f"{_HOME}.groups:RowGroups"


class Groups(Ragged):
    layouts: Mapping[str, str] = {}  # that it needs

    def misplaced(self, request: Any) -> dict[str, str]:
        """Those layouts that a request or a plan has otherwise."""
        return {key: x for key, x in self.layouts.items() if getattr(request, key) not in (None, x)}

    def check(self, plan: Plan) -> Iterator[Violation]:
        if plan.valid_rows:
            message = "valid_rows=True with grouped=True: the groups already say which rows there are"
            yield Violation("valid_rows", message, ({"valid_rows": False},))
        if wanted := self.misplaced(plan):
            needs = " and ".join(f"{key}={layout!r}" for key, layout in wanted.items())
            why = "TMA can start a group at any line, not within one"
            message = f"group_by={plan.group_by!r} needs {needs}: {why}"
            yield Violation("group_layout", message, (wanted, {"group_by": "list"}))


class RowGroups(Groups):
    """Runs of A's rows, each with its own B, at offsets on the device."""

    device = f"{_HOME}.groups:RowGroups"
    layouts: Mapping[str, str] = {"layout_a": "row", "layout_c": "row", "layout_d": "row"}


class KGroups(Groups):
    """Runs of K, each with its own D, at offsets on the device."""

    device = f"{_HOME}.groups:KGroups"
    layouts: Mapping[str, str] = {"layout_a": "col", "layout_b": "row"}

    def check(self, plan: Plan) -> Iterator[Violation]:
        yield from super().check(plan)
        if narrow := [name for name in (plan.a, plan.b) if FORMATS[name].scale or FORMATS[name].bits < 8]:
            message = (
                f"group_by='k' lets a group end anywhere along K, which would cut the blocks of {narrow[0]}"
            )
            yield Violation("group_types", message, ({"group_by": "list"},))


class ProblemList(Groups):
    """A list of problems, each of its own size."""

    device = f"{_HOME}.groups:ProblemList"


class PersistentScheduler(Scheduler):
    """Resident CTAs walk the tiles."""

    device: Any = f"{_HOME}.static:StaticScheduler"
    rising = True
    touches_memory = False


class DataParallelScheduler(PersistentScheduler):
    """One CTA for each tile."""

    persistent = False


class ClcScheduler(Scheduler):
    """By cluster launch control, a CTA that finishes takes over one that has not started."""

    device = f"{_HOME}.clc:ClcScheduler"
    needs = Capability.CLUSTER_LAUNCH_CONTROL
    persistent = False
    touches_memory = False

    def barriers(self, plan: Plan) -> Barriers:
        return Barriers(16)


class StreamKScheduler(Scheduler):
    """The last wave's tiles are split along K to fill the GPU."""

    device = f"{_HOME}.stream_k:StreamKScheduler"
    rising = True
    touches_memory = False
    pieces = geometry.STREAM_K_PIECES

    def check(self, plan: Plan) -> Iterator[Violation]:
        conflicts = {
            "split_k": plan.split_k > 1 and "chooses for itself where to split K",
            "reduction": plan.reduction != "global" and "sums across clusters, so through global memory",
            "grouped": plan.grouped and "needs the number of tiles before the launch",
            "valid_rows": plan.valid_rows and "needs the number of tiles before the launch",
            "batch_invariant": plan.batch_invariant and "splits K in places that depend on M",
        }
        for key, reason in conflicts.items():
            if reason:
                message = f"scheduler='stream_k' with {key}={getattr(plan, key)!r}: stream-K {reason}"
                yield Violation("stream_k", message, ({"scheduler": None}, {key: None}))
