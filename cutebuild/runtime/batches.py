"""Broadcast batch dimensions -> the fewest launches of a kernel that has one batch dimension."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, replace

from cutebuild.runtime.problem import MAX_EXTENT
from cutebuild.runtime.tensors import View


@dataclass(slots=True)
class Axis:
    size: int
    steps: dict[str, int]  # bytes, for each tensor


@dataclass(slots=True)
class Batching:
    m: int
    views: dict[str, View]
    kernel: Axis  # the kernel's own batch dimension
    loops: list[Axis]  # the others, a launch for each index

    def offsets(self) -> list[dict[str, int]]:
        """For each launch after the first, how far each tensor starts from its own address."""
        indices = itertools.product(*(range(axis.size) for axis in self.loops))
        return [
            {
                name: sum(i * axis.steps[name] for i, axis in zip(index, self.loops, strict=True))
                for name in self.views
            }
            for index in itertools.islice(indices, 1, None)
        ]


def arrange(batch: tuple[int, ...], m: int, views: dict[str, View], may_fold: bool) -> Batching:
    if not batch:
        return Batching(m, views, Axis(1, dict.fromkeys(views, 0)), [])
    axes = [
        Axis(size, {name: view.batch_steps[i] for name, view in views.items()})
        for i, size in enumerate(batch)
        if size > 1
    ]
    axes.sort(key=lambda axis: -axis.steps["d"])
    merged: list[Axis] = []
    for axis in axes:
        if merged and all(merged[-1].steps[name] == axis.size * step for name, step in axis.steps.items()):
            axis = Axis(merged.pop().size * axis.size, axis.steps)
        merged.append(axis)
    if may_fold and merged and (folded := _fold(merged[-1], m, views)):
        m, views = m * merged.pop().size, folded
    kernel = max(merged, key=lambda axis: axis.size, default=Axis(1, dict.fromkeys(views, 0)))
    return Batching(m, views, kernel, [axis for axis in merged if axis is not kernel])


def _fold(axis: Axis, m: int, views: dict[str, View]) -> dict[str, View] | None:
    """The views with `axis` as more rows of A, if it can be: [B, 1, K] @ [K, N] then fills its tiles."""
    if m * axis.size > MAX_EXTENT:
        return None
    folded = {}
    for name, view in views.items():
        step = axis.steps[name]
        if view.varies_with_m and view.pitch_axis == "M" and (m == 1 or step == m * view.pitch):
            folded[name] = replace(view, pitch=step // m)
        elif not view.varies_with_m and step == 0:
            folded[name] = view
        else:
            return None
    return folded
