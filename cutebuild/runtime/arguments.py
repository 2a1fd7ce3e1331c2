"""Check one combination of operands, and work out every launch argument but their addresses."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch

from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.sparse import Compressed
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
    machine,
    overlap,
    peers,
    sparse,
    tensors,
    workspace,
)
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.machine import Gpu, Machine
from cutebuild.runtime.problem import Problem
from cutebuild.runtime.tensors import Operand, TensorSpec, View
from cutebuild.spec import abi, exchange
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.geometry import SCALE_ATOM_ROWS, round_up
from cutebuild.spec.plan import Plan

_EMPTY_K = 128  # K = 0 runs on zeros of this depth, which every format can load


@dataclass
class Call:
    """What is common to all calls whose operands have the same shapes, strides, types and device.

    A call's tensors are in a fixed order: the `parts` of each operand as given, those of a new result, and
    then a constant for each vector that was left out, and the fault word.
    """

    machine: Machine
    gpu: Gpu
    device: torch.device
    needs_grad: bool
    allocate: Callable[[], Operand] | None  # None: the caller gave `out`
    zero_operands: Callable[[], tuple[Operand, ...]] | None = None  # for K = 0
    arguments: list[int | float] = field(default_factory=list)  # empty: nothing to launch
    names: list[str] = field(default_factory=list)  # of each tensor, as the kernel knows it
    pointers: list[tuple[int, int]] = field(default_factory=list)  # each tensor's slot and alignment mask
    constants: list[float] = field(default_factory=list)
    hazards: list[tuple[int, int, int, int]] = field(default_factory=list)  # a written tensor, another; spans
    later_launches: list[list[tuple[int, int]]] = field(default_factory=list)  # slots and byte offsets
    written: dict[int, str] = field(default_factory=dict)  # tensors, and how: "store" or "amax"
    short_tensors: list[backing.Need] = field(default_factory=list)  # for Blackwell's TMA
    fault_word: torch.Tensor | None = None
    spread_scales: tuple[int, Callable[[torch.Tensor], torch.Tensor]] | None = None  # of B: see `halves`
    host_zeroes: bool = False  # the rows past the last group, which no kernel will
    resident: int = 0  # clusters
    workspace: abi.Workspace | None = None
    allocates_tensor: bool = False  # rather than a Quantized, or nothing
    exchange_bytes: int = 0  # of each half of an all-reduce's buffer

    def new_workspace(self, size: abi.Workspace) -> list[torch.Tensor]:
        return workspace.allocate(size, self.machine, self.gpu, self.device)

    def add_workspace(
        self, tensors: list[torch.Tensor], arguments: list[Any], slots: Mapping[str, int]
    ) -> None:
        assert self.workspace
        tensors += self.new_workspace(self.workspace)
        arguments[slots["partials"]] = tensors[-2].data_ptr()
        arguments[slots["counters"]] = tensors[-1].data_ptr()


def prepare(
    plan: Plan, kernel: Kernel, slots: Mapping[str, int], given: Mapping[str, Operand], max_sms: int | None
) -> Call:
    """Raises ValueError or TypeError for operands that the kernel cannot take."""
    sparse.check(plan, given)
    extras = aux_tensors.taken(plan, slots)
    flat = checks.flatten(given, extras)
    gpu = checks.common_gpu(plan, flat)
    declared = {"a": plan.a, "b": plan.b, "out": plan.d} | {name: aux.dtype for name, aux in extras.items()}
    formats = {name: tensors.format_of(name, x, FORMATS[declared[name]]) for name, x in given.items()}
    operands = {name: tensors.as_quantized(x, formats[name]) for name, x in given.items()}
    for name in "ab":
        if getattr(given[name], "global_scale", None) is not None:
            part = f"{name}_global_scale"
            flat[part] = global_scales.as_read(plan, name, given[name], extras.get(part))
    absent = {name: aux_tensors.absent_value(aux) for name, aux in extras.items() if name not in (*flat, "c")}
    problem = checks.problem_of(plan, operands, slots)
    device = flat["a"].device
    needs_grad = any(x.requires_grad or getattr(x, "origins", ()) for x in given.values())
    call = Call(machine.current(), gpu, device, needs_grad, None)

    output = TensorSpec.of(plan, "d", "out")
    if "out" not in operands:
        shape = (*problem.result_batch, problem.m, problem.columns)
        call.allocate = allocate.allocator(output, shape, device, problem.squeezed, for_launch=True)
        operands["out"] = call.allocate()
        call.allocates_tensor = isinstance(operands["out"], torch.Tensor)
        flat |= checks.parts("out", operands["out"])
    writes = {"d": "store", "d_scales": "store"} | {
        x: aux.op for x, aux in extras.items() if aux.op != "load"
    }
    checks.outputs(output, operands["out"], problem, flat, writes)
    call.host_zeroes = plan.has_ragged_rows and ("zero_rest" not in slots or 0 in problem.batch)
    if 0 in (*problem.result, *problem.batch):
        return call
    if problem.k == 0:
        call.zero_operands = _zero_operands(plan, operands, formats, device)
        return call

    if "up_scale_row" in slots and problem.columns % SCALE_ATOM_ROWS:
        spread, b = partial(halves.spread_scales, problem.columns), operands["b"]
        assert isinstance(b, Quantized)
        flat["b_scales"] = spread(flat["b_scales"])
        operands["b"], call.spread_scales = (
            b._with(scales=flat["b_scales"]),
            ([*flat].index("b_scales"), spread),
        )
    views = _operand_views(plan, operands, problem)
    views |= {
        name: aux_tensors.view(aux, flat[name], problem) for name, aux in extras.items() if name in flat
    }
    views |= {
        name: View(4, 0, (0,) * len(problem.batch), extras[name].axes.upper(), False) for name in absent
    }
    call.constants, call.names = list(absent.values()), [*flat, *absent]
    call.pointers = [(slots[name], views[name].alignment - 1) for name in call.names]
    call.written = {i: writes[name] for i, name in enumerate(flat) if name in writes}
    call.hazards = _hazards(flat, call.written, ("d", "d_scales") if call.allocate else ())
    call.resident = grid.resident_clusters(plan, kernel, gpu, max_sms)
    known = {f"{name}_format": abi.FORMAT_CODES.get(formats[name].element, 0) for name in "ab"}
    if "fault_word" in slots:
        call.fault_word = faults.word(device)
        known["fault_word"] = call.fault_word.data_ptr()
    known |= {f"{name}_length": x.numel() for name, x in flat.items()}
    known["up_scale_row"] = round_up(problem.columns, SCALE_ATOM_ROWS)
    batching = batches.arrange(problem.batch, problem.m, views, may_fold=not plan.group_by)
    call.short_tensors = backing.needs(plan, problem, batching, flat, slots)
    _fill_in(call, plan, problem, batching, slots, known)
    return call


def _fill_in(
    call: Call,
    plan: Plan,
    problem: Problem,
    batching: batches.Batching,
    slots: Mapping[str, int],
    known: Mapping[str, int],
) -> None:
    """The sizes and pitches of every launch."""
    values, call.workspace = grid.size(plan, [(batching.m, problem.n)], batching.kernel.size, call.resident)
    values |= {**known, "m": batching.m, "n": problem.n, "k": problem.k, "batches": batching.kernel.size}
    for name, view in batching.views.items():
        step = batching.kernel.steps[name]
        values |= {
            f"{name}_pitch": step if name in aux_tensors.COUNTS else view.pitch,
            f"{name}_batch_pitch": step,
        }
        values[f"{name}_block_pitch"] = view.block_pitch
    if plan.all_reduce:
        size = batching.m, problem.n, batching.kernel.size
        call.exchange_bytes = exchange.half_bytes(plan, *size)
        values["signature"] = peers.signature(plan, *size)
    call.arguments = [values.get(name, 0) for name in slots]
    call.later_launches = [[(slots[x], offset) for x, offset in at.items()] for at in batching.offsets()[1:]]


def _zero_operands(
    plan: Plan, operands: Mapping[str, Operand], formats: Mapping[str, Format], device: torch.device
) -> Callable[[], tuple[Operand, ...]]:
    a, b = (tuple(operands[name].shape) for name in "ab")
    shapes = {"a": (*a[:-1], _EMPTY_K), "b": (*b[:-2], _EMPTY_K, *b[1:][-1:])}
    specs = {name: replace(TensorSpec.of(plan, name), format=formats[name]) for name in "ab"}
    return lambda: tuple(sparse.as_taken(plan, x, allocate.zeros(specs[x], shapes[x], device)) for x in "ab")


def _operand_views(plan: Plan, operands: Mapping[str, Operand], problem: Problem) -> dict[str, View]:
    m, n, k, views = problem.m, problem.n, problem.k, {}
    for keyword, name, extents in (
        ("a", "a", (m, k)),
        ("b", "b", (k, n)),
        ("d", "out", (m, problem.columns)),
    ):
        spec, operand = TensorSpec.of(plan, keyword, name), operands[name]
        if isinstance(operand, Compressed):
            views |= sparse.views(spec, operand, problem.batch)
            continue
        data = operand.data if isinstance(operand, Quantized) else operand
        if keyword == "d":
            data = problem.as_matrix(data)
        elif data.ndim == 1:
            data = data.unsqueeze(-2 if keyword == "a" else -1)
        if isinstance(operand, Quantized):
            tensors.check_axes(spec, operand)
            if operand.scales is not None:
                views[f"{keyword}_scales"] = tensors.scales_view(spec, operand, problem.batch)
        views[keyword] = tensors.matrix_view(spec, data, extents, problem.batch)
    return views


def _hazards(
    flat: Mapping[str, torch.Tensor], written: Collection[int], new: Collection[str]
) -> list[tuple[int, int, int, int]]:
    spans = {i: overlap.span(tensor) for i, (name, tensor) in enumerate(flat.items()) if name not in new}
    pairs = [(i, j) for i in spans if i in written for j in spans if j not in written or j > i]
    return [(i, j, spans[i], spans[j]) for i, j in pairs]
