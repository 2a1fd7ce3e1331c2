"""Check one combination of operands, and work out every launch argument but their addresses."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.sparse import Compressed
from cutebuild.runtime import (
    allocate,
    batches,
    grid,
    machine,
    overlap,
    peers,
    ports,
    sparse,
    tensors,
    workspace,
)
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.machine import Gpu, Machine
from cutebuild.runtime.problem import Problem
from cutebuild.runtime.tensors import Demand, Operand, View
from cutebuild.spec import abi, exchange
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.fusion import gating
from cutebuild.spec.geometry import SCALE_ATOM_ROWS, round_up
from cutebuild.spec.plan import Plan

_EMPTY_K = 128  # K = 0 runs on zeros of this depth, which every format can load


@dataclass
class Call:
    """What is common to all calls whose operands have the same shapes, strides, types and device.

    A call's tensors are in a fixed order: the `parts` of each operand as given, those of a new result, and
    then a constant for each vector that was left out.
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
        arguments[slots["partials"]], arguments[slots["counters"]] = (
            tensors[-2].data_ptr(),
            tensors[-1].data_ptr(),
        )


def label(name: str) -> str:
    """The caller's name for one of the kernel's tensors."""
    return {"d": "out", "d_scales": "out.scales", "a_scales": "a.scales", "b_scales": "b.scales"}.get(
        name, name
    )


def parts(name: str, operand: Operand) -> dict[str, torch.Tensor]:
    """An operand's tensors, under the kernel's names for them."""
    own = "d" if name == "out" else name
    if isinstance(operand, torch.Tensor):
        return {own: operand}
    found = {own: operand.data, f"{own}_scales": operand.scales, f"{name}_global_scale": operand.global_scale}
    if isinstance(operand, Compressed):
        found[f"{own}_metadata"] = operand.metadata
    return {key: tensor for key, tensor in found.items() if tensor is not None}


def prepare(
    plan: Plan, kernel: Kernel, slots: Mapping[str, int], given: Mapping[str, Operand], max_sms: int | None
) -> Call:
    """Raises ValueError or TypeError for operands that the kernel cannot take."""
    sparse.check(plan, given)
    extras = ports.ports(plan)
    flat = _flatten(given, extras)
    gpu = _common_gpu(plan, flat)
    declared = {"a": plan.a, "b": plan.b, "out": plan.d} | {name: port.dtype for name, port in extras.items()}
    formats = {name: tensors.format_of(name, x, FORMATS[declared[name]]) for name, x in given.items()}
    operands = {name: tensors.as_quantized(x, formats[name]) for name, x in given.items()}
    absent = {name: ports.absent_value(port) for name, port in extras.items() if name not in (*flat, "c")}
    problem = _problem(plan, operands)
    device = flat["a"].device
    call = Call(machine.current, gpu, device, any(tensor.requires_grad for tensor in flat.values()), None)

    output = Demand.of(plan, "d", "out")
    if "out" not in operands:
        shape = (*problem.result_batch, problem.m, problem.columns)
        call.allocate = allocate.allocator(output, shape, device, problem.squeezed, for_launch=True)
        operands["out"] = call.allocate()
        call.allocates_tensor = isinstance(operands["out"], torch.Tensor)
        flat |= parts("out", operands["out"])
    writes = {"d": "store", "d_scales": "store"} | {
        x: port.op for x, port in extras.items() if port.op != "load"
    }
    _check_outputs(output, operands["out"], problem, flat, writes)
    if 0 in (*problem.result, *problem.batch):
        return call
    if problem.k == 0:
        call.zero_operands = _zero_operands(plan, operands, formats, device)
        return call

    views = _operand_views(plan, operands, problem)
    views |= {name: ports.view(port, flat[name], problem) for name, port in extras.items() if name in flat}
    views |= {
        name: View(4, 0, (0,) * len(problem.batch), extras[name].axes.upper(), False) for name in absent
    }
    call.constants, call.names = list(absent.values()), [*flat, *absent]
    call.pointers = [(slots[name], views[name].alignment - 1) for name in call.names]
    call.written = {i: writes[name] for i, name in enumerate(flat) if name in writes}
    call.hazards = _hazards(flat, call.written, ("d", "d_scales") if call.allocate else ())

    batching = batches.arrange(problem.batch, problem.m, views, may_fold=not plan.group_by)
    call.resident = grid.resident_clusters(plan, kernel, gpu, max_sms)
    values, call.workspace = grid.size(plan, [(batching.m, problem.n)], batching.kernel.size, call.resident)
    values |= {"m": batching.m, "n": problem.n, "k": problem.k, "batches": batching.kernel.size}
    for name, view in batching.views.items():
        step = batching.kernel.steps[name]
        values |= {f"{name}_pitch": step if name in ports.COUNTS else view.pitch, f"{name}_batch_pitch": step}
        values[f"{name}_block_pitch"] = view.block_pitch
    values |= {f"{name}_format": abi.FORMAT_CODES.get(formats[name].element, 0) for name in "ab"}
    if plan.all_reduce:
        size = batching.m, problem.n, batching.kernel.size
        call.exchange_bytes, values["signature"] = (
            exchange.half_bytes(plan, *size),
            peers.signature(plan, *size),
        )
    call.arguments = [values.get(name, 0) for name in slots]
    call.later_launches = [[(slots[x], offset) for x, offset in at.items()] for at in batching.offsets()[1:]]
    return call


