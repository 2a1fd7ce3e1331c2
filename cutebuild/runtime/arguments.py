"""Checking one form of a call, and working out every launch argument but its tensors' addresses."""

from __future__ import annotations

import itertools
import numbers
from collections.abc import Callable, Mapping, Sequence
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
    overlap,
    peers,
    tensors,
    workspace,
)
from cutebuild.runtime.interface import Interface, Signature
from cutebuild.runtime.launch import Repeat
from cutebuild.runtime.machine import Gpu, Machine
from cutebuild.runtime.problem import Problem, Shape
from cutebuild.runtime.tensors import Operand, TensorSpec, View
from cutebuild.spec import abi, exchange, sparsity, sums
from cutebuild.spec.formats import Format
from cutebuild.spec.geometry import SCALE_ATOM_ROWS, round_up
from cutebuild.spec.operands import IMAG
from cutebuild.spec.plan import Plan

_EMPTY_K = 128  # K = 0 runs on zeros with this K, which every format can load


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
    names: Sequence[str] = ()  # of each tensor, as the kernel knows it
    pointers: Sequence[tuple[int, ...]] = ()  # as in a `Repeat`
    constants: Sequence[float] = ()
    hazards: Sequence[tuple[int, ...]] = ()  # see `_hazards`
    later_launches: Sequence[list[tuple[int, int]]] = ()  # positions and byte offsets
    written: dict[int, str] = field(default_factory=dict)  # tensors, and how: "store", "amax" or "sum"
    short_tensors: Sequence[backing.Need] = ()  # for Blackwell's TMA
    fault_word: torch.Tensor | None = None
    spread_scales: tuple[int, Callable[[torch.Tensor], torch.Tensor]] | None = None  # of B: see `halves`
    host_zeroes: bool = False  # the rows past the last group, which no kernel will
    zeroed_sums: Sequence[str] = ()  # those to overwrite that the kernel adds to
    shared_sums: dict[str, Shape] = field(default_factory=dict)  # by batches, and their shapes if apart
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


def prepare(
    signature: Signature, given: Mapping[str, Any], own: Sequence[torch.Tensor], max_sms: int | None
) -> Call:
    """The `Call` for operands with these tensors. Raises ValueError if the kernel cannot take their sizes."""
    interface, gpu, device, formats = signature.interface, signature.gpu, signature.device, signature.formats
    plan, positions, extras, writes = interface.plan, interface.positions, interface.aux, interface.writes
    flat, operands, absent = dict(zip(signature.names, own, strict=True)), {**given}, signature.absent
    for name in signature.packed:  # FP4 has a logical shape of its own
        operands[name] = Quantized(given[name], None, formats[name].name)
    for name in signature.scaled:
        part = f"{name}_global_scale"
        flat[part] = global_scales.as_read(plan, name, given[name], extras.get(part))
    problem, output = checks.problem_of(plan, operands, positions), interface.specs["out"]
    call = Call(interface, signature.machine, gpu, device, signature.needs_grad, None)
    limits = indexed.limits(plan, operands, problem) if plan.gathers or plan.scatter_d else {}
    if signature.is_written_to or "out_global_scale" in flat:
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
    if interface.sums:
        overwritten = (x for x in interface.sums if x.overwrite)
        call.zeroed_sums = [x.name for x in overwritten if is_empty or not sums.is_stored(x)]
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
    known = signature.codes.copy()
    if limits:
        indexed.check(limits, views, flat)
        known |= {f"{name}_limit": limit for name, limit in limits.items()}
    for name, aux in extras.items():
        if name in flat:
            known[f"{name}_length"] = flat[name].numel()
            views[name] = aux_tensors.view(aux, flat[name], indexed.of_vector(plan, aux, problem, limits))
        elif name in absent:
            views[name] = View(4, 0, (0,) * len(problem.batch), aux.axes.upper(), False)
    call.names, call.pointers, call.written, call.constants = signature.binding or signature.bind(flat, views)
    if signature.is_written_to:
        call.hazards = _hazards(given_tensors, call)
    call.resident = grid.resident_clusters(plan, interface.kernel, gpu, max_sms)
    if "fault_word" in positions:
        call.fault_word = faults.word(device)
        known["fault_word"] = call.fault_word.data_ptr()
    if "up_scale_row" in positions:
        known["up_scale_row"] = round_up(problem.width, SCALE_ATOM_ROWS)
    batching = batches.arrange(problem.batch, problem.m, views, may_fold=not plan.group_by)
    for aux in interface.sums:
        axes = (batching.kernel, *batching.loops)
        if aux.axes != "m" and any(axis.size > 1 and not axis.steps[aux.name] for axis in axes):
            call.shared_sums[aux.name] = (*problem.batch, *[aux.columns_at(problem.width)] * len(aux.axes))
    call.short_tensors = backing.needs(plan, problem, batching, flat, positions)
    _fill_in(call, problem, batching, known)
    writes_last = len(call.written) == 1 and call.names[len(flat) - 1] == "d"
    call.is_repeatable = (writes_last and isinstance(operands["out"], torch.Tensor)) and not (
        call.needs_grad or call.later_launches or call.short_tensors or call.spread_scales or plan.is_complex
    )
    return call


def _fill_in(call: Call, problem: Problem, batching: batches.Batching, known: Mapping[str, int]) -> None:
    """The sizes and pitches of every launch."""
    plan, positions = call.interface.plan, call.interface.positions
    rows, count = round_up(batching.m, call.interface.tile_rows), batching.kernel.size
    order, call.workspace = call.interface.grid(((rows, problem.n),), count, call.resident)
    values = {**order, **known, "m": batching.m, "n": problem.n, "k": problem.k, "batches": count}
    call.workspace = grid.with_sums(plan, [values], call.workspace) if call.interface.sums else call.workspace
    for name, view in batching.views.items():
        step = values[name + "_batch_pitch"] = batching.kernel.steps[name]
        values[name + "_pitch"] = step if name in aux_tensors.COUNTS else view.pitch
        if view.block_pitch:
            values[name + "_block_pitch"] = view.block_pitch
    if plan.all_reduce:
        size = batching.m, problem.n, count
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
