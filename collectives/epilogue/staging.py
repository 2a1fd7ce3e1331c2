"""A subtile's way into shared memory, where it lies in swizzled lines as TMA would read them."""

from __future__ import annotations

from cutlass import Int32

from cutebuild.collectives import convert, ptx, target
from cutebuild.collectives.contracts import Context
from cutebuild.collectives.epilogue.subtile import Subtile, pieces, transpose_words
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.plan import Plan


def shape(plan: Plan) -> tuple[int, int]:
    """A subtile's lines, and the places in each."""
    return plan.subtile if plan.layout_d == "row" else (plan.subtile[1], plan.subtile[0])


def line_bytes_of(plan: Plan) -> int:
    return shape(plan)[1] * FORMATS[plan.d].bits // 8


def transposes(plan: Plan) -> bool:
    """stmatrix does that for nothing, and so do stores of whole words."""
    return FORMATS[plan.d].bits >= 16


def stage(ctx: Context, subtile: Subtile, staging: Int32) -> None:
    if FORMATS[ctx.plan.d].bits == 16:
        (stage_matrices if target.has_sm90_instructions() else _stage_words)(
            ctx, encoded(ctx.plan, subtile), staging
        )
    elif transposes(ctx.plan) and ctx.plan.layout_d == "col":
        _stage_transposing(ctx, subtile, staging)
    else:
        _stage_pieces(ctx, subtile, staging)


def encoded(plan: Plan, subtile: Subtile) -> list[list[Int32]]:
    """The lane's word of each square of 16-bit values."""
    return [[convert.encode_pair(*pair, plan.d)[0] for pair in row] for row in subtile.squares]


def stage_matrices(ctx: Context, squares: list[list[Int32]], staging: Int32) -> None:
    """stmatrix takes up to four squares, and from each lane the address of one line of one."""
    lane, swizzle_bytes = ctx.lane, line_bytes_of(ctx.plan)
    trans = ".trans" if ctx.plan.layout_d == "col" else ""
    down, across = min(2, len(squares)), min(2, len(squares[0]))
    right, lower = ptx.divide(lane >> 3 & down * across - 1, down)
    for i in range(0, len(squares), down):
        for j in range(0, len(squares[0]), across):
            words = [squares[i + di][j + dj] for dj in range(across) for di in range(down)]
            ptx.asm(
                f"stmatrix.sync.aligned.m8n8.x{len(words)}{trans}.shared.b16 "
                f"[$0+{8 * i * swizzle_bytes}], {ptx.vector('$', len(words), 1)};",
                staging + ptx.swizzled(8 * lower + (lane & 7), 16 * (j + right), swizzle_bytes),
                *words,
            )


def _stage_words(ctx: Context, squares: list[list[Int32]], staging: Int32) -> None:
    """The same without stmatrix."""
    lane, swizzle_bytes = ctx.lane, line_bytes_of(ctx.plan)
    for i, row in enumerate(squares):
        for j, word in enumerate(row):
            own = ptx.swizzled(lane >> 2, 16 * j + 4 * (lane & 3), swizzle_bytes)
            words = (transpose_words(word) if ctx.plan.layout_d == "col" else word,)
            ptx.store("shared", staging + (own + 8 * i * swizzle_bytes), 4, words)


def _stage_transposing(ctx: Context, subtile: Subtile, staging: Int32) -> None:
    """Lane 4g + t has place g of lines 2t and 2t + 1. Odd lanes write the later first, to use every bank."""
    lane, swizzle_bytes = ctx.lane, line_bytes_of(ctx.plan)
    for line, place, pair in subtile:
        words = convert.encode_pair(*pair, ctx.plan.d)
        for turn in (0, 1):
            own = ptx.swizzled(2 * (lane & 3) + (lane & 1 ^ turn), 4 * place + (lane & 28), swizzle_bytes)
            word = ptx.select(lane & 1 == 0, words[turn], words[1 - turn])
            ptx.store("shared", staging + own + line * swizzle_bytes, 4, (word,))


def _stage_pieces(ctx: Context, subtile: Subtile, staging: Int32) -> None:
    lane, swizzle_bytes, format = ctx.lane, line_bytes_of(ctx.plan), FORMATS[ctx.plan.d]
    for line, place, pair in subtile:
        for piece in pieces(pair, format.element, lane):
            own = ptx.swizzled(lane >> 2, place * format.bits // 8 + piece.offset, swizzle_bytes)
            address = staging + (own + line * swizzle_bytes)
            ptx.store("shared", address, piece.size, piece.words, piece.only_if)
