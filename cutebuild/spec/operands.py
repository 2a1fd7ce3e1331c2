"""The tensors that hold an operand. Launch arguments, call keys, checks and pytrees all follow this."""

from __future__ import annotations

from typing import NamedTuple

from cutebuild.spec import sparsity
from cutebuild.spec.formats import FORMATS, Format
from cutebuild.spec.plan import Plan


class OperandTensor(NamedTuple):
    field: str  # the attribute of a `Quantized` or a `Compressed` that holds it
    pitches: tuple[str, ...]  # the launch arguments that follow its address, in bytes
    alignment: int | None  # of its address, in bytes. None: the request's `align_a`, `align_b` or `align_d`
    axes: int  # how many of its last axes belong to one matrix of a batch

    def name(self, operand: str) -> str:
        """The launch argument that has its address, such as "a" or "b_scales"."""
        return operand if self.field == "data" else f"{operand}_{self.field}"

    def arguments(self, operand: str) -> dict[str, str]:
        name = self.name(operand)
        return dict.fromkeys((name, *(f"{name}_{pitch}" for pitch in self.pitches)), "i64")


DATA = OperandTensor("data", ("pitch", "batch_pitch"), None, 2)
TILED_SCALES = OperandTensor("scales", ("batch_pitch",), 16, 2)  # in the 128x4 layout
BLOCKWISE_SCALES = OperandTensor("scales", ("batch_pitch", "pitch", "block_pitch"), 4, 2)  # an f32 matrix
GLOBAL_SCALE = OperandTensor("global_scale", ("pitch", "batch_pitch"), 4, 1)
METADATA = OperandTensor("metadata", ("batch_pitch",), 16, 3)

QUANTIZED_FIELDS = tuple(each.field for each in (DATA, TILED_SCALES, GLOBAL_SCALE))
COMPRESSED_FIELDS = (*QUANTIZED_FIELDS, METADATA.field)
"""An operand's tensors are always listed in this order. Those that it lacks are None."""


def scales(format: Format) -> OperandTensor | None:
    if not format.scale:
        return None
    return BLOCKWISE_SCALES if format.is_blockwise else TILED_SCALES


def tensors(format: Format, sparse: bool = False) -> tuple[OperandTensor, ...]:
    """What a kernel loads or stores of a matrix. A global scale is an auxiliary tensor of the epilogue."""
    return tuple(each for each in (DATA, scales(format), METADATA if sparse else None) if each)


def tensors_of(plan: Plan, operand: str) -> tuple[OperandTensor, ...]:
    """The tensors of a plan's "a", "b" or "d"."""
    return tensors(FORMATS[getattr(plan, operand)], operand == sparsity.operand(plan))


def arguments(operand: str, format: Format) -> dict[str, str]:
    """A dense operand's launch arguments, in order, each with its type."""
    names = {name: kind for each in tensors(format) for name, kind in each.arguments(operand).items()}
    if format.is_dynamic:
        names[f"{operand}_format"] = "i32"
    return names


def all_arguments(plan: Plan, of: str = "abd") -> dict[str, str]:
    """The launch arguments of A, B and D, in the kernel's order, which has the metadata last."""
    names: dict[str, str] = {}
    for operand in of:
        names |= arguments(operand, FORMATS[getattr(plan, operand)])
    if (operand_name := sparsity.operand(plan)) and operand_name in of:
        names |= METADATA.arguments(operand_name)
    return names
