"""tcgen05.mma.sp, plain and block-scaled. A's metadata goes through tensor memory, as scales do."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Work
from cutebuild.collectives.load.metadata import first_half
from cutebuild.collectives.mma import descriptors
from cutebuild.collectives.mma.metadata import steps_per_half
from cutebuild.collectives.mma.umma import UNSWIZZLED, Umma
from cutebuild.collectives.pipelines import PipelineState
from cutebuild.spec import geometry
from cutebuild.spec.sparsity import ATOM_ROWS, LINE_BYTES

_SPARSE = 1 << 2  # in the instruction descriptor, above the selector


@dataclass(frozen=True)
class SparseUmma(Umma):
    def multiply_stage(self, work: Work, k: Int32, pipe_state: PipelineState, acc: Int32) -> None:
        """An atom of metadata is four columns. An MMA names two, and with wide elements selects one."""
        plan, stage = self.ctx.plan, pipe_state.stage
        columns = self.tmem + geometry.tmem_map(plan).a_metadata
        self.copy_metadata(stage, columns)
        for k_atom in range(geometry.scale_tile(plan, "a").k_atoms):
            self.copy_scales(stage, k_atom, k_atom)
        for step, k_offset in enumerate(range(0, plan.tile[2], plan.instruction_k)):
            half, selector = divmod(step, steps_per_half(plan))
            operands = self.a.at(stage, k_offset // 2), self.b.at(stage, k_offset)
            keep = True if k_offset else k != work.k_begin
            metadata = columns + 2 * (first_half(plan, k) + half)
            self.issue(work, acc, operands, k_offset, keep, _SPARSE | selector, metadata)

    def copy_metadata(self, stage: Int32, columns: Int32) -> None:
        ctx, plan = self.ctx, self.ctx.plan
        first = descriptors.address_field(ctx.start_of("a_metadata"))
        first += stage * (geometry.metadata_bytes(plan) >> 4)
        for atom in range(geometry.metadata_atoms(plan)):
            ptx.asm(
                f"tcgen05.cp.cta_group::{plan.cta_group}.128x128b [$0], $1;",
                columns + 4 * atom,
                descriptors.descriptor(first + (atom * ATOM_ROWS * LINE_BYTES >> 4), UNSWIZZLED),
            )
