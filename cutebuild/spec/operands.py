"""The tensors that hold an operand. Launch arguments, call keys, checks and pytrees all follow this."""

from __future__ import annotations

from typing import NamedTuple

from cutebuild.spec import sparsity
from cutebuild.spec.formats import FORMATS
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
IMAG = OperandTensor("imag", ("pitch", "batch_pitch"), None, 2)  # of a planar complex matrix
METADATA = OperandTensor("metadata", ("batch_pitch",), 16, 3)

QUANTIZED_FIELDS = tuple(each.field for each in (DATA, TILED_SCALES, GLOBAL_SCALE))
COMPRESSED_FIELDS = (*QUANTIZED_FIELDS, METADATA.field)
"""An operand's tensors are always listed in this order. Those that it lacks are None."""


def tensors_of(plan: Plan, operand: str) -> tuple[OperandTensor, ...]:
    """What a kernel moves of its "a", "b" or "d". A global scale is an auxiliary tensor of the epilogue."""
    format = FORMATS[getattr(plan, operand)]
    scales = format.scale and (BLOCKWISE_SCALES if format.is_blockwise else TILED_SCALES)
    metadata = operand == sparsity.operand(plan) and METADATA
    return tuple(each for each in (DATA, plan.planar and IMAG, scales, metadata) if each)


def arguments(plan: Plan, of: str) -> dict[str, str]:
    """The launch arguments of some of "abd" with their types, in the kernel's order: the metadata is last."""
    names: dict[str, str] = {}
    metadata: dict[str, str] = {}
    for operand in of:
        for each in tensors_of(plan, operand):
            (metadata if each is METADATA else names).update(each.arguments(operand))
        if FORMATS[getattr(plan, operand)].is_dynamic:
            names[f"{operand}_format"] = "i32"
    return names | metadata
