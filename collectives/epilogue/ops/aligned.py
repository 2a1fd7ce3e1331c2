"""Loads and stores of up to 16 bytes a lane, for a matrix that has an `align`.

A lane's piece of a square is its pair, or two pairs of an interleaved matrix. The four lanes of a line each
move a run of pieces that are neighbours in memory, and shuffles bring each piece to its lane.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from cutlass import Int32, Int64

from cutebuild.collectives import convert, ptx
from cutebuild.collectives.epilogue.ops.base import Fragment, NodeOp, Position
from cutebuild.collectives.epilogue.ops.loads import load
from cutebuild.collectives.epilogue.ops.outputs import AuxStore
from cutebuild.collectives.epilogue.region import Region, Window
from cutebuild.collectives.epilogue.subtile import Subtile, transpose_words
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import AuxTensor
from cutebuild.spec.widths import widths

Words = Sequence[Int32]


@dataclass(frozen=True)
class Runs:
    """A subtile of a matrix, as lines of memory: the caller's rows."""

    lane: Int32
    size: int  # of an element
    sides: int  # that alternate along a line
    pieces: int  # in a run
    lines: int
    places: int
    is_swapped: bool

    @staticmethod
    def of(region: Region, aux: AuxTensor) -> Runs | None:
        """None if the matrix cannot be moved like this."""
        plan, size = region.ctx.plan, FORMATS[aux.dtype].bits // 8
        sides = 2 if aux.wide and widths(plan.epilogue).pairing == "interleaved" else 1
        most, piece = min(16, aux.align * size), 2 * sides * size
        if aux.dtype not in ("f32", "f16", "bf16") or aux.layout != ("row", "col")[plan.m_axis]:
            return None
        if most < piece or (plan.m_axis and piece != 4):  # movmatrix takes single words
            return None
        lines, places = plan.subtile[:: -1 if plan.m_axis else 1]
        pieces = math.gcd(most // piece, places // 8)
        return Runs(region.ctx.lane, size, sides, pieces, lines, places, bool(plan.m_axis))

    @property
    def bytes(self) -> int:
        return 2 * self.pieces * self.sides * self.size

    def __iter__(self) -> Iterator[tuple[int, int]]:
        """The first square of each run."""
        return (
            (line, at) for line in range(0, self.lines, 8) for at in range(0, self.places, 8 * self.pieces)
        )

    def own(self) -> tuple[Int32, Int32]:
        """Where the lane's run lies from there."""
        square = self.lane & self.pieces - 1
        return self.lane >> 2, 8 * square + 2 * ((self.lane & 3) - square)

    def address(self, window: Window, line: Int32, place: Int32) -> Int64:
        return window.start + Int64(line) * window.pitch + Int64(place) * (self.sides * self.size)

    def exchanged(self, words: Words) -> list[Int32]:
        """From a run to the lane's piece of each of its squares, or back."""
        words, each = list(words), len(words) // self.pieces
        for bit in (1, 2)[: self.pieces // 2]:
            is_upper = self.lane & bit != 0
            for i in (i for i in range(len(words)) if not i // each & bit):
                low, high = words[i], words[i + bit * each]
                other = ptx.shuffle(ptx.select(is_upper, low, high), bit, "bfly")
                words[i], words[i + bit * each] = (
                    ptx.select(is_upper, other, low),
                    ptx.select(is_upper, high, other),
                )
        return words


@dataclass
class AlignedLoad(NodeOp):
    """It fetches a subtile ahead, and the first before the MMAs. Of two sides that alternate, one does."""

    runs: Runs
    fetches: bool

    def begin(self) -> None:
        if self.fetches:
            load(self.region, self.step).begin()  # which pulls the region into L2
            self.window = self.region.window(self.aux, 0 if self.runs.sides > 1 else self.step.side)
            self.ahead = self.fetch(0, 0)

    def fetch(self, square: int, column: int) -> list[Words]:
        """Past an edge it reads the last line or run: those results are never stored."""
        region, runs, order = self.region, self.runs, -1 if self.runs.is_swapped else 1
        corner = (region.row + region.row_offsets[square], region.column + column)[::order]
        (lines, places), own = (region.rows, region.columns)[::order], runs.own()

        def one(line: Int32, place: Int32) -> Words:
            if self.aux.columns:
                place = ptx.divide(place, self.aux.columns[1])[1]
            else:
                place = ptx.minimum(place, places - 2 * runs.pieces)
            return ptx.load_global(runs.address(self.window, ptx.minimum(line, lines - 1), place), runs.bytes)

        return [one(corner[0] + own[0] + line, corner[1] + own[1] + place) for line, place in runs]

    def visit(self, position: Position, *args: Fragment) -> Fragment:
        region, runs, name = self.region, self.runs, self.aux.name
        if self.fetches:
            fetched, (height, width) = self.ahead, region.ctx.plan.subtile
            across, square = divmod(position.square + height // 8, len(region.row_offsets))
            if (column := position.column + across * width) < region.width:
                self.ahead = self.fetch(square, column)
            position.reads[name] = dict(self.squares(fetched))
        squares, side = position.reads[name], (self.step.side or 0) % runs.sides

        def value(line: int, place: int) -> Any:
            word, byte = divmod((runs.sides * (place & 1) + side) * runs.size, 4)
            bits = squares[line, place & ~1][word]
            return convert.decode(bits >> 16 if byte else bits, self.aux.dtype)

        return Fragment(position, value)

    def squares(self, fetched: list[Words]) -> Iterator[tuple[tuple[int, int], Words]]:
        runs = self.runs
        for (line, place), words in zip(runs, map(runs.exchanged, fetched), strict=True):
            each = len(words) // runs.pieces
            for i in range(runs.pieces):
                if runs.is_swapped:
                    yield (place + 8 * i, line), [transpose_words(words[i])]
                else:
                    yield (line, place + 8 * i), words[i * each : (i + 1) * each]


@dataclass
class AlignedStore(AuxStore):
    """It takes both sides at once if they alternate."""

    runs: Runs

    def write(self, *subtiles: Subtile) -> None:
        runs, lane = self.runs, self.region.ctx.lane
        window = self.region.window(self.aux, 0 if runs.sides > 1 else self.step.side)
        subtiles = tuple(x.transposed(lazily=True) if runs.is_swapped else x for x in subtiles)
        whole, (own_line, own_place) = subtiles[0], runs.own()

        def piece(line: int, place: int) -> list[Int32]:
            values = [x.squares[line // 8][place // 8][i] for i in (0, 1) for x in subtiles]
            pairs = zip(values[::2], values[1::2], strict=True)
            words = [word for pair in pairs for word in convert.encode_pair(*pair, self.aux.dtype)]
            return [*map(transpose_words, words)] if runs.is_swapped else words

        for line, place in runs:
            words = runs.exchanged([word for i in range(runs.pieces) for word in piece(line, place + 8 * i)])
            address = runs.address(window, whole.line + own_line + line, whole.place + own_place + place)
            inside = whole.holds(lane, line, own_place - 2 * (lane & 3) + place)
            ptx.store("global", address, runs.bytes, words, inside)
