"""Loads at the ragged edge of M or N, which fill the rows past the end with the operand's first rows.

On an H100, TMA takes several times as long to fill a line with zeros as to load it, and a stage waits for
all its lines. What those rows give is never stored.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from cutebuild.collectives import flow, ptx, tensor_maps
from cutebuild.collectives.contracts import Arguments, Context, rows_of
from cutebuild.collectives.load.feeds import Feed, OperandFeed

Load = Callable[[Any, ptx.Int, Sequence[ptx.Int]], None]  # takes a map, and then a box
_LINES = 8  # of a swizzle's pattern. A box is split there, so up to seven rows are still filled with zeros


def _applies(feed: Feed) -> bool:
    """A sparse operand's metadata would be missing, and groups of rows end on the next group's anyway."""
    if type(feed) is not OperandFeed:
        return False
    plan = feed.plan
    is_grouped = plan.group_by == "m" and feed.operand == "ab"[plan.m_axis]
    return not (plan.group_by == "list" or is_grouped or (feed.operand == "a" and plan.sparse))


def _splits(feed: OperandFeed) -> bool:
    return feed.tile.k_major and feed.box_lines > 2 * _LINES


def _last_lines(feed: OperandFeed, args: Arguments) -> ptx.Int:
    """How much of the last box is loaded from its own rows."""
    rows = rows_of(args, feed.operand) >> int(bool(feed.tile.run))
    return ptx.minimum((ptx.divide(rows - 1, feed.box_lines)[1] | _LINES - 1) + 1, feed.box_lines - _LINES)


def maps(feed: Feed, args: Arguments) -> dict[str, Any]:
    """The feed's own map, and one for each part of its last box."""
    found = {feed.name: tensor_maps.encode(feed.tensor(args))}
    if isinstance(feed, OperandFeed) and _applies(feed) and _splits(feed):
        is_ragged = ptx.divide(rows_of(args, feed.operand), feed.box_lines << bool(feed.tile.run))[1] != 0
        last, own = _last_lines(feed, args), found[feed.name]
        found[f"{feed.name}_last"], found[f"{feed.name}_rest"] = (
            tensor_maps.only_if(is_ragged, partial(feed.tensor, args, lines), own)
            for lines in (last, feed.box_lines - last)
        )
    return found


def load_box(ctx: Context, feed: Feed, load: Load, offset: ptx.Int, at: Sequence[ptx.Int]) -> None:
    """`ctx` is the whole problem's, or that of one in a list."""
    if not (isinstance(feed, OperandFeed) and _applies(feed)):
        return load(ctx.maps[feed.name], offset, at)
    rows, axis = rows_of(ctx.args, feed.operand), int(feed.tile.k_major)
    row = ptx.select(at[axis] < rows, at[axis], 0)
    at = (*at[:axis], row, *at[axis + 1 :])
    if not _splits(feed):
        return load(ctx.maps[feed.name], offset, at)
    is_last = rows - row <= feed.box_lines - _LINES
    rest = _last_lines(feed, ctx.args) * feed.tile.swizzle_bytes

    def in_two() -> None:
        load(ctx.maps[f"{feed.name}_last"], offset, at)
        load(ctx.maps[f"{feed.name}_rest"], offset + rest, (at[0], 0, at[2]))

    # A branch, because choosing between two maps' addresses makes ptxas spill them on SM120.
    return flow.when(is_last, in_two, lambda: load(ctx.maps[feed.name], offset, at))
