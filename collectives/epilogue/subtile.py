"""A subtile: the few rows and columns of an output that a warp finishes at a time."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from cutlass import Boolean, Float32, Int32

from cutebuild.collectives import convert, ptx
from cutebuild.spec.formats import ELEMENT_BITS

Pair = tuple[Any, Any]


@dataclass(frozen=True)
class Subtile:
    """Squares of 8 x 8 values, in each of which lane 4g + t holds places 2t and 2t + 1 of line g.

    Lines are rows of D, or columns once the subtile is transposed. Every store sees lines that run the
    way memory does, and so needs no second form for the other layout.
    """

    squares: list[list[Pair]]
    line: Int32  # where it starts in the output
    place: Int32
    lines: Int32  # the size of the output
    places: Int32
    first_line: Int32 | None = None  # where the output begins, if the subtile can begin before that
    first_place: Int32 | None = None

    def __iter__(self) -> Iterator[tuple[int, int, Pair]]:
        """Each square's first line and place in the subtile, and the lane's pair."""
        return ((8 * i, 8 * j, pair) for i, row in enumerate(self.squares) for j, pair in enumerate(row))

    def holds(self, lane: Int32, line: int, place: ptx.Int) -> Boolean:
        """Whether the output has the lane's value at these offsets: of a square, and 0 or 1 places on."""
        my_line, my_place = self.line + (lane >> 2), self.place + 2 * (lane & 3)
        inside = (self.lines - my_line > line) & (self.places - my_place > place)
        if self.first_line is not None:
            inside &= self.first_line - my_line <= line
        return inside if self.first_place is None else inside & (self.first_place - my_place <= place)

    def holds_line(self, lane: Int32, line: int) -> Boolean:
        return _is_within(self.line + (lane >> 2), line, self.first_line, self.lines)

    def holds_place(self, lane: Int32, place: int) -> Boolean:
        return _is_within(self.place + 2 * (lane & 3), place, self.first_place, self.places)

    def zeroed_outside(self, lane: Int32) -> Subtile:
        def kept(line: int, place: int, pair: Pair) -> Pair:
            x, y = (ptx.select(self.holds(lane, line, place + i), pair[i], 0.0, Float32) for i in (0, 1))
            return x, y

        squares = [[kept(8 * i, 8 * j, x) for j, x in enumerate(row)] for i, row in enumerate(self.squares)]
        return replace(self, squares=squares)

    def between(self, axis: int, start: int, stop: int) -> Subtile:
        """As part of an output that has only those lines (axis 0) or places (1).

        Its end is no constant: inline PTX cannot take a predicate that the compiler has folded.
        """
        first, count = Int32(0) if start else None, ptx.minimum((self.lines, self.places)[axis], stop) - start
        if axis:
            return replace(self, place=self.place - start, places=count, first_place=first)
        return replace(self, line=self.line - start, lines=count, first_line=first)

    def transposed(self, lazily: bool = False) -> Subtile:
        """`lazily` moves the squares to their places, and leaves it to the store to transpose each."""
        columns = zip(*self.squares, strict=True)
        squares = [[pair if lazily else _transpose(*pair) for pair in column] for column in columns]
        return Subtile(
            squares, self.place, self.line, self.places, self.lines, self.first_place, self.first_line
        )


def _is_within(own: Int32, offset: int, first: Int32 | None, end: Int32) -> Boolean:
    return end - own > offset if first is None else (end - own > offset) & (first - own <= offset)


def transpose_words(word: Int32) -> Int32:
    """A square of 16-bit values, of which each lane has a pair."""
    return ptx.asm("movmatrix.sync.aligned.m8n8.trans.b16 #0, $0;", word, out=[Int32])[0]


def _transpose(first: Any, second: Any) -> Pair:
    """movmatrix transposes 16-bit values, so the low and the high halves go through it in turn."""

    def halves(x: Int32, y: Int32) -> list[Int32]:
        return [ptx.permute(x, y, order) for order in (0x5410, 0x7632)]

    moved = [transpose_words(x) for x in halves(*map(convert.bits_of, (first, second)))]
    first, second = (x if isinstance(first, Int32) else x.bitcast(Float32) for x in halves(*moved))
    return first, second


class Piece(NamedTuple):
    """Bytes that a lane writes, `offset` from the start of its line of a square."""

    offset: Int32
    size: int
    words: tuple[Int32, ...]
    only_if: Boolean | None = None


def pieces(pair: Pair, element: str, lane: Int32) -> list[Piece]:
    words, bits, t = convert.encode_pair(*pair, element), ELEMENT_BITS[element], lane & 3
    if bits != 6:
        return [Piece(t * (bits // 4), bits // 4, words)]
    # Two neighbouring lanes share three bytes: each writes its own outer one, and the first the middle.
    first = t & 1 == 0
    shared = words[0] >> 8 | ptx.shuffle(words[0], 1, "bfly") << 4
    start = (t >> 1) * 3
    return [
        Piece(start + 2 * (t & 1), 1, (ptx.select(first, words[0], words[0] >> 4),)),
        Piece(start + 1, 1, (shared,), first),
    ]
