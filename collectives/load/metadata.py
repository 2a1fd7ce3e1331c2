"""The feed of a sparse A's metadata, which lies as [atoms along K, rows, 16 bytes] in both memories."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from cutlass import Int32, Int64

from cutebuild.collectives import ptx, tensor_maps
from cutebuild.collectives.contracts import Arguments, Context, Work
from cutebuild.spec import geometry, sparsity
from cutebuild.spec.plan import Plan

MMA_ROW_BYTES = sparsity.MMA_ROW_HEIGHT * sparsity.LINE_BYTES


def atom_k(plan: Plan) -> int:
    return sparsity.atom_k(sparsity.pattern_of(plan))


def stored_rows(args: Arguments) -> Int32:
    return ptx.ceil_divide(args["m"], sparsity.ATOM_ROWS) * sparsity.ATOM_ROWS


def stored_k(plan: Plan, args: Arguments) -> Int32:
    """The values in a row of A: half of K, once that is padded."""
    unit = sparsity.padding(geometry.operand_tile(plan, "a").bits, sparsity.pattern_of(plan))
    return ptx.ceil_divide(args["k"], unit) * (unit // 2)


def first_atom(plan: Plan, k: Int32) -> Int32:
    return k >> 1 if plan.tile[2] < atom_k(plan) else k * geometry.metadata_atoms(plan)


def first_half(plan: Plan, k: Int32) -> ptx.Int:
    """Which half of its first atom a K tile starts in."""
    return k & 1 if plan.tile[2] < atom_k(plan) else 0


@dataclass(frozen=True)
class MetadataFeed:
    plan: Plan
    sharers: int
    name = "a_metadata"
    operand = "a"

    @property
    def mma_rows(self) -> int:
        return geometry.cta_tile(self.plan)[0] // sparsity.MMA_ROW_HEIGHT

    @property
    def slices(self) -> int:
        return geometry.largest_divisor(self.mma_rows, self.sharers)

    @property
    def stage_bytes(self) -> int:
        return geometry.metadata_bytes(self.plan)

    @property
    def transaction_bytes(self) -> int:
        return self.stage_bytes

    def tensor(self, args: Arguments) -> tensor_maps.Tiled:
        rows = stored_rows(args)
        return tensor_maps.Tiled(
            args[self.name],
            "u32",
            (MMA_ROW_BYTES // 4, rows >> 4, ptx.ceil_divide(args["k"], atom_k(self.plan))),
            (MMA_ROW_BYTES, Int64(rows) * sparsity.LINE_BYTES),
            (MMA_ROW_BYTES // 4, self.mma_rows // self.slices, 1),
            (args["batches"], args[f"{self.name}_batch_pitch"]),
        )

    def boxes(
        self, ctx: Context, work: Work, k: Int32, slice: ptx.Int
    ) -> Iterator[tuple[ptx.Int, tuple[ptx.Int, ...]]]:
        batch = tensor_maps.batch_coordinate(work.batch, ctx.args[f"{self.name}_batch_pitch"])
        mma_row = slice * (self.mma_rows // self.slices)
        for atom in range(geometry.metadata_atoms(self.plan)):
            at = 0, (work.m >> 4) + mma_row, first_atom(self.plan, k) + atom, batch
            yield (atom * self.mma_rows + mma_row) * MMA_ROW_BYTES, at
