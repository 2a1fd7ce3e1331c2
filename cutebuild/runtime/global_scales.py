"""Global scales at a call: that the kernel applies each operand's, and that a result keeps its own."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from cutebuild.quantization.quantized import Quantized
from cutebuild.spec import fusion
from cutebuild.spec.fusion import AuxTensor
from cutebuild.spec.plan import Plan


def varies_by_row(scale: torch.Tensor) -> bool:
    return scale.ndim > 0 and scale.shape[-1] > 1


def runs_along_k(name: str, operand: Any) -> bool:
    """Whether an operand's global scale differs between the terms of one sum, which no epilogue applies."""
    rows_are_k = operand.block_axis != (-2 if name == "b" and operand.ndim > 1 else -1)
    return rows_are_k and operand.ndim > 1 and varies_by_row(operand.global_scale)


def as_read(plan: Plan, name: str, operand: Any, aux: AuxTensor | None) -> torch.Tensor:
    """The global scale of a or b, in the shape that the kernel reads. Raises if it cannot apply it."""
    scale, has = operand.global_scale, f"{name} has a global scale"
    if runs_along_k(name, operand):
        across, turn = ("M", "") if name == "a" else ("N", " with .T")
        raise ValueError(f"{has} for each place along K: quantise it as [{across}, K], and pass that{turn}")
    if aux is None:
        if f"{name}_global_scale" in fusion.aux_tensors(plan):
            why, fix = "an older release built this kernel", "build it again, or quantise with global_scale=1"
        elif plan.d == "s32":
            why, fix = "the result is s32", "build with a float d, or quantise with global_scale=1"
        else:
            why, fix = f"it was built for {getattr(plan, name)}", "use cutebuild.matmul"
        raise ValueError(f"{has}, which this kernel does not apply because {why}: {fix}")
    if aux.axes:
        return scale
    if varies_by_row(scale):
        node = "column_vector" if name == "a" else "row_vector"
        raise ValueError(
            f"{has} for each row, and this kernel applies one for the whole matrix: use cutebuild.matmul, "
            f"quantise with per='tensor', or pass {name}.data and give its global_scale to an epilogue that "
            f"multiplies by a {node}"
        )
    return scale[..., 0] if scale.ndim else scale


def replace_outs(given: dict[str, Any], takes_one: bool) -> None:
    """A `Quantized` out keeps its own global scale only if the kernel takes one and none is given."""
    out = given["out"]
    if "out_global_scale" in given or (out.global_scale is not None and not takes_one):
        if out.is_view:
            fix = (
                "make it with global_scale=1" if not takes_one else "leave out_global_scale out, to use out's"
            )
            raise ValueError(
                f"out is a view, whose global scale cannot change without that of the whole tensor: {fix}"
            )
        given["out"] = out._with(global_scale=None)


def settle(result: Quantized, given: Mapping[str, Any]) -> None:
    """After a launch. The result gets a copy of the scale, and stays right if the original is changed."""
    scale = given.get("out_global_scale")
    if scale is not None:
        result.global_scale = (scale.squeeze(-1) if scale.ndim == result.ndim else scale).detach().clone()
    elif "out" in given:
        result.global_scale = given["out"].global_scale
