"""Memory behind a tensor map, on Blackwell.

There TMA may touch any of the first 128 KiB of a tensor that the driver takes for that large, and some
drivers misjudge a tensor that is not dense ("Known issues" in the notes of release 595.71.05). Broadcast
rows, a slice of columns and the map of groups along K can all look larger than their memory. Such a tensor
is small, so for the launch it is moved to a buffer that is large enough.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from cutebuild.runtime import overlap
from cutebuild.runtime.batches import Batching
from cutebuild.runtime.problem import Problem
from cutebuild.spec import geometry, indexing, operands, sparsity
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan

TOUCHED_BYTES = 128 << 10
_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Axes = list[tuple[int, int]]  # extents and their steps in bytes, the contiguous one first


class Need(NamedTuple):
    place: int  # among the call's tensors
    position: int
    size: int  # bytes from the tensor's address on
    is_result: bool


def needs(
    plan: Plan,
    problem: Problem,
    batching: Batching,
    flat: Mapping[str, torch.Tensor],
    positions: Mapping[str, int],
) -> list[Need]:
    """The memory needed by each tensor whose own elements do not reach as far as TMA may."""
    if not CHIPS[plan.arch].has(Capability.TMA_OVERREAD):
        return []
    found = []
    for name, axes in _maps(plan, problem, batching, flat):
        if step := batching.kernel.steps[name]:
            axes = [*axes, (batching.kernel.size, step)]
        size = TOUCHED_BYTES + sum((axis.size - 1) * axis.steps[name] for axis in batching.loops)
        if _apparent_bytes(axes) >= TOUCHED_BYTES and overlap.span(flat[name]) < size:
            found.append(Need(list(flat).index(name), positions[name], size, name == "d"))
    return found


def _apparent_bytes(axes: Axes) -> int:
    """The most that extents and strides can suggest, since NVIDIA does not say how those drivers reckon."""
    reach = 1 + sum((extent - 1) * step for extent, step in axes)
    return max(reach, math.prod(extent for extent, _ in axes), *(extent * step for extent, step in axes))


def moves_by_tma(plan: Plan, operand: str) -> bool:
    by_tma = plan.store == "tma" if operand == "d" else plan.cp_async != "ab"
    return by_tma and not any(x[-1] == operand for x in indexing.indices(plan))


def _maps(
    plan: Plan, problem: Problem, batching: Batching, flat: Mapping[str, torch.Tensor]
) -> Iterator[tuple[str, Axes]]:
    """Each tensor that TMA moves, with the axes of one of its matrices."""
    for name, both in (("a", "MK"), ("b", "KN"), ("d", "MN")):
        if not moves_by_tma(plan, name):
            continue
        view, format = batching.views[name], FORMATS[getattr(plan, name)]
        extents = {"M": batching.m, "N": problem.columns if name == "d" else problem.n, "K": problem.k}
        if name == sparsity.operand(plan):
            unit = sparsity.padding(format.bits, sparsity.pattern_of(plan))
            extents["K"] = geometry.round_up(problem.k, unit) // 2
        line = geometry.ceil_div(extents[both.replace(view.pitch_axis, "")] * format.bits, 8)
        axes = [(line, 1), (extents[view.pitch_axis], view.pitch)]
        if plan.group_by == "k" and name != "d":
            axes.append((geometry.stage_k(plan), view.pitch))
        yield name, axes
        if plan.planar:
            pitch = batching.views[f"{name}_imag"].pitch
            yield f"{name}_imag", [axes[0], *((extent, pitch) for extent, _ in axes[1:])]
        for part in operands.tensors_of(plan, name):
            if name != "d" and "pitch" not in part.pitches:  # it is one run of bytes for each matrix
                tensor = flat[part.name(name)]
                yield part.name(name), [(math.prod(tensor.shape[-part.axes :]) * tensor.itemsize, 1)]


def provide(
    needs: Sequence[Need], tensors: list[torch.Tensor], arguments: list[Any]
) -> list[Callable[[], object]]:
    """Move each tensor whose storage is too short, and add its buffer. Run the results after the launch."""
    copies_back: list[Callable[[], object]] = []
    for place, position, size, is_result in needs:
        tensor = tensors[place]
        if tensor.untyped_storage().nbytes() - tensor.storage_offset() * tensor.itemsize >= size:
            continue
        own, count = tensor.detach().view(_BY_SIZE[tensor.itemsize]), overlap.span(tensor) // tensor.itemsize
        buffer = own.new_empty(geometry.ceil_div(size, tensor.itemsize))
        buffer[:count] = own.as_strided((count,), (1,))
        tensors.append(buffer)
        arguments[position] = buffer.data_ptr()
        if is_result:
            copies_back.append(partial(own.copy_, buffer.as_strided(own.shape, own.stride())))
    return copies_back
