"""Check one combination of operands, and work out every launch argument but their addresses."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import torch

from cutebuild.quantization.quantized import Quantized
from cutebuild.runtime import allocate, batches, machine, overlap, tensors
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.machine import Gpu, Machine
from cutebuild.runtime.tensors import Demand, Operand, View
from cutebuild.spec import abi
from cutebuild.spec.expression import Expr
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.fusion import fusion
from cutebuild.spec.geometry import ceil_div, cta_tile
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


def parts(name: str, operand: Operand) -> dict[str, torch.Tensor]:
    """An operand's tensors, under the kernel's names for them."""
    own = "d" if name == "out" else name
    if isinstance(operand, torch.Tensor):
        return {own: operand}
    found = {own: operand.data, f"{own}_scales": operand.scales, f"{name}_global_scale": operand.global_scale}
    return {key: tensor for key, tensor in found.items() if tensor is not None}


@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k: int
    batch: tuple[int, ...]
    squeezed: tuple[int, ...]  # the result's axes that a 1-D operand removes

    @classmethod
    def of(cls, a: tuple[int, ...], b: tuple[int, ...]) -> Problem:
        if not a or not b:
            raise ValueError(f"a has shape {a} and b has shape {b}: each needs at least one dimension")
        *a_batch, m, k = a if len(a) > 1 else (1, *a)
        *b_batch, depth, n = b if len(b) > 1 else (*b, 1)
        if k != depth:
            hint = ": for a weight stored as [N, K], pass its .T" if n == k else ""
            raise ValueError(f"a has shape {a} and b has shape {b}, so K is both {k} and {depth}{hint}")
        try:
            batch = tuple(torch.broadcast_tensors(_shaped(a_batch), _shaped(b_batch))[0].shape)
        except RuntimeError:
            raise ValueError(f"a has shape {a} and b has shape {b}, whose batches do not broadcast") from None
        for name, size in (("M", m), ("N", n), ("K", k), ("the batch", math.prod(batch))):
            _check_extent(name, size)
        return cls(m, n, k, batch, (-2,) * (len(a) == 1) + (-1,) * (len(b) == 1))

    @property
    def result(self) -> tuple[int, ...]:
        kept = (size for axis, size in ((-2, self.m), (-1, self.n)) if axis not in self.squeezed)
        return (*self.batch, *kept)

    def as_matrix(self, tensor: torch.Tensor) -> torch.Tensor:
        """A tensor of the result's shape, with the axes that 1-D operands removed."""
        for axis in sorted(self.squeezed, reverse=True):
            tensor = tensor.unsqueeze(axis)
        return tensor


def _check_extent(name: str, size: int) -> None:
    if size > batches.MAX_EXTENT:
        raise ValueError(f"{name} is {size}, and the limit is 2**31 - 1: split the problem")


def _shaped(shape: list[int]) -> torch.Tensor:
    return torch.empty((), device="cpu").expand(shape)  # torch.broadcast_shapes would import sympy


def prepare(plan: Plan, kernel: Kernel, slots: Mapping[str, int], given: Mapping[str, Operand]) -> Call:
    """Raises ValueError or TypeError for operands that the kernel cannot take."""
    loads = {node.name: node for node in fusion(plan).find("load")}
    flat = _flatten(given, loads)
    gpu = _common_gpu(plan, flat)
    declared = {"a": plan.a, "b": plan.b, "out": plan.d} | {name: load.dtype for name, load in loads.items()}
    formats = {name: tensors.format_of(name, x, FORMATS[declared[name]]) for name, x in given.items()}
    operands = {name: tensors.as_quantized(x, formats[name]) for name, x in given.items()}
    problem = Problem.of(tuple(operands["a"].shape), tuple(operands["b"].shape))
    device = flat["a"].device
    call = Call(machine.current, gpu, device, any(tensor.requires_grad for tensor in flat.values()), None)

    output = Demand.of(plan, "d", "out")
    if "out" not in operands:
        shape = (*problem.batch, problem.m, problem.n)
        call.allocate = allocate.allocator(output, shape, device, problem.squeezed)
        operands["out"] = call.allocate()
        flat |= parts("out", operands["out"])
    _check_output(output, operands["out"], problem, flat)
    if 0 in problem.result:
        return call
    if problem.k == 0:
        call.zero_operands = _zero_operands(plan, operands, formats, device)
        return call

    views = _operand_views(plan, operands, problem)
    for name, load in loads.items():
        if name in flat:
            views[name] = _load_view(plan, load, flat[name], problem)
        elif name != "c":
            call.constants.append(_absent_value(name))
            views[name] = View(4, 0, (0,) * len(problem.batch), load.axes.upper(), False)
    call.names = [*flat, *(name for name in views if name not in flat)]
    call.pointers = [(slots[name], views[name].alignment - 1) for name in call.names]
    if call.allocate is None:
        call.hazards = _hazards(flat)

    batching = batches.arrange(problem.batch, problem.m, views)
    values = _sizes(plan, kernel, gpu, problem, batching)
    values |= {f"{name}_format": abi.FORMAT_CODES.get(formats[name].element, 0) for name in "ab"}
    call.arguments = [values.get(name, 0) for name in slots]
    call.later_launches = [[(slots[x], offset) for x, offset in at.items()] for at in batching.offsets()[1:]]
    return call


