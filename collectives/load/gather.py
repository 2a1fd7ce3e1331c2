"""Operands whose lines are read through an index vector. Lanes copy them by cp.async."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from cutlass import Int32, Int64, cute

from cutebuild.collectives import flow, indices, ptx
from cutebuild.collectives.contracts import Arguments, Context, Role, Work, rows_of
from cutebuild.collectives.load.feeds import OperandFeed, ScaleFeed, first_scale_atom
from cutebuild.collectives.load.relay import Relay
from cutebuild.collectives.pipelines import Pipeline, PipelineState
from cutebuild.spec import geometry, indexing
from cutebuild.spec.formats import FORMATS, WHOLE_ROW
from cutebuild.spec.geometry import SCALE_ATOM_BYTES, SCALE_ATOM_ROWS, ceil_div
from cutebuild.spec.plan import Plan

_UNIT = 16  # bytes, of one lane's copy
_OTHER_REGISTERS = 40  # of a gathering thread, beside the rows that it keeps for a tile
_MOST_KEPT = 32


@dataclass(frozen=True)
class _Source:
    """One tile of a gathered operand, as one of the gathering warps sees it."""

    ctx: Context  # within the work's group
    work: Work
    operand: str
    name: str  # of its index vector

    @property
    def warps(self) -> int:
        return len(self.ctx.roles["gather"])

    @property
    def warp(self) -> ptx.Int:
        return self.ctx.warp - self.ctx.roles["gather"].start if self.warps > 1 else 0

    def start(self, tensor: str) -> Int64:
        return self.ctx.args[tensor] + Int64(self.work.batch) * self.ctx.args[f"{tensor}_batch_pitch"]


class Lines(_Source):
    """The warp's run of a stage's lines. A lane reads the entry of every 32nd, and shuffles spread them.

    One round of copies covers 512 bytes of each panel, with neighbouring lanes on one line.
    """

    @property
    def tile(self) -> geometry.OperandTile:
        return geometry.operand_tile(self.ctx.plan, self.operand)

    @property
    def per_round(self) -> int:
        return 32 * _UNIT // self.tile.swizzle_bytes

    @property
    def count(self) -> int:
        return geometry.round_up(ceil_div(self.tile.lines, self.warps), self.per_round)

    @property
    def own(self) -> list[Int32]:
        """The lines whose entries this lane reads. Those that are not the warp's are past the tile."""
        lines = (self.ctx.lane + first for first in range(0, self.count, 32))
        return [ptx.select(x < self.count, self.warp * self.count + x, self.tile.lines) for x in lines]

    def places(self, k: Int32) -> list[tuple[Int32, Any]]:
        """Where their entries are, and whether they have any."""
        ctx, work, lines = self.ctx, self.work, self.tile.lines
        if self.tile.k_major:
            first, end = (
                OperandFeed(ctx.plan, self.operand).row(ctx, work, 0),
                rows_of(ctx.args, self.operand),
            )
            return [(first + x, (x < lines) & (x < end - first)) for x in self.own]
        # A group's last stage has its zeros first, as TMA's has: see `OperandFeed.boxes`.
        start = work.bounds[0] + k * lines
        zeros = ptx.maximum(lines - (work.bounds[1] - start), 0)
        return [(start + x - zeros, (x < lines) & (x >= zeros)) for x in self.own]

    def entries(self, k: Int32) -> tuple[Int32, ...]:
        return tuple(indices.read(self.ctx, self.name, *each) for each in self.places(k))

    def rows(self, entries: Sequence[Int32]) -> Callable[[int], Int32]:
        """What gives the source of the lane's line in a round. It shuffles, so all lanes must call it."""
        own = [indices.checked(self.ctx, self.name, entry) for entry in entries]
        line = ptx.divide(self.ctx.lane, 32 // self.per_round)[0]
        return lambda round: ptx.shuffle(
            own[round * self.per_round // 32], line + round * self.per_round % 32
        )

    def kept_rows(self, entries: Sequence[Int32]) -> Callable[[int], Int32]:
        """The same for a whole tile: from registers, if there are enough."""
        rows, rounds = self.rows(entries), self.count // self.per_round
        limits = self.ctx.parts.mainloop.register_limits(self.ctx.plan)
        if rounds > (min(limits[0] - _OTHER_REGISTERS, _MOST_KEPT) if limits else _MOST_KEPT):
            return rows
        return [rows(round) for round in range(rounds)].__getitem__

    def copy(self, k: Int32, stage: Int32, rows: Callable[[int], Int32]) -> None:
        ctx, tile, width = self.ctx, self.tile, self.tile.swizzle_bytes
        if tile.k_major:
            first, extent = k * tile.line_bytes, ctx.args["k"]
        else:
            first = OperandFeed(ctx.plan, self.operand).row(ctx, self.work, 0) * (tile.bits // 8)
            extent = rows_of(ctx.args, self.operand)
        left = (extent * (tile.bits // 8) if tile.bits >= 8 else extent >> 1) - first
        line, byte = ptx.divide(ctx.lane * _UNIT, width)
        line += self.warp * self.count
        source, pitch = (
            self.start(self.operand) + Int64(first + byte),
            Int32(ctx.args[f"{self.operand}_pitch"]),
        )
        start = ctx.start_of(self.operand) + stage * tile.bytes
        targets = [start + ptx.swizzled(line + i * self.per_round, byte, width) for i in (0, 1)]

        def rounds(sizes: Sequence[Int32]) -> None:
            """One block of text for each, so that only its row is kept from one stage to the next."""
            for round in range(self.count // self.per_round):
                may_overhang = (self.warps - 1) * self.count + (round + 1) * self.per_round > tile.lines
                text = "{\n.reg .b64 from;\n.reg .b32 size;\n.reg .pred none;\n"
                text += "setp.lt.s32 none, $1, 0;\nmad.wide.u32 from, $1, $2, $3;\n"
                for panel in range(tile.panels):
                    to = f"[$0+{panel * tile.panel_bytes + (round & ~1) * 32 * _UNIT}]"
                    text += f"selp.b32 size, 0, ${4 + panel}, none;\n" if sizes else ""
                    text += f"@${4 + len(sizes)} " if may_overhang else ""
                    text += f"cp.async.cg.shared.global {to}, [from+{panel * width}], {_UNIT}, "
                    text += "size;\n" if sizes else "none;\n"
                inside = [line < tile.lines - round * self.per_round] * may_overhang
                ptx.asm(text + "}", targets[round & 1], rows(round), pitch, source, *sizes, *inside)

        def to_the_end() -> None:
            starts = range(0, tile.line_bytes, width)
            rounds([ptx.maximum(ptx.minimum(left - byte - start, _UNIT), 0) for start in starts])

        flow.when(left >= tile.line_bytes, partial(rounds, ()), to_the_end)

    def spoil(self, k: Int32, stage: Int32) -> None:
        """Report each bad entry, and fill its line with NaN if the type has one."""
        ctx, tile = self.ctx, self.tile
        for line, (place, _), entry in zip(self.own, self.places(k), self.entries(k), strict=True):
            indices.report(ctx, self.name, place, entry)
            start = ctx.start_of(self.operand) + stage * tile.bytes + line * tile.swizzle_bytes

            def fill(unit: Int32, start: Int32 = start, entry: Int32 = entry) -> None:
                panel, byte = ptx.divide(unit * _UNIT, tile.swizzle_bytes)
                at, is_bad = start + panel * tile.panel_bytes + byte, indices.is_bad(ctx, self.name, entry)
                ptx.store("shared", at, _UNIT, (Int32(-1),) * 4, is_bad)

            if FORMATS[FORMATS[getattr(ctx.plan, self.operand)].element].has_nan:
                flow.for_each(tile.line_bytes // _UNIT, fill)


class BlockScales(_Source):
    """Scales in the 128x4 layout, of which a row has a word in each atom. Rows outside the tile get zeros."""

    @property
    def tile(self) -> geometry.ScaleTile:
        return geometry.scale_tile(self.ctx.plan, self.operand)

    @property
    def own(self) -> list[Int32]:
        """The lane's rows of the stage's atoms."""
        firsts = range(0, self.tile.row_atoms * SCALE_ATOM_ROWS, 32 * self.warps)
        return [first + 32 * self.warp + self.ctx.lane for first in firsts]

    def rows(self) -> list[Int32]:
        ctx, axis = self.ctx, "ab".index(self.operand)
        first = self.work[axis]
        end = ptx.minimum(rows_of(ctx.args, self.operand) - first, geometry.cta_tile(ctx.plan)[axis])
        offsets = (row - (first & SCALE_ATOM_ROWS - 1) for row in self.own)
        entries = [indices.read(ctx, self.name, first + x, (x >= 0) & (x < end)) for x in offsets]
        return [indices.checked(ctx, self.name, entry) for entry in entries]

    def copy(self, k: Int32, stage: Int32, rows: Sequence[Int32]) -> None:
        ctx, tile, name = self.ctx, self.tile, ScaleFeed(self.ctx.plan, self.operand).name
        format, first = FORMATS[getattr(ctx.plan, self.operand)], first_scale_atom(ctx.plan, self.operand, k)
        atoms = Int32(1) if format.block == WHOLE_ROW else ptx.ceil_divide(ctx.args["k"], format.atom_k)
        for own, row in zip(self.own, rows, strict=True):
            target = ctx.start_of(name) + stage * tile.bytes + geometry.place_in_scale_atom(own)
            target += (own >> 7) * (tile.k_atoms * SCALE_ATOM_BYTES)
            source = self.start(name) + (Int64(row >> 7) * Int64(atoms) + Int64(first)) * SCALE_ATOM_BYTES
            source += Int64(geometry.place_in_scale_atom(row))
            for atom in range(tile.k_atoms):
                at, is_absent = atom * SCALE_ATOM_BYTES, (row < 0) | (atoms - first <= atom)
                ptx.asm(f"cp.async.ca.shared.global [$0+{at}], [$1+{at}], 4, $2;", target, source, is_absent)


class GatherLoad:
    """Its warps work beside those of the loader that brings everything else."""

    def __init__(self, ctx: Context, pipeline: Pipeline) -> None:
        self.ctx, self.pipeline = ctx, pipeline
        self.others = ctx.parts.loader.others.device_class()(ctx, pipeline)  # type: ignore[attr-defined]
        self.relay = Relay(ctx, pipeline, ctx.roles["gather"])

    @staticmethod
    def maps(plan: Plan, args: Arguments) -> dict[str, Any]:
        return plan.parts.loader.others.device_class().maps(plan, args)  # type: ignore[attr-defined]

    def roles(self) -> dict[str, Role]:
        step = self.gather_along_k if self.ctx.plan.group_by == "k" else self.gather_rows
        own = {"gather": Role(Pipeline.start, step, lambda _: ptx.asm("cp.async.wait_all;"))}
        return self.others.roles() | own | self.relay.roles()

    def gather_rows(self, work: Work, pipe_state: PipelineState) -> PipelineState:
        ((operand, name),) = indexing.gathered(self.ctx.plan).items()
        ctx = self.ctx.within(work)
        lines, scales = Lines(ctx, work, operand, name), BlockScales(ctx, work, operand, name)
        entries, scale_rows = lines.entries(work.k_begin), scales.rows()
        rows, is_bad = lines.kept_rows(entries), _any_is_bad([lines], [entries])

        def stage(k: Int32, pipe_state: PipelineState) -> PipelineState:
            self.pipeline.wait_empty(pipe_state)
            lines.copy(k, pipe_state.stage, rows)
            if scale_rows:
                scales.copy(k, pipe_state.stage, scale_rows)
            return self.commit([lines], k, pipe_state, is_bad)

        return flow.repeat(work.k_begin, work.k_end, pipe_state, stage)

    def gather_along_k(self, work: Work, pipe_state: PipelineState) -> PipelineState:
        """Each stage has its own entries, which are read a stage ahead."""
        sources = [Lines(self.ctx, work, *each) for each in indexing.gathered(self.ctx.plan).items()]

        def stage(k: Int32, state: tuple[PipelineState, Any]) -> tuple[PipelineState, Any]:
            (pipe_state, entries), ahead = state, tuple(lines.entries(k + 1) for lines in sources)
            self.pipeline.wait_empty(pipe_state)
            for lines, own in zip(sources, entries, strict=True):
                lines.copy(k, pipe_state.stage, lines.kept_rows(own))
            return self.commit(sources, k, pipe_state, _any_is_bad(sources, entries)), ahead

        first = tuple(lines.entries(work.k_begin) for lines in sources)
        return flow.repeat(work.k_begin, work.k_end, (pipe_state, first), stage)[0]

    def commit(self, sources: Sequence[Lines], k: Int32, pipe_state: PipelineState, is_bad: Any) -> Any:
        """Every lane arrives once its copies are complete."""

        def spoil() -> None:
            ptx.asm("cp.async.wait_all;")
            cute.arch.sync_warp()
            for lines in sources:
                lines.spoil(k, pipe_state.stage)
            ptx.asm("mbarrier.arrive.shared::cta.b64 _, [$0];", self.relay.copied.full(pipe_state))

        flow.when(is_bad, spoil, lambda: self.relay.commit(pipe_state))
        return self.pipeline.after(pipe_state)


def _any_is_bad(sources: Sequence[Lines], entries: Sequence[Sequence[Int32]]) -> Any:
    """Of the warp's entries."""
    first, *rest = (
        indices.is_bad(lines.ctx, lines.name, entry)
        for lines, own in zip(sources, entries, strict=True)
        for entry in own
    )
    for each in rest:
        first |= each
    return ptx.count_lanes(first) != 0
