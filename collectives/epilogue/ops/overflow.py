"""Conversions to narrow types saturate. What is not finite must not come out of one looking like a result."""

from __future__ import annotations

from dataclasses import dataclass, replace

from cutebuild.collectives import faults
from cutebuild.collectives.epilogue.ops.base import Fragment, Op, Position
from cutebuild.spec.faults import Fault
from cutebuild.spec.formats import Format
from cutebuild.spec.fusion import is_integral


@dataclass
class CheckOverflow(Op):
    """Before a store in a format with no block scales. One that has no NaN reports the value instead."""

    format: Format

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        ctx, subtile = self.region.ctx, args[0].subtile
        if self.format.has_nan and self.format.bits == 8:
            nan = faults.nan_if_infinite
            subtile = replace(
                subtile, squares=[[(nan(x), nan(y)) for x, y in row] for row in subtile.squares]
            )
        elif not (self.format.has_nan or is_integral(ctx.asked)):
            subtile = subtile.zeroed_outside(ctx.lane)
            total = faults.nan_if_any_not_finite(value for _, _, pair in subtile for value in pair)
            faults.report(ctx.args["fault_word"], Fault.RESULT_NOT_FINITE, faults.is_nan(total), total)
        return Fragment.of(position, subtile)
