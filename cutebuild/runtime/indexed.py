"""A call with index vectors, whose tensors have other sizes than its product. See `spec.indexing`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from cutebuild.runtime.problem import Problem, Shape, check_extent
from cutebuild.runtime.tensors import View
from cutebuild.spec import indexing
from cutebuild.spec.fusion import AuxTensor
from cutebuild.spec.plan import Plan

Limits = Mapping[str, int]  # how many lines each index vector can name


def _axis(name: str, group_by: str | None) -> int:
    """Of the operand that is gathered."""
    return -1 if (name, group_by) == ("gather_a", "k") else -2


def shapes(given: Mapping[str, Any], group_by: str | None) -> tuple[Shape, Shape]:
    """Those of a and b once they are gathered."""
    if given.keys().isdisjoint(indexing.INDICES):
        return tuple(given["a"].shape), tuple(given["b"].shape)
    found = {x: [*given[x].shape] for x in "ab"}
    for name in indexing.INDICES:
        if (index := given.get(name)) is None:
            continue
        if index.ndim != 1:
            raise ValueError(f"{name} has shape {tuple(index.shape)}: it must be a vector, so flatten it")
        if len(shape := found.get(name[-1], found["a"])) < 2:
            raise ValueError(f"{name} needs a matrix, and the operand has shape {tuple(shape)}: unsqueeze it")
        if name != "scatter_d":
            shape[_axis(name, group_by)] = index.shape[0]
    return tuple(found["a"]), tuple(found["b"])


def limits(plan: Plan, operands: Mapping[str, Any], problem: Problem) -> dict[str, int]:
    found = {x: operands[x[-1]].shape[_axis(x, plan.group_by)] for x in indexing.gathered(plan).values()}
    if plan.scatter_d:
        out, axis = operands.get("out"), len(problem.result_batch)
        found["scatter_d"] = out.shape[axis] if out is not None and out.ndim > axis else problem.m
    return found


def of_result(problem: Problem, limits: Limits) -> Problem:
    """The problem whose result has D's shape."""
    return replace(problem, m=limits["scatter_d"]) if "scatter_d" in limits else problem


def of_vector(plan: Plan, aux: AuxTensor, problem: Problem, limits: Limits) -> Problem:
    """The problem that one of the epilogue's tensors must fit."""
    follows = aux.op == "load" and aux.axes == "m" and indexing.scales_rows_of_a(plan, aux.name)
    return replace(problem, m=limits["gather_a"]) if follows else problem


def extents(problem: Problem, limits: Limits) -> dict[str, tuple[int, int]]:
    """Of one matrix of a, b and out, as they are stored."""
    m, k = problem.m, problem.k
    return {
        "a": (m, limits.get("gather_a", k)) if problem.group_by == "k" else (limits.get("gather_a", m), k),
        "b": (limits.get("gather_b", k), problem.n),
        "out": (limits.get("scatter_d", m), problem.columns),
    }


def check(limits: Limits, views: Mapping[str, View], flat: Mapping[str, torch.Tensor]) -> None:
    for name, limit in limits.items():
        operand = "out" if name == "scatter_d" else name[-1]
        check_extent(f"the axis of {operand} that {name} indexes", limit)
        if not limit:
            raise ValueError(f"{name} has entries, and {operand} is empty: give it at least one row")
        if name != "scatter_d" and (pitch := views[operand].pitch) > indexing.MAX_PITCH:
            raise ValueError(
                f"{operand} has a stride of {pitch} bytes, and with {name} the limit is 2**31 - 1: copy it"
            )
    if "scatter_d" in limits and (scale := flat.get("out_global_scale")) is not None and scale.numel() > 1:
        raise ValueError("scatter_d moves the result's rows, so out_global_scale must be a scalar")


def of_zeros(plan: Plan, k: int, device: torch.device) -> dict[str, Callable[[], Any]]:
    """What stands for empty index vectors along K."""
    none = partial(torch.full, (k,), indexing.NO_ROW, dtype=torch.int32, device=device)
    return dict.fromkeys(indexing.gathered(plan).values(), none)