def _problem(plan: Plan, operands: Mapping[str, Operand]) -> Problem:
    a, b = (tuple(operands[name].shape) for name in "ab")
    offs = tuple(operands["offs"].shape) if "offs" in operands else (0,)
    if len(offs) != 1:
        raise ValueError(f"offs has shape {offs}: it must be a vector of the places where the groups end")
    problem = Problem.of(a, b, bool(gating(plan.epilogue)), plan.group_by, offs[0])
    if gating(plan.epilogue) == "halves" and problem.columns % (unit := halves_unit(plan)):
        raise ValueError(
            f"b's gate and up halves have {problem.columns} columns each, and in this layout and format they "
            f"must be multiples of {unit}: pad each to {round_up(problem.columns, unit)}, or interleave them"
        )
    return problem


def halves_unit(plan: Plan) -> int:
    """The columns of B at whose multiples its second half may start."""
    demand = Demand.of(plan, "b")
    if demand.format.scale:
        return SCALE_ATOM_ROWS
    return max(demand.granule, 128 // demand.format.bits) if demand.layout == "row" else 1


def _flatten(given: Mapping[str, Operand], loads: Collection[str]) -> dict[str, torch.Tensor]:
    flat: dict[str, torch.Tensor] = {}
    for name, operand in given.items():
        if name not in ("a", "b", "out", *loads) or (
            name.endswith("_global_scale")
            and not name.startswith("out")
            and not isinstance(given[name[0]], torch.Tensor)
        ):
            fix = f"build it with {name}=<its dtype>" if name in ("c", "bias") else "leave it out"
            raise TypeError(f"{name} was given, and this kernel's request did not declare it: {fix}")
        for part, tensor in parts(name, operand).items():
            if part in flat:
                raise ValueError(f"{part} was given twice, once as part of out: leave one out")
            if part == f"{name}_global_scale" and part not in loads:
                raise ValueError(
                    f"{name} has a global scale, which this kernel does not apply (only NVFP4 has one): wrap "
                    "it without, and multiply alpha by it"
                )
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
                raise TypeError(
                    f"{name} is a sparse, nested or lazily negated tensor: pass a plain dense one"
                )
            flat[part] = tensor
    return flat


def _common_gpu(plan: Plan, flat: Mapping[str, torch.Tensor]) -> Gpu:
    gpus = {name: machine.current.gpu_of(tensor) for name, tensor in flat.items()}
    gpu = gpus["a"]
    for name, other in gpus.items():
        if other is None or gpu is None:
            raise ValueError(
                f"{name} is on {flat[name].device}, and kernels run only on a GPU: use .to('cuda')"
            )
        if other.index != gpu.index:
            raise ValueError(
                f"a is on cuda:{gpu.index} and {name} is on cuda:{other.index}: move them to one GPU"
            )
        if type(flat[name]).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
            raise TypeError(f"{name} is a {type(flat[name]).__name__}: pass the plain tensor that it wraps")
    assert gpu is not None
    if not gpu.runs(plan.target):
        raise ValueError(
            f"this kernel was built for {plan.target}, and the tensors are on {gpu.name} ({gpu.arch}): "
            f"build it with arch={gpu.arch!r}"
        )
    return gpu


def _check_outputs(
    demand: Demand, out: Operand, problem: Problem, flat: Mapping[str, torch.Tensor], writes: Collection[str]
) -> None:
    if tuple(out.shape) != problem.result:
        raise ValueError(f"out has shape {tuple(out.shape)}, and the product has shape {problem.result}")
    for name, tensor in flat.items():
        if name in writes and tensor.numel() and overlap.overlaps_itself(tensor):
            raise ValueError(
                f"{label(name)} has strides {tensor.stride()}, so some of its elements share memory, as in "
                "an expanded tensor: pass one with memory for each element"
            )
    scale = flat.get("out_global_scale")
    if scale is not None and scale.numel() > 1 and demand.layout == "col":
        raise ValueError(
            "with layout_d='col' the scale blocks run along M, so out_global_scale must be a scalar"
        )


def _zero_operands(
    plan: Plan, operands: Mapping[str, Operand], formats: Mapping[str, Format], device: torch.device
) -> Callable[[], tuple[Operand, ...]]:
    a, b = (tuple(operands[name].shape) for name in "ab")
    shapes = {"a": (*a[:-1], _EMPTY_K), "b": (*b[:-2], _EMPTY_K, *b[1:][-1:])}
    demands = {name: replace(Demand.of(plan, name), format=formats[name]) for name in "ab"}
    return lambda: tuple(
        sparse.as_taken(plan, x, allocate.zeros(demands[x], shapes[x], device)) for x in "ab"
    )


def _operand_views(plan: Plan, operands: Mapping[str, Operand], problem: Problem) -> dict[str, View]:
    m, n, k, views = problem.m, problem.n, problem.k, {}
    for keyword, name, extents in (
        ("a", "a", (m, k)),
        ("b", "b", (k, n)),
        ("d", "out", (m, problem.columns)),
    ):
        demand, operand = Demand.of(plan, keyword, name), operands[name]
        if isinstance(operand, Compressed):
            views |= sparse.views(demand, operand, problem.batch)
            continue
        data = operand.data if isinstance(operand, Quantized) else operand
        if keyword == "d":
            data = problem.as_matrix(data)
        elif data.ndim == 1:
            data = data.unsqueeze(-2 if keyword == "a" else -1)
        if isinstance(operand, Quantized):
            tensors.check_axes(demand, operand)
            if operand.scales is not None:
                views[f"{keyword}_scales"] = tensors.scales_view(demand, operand, problem.batch)
        views[keyword] = tensors.matrix_view(demand, data, extents, problem.batch)
    return views


def _hazards(
    flat: Mapping[str, torch.Tensor], written: Collection[int], new: Collection[str]
) -> list[tuple[int, int, int, int]]:
    spans = {i: overlap.span(tensor) for i, (name, tensor) in enumerate(flat.items()) if name not in new}
    pairs = [(i, j) for i in spans if i in written for j in spans if j not in written or j > i]
    return [(i, j, spans[i], spans[j]) for i, j in pairs]
