"""Shared-memory matrix descriptors, which wgmma and tcgen05 lay out alike."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32, Int64

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Context
from cutebuild.spec import geometry, widening

_SWIZZLE_CODES = {16: 0, 128: 2, 64: 4, 32: 6}
_WIDE_ATOM_CODE = 1
TCGEN05_VERSION = 1 << 14


def address_field(address: Int32) -> Int32:
    """Drop the cluster rank, which a shared address carries in its upper bits, and count in 16 bytes."""
    return (address & 0x7FFFF) >> 4


def descriptor(low: Int32, high: int) -> Int64:
    return ptx.pure(Int64, f"mov.b64 #0, {{ $0, {high:#x} }};", low)


@dataclass(frozen=True)
class OperandDescriptors:
    """The descriptors of one operand's pipeline of stages, from row `first_row` of its tile on."""

    tile: geometry.OperandTile
    low: Int32
    high: int

    @staticmethod
    def create(ctx: Context, operand: str, first_row: ptx.Int = 0) -> OperandDescriptors:
        wide = widening.converted_tile(ctx.plan, operand)
        tile, region = (
            wide or geometry.operand_tile(ctx.plan, operand),
            f"{operand}_converted" if wide else operand,
        )
        line_group = (4 if tile.wide_atoms else 8) * tile.swizzle_bytes
        if tile.k_major:
            leading, stride = 16, line_group
        elif tile.swizzle_bytes == 16:
            leading, stride = line_group, tile.panel_bytes
        else:
            leading, stride = tile.panel_bytes, line_group
        swizzle = _WIDE_ATOM_CODE if tile.wide_atoms else _SWIZZLE_CODES[tile.swizzle_bytes]
        version = TCGEN05_VERSION if ctx.plan.mma == "tcgen05" else 0
        start = ctx.start_of(region) + _row_offset(tile, first_row)
        return OperandDescriptors(
            tile, address_field(start) + (leading << 12), stride >> 4 | version | swizzle << 29
        )

    def at(self, stage: Int32, k: int, row: int = 0) -> Int64:
        """The matrix that starts at element `k` and row `row` of a stage."""
        tile = self.tile
        panel, byte = divmod(k * tile.smem_bits // 8, tile.swizzle_bytes)
        offset = _row_offset(tile, row) + (
            panel * tile.panel_bytes + byte if tile.k_major else k * tile.swizzle_bytes
        )
        return descriptor(self.low + stage * (tile.bytes >> 4) + (offset >> 4), self.high)


def _row_offset(tile: geometry.OperandTile, row: ptx.Int) -> ptx.Int:
    """In an MN-major tile the row must be the first of a panel."""
    return row * (tile.swizzle_bytes if tile.k_major else tile.k * tile.smem_bits // 8)
