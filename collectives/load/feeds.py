"""Feeds: how A, B and their block scales are cut into boxes, which TMA or lanes then copy."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd
from typing import Any, Protocol

from cutlass import Int32, Int64

from cutebuild.collectives import ptx, tensor_maps
from cutebuild.collectives.contracts import Arguments, Context, Work, row_of_b, rows_of
from cutebuild.collectives.load.metadata import MetadataFeed, stored_k
from cutebuild.collectives.tensor_maps import Tiled
from cutebuild.spec import geometry, indexing, operands
from cutebuild.spec.formats import FORMATS, WHOLE_ROW
from cutebuild.spec.geometry import largest_divisor
from cutebuild.spec.indexing import sharers
from cutebuild.spec.parts.loaders import TmaLoader
from cutebuild.spec.plan import Plan

Box = tuple[ptx.Int, tuple[ptx.Int, ...]]  # an offset into the stage, and coordinates in the map


class Feed(Protocol):
    """One tensor's part of a stage. The CTAs that need the same part each fetch a slice for them all."""

    @property
    def name(self) -> str: ...
    @property
    def operand(self) -> str: ...
    @property
    def slices(self) -> int: ...
    @property
    def stage_bytes(self) -> int: ...
    @property
    def transaction_bytes(self) -> int: ...

    def tensor(self, args: Arguments) -> Tiled: ...

    def boxes(self, ctx: Context, work: Work, k: Int32, slice: ptx.Int) -> Iterator[Box]: ...


