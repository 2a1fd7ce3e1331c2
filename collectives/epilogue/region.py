"""A warp's share of a tile, and how it lies in each of the epilogue's tensors."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import NamedTuple

from cutlass import Int32, Int64

from cutebuild.collectives.contracts import Context, Place, Work, output_extents
from cutebuild.spec import geometry
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import AuxTensor, aux_tensors
from cutebuild.spec.widths import widths

_OTHER = {"m": "n", "n": "m", "row": "col", "col": "row"}


class Window(NamedTuple):
    """A tensor, or one side of a gated one, as lines of places that are numbered as D's are.

    A vector has a line for each value.
    """

    start: Int64
    pitch: Int64
    step: int  # elements from one place to the next
    paired: bool  # whether two neighbouring places can be accessed as one


@dataclass(frozen=True)
class Region:
    """It counts D's rows and columns. A lane's values lie at fixed offsets from its own corner."""

    ctx: Context  # within the work's group
    work: Work
    row: Int32
    column: Int32
    row_offsets: list[int]  # of its 8 x 8 squares
    width: int
    rows: Int32  # where D ends
    columns: Int32
    first_row: Int32 | None  # where its group begins, if a tile can begin before that
    first_column: Int32 | None

    @staticmethod
    def of(ctx: Context, work: Work, place: Place) -> Region:
        ctx, plan, (down, across) = ctx.within(work), ctx.plan, geometry.halving(ctx.plan)
        first = work.bounds[0] if plan.group_by == "m" and FORMATS[ctx.asked.a].scale_bytes else None
        return Region(
            ctx,
            work,
            work.m + place.row >> down,
            work.n + place.column >> across,
            geometry.output_row_offsets(plan),
            geometry.output_columns(plan),
            *output_extents(plan, ctx.args),
            *((None, first) if plan.m_axis else (first, None)),
        )

    def aux_tensor(self, name: str) -> AuxTensor:
        """One of the epilogue's tensors, with its axes as the kernel runs."""
        plan = self.ctx.plan
        if name == "d":
            return AuxTensor("store", name, plan.d, "mn", False, plan.layout_d, plan.align_d)
        aux = aux_tensors(self.ctx.asked)[name]
        if self.ctx.asked.swap_ab:
            return replace(aux, axes=_OTHER.get(aux.axes, aux.axes), layout=_OTHER[aux.layout])
        return aux

    def window(self, aux: AuxTensor, side: int | None = None) -> Window:
        args, size = self.ctx.args, FORMATS[aux.dtype].bits // 8
        start = args[aux.name] + Int64(self.work.batch) * args[f"{aux.name}_batch_pitch"]
        pitch = args[f"{aux.name}_pitch"]
        if side is None or not aux.wide:
            return Window(start, pitch, 1, aux.alignment % 2 == 0)
        layout, extent = ("col", self.rows) if self.ctx.plan.m_axis else ("row", self.columns)
        along_lines = aux.axes == "mn" and aux.layout == layout
        column_bytes = size if along_lines else pitch  # from one of the caller's columns to the next
        if widths(self.ctx.plan.epilogue).pairing == "halves":
            return Window(start + side * Int64(extent) * column_bytes, pitch, 1, False)
        start += side * column_bytes
        return Window(start, pitch, 2, False) if along_lines else Window(start, 2 * pitch, 1, False)
