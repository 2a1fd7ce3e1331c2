"""Sparse metadata in registers, as mma.sp and wgmma.sp both take it."""

from __future__ import annotations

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


def metadata_word(ctx: Context, work: Work, k: Int32, stage: Int32, row: Int32, step: int) -> Int32:
    """For one of a stage's MMAs, on the MMA row that starts at that row of the tile."""
    plan = ctx.plan
    atom, half = divmod(step // steps_per_half(plan), 2)
    line, byte = lane_place(ctx.lane, metadata.first_half(plan, k) + half)
    line += row
    if plan.metadata == "global":
        return _from_global(ctx, work, metadata.first_atom(plan, k) + atom, work.m + line, byte)
    start = ctx.start_of("a_metadata") + stage * geometry.metadata_bytes(plan)
    return ptx.load_shared(start + (atom * geometry.cta_tile(plan)[0] + line) * LINE_BYTES + byte)[0]


def _from_global(ctx: Context, work: Work, atom: Int32, line: Int32, byte: Int32) -> Int32:
    """Past the ends the values are zeros, and any metadata will do."""
    args, rows = ctx.args, metadata.stored_rows(ctx.args)
    atom = ptx.minimum(atom, ptx.divide(args["k"] - 1, metadata.atom_k(ctx.plan))[0])
    start = args["a_metadata"] + Int64(work.batch) * args["a_metadata_batch_pitch"]
    offset = (Int64(atom) * Int64(rows) + Int64(ptx.minimum(line, rows - 1))) * LINE_BYTES + Int64(byte)
    return ptx.load_global(start + offset, 4)[0]