@dataclass(frozen=True)
class OperandFeed:
    plan: Plan
    operand: str

    @property
    def name(self) -> str:
        return self.operand

    @property
    def tile(self) -> geometry.OperandTile:
        return geometry.operand_tile(self.plan, self.operand)

    @property
    def slices(self) -> int:
        return largest_divisor(self.tile.lines // 8, sharers(self.plan, self.operand))

    @property
    def stage_bytes(self) -> int:
        return self.tile.bytes

    @property
    def transaction_bytes(self) -> int:
        return self.tile.transaction_bytes

    @property
    def box_lines(self) -> int:
        lines = gcd(self.tile.lines // self.slices, self.tile.run if self.tile.k_major else 0)
        return 8 * largest_divisor(lines // 8, 32)

    @property
    def _unit(self) -> str:
        bits = self.tile.bits
        if self.tile.smem_bits != bits:
            return f"unpack{bits}"
        return "tf32" if bits == 32 and not self.plan.is_split else f"u{max(bits, 8)}"

    @property
    def _unit_bits(self) -> int:
        """The shared memory that one coordinate step covers. Packed FP4 travels as bytes."""
        return max(8, self.tile.smem_bits)

    def tensor(self, args: Arguments, box_lines: Int32 | None = None) -> Tiled:
        tile, name, rows = self.tile, self.name, rows_of(args, self.operand)
        k = stored_k(self.plan, args) if self.plan.sparse and name == "a" else args["k"]
        along, lines = (k, rows) if tile.k_major else (rows, k)
        address, pitch = args[name], args[f"{name}_pitch"]
        batches = args["batches"], args[f"{name}_batch_pitch"]
        if self.plan.group_by == "k":  # see `boxes`
            lines, batches = tile.k, (lines, pitch)
        return Tiled(
            address,
            self._unit,
            (ptx.ceil_divide(along, self._unit_bits // tile.smem_bits), lines),
            (pitch,),
            (tile.swizzle_bytes * 8 // self._unit_bits, self.box_lines if box_lines is None else box_lines),
            batches,
            tile.swizzle_bytes,
            tile.wide_atoms,
        )

    def boxes(self, ctx: Context, work: Work, k: Int32, slice: ptx.Int) -> Iterator[Box]:
        tile, units = self.tile, self.tile.swizzle_bytes * 8 // self._unit_bits
        batch = tensor_maps.batch_coordinate(work.batch, ctx.args[f"{self.name}_batch_pitch"])
        first_k = k * (tile.panels * units if tile.k_major else tile.k)
        if self.plan.group_by == "k":
            # The map is one stage of lines at every K. A group's last box starts before its stage does, by
            # as many lines as the group lacks, and TMA fills those with zeros in both operands.
            start = work.bounds[0] + first_k
            lines = ptx.maximum(ptx.minimum(work.bounds[1] - start, tile.k), 0)
            first_k, batch = lines - tile.k, start
        slice_lines = tile.lines // self.slices
        for panel in range(tile.panels):
            for piece in range(0, slice_lines, self.box_lines):
                line = slice * slice_lines + piece
                if tile.k_major:
                    at = first_k + panel * units, self.row(ctx, work, line)
                else:
                    at = self.row(ctx, work, panel * units), first_k + line
                yield panel * tile.panel_bytes + line * tile.swizzle_bytes, (*at, batch)

    def row(self, ctx: Context, work: Work, offset: ptx.Int) -> Int32:
        """Where a row of this CTA's tile comes from."""
        if self.operand == "a":
            return work.m + offset
        return row_of_b(ctx, work, offset + (ctx.rank & self.plan.cta_group - 1) * self.tile.rows)


class ImaginaryFeed(OperandFeed):
    """The second plane of a planar complex operand."""

    @property
    def name(self) -> str:
        return f"{self.operand}_imag"


class AlternatingFeed(OperandFeed):
    """An A of gate and up in halves. The map has an axis for the half, so a box takes them row by row."""

    @property
    def box_lines(self) -> int:
        return 8 * largest_divisor(self.tile.lines // self.slices // 8, 32)

    def tensor(self, args: Arguments, box_lines: Int32 | None = None) -> Tiled:
        tile, rows, pitch = self.tile, args["m"] >> 1, args["a_pitch"]
        return Tiled(
            args["a"],
            self._unit,
            (ptx.ceil_divide(args["k"], self._unit_bits // tile.smem_bits), 2, rows),
            (Int64(rows) * pitch, pitch),
            (tile.swizzle_bytes * 8 // self._unit_bits, 2, self.box_lines // 2),
            (args["batches"], args["a_batch_pitch"]),
            tile.swizzle_bytes,
        )

    def boxes(self, ctx: Context, work: Work, k: Int32, slice: ptx.Int) -> Iterator[Box]:
        for offset, (along, row, batch) in super().boxes(ctx, work, k, slice):
            yield offset, (along, 0, row >> 1, batch)


def first_scale_atom(plan: Plan, operand: str, k: Int32) -> ptx.Int:
    """Along K, the one that a stage starts in."""
    format, depth = FORMATS[getattr(plan, operand)], geometry.stage_k(plan)
    if format.block == WHOLE_ROW:
        return 0
    common = gcd(depth, format.atom_k)
    return ptx.divide(k * (depth // common), format.atom_k // common)[0]


@dataclass(frozen=True)
class ScaleFeed:
    """Scales arrive as whole atoms of the 128x4 layout: those that the tile's rows and a stage's K lie in."""

    plan: Plan
    operand: str

    @property
    def name(self) -> str:
        return f"{self.operand}_scales"

    @property
    def tile(self) -> geometry.ScaleTile:
        return geometry.scale_tile(self.plan, self.operand)

    @property
    def slices(self) -> int:
        return largest_divisor(self.tile.k_atoms, sharers(self.plan, self.operand))

    @property
    def stage_bytes(self) -> int:
        return self.tile.bytes

    @property
    def transaction_bytes(self) -> int:
        return self.tile.bytes

    def tensor(self, args: Arguments) -> Tiled:
        atom, format = geometry.SCALE_ATOM_BYTES, FORMATS[getattr(self.plan, self.operand)]
        k_atoms = 1 if format.block == WHOLE_ROW else ptx.ceil_divide(args["k"], format.atom_k)
        rows = rows_of(args, self.operand)
        if geometry.in_halves(self.plan, self.operand):
            rows = args["up_scale_row"] + (rows >> 1)
        return Tiled(
            args[self.name],
            "u32",
            (atom // 4, k_atoms, ptx.ceil_divide(rows, geometry.SCALE_ATOM_ROWS)),
            (atom, Int64(k_atoms) * atom),
            (atom // 4, self.tile.k_atoms // self.slices, 1),
            (args["batches"], args[f"{self.name}_batch_pitch"]),
        )

    def boxes(self, ctx: Context, work: Work, k: Int32, slice: ptx.Int) -> Iterator[Box]:
        tile = self.tile
        starts = [work.m if self.operand == "a" else work.n]
        if geometry.in_halves(self.plan, self.operand):
            starts = [starts[0] >> 1, (starts[0] >> 1) + ctx.args["up_scale_row"]]
        batch = tensor_maps.batch_coordinate(work.batch, ctx.args[f"{self.name}_batch_pitch"])
        k_atom = slice * (tile.k_atoms // self.slices)
        along_k = first_scale_atom(self.plan, self.operand, k) + k_atom
        for row_atom in range(tile.row_atoms):
            offset = (row_atom * tile.k_atoms + k_atom) * geometry.SCALE_ATOM_BYTES
            run, within = divmod(row_atom, tile.row_atoms // len(starts))
            first = ptx.divide(starts[run], geometry.SCALE_ATOM_ROWS)[0]
            yield offset, (0, along_k, first + within, batch)


def feeds(plan: Plan) -> list[Feed]:
    """One for each of the operands' tensors that has a buffer in the stages, and is not gathered."""
    makers: dict[str, Any] = {
        "data": lambda _, x: (AlternatingFeed if x == "a" and geometry.in_halves(plan, x) else OperandFeed)(
            plan, x
        ),
        "imag": ImaginaryFeed,
        "scales": ScaleFeed,
        "metadata": lambda _, x: MetadataFeed(plan, sharers(plan, x)),
    }
    staged = {buffer.name for buffer in TmaLoader().shared_memory(plan)}
    whole = [x for x in "ab" if x not in indexing.gathered(plan)]
    tensors = [(each, x) for x in whole for each in operands.tensors_of(plan, x) if each.name(x) in staged]
    return [make(plan, x) for field, make in makers.items() for each, x in tensors if each.field == field]
