"""Tensor maps and the TMA instructions that use them. The one user of the DSL's experimental API."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cutlass
from cutlass import Boolean, Int16, Int32, Int64
from cutlass.experimental.cuda import (
    TensorMap,
    TensorMapDataFormat,
    TensorMapL2Promotion,
    TensorMapSwizzle,
    create_tensor_map_tiled,
)

from cutebuild.collectives import flow, ptx

GridConstantMaps = tuple[cutlass.GridConstant[TensorMap], ...]

_UNITS = {
    "u8": (cutlass.Uint8, None),
    "u16": (cutlass.Uint16, None),
    "u32": (cutlass.Uint32, None),
    "u64": (cutlass.Uint64, None),
    "tf32": (cutlass.TFloat32, None),  # rounds f32 to the nearest tf32, where the MMA would cut it short
    "unpack4": (cutlass.Float4E2M1FNx2, TensorMapDataFormat.B4X16_P64),
    "unpack6": (cutlass.Float6E2M3FN, TensorMapDataFormat.B6X16_P32),
}
_SWIZZLES = {32: TensorMapSwizzle.s32b, 64: TensorMapSwizzle.s64b, 128: TensorMapSwizzle.s128b}


class Tiled(NamedTuple):
    """A tensor in global memory, and the boxes in which it moves to or from shared memory."""

    address: Int64
    unit: str
    extents: Sequence[ptx.Int]  # the contiguous one first
    pitches: Sequence[ptx.Int]  # of the others, in bytes
    box: Sequence[ptx.Int]
    batches: tuple[Int32, Int64]  # the count and the pitch of one more axis
    swizzle_bytes: int = 0
    wide_atoms: bool = False

    @property
    def unit_bytes(self) -> int:
        return _UNITS[self.unit][0].width // 8


def encode(tensor: Tiled) -> TensorMap:
    address, unit, extents, pitches, box, (count, batch_pitch), swizzle_bytes, wide_atoms = tensor
    shared = batch_pitch == 0
    pitches = [*pitches, ptx.select(shared, pitches[-1], batch_pitch, Int64)]
    swizzle = (
        TensorMapSwizzle.s128b_atom_32b if wide_atoms else _SWIZZLES.get(swizzle_bytes, TensorMapSwizzle.none)
    )
    return create_tensor_map_tiled(
        address,
        _UNITS[unit][0],
        [Int64(extent) for extent in (*extents, ptx.select(shared, 1, count))],
        [Int64(pitch) >> 4 for pitch in pitches],
        [*box, 1],
        swizzle=swizzle,
        l2_promotion=TensorMapL2Promotion.l2_128b,
        tma_format=_UNITS[unit][1],
    )


class _Carried:
    """A map as a value that a run-time branch can give back."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __extract_mlir_values__(self) -> list[Any]:
        return [self.value]

    def __new_from_mlir_values__(self, values: list[Any]) -> _Carried:
        return _Carried(values[0])


def only_if(condition: Boolean, tensor: Callable[[], Tiled], stand_in: TensorMap) -> TensorMap:
    """Encoding takes the host's time at every call, so a map that will not be used is a copy of another."""
    chosen = flow.either(
        condition, _Carried(stand_in.value), lambda _: _Carried(encode(tensor()).value), lambda x: x
    )
    return TensorMap(chosen.value)


def batch_coordinate(batch: Int32, batch_pitch: Int64) -> Int32:
    return ptx.select(batch_pitch == 0, 0, batch)


def prefetch(map: Any) -> None:
    ptx.asm("prefetch.tensormap [$0];", map)


def load(
    map: Any, at: Sequence[ptx.Int], to: Int32, barrier: Int32, multicast: Int32 | None, pair: bool
) -> None:
    """With `pair`, the barrier is the leader's, and each destination signals that of its own pair."""
    where = f"[$0], [$1, {ptx.vector('$', len(at), 3)}], [$2]"
    inputs = [to, map, barrier, *map_coordinates(at)]
    # On SM120 the cluster form is a subroutine call, and a kernel with calls loses its register budgets.
    space = "cluster" if pair or multicast is not None else "cta"
    opcode = f"cp.async.bulk.tensor.{len(at)}d.shared::{space}.global.mbarrier::complete_tx::bytes"
    if multicast is not None:
        opcode, where = f"{opcode}.multicast::cluster", f"{where}, ${len(inputs)}"
        inputs.append(Int16(multicast))
    ptx.asm(f"{opcode}{'.cta_group::2' if pair else ''} {where};", *inputs)


def prefetch_box(map: Any, at: Sequence[ptx.Int]) -> None:
    """Into L2, which is coherent: whatever is written later is what a load then sees."""
    where = f"[$0, {ptx.vector('$', len(at), 1)}]"
    opcode = f"cp.async.bulk.prefetch.tensor.{len(at)}d.L2.global"
    ptx.asm(f"{opcode} {where};", map, *map_coordinates(at))


def store(map: Any, at: Sequence[ptx.Int], source: Int32, only_if: Boolean) -> None:
    opcode = f"cp.async.bulk.tensor.{len(at)}d.global.shared::cta.bulk_group"
    where = f"[$0, {ptx.vector('$', len(at), 2)}], [$1]"
    ptx.asm(f"{opcode} {where};", map, source, *map_coordinates(at), only_if=only_if)


def map_coordinates(at: Sequence[ptx.Int]) -> list[Int32]:
    return [Int32(x) for x in at]
