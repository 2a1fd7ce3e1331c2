"""A grouped call on lists: each problem is checked as usual, and they are launched together."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch

from cutebuild.runtime import grid, overlap, workspace
from cutebuild.runtime.arguments import Call
from cutebuild.runtime.kernel import Kernel
from cutebuild.spec import abi
from cutebuild.spec.plan import Plan


class Bound(NamedTuple):
    call: Call
    tensors: list[torch.Tensor]
    values: dict[str, Any]


def split(keywords: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Each problem's keywords. A value that is not a list serves them all."""
    for name in ("a", "b", "out"):
        if name in keywords and not isinstance(keywords[name], list | tuple):
            raise TypeError(
                f"this kernel has group_by='list', so {name} is a list, not {type(keywords[name]).__name__}"
            )
    count = len(keywords["a"])
    lists = {name: value for name, value in keywords.items() if isinstance(value, list | tuple)}
    for name, values in lists.items():
        if len(values) != count:
            raise ValueError(
                f"a has {count} matrices and {name} has {len(values)}: give one for each problem"
            )
    return [{**keywords, **{name: values[i] for name, values in lists.items()}} for i in range(count)]


def launch(plan: Plan, kernel: Kernel, names: Sequence[str], problems: Sequence[Bound]) -> None:
    for what, values in (
        ("GPU", {problem.call.gpu.index for problem in problems}),
        ("pair of formats", {(p.values.get("a_format"), p.values.get("b_format")) for p in problems}),
    ):
        if len(values) > 1:
            raise ValueError(f"the problems of one list must all have one {what}: call once for each")
    _check_apart(problems)
    for start in range(0, len(problems), abi.LIST_PROBLEMS):
        some = problems[start : start + abi.LIST_PROBLEMS]
        call, tensors = some[0].call, [tensor for problem in some for tensor in problem.tensors]
        order, needed = grid.size(plan, [(p.values["m"], p.values["n"]) for p in some], 1, call.resident)
        if call.interface.sums:
            needed = grid.with_sums(plan, [problem.values for problem in some], needed)
        shared = some[0].values | order | {"batches": len(some)}
        if needed:
            tensors += workspace.allocate(needed, call.machine, call.gpu, call.device)
            shared |= {"partials": tensors[-2].data_ptr(), "counters": tensors[-1].data_ptr()}
        places = (name.partition(".") for name in names)
        arguments = [some[int(i) % len(some)].values[name] if i else shared[name] for name, _, i in places]
        call.machine.launch(kernel, call.gpu, arguments, tensors)


def _check_apart(problems: Sequence[Bound]) -> None:
    """A list's problems run at once, so none may write what another uses. They may share an amax."""
    if not any(problem.call.hazards for problem in problems):
        return
    spans = sorted(
        (tensor.data_ptr(), number, place, tensor)
        for number, problem in enumerate(problems)
        for place, tensor in enumerate(problem.tensors)
    )
    live: list[tuple[int, int, str | None, torch.Tensor]] = []
    for start, number, place, tensor in spans:
        writes = problems[number].call.written.get(place)
        live = [each for each in live if each[0] > start]
        for _, other, other_writes, other_tensor in live:
            safe = other == number or (writes == other_writes and writes in (None, "amax"))
            if not safe and overlap.overlap(tensor, other_tensor):
                raise ValueError(
                    f"problems {other} and {number} share memory that one of them writes: separate them"
                )
        live.append((start + overlap.span(tensor), number, writes, tensor))
