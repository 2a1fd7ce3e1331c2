"""Layouts as SVG: the thread and value of each element of an MMA, and where a swizzle puts each piece."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import product
from typing import TYPE_CHECKING

from cutebuild.spec import memory
from cutebuild.views.pictures import MARGIN, WIDTH, box, svg, text

if TYPE_CHECKING:
    from cutebuild.views.layouts import Layout, Layouts

_KINDS = ("a", "b", "d", "shared", "scales", "d2", "metadata", "other")
_CORNER = 16, 16  # the most rows and columns that are drawn
_LEFT, _TOP, _HEIGHT = MARGIN + 22, 44, 18
_BANKS_BYTES, _PIECE_BYTES = 128, 16


def of_layouts(layouts: Layouts) -> Iterator[tuple[str, str]]:
    for name, layout in layouts.mma.items():
        if layout.stride[0] and layout.sizes[0] >= 32:  # else there is nothing to tell apart
            yield _holders(name.upper(), layout)
    alike: dict[object, list[str]] = {}
    for name, layout in layouts.smem.items():
        if layout.swizzle:
            alike.setdefault(layout.swizzle, []).append(name)
    for names in alike.values():
        yield _swizzle(" and ".join(map(memory.label, names)), layouts.smem[names[0]])


def _grid(title: str, cells: dict[tuple[int, int], tuple[int, str]], width: float) -> tuple[str, str]:
    """Each cell has a colour's number and a label."""
    rows, columns = (max(each) + 1 for each in zip(*cells, strict=True))
    parts = [text(MARGIN, 18, title, weight="bold")]
    parts += [text(_LEFT + (x + 0.5) * width, _TOP - 5, str(x), "middle") for x in range(columns)]
    parts += [text(_LEFT - 5, _TOP + y * _HEIGHT + 13, str(y), "end") for y in range(rows)]
    for (y, x), (colour, label) in cells.items():
        parts.append(box(_LEFT + x * width, _TOP + y * _HEIGHT, width, _HEIGHT, _KINDS[colour % 8], label))
    return title, svg(_TOP + rows * _HEIGHT + MARGIN, parts)


def _holders(name: str, layout: Layout) -> tuple[str, str]:
    assert layout.matrix
    (rows, columns), cells = layout.matrix, {}
    for thread, value in product(*map(range, layout.sizes)):
        x, y = divmod(layout(thread, value), rows)
        if y < _CORNER[0] and x < _CORNER[1]:
            cells[y, x] = thread, f"T{thread}V{value}"
    part = "" if rows <= _CORNER[0] and columns <= _CORNER[1] else "the first corner of "
    title = f"{name}: the thread and value that hold each element of {part}the MMA's {rows}x{columns}"
    return _grid(title, cells, (WIDTH - _LEFT - MARGIN) / _CORNER[1])


def _swizzle(names: str, layout: Layout) -> tuple[str, str]:
    assert layout.swizzle
    line_bytes, cells = 1 << layout.swizzle.bits + layout.swizzle.base, {}
    for address in range(0, 8 * _BANKS_BYTES, _PIECE_BYTES):
        (y, byte), (line, own) = divmod(layout.swizzle(address), _BANKS_BYTES), divmod(address, line_bytes)
        cells[y, byte // _PIECE_BYTES] = own // _PIECE_BYTES, f"{line}: {own}–{own + _PIECE_BYTES - 1}"
    title = f"{names}: the line and its bytes that {layout.swizzle} puts in each 16 bytes, 32 banks to a row"
    return _grid(title, cells, (WIDTH - _LEFT - MARGIN) / 8)
