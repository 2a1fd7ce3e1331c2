"""The tensors of a call other than A, B and D: the shapes that they may have, and how they are addressed."""

from __future__ import annotations

from collections.abc import Collection

import torch

from cutebuild.runtime import tensors
from cutebuild.runtime.problem import Problem, Shape, check_extent
from cutebuild.runtime.tensors import TensorSpec, View
from cutebuild.spec import abi, fusion
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import AuxTensor
from cutebuild.spec.parts.base import Vector
from cutebuild.spec.plan import Plan

COUNTS = ("offs", "valid_rows")  # an int32 for each batch
PLAIN_VECTOR = "*"  # begins the axes of a part's own vector, which is never broadcast
_ABSENT = {"a_global_scale": 1.0, "b_global_scale": 1.0, "bias": 0.0}


def taken(plan: Plan, arguments: Collection[str]) -> dict[str, AuxTensor]:
    """The auxiliary tensors that a kernel takes: an older export has fewer than its plan would today."""
    found = {name: aux for name, aux in fusion.aux_tensors(plan).items() if name in arguments}
    if plan.counts:
        found[plan.counts] = AuxTensor("load", plan.counts, "s32", "", False, "row", 1)
    for each in abi.declared(plan):
        if isinstance(each, Vector):
            op, axes = "store" if each.written else "load", f"{PLAIN_VECTOR}{each.along or ''}"
            found[each.name] = AuxTensor(op, each.name, each.dtype, axes, False, "row", 1)
    return found


def default_of(aux: AuxTensor) -> float | None:
    """The value that stands for a vector that a call leaves out, if it may."""
    return None if aux.dtype == "c64" else _ABSENT.get(aux.name)


def absent_value(aux: AuxTensor) -> float:
    if aux.name == "out_global_scale":
        raise TypeError(
            "an NVFP4 result needs a global scale, which depends on every tile, so a kernel cannot find it: "
            "pass out_global_scale=<the largest magnitude expected> / 2688, or use cutebuild.matmul"
        )
    if (default := default_of(aux)) is None:
        verb = "reads" if aux.op == "load" else "writes"
        raise TypeError(f"this kernel {verb} {aux.name}: pass {aux.name}=<a tensor of {aux.dtype}>")
    return default


def view(aux: AuxTensor, tensor: torch.Tensor, problem: Problem) -> View:
    """Like torch.addmm's input, whatever the epilogue loads may be broadcast. What it writes may not."""
    if aux.axes.startswith(PLAIN_VECTOR):
        return _plain_view(aux, tensor, problem)
    tensor = as_read(aux, tensor, problem)
    if aux.axes == "mn":
        return tensors.matrix_view(spec_of(aux), tensor, (problem.m, columns_of(aux, problem)), problem.batch)
    pitch = tensor.stride(-1) * tensor.itemsize if tensor.ndim and tensor.shape[-1] > 1 else 0
    steps = tensors.batch_steps(tensor, 1, problem.batch)
    return View(tensor.itemsize, pitch, steps, aux.axes.upper(), aux.axes == "m" or aux.name in COUNTS)


def columns_of(aux: AuxTensor, problem: Problem) -> int:
    return aux.columns_at(problem.width)


def spec_of(aux: AuxTensor) -> TensorSpec:
    """What the kernel needs of an auxiliary matrix."""
    format = FORMATS[aux.dtype]
    alignment = (aux.alignment & -aux.alignment) * format.bits // 8
    return TensorSpec(aux.name, "c" if aux.op == "load" else "d", "MN", format, aux.layout, alignment, 1)


def as_read(aux: AuxTensor, tensor: torch.Tensor, problem: Problem) -> torch.Tensor:
    """A view with a matrix, or a vector, for each batch. One value for all has no axes."""
    columns = columns_of(aux, problem)
    if aux.axes == "mn":
        return problem.as_matrix(_expanded(aux, tensor, problem.matrix(columns), tuple(tensor.shape)))
    return _vectors(aux, tensor, problem, {"": 1, "m": problem.m, "n": columns}[aux.axes])


def _plain_view(aux: AuxTensor, tensor: torch.Tensor, problem: Problem) -> View:
    axis = aux.axes.removeprefix(PLAIN_VECTOR)
    length = getattr(problem, axis) if axis else max(tensor.numel(), 1)
    if tensor.shape != (length,) or not tensor.is_contiguous():
        wanted = f"{axis.upper()} = {length} values" if axis else "at least one value"
        raise ValueError(
            f"{aux.name} has shape {tuple(tensor.shape)} and strides {tensor.stride()}: it must be a "
            f"contiguous vector of {wanted}"
        )
    check_extent(f"the length of {aux.name}", length)
    return View(tensor.itemsize, 0, (0,) * len(problem.batch), "", varies_with_m=True)


def _vectors(aux: AuxTensor, tensor: torch.Tensor, problem: Problem, length: int) -> torch.Tensor:
    """A vector comes as [..., length], or as the result's [..., M, 1], [..., 1, N] or [..., 1, 1]."""
    given, batch = tuple(tensor.shape), problem.result_batch if aux.axes == "m" else problem.batch
    own_axes = len(aux.axes)
    is_column = aux.axes == "m" and length > 1 and given[-1:] == (1,)
    is_row = aux.axes == "n" and not problem.group_by
    as_in_torch = (is_column or is_row) and not aux.name.endswith("_global_scale")
    if tensor.numel() == 1 and (aux.op == "load" or not aux.axes):
        tensor = tensor.reshape(())
    elif aux.op != "load" and aux.axes == "n" and given in ((length,), (*batch, length)):
        pass  # for all batches, or for each
    elif tensor.ndim > (1 if as_in_torch else len(batch) + own_axes):
        lined_up = (1, length) if aux.axes == "n" else (length, 1)
        tensor = _expanded(aux, tensor, (*batch, *lined_up), given).flatten(-2)
    else:
        tensor = _expanded(aux, tensor, (*batch, *[length] * own_axes), given)
        tensor = tensor if own_axes else tensor.unsqueeze(-1)
    return tensor


def _expanded(aux: AuxTensor, tensor: torch.Tensor, wanted: Shape, given: Shape) -> torch.Tensor:
    if aux.op != "load" and given != wanted:
        raise ValueError(f"{aux.name} has shape {given}, and this call writes it as {wanted}")
    try:
        return tensor.expand(wanted)
    except RuntimeError:
        raise ValueError(f"{aux.name} has shape {given}, which does not broadcast to {wanted}") from None
