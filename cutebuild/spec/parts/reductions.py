"""The reductions: of a split K, and across ranks."""

from __future__ import annotations

from collections.abc import Iterator

from cutebuild.spec import exchange, geometry
from cutebuild.spec.arch import Capability
from cutebuild.spec.errors import Violation
from cutebuild.spec.expression import Expr
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import gating
from cutebuild.spec.parts.base import Argument, Barriers, Buffer, Derived, Reduction
from cutebuild.spec.plan import Plan

MAX_SPLIT_K = 64
NO_ALL_REDUCE = {"all_reduce": None, "ranks": None, "multimem": None}
_HOME = "cutebuild.collectives.reduce"


class SplitKReduction(Reduction):
    def check(self, plan: Plan) -> Iterator[Violation]:
        if plan.split_k > MAX_SPLIT_K:
            message = (
                f"split_k={plan.split_k}: one CTA adds up the parts in turn, so the limit is {MAX_SPLIT_K}"
            )
            yield Violation("split_k", message, ({"split_k": MAX_SPLIT_K},))


class GlobalReduction(SplitKReduction):
    """The parts of K are summed in order through global memory."""

    device = f"{_HOME}.in_memory:GlobalReduction"

    def arguments(self, plan: Plan) -> Iterator[Argument]:
        yield from (Derived("partials", "i64"), Derived("counters", "i64"))


class ClusterReduction(SplitKReduction):
    """The parts of K are summed in order through the cluster's shared memory."""

    device = f"{_HOME}.in_cluster:ClusterReduction"

    def shared_memory(self, plan: Plan) -> Iterator[Buffer]:
        yield Buffer("inbox", geometry.inbox_bytes(plan))

    def barriers(self, plan: Plan) -> Barriers:
        return Barriers(16)

    def check(self, plan: Plan) -> Iterator[Violation]:
        yield from super().check(plan)
        if plan.fallback_cluster:
            why = "needs all the parts of K in one cluster, which a fallback would break up"
            repairs = {"reduction": "global"}, {"fallback_cluster": None}
            yield Violation("fallback_cluster", f"reduction='cluster' {why}", repairs)


class AllReduce(Reduction):
    """Ranks sum their products, tile by tile."""

    kind = "all_reduce"
    device = f"{_HOME}.across_ranks:AllReduce"
    needs = Capability.SM90_INSTRUCTIONS

    def arguments(self, plan: Plan) -> Iterator[Argument]:
        """`status` is a word that the host reads, `timeout` is in ns, and `peer_i` is rank i's buffer."""
        yield from (Derived(name, "i32") for name in ("rank", "signature"))
        peers = [f"peer_{rank}" for rank in range(plan.ranks)]
        yield from (Derived(name, "i64") for name in ("half_bytes", "timeout", "status", *peers))
        if plan.multimem:
            yield Derived("multicast", "i64")

    def check(self, plan: Plan) -> Iterator[Violation]:
        most, asked = exchange.MAX_RANKS, f"all_reduce={plan.all_reduce!r}"
        if not 2 <= plan.ranks <= most:
            message = f"ranks={plan.ranks}: an all-reduce is compiled for its group's size, from 2 to {most}"
            yield Violation("all_reduce", message, ({"ranks": min(max(plan.ranks, 2), most)}, NO_ALL_REDUCE))
        waits = "waits for other ranks, so all its CTAs must be resident and take tiles in one order"
        conflicts = {
            "scheduler": plan.scheduler != "persistent" and (waits, "persistent"),
            "fallback_cluster": plan.fallback_cluster and (waits, None),
            "grouped": plan.grouped and ("needs the same tiles on every rank", None),
            "valid_rows": plan.valid_rows and ("needs the same tiles on every rank", None),
            "epilogue": gating(plan.epilogue) and ("sums whole columns, which gating would pair", None),
        }
        for key, conflict in conflicts.items():
            if isinstance(conflict, tuple):
                message = f"{asked} with {key}={getattr(plan, key)!s:.60}: it {conflict[0]}"
                yield Violation("all_reduce", message, ({key: conflict[1]}, NO_ALL_REDUCE))
        why, d = "a rank that waits in vain marks its results with NaN", FORMATS[plan.d]
        if not d.has_nan:
            message = f"{asked} with d={plan.d!r}: {why}, and {plan.d} has none"
            yield Violation("all_reduce", message, ({"d": "f32" if d.bits == 32 else "bf16"}, NO_ALL_REDUCE))
        for node in plan.epilogue.find("cast", "store") if isinstance(plan.epilogue, Expr) else ():
            if not FORMATS[node.dtype].has_nan:
                what = f"stores {node.name} as" if node.op == "store" else "casts to"
                message = (
                    f"{asked} with an epilogue that {what} {node.dtype}: {why}, and {node.dtype} has none. "
                    "Use a type that has, such as bf16, and convert after the call"
                )
                yield Violation("all_reduce", message, ({"epilogue": None}, NO_ALL_REDUCE))
