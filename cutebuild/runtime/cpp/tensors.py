"""Each tensor of a kernel as the C++ header checks it. Extents are C++ expressions of the call's sizes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from cutebuild.runtime import aux_tensors, backing
from cutebuild.runtime.tensors import TensorSpec
from cutebuild.spec import abi, indexing, operands, sparsity, sums
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import AuxTensor
from cutebuild.spec.geometry import SCALE_ATOM_ROWS
from cutebuild.spec.plan import Plan
from cutebuild.spec.widths import widths


@dataclass(frozen=True)
class Tensor:
    name: str
    description: str
    bits: int
    alignment: int
    lines: str
    length: str  # of a line
    is_batched: bool
    flags: tuple[str, ...] = ()  # of the header's `Flag`
    granule: int = 1


def tensors_of(plan: Plan) -> Iterator[Tensor]:
    for operand in "abd":
        yield from _of_operand(plan, operand)
    for aux in aux_tensors.taken(plan, abi.arguments(plan)).values():
        yield _of_epilogue(plan, aux)


def _width(plan: Plan) -> str:
    return "n / 2" if widths(plan.epilogue).gated else "n"


def _extents(plan: Plan, operand: str) -> tuple[str, str]:
    """Of the matrix as it is stored: an index vector's limit stands for the axis that it indexes."""
    if operand == "a":
        gathered = "gather_a_limit" if plan.gather_a else ""
        return ("m", gathered or "k") if plan.group_by == "k" else (gathered or "m", "k")
    if operand == "b":
        return "gather_b_limit" if plan.gather_b else "k", "n"
    own = widths(plan.epilogue)
    columns = str(own.kept) if own.kept else _width(plan) + " * 2" * own.joined
    return "scatter_d_limit" if plan.scatter_d else "m", columns


def _matrix(name: str, spec: TensorSpec, extents: tuple[str, str], is_batched: bool) -> Tensor:
    order = "row-major" if spec.layout == "row" else "column-major"
    description = f"{extents[0]} by {extents[1]}, {order} {spec.format.element}"
    lines, length = extents if spec.layout == "row" else extents[::-1]
    return Tensor(
        name, description, spec.format.bits, spec.alignment, lines, length, is_batched, (), spec.granule
    )


def _of_operand(plan: Plan, operand: str) -> Iterator[Tensor]:
    spec, extents = TensorSpec.of(plan, operand), _extents(plan, operand)
    format, is_batched = spec.format, operand not in {"m": "ad", "k": "ab"}.get(plan.group_by or "", "")
    rows, depth = extents if spec.block_axis == -1 else extents[::-1]
    if operand == sparsity.operand(plan):
        depth = f"round_up(k, {sparsity.padding(format.bits, sparsity.pattern_of(plan))})"
        extents = (rows, f"{depth} / 2") if operand == "a" else (f"{depth} / 2", rows)
    is_indexed = any(name[-1] == operand for name in indexing.indices(plan))
    by_tma = backing.moves_by_tma(plan, operand)
    written = ("kWritten",) * (operand == "d")
    overread = ("kOverread",) * (by_tma and CHIPS[plan.arch].has(Capability.TMA_OVERREAD))
    for part in operands.tensors_of(plan, operand):
        name, padded = part.name(operand), f"round_up({rows}, {SCALE_ATOM_ROWS})"
        if part.alignment is None:
            flags = (*written, *overread, *["kGathered"] * (is_indexed and operand != "d"))
            flags += ("kStaged",) * (plan.group_by == "k" and operand != "d")
            yield replace(_matrix(name, spec, extents, is_batched), flags=flags)
        elif part is operands.BLOCKWISE_SCALES:
            lines = rows if format.block_rows == 1 else f"ceil_div({rows}, {format.block_rows})"
            blocks = f"ceil_div({depth}, {format.block})"
            yield Tensor(
                name, f"{lines} by {blocks}, f32", 32, part.alignment, lines, blocks, is_batched, written
            )
        else:
            if part is operands.METADATA:
                atoms, unit = sparsity.atom_k(sparsity.pattern_of(plan)), sparsity.LINE_BYTES
                description = "the bytes of a Compressed's metadata"
            else:
                atoms, unit = format.atom_k, 4
                description = f"the bytes of the {format.scale} scales, in the 128x4 layout"
            size = f"{padded} * ceil_div({depth}, {atoms}) * {unit}"
            yield Tensor(name, description, 8, part.alignment, "1", size, is_batched, written or overread)


def _of_epilogue(plan: Plan, aux: AuxTensor) -> Tensor:
    """One of the epilogue's tensors, or a part's vector."""
    columns = str(aux.columns_at(0)) if aux.columns else _width(plan) + " * 2" * aux.wide
    is_batched = not (plan.group_by == "m" and "m" in aux.axes)
    flags = {"load": (), "amax": ("kWritten", "kSharable")}.get(aux.op, ("kWritten",))
    if aux.axes == "mn":
        return replace(_matrix(aux.name, aux_tensors.spec_of(aux), ("m", columns), is_batched), flags=flags)
    count = {"": "1", "m": "m", "n": columns}.get(aux.axes, "")
    if aux.name in aux_tensors.COUNTS:
        count, is_batched = "batches", False
    elif aux.axes.startswith(aux_tensors.PLAIN_VECTOR):
        count, is_batched = aux.axes[1:] or f"{aux.name}_length", False
        flags += ("kContiguous",)
    elif aux.name == "out_global_scale" and (plan.scatter_d or plan.layout_d == "col"):
        count = "1"
    elif aux.op == "load" and aux.axes == "m" and indexing.scales_rows_of_a(plan, aux.name):
        count = "gather_a_limit"
    description = f"one {aux.dtype}" if count == "1" else f"{count} values of {aux.dtype}"
    if aux.name.endswith("_global_scale") and count != "1":
        description = f"one {aux.dtype}, or {count} of them if it has a stride"
        flags += ("kOneValue",)
    if (default := aux_tensors.default_of(aux)) is not None:
        description += f"; null stands for {default:g}"
        flags += ("kDefaultOne" if default else "kDefaultZero",)
    if aux.overwrite:
        flags += ("kZeroedIfEmpty" if sums.is_stored(aux) else "kZeroed",)
    bits = FORMATS[aux.dtype].bits
    return Tensor(aux.name, description, bits, bits // 8, count, "1", is_batched, ("kVector", *flags))
