"""tcgen05.mma.sp, plain and block-scaled. A's metadata goes through tensor memory, as scales do."""

from __future__ import annotations

from cutlass import Int32

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Work
from cutebuild.collectives.load.metadata import atom_k, first_half
from cutebuild.collectives.mma import descriptors
from cutebuild.collectives.mma.umma import UNSWIZZLED, Umma
from cutebuild.collectives.pipelines import PipelineState
from cutebuild.spec import geometry, tmem_layout
from cutebuild.spec.sparsity import ATOM_ROWS, LINE_BYTES, pattern_of

_SPARSE = 1 << 2  # in the instruction descriptor, above the selector
_SINGLE_FP4 = 1 << 12  # its sparsity version: the metadata names elements, not pairs


class SparseUmma(Umma):
    def multiply_stage(self, work: Work, k: Int32, pipe_state: PipelineState, acc: Int32) -> None:
        """An atom of metadata is four columns. An MMA takes two or four, or selects one of two."""
        plan, stage = self.ctx.plan, pipe_state.stage
        columns = self.tmem + tmem_layout.tmem_map(plan).a_metadata
        flags = _SPARSE | (_SINGLE_FP4 if plan.kind.startswith("mxf4") and pattern_of(plan) == "2:4" else 0)
        self.copy_metadata(stage, columns)
        for k_atom in range(geometry.scale_tile(plan, "a").k_atoms):
            self.copy_scales(stage, k_atom, k_atom)
        for k_offset in range(0, plan.tile[2], plan.instruction_k):
            half, selector = divmod(4 * k_offset // atom_k(plan), 2)
            operands = self.a.at(stage, k_offset // 2), self.b.at(stage, k_offset)
            keep = True if k_offset else k != work.k_begin
            metadata = columns + 2 * (first_half(plan, k) + half)
            self.issue(work, acc, operands, k_offset, keep, flags | selector, metadata)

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
