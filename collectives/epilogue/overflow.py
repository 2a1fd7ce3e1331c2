"""Conversions to narrow types saturate. What is not finite must not come out of one looking like a result."""

from __future__ import annotations

from dataclasses import replace

from cutlass import Float32

from cutebuild.collectives import faults
from cutebuild.collectives.contracts import Context
from cutebuild.collectives.epilogue.subtile import Subtile
from cutebuild.spec.faults import Fault
from cutebuild.spec.formats import Format
from cutebuild.spec.fusion import is_integral


def kept_visible(ctx: Context, subtile: Subtile, format: Format) -> Subtile:
    """The subtile to store in a format with no block scales. One that has no NaN reports it instead."""
    if format.has_nan and format.bits == 8:
        squares = [[tuple(map(faults.nan_if_infinite, pair)) for pair in row] for row in subtile.squares]
        return replace(subtile, squares=squares)  # type: ignore[arg-type]
    if format.has_nan or is_integral(ctx.asked):
        return subtile
    subtile = subtile.zeroed_outside(ctx.lane)
    total: Float32 = faults.nan_if_any_not_finite(value for _, _, pair in subtile for value in pair)
    faults.report(ctx.args["fault_word"], Fault.RESULT_NOT_FINITE, faults.is_nan(total), total)
    return subtile
