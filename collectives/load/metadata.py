"""The feed of a sparse A's metadata, which lies as [atoms along K, rows, 16 bytes] in both memories."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64

from cutebuild.collectives import ptx, tensor_maps
from cutebuild.collectives.contracts import Arguments, Context, Work
from cutebuild.spec import geometry, sparsity
from cutebuild.spec.plan import Plan

STRIP_BYTES = sparsity.STRIP_ROWS * sparsity.LINE_BYTES


def atom_depth(plan: Plan) -> int:
    return sparsity.atom_depth(sparsity.pattern_of(plan.kind))


def stored_rows(args: Arguments) -> Int32:
    return ptx.ceil_divide(args["m"], sparsity.ATOM_ROWS) * sparsity.ATOM_ROWS


def stored_depth(plan: Plan, args: Arguments) -> Int32:
    """The values in a row of A: half of K, once that is padded."""
    unit = sparsity.padding(geometry.operand_tile(plan, "a").bits, sparsity.pattern_of(plan.kind))
    return ptx.ceil_divide(args["k"], unit) * (unit // 2)


def first_atom(plan: Plan, k: Int32) -> Int32:
    return k >> 1 if plan.tile[2] < atom_depth(plan) else k * geometry.metadata_atoms(plan)


def first_half(plan: Plan, k: Int32) -> ptx.Int:
    """Which half of its first atom a K tile starts in."""
    return k & 1 if plan.tile[2] < atom_depth(plan) else 0


@dataclass(frozen=True)
class MetadataFeed:
    plan: Plan
    sharers: int
    name = "a_metadata"
    operand = "a"

    @property
    def strips(self) -> int:
        return geometry.cta_tile(self.plan)[0] // sparsity.STRIP_ROWS

    @property
    def slices(self) -> int:
        return geometry.largest_divisor(self.strips, self.sharers)

    @property
    def stage_bytes(self) -> int:
        return geometry.metadata_bytes(self.plan)

    @property
    def transaction_bytes(self) -> int:
        return self.stage_bytes

    def tensor_map(self, args: Arguments) -> Any:
        rows = stored_rows(args)
        return tensor_maps.batched_map(
            args[self.name],
            "u32",
            (STRIP_BYTES // 4, rows >> 4, ptx.ceil_divide(args["k"], atom_depth(self.plan))),
            (STRIP_BYTES, Int64(rows) * sparsity.LINE_BYTES),
            (STRIP_BYTES // 4, self.strips // self.slices, 1),
            (args["batches"], args[f"{self.name}_batch_pitch"]),
        )

    def boxes(
        self, ctx: Context, work: Work, k: Int32, slice: ptx.Int
    ) -> Iterator[tuple[ptx.Int, tuple[ptx.Int, ...]]]:
        batch = tensor_maps.batch_coordinate(work.batch, ctx.args[f"{self.name}_batch_pitch"])
        strip = slice * (self.strips // self.slices)
        for atom in range(geometry.metadata_atoms(self.plan)):
            at = 0, (work.m >> 4) + strip, first_atom(self.plan, k) + atom, batch
            yield (atom * self.strips + strip) * STRIP_BYTES, at
