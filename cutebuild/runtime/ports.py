"""The tensors of a call other than A, B and D: the shapes that they may have, and how they are addressed."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace

import torch

from cutebuild.runtime import tensors
from cutebuild.runtime.problem import Problem, Shape
from cutebuild.runtime.tensors import Demand, View
from cutebuild.spec import fusion
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import Port
from cutebuild.spec.plan import Plan

COUNTS = ("offs", "valid_rows")  # an int32 for each batch
_ABSENT = {"a_global_scale": 1.0, "b_global_scale": 1.0, "bias": 0.0}


def ports(plan: Plan, arguments: Collection[str]) -> dict[str, Port]:
    """Those among the kernel's own arguments: an older export has fewer than its plan would today."""
    found = {name: port for name, port in fusion.ports(plan).items() if name in arguments}
    if plan.counts:
        found[plan.counts] = Port("load", plan.counts, "s32", "", False, "row", 1)
    return found


def absent_value(port: Port) -> float:
    if port.name == "out_global_scale":
        raise TypeError(
            "an NVFP4 result needs a global scale, which depends on every tile, so a kernel cannot find it: "
            "pass out_global_scale=<the largest magnitude expected> / 2688, or use cutebuild.matmul"
        )
    if port.name not in _ABSENT:
        verb = "reads" if port.op == "load" else "writes"
        raise TypeError(f"this kernel {verb} {port.name}: pass {port.name}=<a tensor of {port.dtype}>")
    return _ABSENT[port.name]


def view(port: Port, tensor: torch.Tensor, problem: Problem) -> View:
    """Like torch.addmm's input, whatever the epilogue loads may be broadcast. What it writes may not."""
    columns = problem.n if port.wide else problem.columns
    if port.axes != "mn":
        return _vector_view(port, tensor, problem, {"": 1, "m": problem.m, "n": columns}[port.axes])
    format = FORMATS[port.dtype]
    alignment = (port.alignment & -port.alignment) * format.bits // 8
    demand = Demand(port.name, "c" if port.op == "load" else "d", "MN", format, port.layout, alignment, 1)
    tensor = problem.as_matrix(_expanded(port, tensor, problem.matrix(columns), tuple(tensor.shape)))
    return tensors.matrix_view(demand, tensor, (problem.m, columns), problem.batch)


def _vector_view(port: Port, tensor: torch.Tensor, problem: Problem, length: int) -> View:
    """It is [..., length], or lined up with the result as [..., M, 1], [..., 1, N] or [..., 1, 1]."""
    given, batch = tuple(tensor.shape), problem.result_batch if port.axes == "m" else problem.batch
    own_axes = len(port.axes)
    is_column = port.axes == "m" and length > 1 and given[-1:] == (1,)
    is_row = port.axes == "n" and not problem.group_by
    as_in_torch = (is_column or is_row) and not port.name.endswith("_global_scale")
    if tensor.numel() == 1 and (port.op == "load" or not port.axes):
        tensor = tensor.reshape(())
    elif tensor.ndim > (1 if as_in_torch else len(batch) + own_axes):
        lined_up = (1, length) if port.axes == "n" else (length, 1)
        tensor = _expanded(port, tensor, (*batch, *lined_up), given).flatten(-2)
    else:
        tensor = _expanded(port, tensor, (*batch, *[length] * own_axes), given)
        tensor = tensor if own_axes else tensor.unsqueeze(-1)
    found = tensors.vector_view(tensor, port.axes.upper(), problem.batch)
    return replace(found, varies_with_m=True) if port.name in COUNTS else found


def _expanded(port: Port, tensor: torch.Tensor, wanted: Shape, given: Shape) -> torch.Tensor:
    if port.op != "load" and given != wanted:
        raise ValueError(f"{port.name} has shape {given}, and this call writes it as {wanted}")
    try:
        return tensor.expand(wanted)
    except RuntimeError:
        raise ValueError(f"{port.name} has shape {given}, which does not broadcast to {wanted}") from None
