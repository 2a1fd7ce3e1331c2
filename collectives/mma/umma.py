"""Blackwell's tcgen05.mma, plain and block-scaled, for one CTA or a pair. One thread issues it."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from cutlass import Boolean, Int32, Int64, cute

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.collectives.mma import descriptors, tensor_memory
from cutebuild.collectives.mma.descriptors import OperandDescriptors
from cutebuild.collectives.pipelines import Pipeline, PipelineState
from cutebuild.spec import geometry, tmem_layout
from cutebuild.spec.abi import FORMAT_CODES

_ELEMENT_CODES = {"f16": 0, "bf16": 1, "tf32": 2, "f32": 2, "u8": 0, "s8": 1, **FORMAT_CODES}
_PACKED_FP4_CODE = 1
_ACCUMULATOR_CODES = {"f16": 0, "f32": 1, "s32": 2}
_DOUBLE_K = {"f8f6f4": 1 << 29, "mxf8f6f4": -(1 << 31), "mxf4nvf4": 1 << 3}  # by kind
# A descriptor's upper half: 8 lines of 16 bytes to a group.
UNSWIZZLED = 128 >> 4 | descriptors.TCGEN05_VERSION

Release = Callable[[PipelineState], None]
Step = Callable[[Int32, PipelineState], PipelineState]  # the body of a loop over K tiles


def instruction_descriptor(ctx: Context) -> Int32:
    """Everything but the choice of scale bytes, which changes from one MMA to the next."""
    plan = ctx.plan

    def element(operand: str) -> ptx.Int:
        format = plan.multiplied(operand)
        if plan.kind.startswith("mxf4"):
            return _PACKED_FP4_CODE
        return ctx.args[f"{operand}_format"] if format.is_dynamic else _ELEMENT_CODES[format.element]

    scale = plan.multiplied("a").mma_scale
    fixed = (
        ((scale == "ue8m0") << 23 if scale else _ACCUMULATOR_CODES[plan.acc] << 4)
        | (plan.layout_a == "col") << 15
        | (plan.layout_b == "row") << 16
        | plan.tile[1] // 8 << 17
        | plan.tile[0] // 16 << 24
    )
    if geometry.has_double_k(plan):
        fixed |= _DOUBLE_K[plan.tcgen05_kind]
    return Int32(fixed) | element("a") << 7 | element("b") << 10


def commit(ctx: Context, barrier: Int32, ranks: Int32) -> None:
    """Arrive on the barrier, in each CTA of the mask `ranks`, once this thread's MMAs are complete."""
    opcode = f"tcgen05.commit.cta_group::{ctx.plan.cta_group}.mbarrier::arrive::one.shared::cluster"
    if ctx.cluster_size == 1:
        ptx.asm(f"{opcode}.b64 [$0];", barrier)
    else:
        ptx.asm(
            f"{{\n.reg .b16 ranks;\ncvt.u16.u32 ranks, $1;\n{opcode}.multicast::cluster.b64 [$0], ranks;\n}}",
            barrier,
            ranks,
        )


