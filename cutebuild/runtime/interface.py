"""What a kernel takes, and what holds for a kind of call at any size. A new shape repeats none of it."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from functools import lru_cache, partial
from typing import Any, NamedTuple

import torch

from cutebuild.runtime import aux_tensors, checks, grid, machine, tensors
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.tensors import TensorSpec, View
from cutebuild.spec import abi, sums
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import fusion
from cutebuild.spec.operands import tensors_of
from cutebuild.spec.parts.base import Number
from cutebuild.spec.plan import Plan

_MATRICES = {"a": "a", "b": "b", "out": "d"}  # the call's keywords, and the request's


def scalars_of(plan: Plan) -> list[str]:
    """The launch arguments whose values a call gives as numbers."""
    names = [node.name for node in fusion(plan).find("scalar")]
    names += [f"{name}_imag" for name in names if plan.is_complex]
    return names + [each.name for each in abi.declared(plan) if isinstance(each, Number)]


class Interface:
    """What one kernel takes."""

    def __init__(self, plan: Plan, kernel: Kernel, arguments: Mapping[str, str]) -> None:
        """`arguments` are the kernel's own: an old export may have fewer than its plan would today."""
        self.plan, self.kernel = plan, kernel
        self.types = {name.partition(".")[0]: kind for name, kind in arguments.items()}  # of one problem
        self.positions = {name: position for position, name in enumerate(self.types)}
        self.scalars = {name: (self.positions[name], self.types[name]) for name in scalars_of(plan)}
        self.aux = aux_tensors.taken(plan, self.positions)
        self.specs = {name: TensorSpec.of(plan, keyword, name) for name, keyword in _MATRICES.items()}
        self.parts = {name: tensors_of(plan, keyword)[1:] for name, keyword in _MATRICES.items()}
        self.formats = {name: spec.format for name, spec in self.specs.items()}
        self.formats |= {name: FORMATS[aux.dtype] for name, aux in self.aux.items()}
        self.writes = {"d": "store", "d_imag": "store", "d_scales": "store"}
        self.writes |= {name: aux.op for name, aux in self.aux.items() if aux.op != "load"}
        self.sums = sums.sums_of(plan)
        self.tile_rows = abi.cluster_tile(plan)[plan.swap_ab]  # Ms with as many rows of tiles share a grid
        self.grid = lru_cache(maxsize=256)(partial(grid.size, plan))


class Binding(NamedTuple):
    """A launch's tensors. See `Call` for their order and these fields."""

    names: list[str]
    pointers: list[tuple[int, ...]]
    written: dict[int, str]
    constants: list[float]


class Signature:
    """What calls share if their operands differ only in shapes and strides.

    Raises ValueError or TypeError if the kernel can take no such call.
    """

    def __init__(self, interface: Interface, given: Mapping[str, Any]) -> None:
        plan, flat = interface.plan, checks.flatten(given, interface.aux)
        checks.compressed(plan, given)
        checks.planar(plan, given)
        self.interface, self.machine = interface, machine.current()
        self.gpu, self.device = checks.common_gpu(plan, flat), flat["a"].device
        self.formats = {
            name: tensors.format_of(name, x, interface.formats[name]) for name, x in given.items()
        }
        self.names = list(flat)  # of its tensors, as the kernel knows them
        self.needs_grad = torch.is_grad_enabled() and any(x.requires_grad for x in given.values())
        self.packed = [x for x in given if self.formats[x].bits < 8 and isinstance(given[x], torch.Tensor)]
        self.scaled = [x for x in "ab" if f"{x}_global_scale" in flat.keys() - given]  # by their own scales
        optional = ("c", "c_imag") if plan.planar else ("c",)
        left_out = [aux for name, aux in interface.aux.items() if name not in (*flat, *optional)]
        self.absent = {aux.name: aux_tensors.absent_value(aux) for aux in left_out}
        self.is_written_to = not interface.writes.keys().isdisjoint(flat)
        self.codes = {f"{x}_format": abi.FORMAT_CODES.get(self.formats[x].element, 0) for x in "ab"}
        self.binding: Binding | None = None

    def bind(self, launched: Collection[str], views: Mapping[str, View]) -> Binding:
        """At the first size that is launched, whose alignments are those of any other."""
        names, positions, writes = [*launched, *self.absent], self.interface.positions, self.interface.writes
        pointers: list[tuple[int, ...]] = [
            (i, positions[name], views[name].alignment - 1) for i, name in enumerate(names)
        ]
        written = {i: writes[name] for i, name in enumerate(launched) if name in writes}
        self.binding = Binding(names, pointers, written, [*self.absent.values()])
        return self.binding