def _flatten(given: Mapping[str, Operand], loads: Mapping[str, Expr]) -> dict[str, torch.Tensor]:
    flat: dict[str, torch.Tensor] = {}
    for name, operand in given.items():
        if name not in ("a", "b", "out", *loads) or name in ("a_global_scale", "b_global_scale"):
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


def _check_output(demand: Demand, out: Operand, problem: Problem, flat: Mapping[str, torch.Tensor]) -> None:
    if tuple(out.shape) != problem.result:
        raise ValueError(f"out has shape {tuple(out.shape)}, and the product has shape {problem.result}")
    if flat["d"].numel() and overlap.overlaps_itself(flat["d"]):
        raise ValueError(
            f"out has strides {flat['d'].stride()}, so some of its elements share memory, as in an expanded "
            "tensor: pass one with memory for each element"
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
    return lambda: tuple(allocate.zeros(demands[name], shapes[name], device) for name in "ab")


def _operand_views(plan: Plan, operands: Mapping[str, Operand], problem: Problem) -> dict[str, View]:
    m, n, k, views = problem.m, problem.n, problem.k, {}
    for keyword, label, extents in (("a", "a", (m, k)), ("b", "b", (k, n)), ("d", "out", (m, n))):
        demand, operand = Demand.of(plan, keyword, label), operands[label]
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


def _load_view(plan: Plan, load: Expr, tensor: torch.Tensor, problem: Problem) -> View:
    """Like torch.addmm's input, whatever the epilogue loads may be broadcast."""
    extents = {"": (1,), "m": (problem.m,), "n": (problem.n,)}
    wanted = problem.result if load.axes == "mn" else (*problem.batch, *extents[load.axes])
    given = tuple(tensor.shape)
    if load.axes == "n" and tensor.ndim > 1:  # lined up with the result, [..., 1, N]
        wanted = (*problem.batch, 1, problem.n)
    try:
        tensor = tensor.expand(wanted)
    except RuntimeError:
        raise ValueError(f"{load.name} has shape {given}, which does not broadcast to {wanted}") from None
    if load.axes == "mn":
        demand = Demand.of(plan, "c", load.name, load.dtype)
        return tensors.matrix_view(demand, problem.as_matrix(tensor), (problem.m, problem.n), problem.batch)
    if tensor.ndim > len(problem.batch) + 1:
        tensor = tensor.squeeze(-2)
    return tensors.vector_view(tensor, load.axes.upper(), problem.batch)


def _absent_value(name: str) -> float:
    if name in ("a_global_scale", "b_global_scale", "out_global_scale"):
        return 1.0
    if name == "bias":
        return 0.0
    raise TypeError(f"this kernel's epilogue reads {name}: pass {name}=<a tensor>")


def _hazards(flat: Mapping[str, torch.Tensor]) -> list[tuple[int, int, int, int]]:
    spans = [overlap.span(tensor) for tensor in flat.values()]
    written = [i for i, name in enumerate(flat) if name in ("d", "d_scales")]
    return [(i, j, spans[i], spans[j]) for i in written for j in range(len(flat)) if j not in written]


def _sizes(
    plan: Plan, kernel: Kernel, gpu: Gpu, problem: Problem, batching: batches.Batching
) -> dict[str, int]:
    values = {"m": batching.m, "n": problem.n, "k": problem.k, "batches": batching.kernel.size}
    rows, columns = cta_tile(plan)
    ctas = math.prod(plan.cluster)
    tiles = ceil_div(batching.m, rows) * ceil_div(problem.n, columns) * batching.kernel.size
    _check_extent("the number of tiles", tiles * ctas)
    resident = machine.current.max_clusters(kernel, gpu, ctas)
    values |= abi.tile_order(plan, batching.m, problem.n, batching.kernel.size, resident)
    for name, view in batching.views.items():
        values |= {f"{name}_pitch": view.pitch, f"{name}_batch_pitch": batching.kernel.steps[name]}
    return values