@dataclass(frozen=True)
class Umma:
    ctx: Context
    tmem: Int32
    a: OperandDescriptors
    b: OperandDescriptors

    @classmethod
    def create(cls, ctx: Context, tmem: Int32) -> Umma:
        return cls(ctx, tmem, OperandDescriptors.create(ctx, "a"), OperandDescriptors.create(ctx, "b"))

    @property
    def step_k(self) -> int:
        return self.ctx.plan.instruction_k

    def multiply(
        self, work: Work, pipeline: Pipeline, pipe_state: PipelineState, acc: Int32, release: Release
    ) -> PipelineState:
        return flow.repeat(work.k_begin, work.k_end, pipe_state, self.step(work, pipeline, acc, release))

    def step(self, work: Work, pipeline: Pipeline, acc: Int32, release: Release) -> Step:
        def stage(k: Int32, pipe_state: PipelineState) -> PipelineState:
            pipeline.wait_full(pipe_state)
            tensor_memory.fence_after_sync()
            with cute.arch.elect_one():
                self.multiply_stage(work, k, pipe_state, acc)
                release(pipe_state)
            return pipeline.after(pipe_state)

        return stage

    def multiply_stage(self, work: Work, k: Int32, pipe_state: PipelineState, acc: Int32) -> None:
        """The tensor core runs copies and MMAs in order, so one set of scale columns serves every stage."""
        plan = self.ctx.plan
        for k_atom in range(geometry.scale_tile(plan, "a").k_atoms):
            self.copy_scales(pipe_state.stage, k_atom, k_atom)
        self.issue_stages(work, k, pipe_state.stage, pipe_state.stage, acc)

    def issue_stages(self, work: Work, k: Int32, of_a: Int32, of_b: Int32, acc: Int32) -> None:
        for k_offset in range(0, self.a.tile.k, self.step_k):
            operands = self.a.at(of_a, k_offset), self.b.at(of_b, k_offset)
            self.issue(work, acc, operands, k_offset, True if k_offset else k != work.k_begin)

    def copy_scales(self, stage: Int32, k_atom: int, place: int) -> None:
        """One of a stage's atoms along K, of both operands, to that place among their columns."""
        ctx, plan = self.ctx, self.ctx.plan
        for operand in "ab":
            tile, name = geometry.scale_tile(plan, operand), f"{operand}_scales"
            first = descriptors.address_field(ctx.start_of(name))
            for row_atom in range(tile.row_atoms):
                offset = (row_atom * tile.k_atoms + k_atom) * geometry.SCALE_ATOM_BYTES
                ptx.asm(
                    f"tcgen05.cp.cta_group::{plan.cta_group}.32x128b.warpx4 [$0], $1;",
                    self.scale_columns(operand, place) + 4 * row_atom,
                    descriptors.descriptor(first + stage * (tile.bytes >> 4) + (offset >> 4), UNSWIZZLED),
                )

    def scale_columns(self, operand: str, k_atom: int) -> Int32:
        plan = self.ctx.plan
        first = getattr(tmem_layout.tmem_map(plan), f"{operand}_scales")
        return self.tmem + first + 4 * k_atom * geometry.scale_tile(plan, operand).row_atoms

    def issue(
        self,
        work: Work,
        acc: Int32,
        operands: tuple[Int64 | Int32, Int64],
        k_offset: int,
        keep: Boolean | bool,
        flags: int = 0,
        metadata: Int32 | None = None,
        shift: int = 0,
    ) -> None:
        """`k_offset` counts K from the first scale in tensor memory. `flags` join the descriptor's bits.

        A is a descriptor, or an address in tensor memory. What is kept is first divided by 2 to the `shift`.
        """
        plan, format = self.ctx.plan, self.ctx.plan.multiplied("a")
        opcode = (
            f"tcgen05.mma{'.sp' if plan.sparse else ''}.cta_group::{plan.cta_group}.kind::{plan.tcgen05_kind}"
        )
        shape, scales, where = instruction_descriptor(self.ctx) | flags, [], ""
        if format.mma_scale:
            k_atom, byte = divmod(k_offset // format.block, 4)
            # A tile of 64 or 192 columns may start in the middle of an atom, 32 rows to a column.
            skipped = (work.n & 127) >> 5 if plan.tile[1] % 128 else 0
            scales = [self.scale_columns("a", k_atom), self.scale_columns("b", k_atom) + skipped]
            opcode, where = f"{opcode}.block_scale.block{format.block >> plan.sparse}", "[$5], [$6], "
            shape |= byte << 29 | byte << 4
        sparsity = f"[${5 + len(scales)}], " if plan.sparse else ""
        a = "[$1]" if isinstance(operands[0], Int32) else "$1"
        ptx.asm(
            "{\n.reg .pred keep;\nsetp.ne.b32 keep, $4, 0;\n"
            f"{opcode} [$0], {a}, $2, {sparsity}$3, {where}keep{f', {shift}' if shift else ''};\n}}",
            acc,
            *operands,
            shape,
            Int32(keep),
            *scales,
            *([metadata] if plan.sparse else []),
        )
