"""Sparse metadata in registers, as mma.sp and wgmma.sp both take it."""

from __future__ import annotations

from dataclasses import dataclass

from cutlass import Int32, Int64

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.collectives.load import metadata
from cutebuild.spec import geometry
from cutebuild.spec.plan import Plan
from cutebuild.spec.sparsity import LINE_BYTES, lane_place


def steps_per_half(plan: Plan) -> int:
    """The MMAs that half an atom serves: two for 16- and 32-bit elements, which a selector tells apart."""
    return metadata.atom_k(plan) // 2 // plan.instruction_k


@dataclass(frozen=True)
class MetadataReader:
    ctx: Context
    first_row: Int32

    def word(self, work: Work, k: Int32, stage: Int32, row: int, step: int) -> Int32:
        """For one of a stage's MMAs, on the MMA row that starts `row` rows after the warp's first."""
        ctx, plan = self.ctx, self.ctx.plan
        atom, half = divmod(step // steps_per_half(plan), 2)
        line, byte = lane_place(ctx.lane, metadata.first_half(plan, k) + half)
        line += self.first_row + row
        if plan.metadata == "global":
            return self.from_global(work, metadata.first_atom(plan, k) + atom, work.m + line, byte)
        start = ctx.start_of("a_metadata") + stage * geometry.metadata_bytes(plan)
        return ptx.load_shared(start + (atom * geometry.cta_tile(plan)[0] + line) * LINE_BYTES + byte)[0]

    def from_global(self, work: Work, atom: Int32, line: Int32, byte: Int32) -> Int32:
        """Past the ends the values are zeros, and any metadata will do."""
        args, rows = self.ctx.args, metadata.stored_rows(self.ctx.args)
        atom = ptx.minimum(atom, ptx.divide(args["k"] - 1, metadata.atom_k(self.ctx.plan))[0])
        start = args["a_metadata"] + Int64(work.batch) * args["a_metadata_batch_pitch"]
        offset = (Int64(atom) * Int64(rows) + Int64(ptx.minimum(line, rows - 1))) * LINE_BYTES + Int64(byte)
        return ptx.load_global(start + offset, 4)[0]
