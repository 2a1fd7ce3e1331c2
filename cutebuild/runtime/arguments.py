"""Checking one form of a call, and working out every launch argument but its tensors' addresses."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.sparse import Compressed, compress
from cutebuild.runtime import (
    allocate,
    aux_tensors,
    backing,
    batches,
    checks,
    faults,
    global_scales,
    grid,
    halves,
    indexed,
    machine,
    overlap,
    peers,
    tensors,
    workspace,
)
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.launch import Repeat
from cutebuild.runtime.machine import Gpu, Machine
from cutebuild.runtime.problem import Problem, Shape
from cutebuild.runtime.tensors import Operand, TensorSpec, View
from cutebuild.spec import abi, exchange, sparsity, sums
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.fusion import fusion
from cutebuild.spec.geometry import SCALE_ATOM_ROWS, round_up
from cutebuild.spec.operands import IMAG, tensors_of
from cutebuild.spec.parts.base import Number
from cutebuild.spec.plan import Plan

_MATRICES = {"a": "a", "b": "b", "out": "d"}  # the call's keywords, and the request's
_EMPTY_K = 128  # K = 0 runs on zeros with this K, which every format can load


def scalars_of(plan: Plan) -> list[str]:
    """The launch arguments whose values a call gives as numbers."""
    names = [node.name for node in fusion(plan).find("scalar")]
    names += [f"{name}_imag" for name in names if plan.is_complex]
    return names + [each.name for each in abi.declared(plan) if isinstance(each, Number)]


class Interface:
    """What one kernel takes. It is worked out once, so that a new shape costs only what depends on shapes."""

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


def number(name: str, value: object, type_name: str) -> int | float:
    if not isinstance(value, numbers.Real):
        hint = (
            ": for a tensor, pass its .item()"
            if isinstance(value, torch.Tensor)
            else f": pass {name}=<a number>"
        )
        raise TypeError(f"{name} must be a number, not {type(value).__name__}{hint}")
    if type_name == "f32":
        return float(value)
    bits = int(type_name[1:])
    if value % 1 != 0 or not -(1 << bits - 1) <= int(value) < 1 << bits - 1:  # type: ignore[call-overload]
        other = (
            ", or build with a float d, as s32 is computed in integers" if name in ("alpha", "beta") else ""
        )
        raise ValueError(f"{name} is {value}: pass a {bits}-bit integer{other}")
    return int(value)  # type: ignore[call-overload]


@dataclass(slots=True)
class Call:
    """What is common to all calls whose operands have the same shapes, strides, types and device.

    A call's tensors are in a fixed order: the `parts` of each operand as given, those of a new result, and
    then a constant for each vector that was left out, and the fault word.
    """

    interface: Interface
    machine: Machine
    gpu: Gpu
    device: torch.device
    needs_grad: bool
    allocate: Callable[[], Operand] | None  # None: the caller gave `out`
    zero_operands: dict[str, Callable[[], Operand]] | None = None  # for K = 0
    arguments: list[int | float] = field(default_factory=list)  # empty: nothing to launch
    names: list[str] = field(default_factory=list)  # of each tensor, as the kernel knows it
    pointers: list[tuple[int, ...]] = field(default_factory=list)  # as in a `Repeat`
    constants: list[float] = field(default_factory=list)
    hazards: list[tuple[int, ...]] = field(default_factory=list)  # see `_hazards`
    later_launches: list[list[tuple[int, int]]] = field(default_factory=list)  # positions and byte offsets
    written: dict[int, str] = field(default_factory=dict)  # tensors, and how: "store", "amax" or "sum"
    short_tensors: list[backing.Need] = field(default_factory=list)  # for Blackwell's TMA
    fault_word: torch.Tensor | None = None
    spread_scales: tuple[int, Callable[[torch.Tensor], torch.Tensor]] | None = None  # of B: see `halves`
    host_zeroes: bool = False  # the rows past the last group, which no kernel will
    zeroed_sums: list[str] = field(default_factory=list)  # those to overwrite that the kernel adds to
    shared_sums: dict[str, Shape] = field(
        default_factory=dict
    )  # of all batches, with the shape of one for each
    resident: int = 0  # clusters
    workspace: abi.Workspace | None = None
    is_repeatable: bool = False  # it is one launch on the caller's own tensors, and writes one plain one
    repeat: Repeat | None = None  # after such a call's first launch
    exchange_bytes: int = 0  # of each half of an all-reduce's buffer

    def set_alpha(self, alpha: float, arguments: list[Any]) -> None:
        position, type_name = self.interface.scalars["alpha"]
        arguments[position] = alpha if type_name == "f32" else number("alpha", alpha, type_name)

    def add_workspace(self, tensors: list[torch.Tensor], arguments: list[Any]) -> None:
        assert self.workspace
        positions = self.interface.positions
        tensors += workspace.allocate(self.workspace, self.machine, self.gpu, self.device)
        arguments[positions["partials"]] = tensors[-2].data_ptr()
        arguments[positions["counters"]] = tensors[-1].data_ptr()


def prepare(interface: Interface, given: Mapping[str, Any], max_sms: int | None) -> Call:
    """The `Call` for operands of this form. Raises ValueError or TypeError if the kernel cannot take them."""
    plan, positions, extras, writes = interface.plan, interface.positions, interface.aux, interface.writes
    flat = checks.flatten(given, extras)
    checks.compressed(plan, given)
    checks.planar(plan, given)
    gpu = checks.common_gpu(plan, flat)
    formats, operands, needs_grad = {}, {}, False
    for name, x in given.items():
        formats[name] = tensors.format_of(name, x, interface.formats[name])
        needs_grad |= x.requires_grad
        if formats[name].bits < 8 and isinstance(x, torch.Tensor):
            x = Quantized(x, None, formats[name].name)  # packed FP4 has a logical shape of its own
        operands[name] = x
    for name, part in (("a", "a_global_scale"), ("b", "b_global_scale")):
        if part in flat and part not in given:
            flat[part] = global_scales.as_read(plan, name, given[name], extras.get(part))
    optional = ("c", "c_imag") if plan.planar else ("c",)
    absent = {x: aux_tensors.absent_value(aux) for x, aux in extras.items() if x not in (*flat, *optional)}
    problem = checks.problem_of(plan, operands, positions)
    device, output = flat["a"].device, interface.specs["out"]
    call = Call(interface, machine.current(), gpu, device, needs_grad and torch.is_grad_enabled(), None)
    limits = indexed.limits(plan, operands, problem) if plan.gathers or plan.scatter_d else {}
    checks.outputs(output, operands.get("out"), indexed.of_result(problem, limits), flat, writes)
    given_tensors = flat.copy()
    if "out" not in operands:
        shape = (*problem.result_batch, problem.m, problem.columns)
        call.allocate = allocate.allocator(output, shape, device, problem.squeezed, for_launch=True)
        operands["out"] = call.allocate()
        flat |= checks.parts("out", operands["out"])
    call.host_zeroes = plan.has_ragged_rows and ("zero_rest" not in positions or 0 in problem.batch)
    call.host_zeroes |= plan.scatter_d
    is_empty = 0 in (problem.m, problem.columns, *problem.batch)
    call.zeroed_sums = [x.name for x in interface.sums if x.overwrite and (is_empty or not sums.is_stored(x))]
    if is_empty:
        return call
    if problem.k == 0:
        call.zero_operands = {
            x: partial(_zeros, plan, x, formats[x], operands[x].shape, device) for x in "ab"
        }
        if plan.group_by == "k":
            call.zero_operands |= indexed.of_zeros(plan, _EMPTY_K, device)
        return call

    if "up_scale_row" in positions and problem.width % SCALE_ATOM_ROWS:
        spread, b = partial(halves.spread_scales, problem.width), operands["b"]
        assert isinstance(b, Quantized)
        flat["b_scales"] = spread(flat["b_scales"])
        operands["b"] = b._with(scales=flat["b_scales"])
        call.spread_scales = [*flat].index("b_scales"), spread
    views = _operand_views(interface, operands, problem, limits)
    indexed.check(limits, views, flat)
    for name, aux in extras.items():
        if name in flat:
            views[name] = aux_tensors.view(aux, flat[name], indexed.of_vector(plan, aux, problem, limits))
        elif name in absent:
            views[name] = View(4, 0, (0,) * len(problem.batch), aux.axes.upper(), False)
    call.constants, call.names = list(absent.values()), [*flat, *absent]
    call.pointers = [(i, positions[x], views[x].alignment - 1) for i, x in enumerate(call.names)]
    call.written = {i: writes[name] for i, name in enumerate(flat) if name in writes}
    if not writes.keys().isdisjoint(given_tensors):
        call.hazards = _hazards(given_tensors, call)
    call.resident = grid.resident_clusters(plan, interface.kernel, gpu, max_sms)
    codes = abi.FORMAT_CODES
    known = {"a_format": codes.get(formats["a"].element, 0), "b_format": codes.get(formats["b"].element, 0)}
    if "fault_word" in positions:
        call.fault_word = faults.word(device)
        known["fault_word"] = call.fault_word.data_ptr()
    for name in extras.keys() & flat:
        known[f"{name}_length"] = flat[name].numel()
    known |= {f"{name}_limit": limit for name, limit in limits.items()}
    known["up_scale_row"] = round_up(problem.width, SCALE_ATOM_ROWS)
    batching = batches.arrange(problem.batch, problem.m, views, may_fold=not plan.group_by)
    for aux in interface.sums:
        axes = (batching.kernel, *batching.loops)
        if aux.axes != "m" and any(axis.size > 1 and not axis.steps[aux.name] for axis in axes):
            call.shared_sums[aux.name] = (*problem.batch, *[aux.columns_at(problem.width)] * len(aux.axes))
    call.short_tensors = backing.needs(plan, problem, batching, flat, positions)
    _fill_in(call, problem, batching, known)
    writes_last = len(call.written) == 1 and [*flat][-1] == "d"
    call.is_repeatable = (writes_last and isinstance(operands["out"], torch.Tensor)) and not (
        call.needs_grad or call.later_launches or call.short_tensors or call.spread_scales or plan.is_complex
    )
    return call


def _fill_in(call: Call, problem: Problem, batching: batches.Batching, known: Mapping[str, int]) -> None:
    """The sizes and pitches of every launch."""
    plan, positions = call.interface.plan, call.interface.positions
    values, call.workspace = grid.size(plan, [(batching.m, problem.n)], batching.kernel.size, call.resident)
    values |= {**known, "m": batching.m, "n": problem.n, "k": problem.k, "batches": batching.kernel.size}
    call.workspace = grid.with_sums(plan, [values], call.workspace) if call.interface.sums else call.workspace
    for name, view in batching.views.items():
        step = values[name + "_batch_pitch"] = batching.kernel.steps[name]
        values[name + "_pitch"] = step if name in aux_tensors.COUNTS else view.pitch
        if view.block_pitch:
            values[name + "_block_pitch"] = view.block_pitch
    if plan.all_reduce:
        size = batching.m, problem.n, batching.kernel.size
        call.exchange_bytes = exchange.half_bytes(plan, *size)
        values["signature"] = peers.signature(plan, *size)
    call.arguments = list(map(values.get, positions, itertools.repeat(0)))
    if batching.loops:
        call.later_launches = [[(positions[x], by) for x, by in at.items()] for at in batching.offsets()]


def _zeros(plan: Plan, name: str, format: Format, shape: tuple[int, ...], device: torch.device) -> Any:
    """What stands for an a or b of that shape, whose K is 0."""
    shape = (*shape[:-1], _EMPTY_K) if name == "a" else (*shape[:-2], _EMPTY_K, *shape[1:][-1:])
    zeros = allocate.zeros(replace(TensorSpec.of(plan, name), format=format), shape, device)
    if name != sparsity.operand(plan):
        return zeros
    pattern = sparsity.pattern_of(plan)
    return compress(zeros.mT, pattern=pattern).T if name == "b" else compress(zeros, pattern=pattern)


def _operand_views(
    interface: Interface, operands: Mapping[str, Any], problem: Problem, limits: Mapping[str, int]
) -> dict[str, View]:
    views = {}
    for name, extents in indexed.extents(problem, limits).items():
        spec, operand = interface.specs[name], operands[name]
        data = operand
        if not isinstance(operand, torch.Tensor):
            data = operand.data
            values = operand
            if isinstance(operand, Compressed):
                values = operand.values.mT if operand.transposed else operand.values
                extents = values.shape[-2], values.shape[-1]
            if isinstance(values, Quantized):
                tensors.check_axes(spec, values)
        views[spec.keyword] = _matrix_view(spec, data, extents, problem)
        for part in interface.parts[name]:
            tensor = getattr(operand, part.field)
            views[part.name(spec.keyword)] = (
                _matrix_view(spec, tensor, extents, problem)
                if part is IMAG
                else tensors.part_view(spec, part, tensor, problem.batch)
            )
    return views


def _matrix_view(spec: TensorSpec, data: torch.Tensor, extents: tuple[int, int], problem: Problem) -> View:
    if spec.keyword == "d":
        data = problem.as_matrix(data)
    elif data.ndim == 1:
        data = data.unsqueeze(-2 if spec.keyword == "a" else -1)
    return tensors.matrix_view(spec, data, extents, problem.batch)


def _hazards(given: Mapping[str, torch.Tensor], call: Call) -> list[tuple[int, ...]]:
    """Each written tensor with another: their indices and positions, and the gaps at which they meet."""
    spans, written = dict(enumerate(map(overlap.span, given.values()))), call.written
    pairs = [(i, j) for i in spans if i in written for j in spans if j not in written or j > i]
    return [(i, j, call.pointers[i][1], call.pointers[j][1], -spans[j], spans[i]) for i, j in pairs]
