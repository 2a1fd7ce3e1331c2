"""Warp-level MMA (mma.sync), plain and block-scaled: the math of Ampere, Ada and SM120."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from cutlass import Int32

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.contracts import Context, Place, Work
from cutebuild.collectives.mma.metadata import steps_per_half
from cutebuild.collectives.mma.registers import RegisterTile
from cutebuild.collectives.mma.wgmma import mma_elements
from cutebuild.collectives.pipelines import Consumer, PipelineState
from cutebuild.spec import geometry
from cutebuild.spec.formats import FORMATS

UNIT_SCALES = 0x7F7F7F7F  # four times 1.0 in ue8m0


class Fragment(NamedTuple):
    """One instruction's depth of an operand: its registers, and a word of scales, for each block of rows."""

    registers: tuple[Int32, ...]
    scales: tuple[Int32, ...]
    metadata: tuple[Int32, ...] = ()  # of a sparse A


@dataclass(frozen=True)
class FragmentReader:
    """Reads a warp's rows of one operand. A block is 16 rows of A or 8 of B."""

    ctx: Context
    operand: str
    first_row: Int32
    rows: int

    def read(self, work: Work, k: Int32, stage: Int32, step: int, previous: Fragment | None) -> Fragment:
        registers = self.registers(stage, step)
        format = FORMATS[getattr(self.ctx.plan, self.operand)]
        atom, byte = divmod(step * self.ctx.plan.instruction_k // format.block, 4)
        if format.mma_scale is None:
            return Fragment(registers, ())
        return Fragment(registers, previous.scales if byte and previous else self.scales(work, stage, atom))

    def registers(self, stage: Int32, step: int) -> tuple[Int32, ...]:
        return tuple(x for row in range(0, self.rows, 16) for x in self.matrices(stage, step, row))

    def matrices(self, stage: Int32, step: int, row: int) -> tuple[Int32, ...]:
        """16 rows (or a last 8) by 32 bytes, as the 8 x 16-byte matrices that the instruction lists."""
        ctx, lane = self.ctx, self.ctx.lane
        tile = geometry.operand_tile(ctx.plan, self.operand)
        count = 4 if self.rows - row >= 16 else 2
        low, high = lane >> 3 & 1, (lane >> 4) * (count == 4)
        row_half, k_half = (low, high) if self.operand == "a" else (high, low)
        first_row = self.first_row + 8 * row_half
        if tile.k_major:
            panel, byte = divmod(32 * step, tile.swizzle_bytes)
            varying = ptx.swizzled(first_row + (lane & 7), byte + 16 * k_half, tile.swizzle_bytes)
            fixed = panel * tile.panel_bytes + row * tile.swizzle_bytes
        else:
            panels, bytes = ptx.divide(2 * (first_row + row), tile.swizzle_bytes)
            varying = panels * tile.panel_bytes + ptx.swizzled(
                8 * k_half + (lane & 7), bytes, tile.swizzle_bytes
            )
            fixed = 16 * step * tile.swizzle_bytes
        form = f"m8n8.x{count}{'' if tile.k_major else '.trans'}.shared.b16"
        if tile.smem_bits != tile.bits:
            form = f"m8n16.x{count}.shared.b8x16.{'b4x16_p64' if tile.bits == 4 else 'b6x16_p32'}"
        base = ctx.start_of(self.operand) + varying + stage * tile.bytes
        text = f"ldmatrix.sync.aligned.{form} {ptx.vector('#', count)}, [$0+{fixed}];"
        words = ptx.asm(text, base, out=[Int32] * count)
        if ctx.plan.kind == "tf32" and self.operand in ctx.plan.cp_async:  # TMA would have rounded them
            return tuple(map(ptx.rounded_to_tf32, words))
        # ldmatrix leaves FP4 in the low bits of each byte, and the MMA looks for it in bits 2 to 5.
        return tuple(word << 2 for word in words) if (tile.bits, tile.smem_bits) == (4, 8) else words

    def scales(self, work: Work, stage: Int32, k_atom: int) -> tuple[Int32, ...]:
        """Lane 4g supplies the scales of a block's row g, and for A lane 4g + 1 those of row g + 8."""
        ctx, is_a = self.ctx, self.operand == "a"
        tile = geometry.scale_tile(ctx.plan, self.operand)
        base = ctx.start_of(f"{self.operand}_scales") + stage * tile.bytes
        halved = int(geometry.in_halves(ctx.plan, self.operand))  # then each half has its own atoms
        start = (work.m if is_a else work.n) >> halved & 127
        if (geometry.cta_tile(ctx.plan)[not is_a] >> halved) % 128 == 0:
            start = 0
        own, half_rows = (ctx.lane >> 2) + (8 * (ctx.lane & 1) if is_a else 0), 128 * tile.row_atoms >> halved
        if is_a and halved:  # its rows come from the halves in turn
            own = (own >> 1) + (own & 1) * half_rows
        first = start + (self.first_row >> halved) + own

        # Rows 32 apart have their words side by side, so a warp with whole runs of 64 loads them in pairs.
        run = 64 if isinstance(start, int) and (self.rows >> halved) % 64 == 0 else 32

        @cache
        def words(offset: int) -> tuple[Int32, ...]:
            row = first + offset
            atom = (row >> 7) * tile.k_atoms + k_atom
            place = atom * geometry.SCALE_ATOM_BYTES + geometry.place_in_scale_atom(row)
            return ptx.load_shared(base + place, run // 8)

        halves = [0] if is_a else range(0, 128 * tile.row_atoms, half_rows)
        rows = range(0, self.rows >> halved, 16 >> halved if is_a else 8)
        return tuple(words(half + row - (row % run & 32))[row % run >> 5] for half in halves for row in rows)


Fragments = tuple[Fragment, Fragment]


@dataclass(frozen=True)
class WarpMma:
    """Reads each step's fragments one step ahead of its MMAs, across the ends of stages too."""

    ctx: Context
    acc: RegisterTile
    place: Place
    readers = FragmentReader, FragmentReader

    @classmethod
    def create(cls, ctx: Context, warp: Int32) -> WarpMma:
        return cls(ctx, RegisterTile.of_warp(ctx, "acc", ctx.plan.acc), Place.of(ctx.plan, warp))

    @property
    def steps(self) -> int:
        return self.ctx.plan.tile[2] // self.ctx.plan.instruction_k

    def multiply(
        self,
        work: Work,
        stages: Consumer,
        pipe_state: PipelineState,
        summed: Callable[[Int32], None] = lambda k: None,
    ) -> PipelineState:
        """`summed` runs after the last MMA of each K tile."""
        steps = self.steps
        a = self.readers[0](self.ctx, "a", self.place.row, 16 * self.acc.mma_rows)
        b = self.readers[1](self.ctx, "b", self.place.column, self.acc.columns)

        def read(k: Int32, stage: Int32, step: int, before: Sequence[Fragment | None]) -> Fragments:
            return a.read(work, k, stage, step, before[0]), b.read(work, k, stage, step, before[1])

        def first_step(k: Int32, pipe_state: PipelineState) -> Fragments:
            stages.pipeline.wait_full(pipe_state)
            return read(k, pipe_state.stage, 0, (None, None))

        def all_but_last_step(k: Int32, pipe_state: PipelineState, now: Fragments) -> Fragments:
            for step in range(1, steps):
                ahead = read(k, pipe_state.stage, step, now)
                self.issue(step - 1, *now)
                now = ahead
            stages.after_reads().release(pipe_state, None)
            return now

        def stage(k: Int32, state: tuple[PipelineState, Fragments]) -> tuple[PipelineState, Fragments]:
            last = all_but_last_step(k - 1, *state)
            pipe_state = stages.pipeline.after(state[0])
            ahead = first_step(k, pipe_state)
            self.issue(steps - 1, *last)
            summed(k - 1)
            return pipe_state, ahead

        self.acc.clear()
        first = first_step(work.k_begin, pipe_state)
        pipe_state, fragments = flow.repeat(work.k_begin + 1, work.k_end, (pipe_state, first), stage)
        stages.issued()
        self.issue(steps - 1, *all_but_last_step(work.k_end - 1, pipe_state, fragments))
        summed(work.k_end - 1)
        return stages.pipeline.after(pipe_state)

    def issue(self, step: int, a: Fragment, b: Fragment) -> None:
        plan, blocks = self.ctx.plan, self.acc.columns // 8
        byte = step * plan.instruction_k // FORMATS[plan.a].block % 4 if a.scales else 0
        count = len(b.registers) // blocks  # B's registers in one MMA
        rest = f", $8, {step % steps_per_half(plan)}" if plan.sparse else ""
        first = 4 + count + plan.sparse
        scaled = plan.kind.startswith("mx")
        rest += f", {{ ${first} }}, {{ {byte}, 0 }}, {{ ${first + 1} }}, {{ {byte}, 0 }}" if scaled else ""
        unit = scaled and ptx.pure(Int32, f"mov.b32 #0, {UNIT_SCALES};")  # the MMA takes no immediate
        for mma_row in range(self.acc.mma_rows):
            # Turning back at the end of an MMA row keeps one operand the same from each MMA to the next.
            for block in range(blocks)[:: -1 if mma_row % 2 else 1]:
                acc = self.acc.operand(mma_row, 8 * block, 8)
                scales = (a.scales[mma_row], b.scales[block]) if a.scales else (unit, unit)
                ptx.asm(
                    f"{self.opcode} {acc}, {ptx.vector('$', 4)}, {ptx.vector('$', count, 4)}, {acc}{rest};",
                    *a.registers[4 * mma_row : 4 * mma_row + 4],
                    *b.registers[count * block : count * (block + 1)],
                    *a.metadata[mma_row : mma_row + 1],
                    *(scales if scaled else ()),
                )

    @property
    def opcode(self) -> str:
        plan = self.ctx.plan
        a, b = plan.multiplied("a"), plan.multiplied("b")
        types = f"{plan.acc}.{mma_elements(plan)}.{plan.acc}"
        core = f"m16n8k{plan.instruction_k}.row.col.{types}"
        if plan.kind.startswith("mx"):
            count = plan.instruction_k // a.block if a.mma_scale else 1
            kind = f"kind::{plan.kind}.block_scale.scale_vec::{count}X"
            return f"mma.sync.aligned.{kind}.{core}.{a.mma_scale or 'ue8m0'}"
        return f"mma.sync.aligned.{'kind::f8f6f4.' if min(a.bits, b.bits) < 8 else ''}{core}"
