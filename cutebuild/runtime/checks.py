"""What must hold between a call's operands: that they were declared, share a GPU and fit each other."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping

import torch

from cutebuild.quantization.operand import StoredOperand
from cutebuild.quantization.planar import Planar
from cutebuild.quantization.sparse import Compressed
from cutebuild.runtime import indexed, machine, overlap
from cutebuild.runtime.machine import Gpu
from cutebuild.runtime.problem import Problem
from cutebuild.runtime.tensors import Operand, TensorSpec
from cutebuild.spec import sparsity
from cutebuild.spec.fusion import aux_tensors, gating
from cutebuild.spec.geometry import SCALE_ATOM_ROWS, joined_unit, round_up
from cutebuild.spec.plan import Plan
from cutebuild.spec.widths import needs, widths

_LABELS = {
    "d": "out",
    "d_imag": "out.imag",
    "d_scales": "out.scales",
    "a_scales": "a.scales",
    "b_scales": "b.scales",
}


def label(name: str) -> str:
    """The caller's name for one of the kernel's tensors."""
    return _LABELS.get(name, name)


def parts(name: str, operand: Operand) -> dict[str, torch.Tensor]:
    """An operand's tensors, under the kernel's names for them."""
    own = "d" if name == "out" else name
    if isinstance(operand, torch.Tensor):
        return {own: operand}
    found = zip(operand._fields, operand._tensors, strict=True)
    names = {"data": own, "global_scale": f"{name}_global_scale"}
    return {names.get(field, f"{own}_{field}"): tensor for field, tensor in found if tensor is not None}


def problem_of(plan: Plan, operands: Mapping[str, Operand], arguments: Collection[str]) -> Problem:
    (a, b), gated = indexed.shapes(operands, plan.group_by), gating(plan.epilogue)
    offs = tuple(operands["offs"].shape) if "offs" in operands else (0,)
    if len(offs) != 1:
        raise ValueError(f"offs has shape {offs}: it must be a vector of the places where the groups end")
    problem = Problem.of(a, b, widths(plan.epilogue), plan.group_by, offs[0])
    if gated == "halves" and problem.width % (unit := _halves_unit(plan, arguments)):
        raise ValueError(
            f"b's gate and up halves have {problem.width} columns each, and in this layout and format they "
            f"must be multiples of {unit}: pad each to {round_up(problem.width, unit)}, or interleave them"
        )
    if plan.epilogue:
        _check_width(plan, problem.width)
    return problem


def _check_width(plan: Plan, width: int) -> None:
    least, is_paired = needs(plan.epilogue)
    if width < least:
        raise ValueError(f"the epilogue names columns up to {least}, and there are {width}: give b that many")
    if is_paired and width % 2:
        raise ValueError(f"the epilogue pairs columns, and there are {width}: give b an even number")
    if width % (unit := joined_unit(plan)):
        raise ValueError(
            f"the result's gate and up halves have {width} columns each, and this kernel needs multiples of "
            f"{unit}: pad each to {round_up(width, unit)}, interleave them, or for a plain d build with "
            "align_d=1"
        )
    for aux in aux_tensors(plan).values():
        is_halved = aux.wide and widths(plan.epilogue).pairing == "halves"
        if aux.align and (columns := aux.columns_at(width) >> is_halved) % aux.align:
            what = f"each half of {aux.name}" if is_halved else aux.name
            raise ValueError(
                f"{what} has {columns} columns, which its align={aux.align} does not divide: declare it with "
                f"align={math.gcd(columns, aux.align)}"
            )


def legal_n(plan: Plan) -> tuple[int, int]:
    """The least N that `problem_of` takes with no copy of B's scales, and what N must be a multiple of."""
    (least, is_paired), own = needs(plan.epilogue), widths(plan.epilogue)
    units = [1 + is_paired, joined_unit(plan)]
    if gating(plan.epilogue) == "halves":
        units.append(_halves_unit(plan, ()))
    for aux in aux_tensors(plan).values():
        if aux.align and not aux.columns:
            units.append(aux.align // math.gcd(aux.align, 1 + (aux.wide and own.pairing != "halves")))
    return least << own.gated, math.lcm(*units) << own.gated


def _halves_unit(plan: Plan, arguments: Collection[str]) -> int:
    """The columns of B at whose multiples its second half may start."""
    spec = TensorSpec.of(plan, "b")
    if spec.format.block_rows > 1 or (spec.format.scale_bytes and "up_scale_row" not in arguments):
        return SCALE_ATOM_ROWS
    return max(spec.granule, 128 // spec.format.bits) if spec.layout == "row" else 1


def not_an_operand(name: str, x: object) -> TypeError:
    kind = f"a {x.layout} tensor" if isinstance(x, torch.Tensor) else type(x).__name__
    return TypeError(f"{name} must be a dense torch.Tensor or a Quantized, not {kind}")


def flatten(given: Mapping[str, Operand], loads: Collection[str]) -> dict[str, torch.Tensor]:
    flat: dict[str, torch.Tensor] = {}
    for name, operand in given.items():
        if not isinstance(operand, (torch.Tensor, StoredOperand)):
            raise not_an_operand(name, operand)
        has_its_own = name in ("a_global_scale", "b_global_scale") and not isinstance(
            given[name[0]], torch.Tensor
        )
        if (name not in ("a", "b", "out") and name not in loads) or has_its_own:
            fix = f"build it with {name}=<its dtype>" if name in ("c", "bias") else "leave it out"
            raise TypeError(f"{name} was given, and this kernel's request did not declare it: {fix}")
        for part, tensor in parts(name, operand).items():
            if part in flat:
                raise ValueError(f"{part} was given twice, once as part of out: leave one out")
            if tensor.layout != torch.strided or tensor.is_nested or tensor.is_neg():
                raise TypeError(
                    f"{name} is a sparse, nested or lazily negated tensor: pass a plain dense one"
                )
            flat[part] = tensor
    return flat


def compressed(plan: Plan, given: Mapping[str, object]) -> None:
    wanted = sparsity.operand(plan)
    for name, x in given.items():
        if name != wanted and isinstance(x, Compressed):
            fix = {"a": "sparse=True", "b": "sparse=True and swap_ab=True"}.get(name)
            rebuild = f", or build with {fix}" if fix else ""
            raise TypeError(f"{name} is compressed, and this kernel takes it dense: decompress it{rebuild}")
    if wanted is None:
        return
    x, pattern, turn = given[wanted], sparsity.pattern_of(plan), ".T" if wanted == "b" else ""
    fix = f"pass cutebuild.compress(w, pattern={pattern!r}){turn}, where w is [rows, K]"
    if not isinstance(x, Compressed):
        raise TypeError(f"{wanted} is not compressed, and this kernel is sparse: {fix}")
    if x.transposed != (wanted == "b"):
        raise ValueError(f"{wanted} is sparse along {'MN'[wanted == 'b']}, and must be along K: {fix}")
    if x.pattern != pattern:
        raise ValueError(f"{wanted} is {x.pattern} sparse, and the {plan.kind} MMA takes {pattern}: {fix}")


def planar(plan: Plan, given: Mapping[str, object]) -> None:
    for name in ("a", "b", "c", "bias", "out"):
        if name in given and isinstance(given[name], Planar) != plan.planar:
            if plan.planar:
                raise TypeError(f"this kernel is planar complex: pass {name} as cutebuild.Planar(real, imag)")
            raise TypeError(
                f"{name} is a Planar, and this kernel is not planar complex: build with planar=True"
            )


def common_gpu(plan: Plan, flat: Mapping[str, torch.Tensor]) -> Gpu:
    gpu_of = machine.current().gpu_of
    gpu, plain = gpu_of(flat["a"]), torch.Tensor.__torch_dispatch__
    for name, tensor in flat.items():
        other = gpu_of(tensor)
        if other is None or gpu is None:
            raise ValueError(f"{name} is on {tensor.device}, and kernels run only on a GPU: use .to('cuda')")
        if other.index != gpu.index:
            raise ValueError(
                f"a is on cuda:{gpu.index} and {name} is on cuda:{other.index}: move them to one GPU"
            )
        if type(tensor).__torch_dispatch__ is not plain:
            raise TypeError(f"{name} is a {type(tensor).__name__}: pass the plain tensor that it wraps")
    assert gpu is not None
    if not gpu.runs(plan.target):
        raise ValueError(
            f"this kernel was built for {plan.target}, and the tensors are on {gpu.name} ({gpu.arch}): "
            f"build it with arch={gpu.arch!r}"
        )
    return gpu


def outputs(
    spec: TensorSpec,
    out: Operand | None,
    problem: Problem,
    flat: Mapping[str, torch.Tensor],
    writes: Collection[str],
) -> None:
    """`out` is the caller's own, if any, and `flat` has only the caller's tensors."""
    if out is not None and tuple(out.shape) != problem.result:
        raise ValueError(f"out has shape {tuple(out.shape)}, and the product has shape {problem.result}")
    for name, tensor in flat.items():
        if name in writes and tensor.numel() and overlap.overlaps_itself(tensor):
            raise ValueError(
                f"{label(name)} has strides {tensor.stride()}, so some of its elements share memory, as in "
                "an expanded tensor: pass one with memory for each element"
            )
    scale = flat.get("out_global_scale")
    if scale is not None and scale.numel() > 1 and spec.layout == "col":
        raise ValueError(
            "with layout_d='col' the scale blocks run along M, so out_global_scale must be a scalar"
        )
