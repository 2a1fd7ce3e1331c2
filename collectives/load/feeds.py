"""Feeds: how A, B and their block scales are cut into TMA boxes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from math import gcd
from typing import Any, Protocol

from cutlass import Int32, Int64

from cutebuild.collectives import ptx, tensor_maps
from cutebuild.collectives.contracts import Arguments, Context, Work, row_of_b, rows_of
from cutebuild.collectives.load.metadata import MetadataFeed, stored_k
from cutebuild.spec import geometry, operands
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.geometry import largest_divisor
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

    def tensor_map(self, args: Arguments) -> Any: ...

    def boxes(self, ctx: Context, work: Work, k: Int32, slice: ptx.Int) -> Iterator[Box]: ...


def sharers(plan: Plan, operand: str) -> int:
    """How many CTAs of a cluster read the same tile of an operand."""
    return plan.cluster[1] if operand == "a" else plan.cluster[0] // plan.cta_group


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
    def _unit_bits(self) -> int:
        """The shared memory that one coordinate step covers. Packed FP4 travels as bytes."""
        return max(8, self.tile.smem_bits)

    def tensor_map(self, args: Arguments, box_lines: Int32 | None = None) -> Any:
        tile, name = self.tile, self.operand
        unit = {32: "tf32", 16: "u16"}.get(tile.bits, "u8")
        if tile.smem_bits != tile.bits:
            unit = f"unpack{tile.bits}"
        k = stored_k(self.plan, args) if self.plan.sparse and name == "a" else args["k"]
        along, lines = (k, rows_of(args, name)) if tile.k_major else (rows_of(args, name), k)
        address, pitch = args[name], args[f"{name}_pitch"]
        batches = args["batches"], args[f"{name}_batch_pitch"]
        if self.plan.group_by == "k":  # see `boxes`
            lines, batches = tile.k, (lines, pitch)
        return tensor_maps.batched_map(
            address,
            unit,
            (ptx.ceil_divide(along, self._unit_bits // tile.smem_bits), lines),
            (pitch,),
            (tile.swizzle_bytes * 8 // self._unit_bits, self.box_lines if box_lines is None else box_lines),
            batches,
            tile.swizzle_bytes,
            tile.wide_atoms,
        )

    def boxes(self, ctx: Context, work: Work, k: Int32, slice: ptx.Int) -> Iterator[Box]:
        tile, units = self.tile, self.tile.swizzle_bytes * 8 // self._unit_bits
        batch = tensor_maps.batch_coordinate(work.batch, ctx.args[f"{self.operand}_batch_pitch"])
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


@dataclass(frozen=True)
class ScaleFeed:
    """Scales arrive as whole atoms of the 128x4 layout: those that the tile's rows lie in."""

    plan: Plan
    operand: str

    @property
    def name(self) -> str:
        return f"{self.operand}_scales"

    @property
    def tile(self) -> geometry.ScaleTile:
        return geometry.scale_tile(self.plan, self.operand)

    @property
    def atom_k(self) -> int:
        return FORMATS[getattr(self.plan, self.operand)].atom_k

    @property
    def slices(self) -> int:
        return largest_divisor(self.tile.k_atoms, sharers(self.plan, self.operand))

    @property
    def stage_bytes(self) -> int:
        return self.tile.bytes

    @property
    def transaction_bytes(self) -> int:
        return self.tile.bytes

    def tensor_map(self, args: Arguments) -> Any:
        atom = geometry.SCALE_ATOM_BYTES
        k_atoms = ptx.ceil_divide(args["k"], self.atom_k)
        rows = rows_of(args, self.operand)
        if geometry.in_halves(self.plan, self.operand):
            rows = args["up_scale_row"] + (rows >> 1)
        return tensor_maps.batched_map(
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
            starts = [work.n >> 1, (work.n >> 1) + ctx.args["up_scale_row"]]
        batch = tensor_maps.batch_coordinate(work.batch, ctx.args[f"{self.name}_batch_pitch"])
        k_atom = slice * (tile.k_atoms // self.slices)
        stages_per_atom = geometry.ceil_div(self.atom_k, geometry.stage_k(self.plan))
        k = k >> stages_per_atom.bit_length() - 1
        for row_atom in range(tile.row_atoms):
            offset = (row_atom * tile.k_atoms + k_atom) * geometry.SCALE_ATOM_BYTES
            run, within = divmod(row_atom, tile.row_atoms // len(starts))
            first = ptx.divide(starts[run], geometry.SCALE_ATOM_ROWS)[0]
            yield offset, (0, k * tile.k_atoms + k_atom, first + within, batch)


def feeds(plan: Plan) -> list[Feed]:
    """One for each of the operands' tensors that has a buffer in the stages."""
    makers: dict[str, Any] = {
        "data": OperandFeed,
        "scales": ScaleFeed,
        "metadata": lambda _, x: MetadataFeed(plan, sharers(plan, x)),
    }
    staged = {buffer.name for buffer in TmaLoader().shared_memory(plan)}
    tensors = [(each, x) for x in "ab" for each in operands.tensors_of(plan, x) if each.name(x) in staged]
    return [make(plan, x) for field, make in makers.items() for each, x in tensors if each.field == field]
