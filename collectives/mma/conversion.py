"""Narrow elements and their scales -> pairs of bf16 or f16, in order. Only the scaling can round."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from math import gcd
from operator import or_
from typing import Any, NamedTuple

from cutlass import Float32, Int32

from cutebuild.collectives import convert, fp8, ptx, target
from cutebuild.collectives.contracts import Context, Work
from cutebuild.spec import geometry, prepared
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.formats import FORMATS, WHOLE_ROW, Format

PIECE_BYTES = 16
Piece = tuple[Sequence[Int32], Sequence[Int32]]  # its words and their scales

_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_E4M3_INTEGERS = bytes((0x00, 0x38, 0x40, 0x44, 0x48, 0x4A, 0x4C, 0x4E, 0x50))  # from 0 to 8
_UNIT_STEPS = {"bf16": 128, "f16": 1024}  # from these on, the last bit of the mantissa is worth 1
_FP4_UNIT = {"bf16": 2.0**126, "f16": 2.0**14}  # what gives a subnormal of that type FP4's exponent bias
_INT8_AS_BF16 = 2.0**-6  # the largest unit that one multiplication gives a subnormal's last bit
_FROM_FIXED_POINT = "cvt.rn.satfinite.scaled::n2::ue8m0.bf16x2.s2f6x2"


def _bytes_of(value: float, wide: str) -> bytes:
    return struct.pack("<e", value) if wide == "f16" else struct.pack("<f", value)[2:]


def _twice(value: float, wide: str) -> Int32:
    return _word(2 * _bytes_of(value, wide))


def _word(data: bytes) -> Int32:
    return Int32(int.from_bytes(data, "little", signed=True))


def _masked_or(word: Int32, mask: int, others: Int32) -> Int32:
    return ptx.pure(Int32, f"lop3.b32 #0, $0, {mask:#x}, $1, 0xea;", word, others)


def _apply(operation: str, wide: str, *pairs: Int32) -> Int32:
    if wide == "bf16" and operation != "fma" and not target.has_sm90_instructions():  # Ampere has only that
        x, y = pairs
        pairs = (x, y, _twice(-0.0, wide)) if operation == "mul" else (y, _twice(-1.0, wide), x)
        operation = "fma"
    return ptx.pure(Int32, f"{operation}.rn.{wide}x2 #0, {ptx.vector('$', len(pairs))[2:-2]};", *pairs)


def _from_f16(pair: Int32, wide: str) -> Int32:
    text = (
        "{\n.reg .b16 h<2>;\n.reg .f32 f<2>;\nmov.b32 { h0, h1 }, $0;\n"
        "cvt.f32.f16 f0, h0;\ncvt.f32.f16 f1, h1;\ncvt.rn.bf16x2.f32 #0, f1, f0;\n}"
    )
    return pair if wide == "f16" else ptx.pure(Int32, text, pair)


def _fp8_pair(word: Int32, half: int, element: str, wide: str) -> Int32:
    return _from_f16(fp8.as_f16_pair(word, half, element), wide)


def _natively(word: Int32, element: str, wide: str) -> list[Int32]:
    """One instruction a pair. An int8 is a fixed-point number with six bits after the point, times 64."""
    count = 4 if element == "e2m1" else 2
    parts = f".reg .b{32 // count} x<{count}>;\nmov.b32 {ptx.vector('x', count)}, $0;"
    text = f"{parts}\ncvt.rn.{wide}x2.{element}x2 #0, x@;"
    if element == "s8":
        text = f"{parts}\n.reg .b16 by;\nmov.b16 by, 0x8585;\n{_FROM_FIXED_POINT} #0, x@, by;"
    return [ptx.pure(Int32, f"{{\n{text.replace('@', str(i))}\n}}", word) for i in range(count)]


def _int4(word: Int32, wide: str) -> list[Int32]:
    """Each code becomes the low bits of a mantissa, so that a subtraction leaves its value."""
    base, odd = _twice(_UNIT_STEPS[wide], wide), word >> 4
    return [_masked_or(ptx.permute(word, odd, 0x0400 + 0x0101 * byte), 0x000F000F, base) for byte in range(4)]


def int4_as_e4m3(codes: Int32, zero: Int32) -> Int32:
    """The four codes in the low half of a word. `zero` keeps the tables in registers.

    A selector of 8 or more spreads its byte's top bit, so a table with none set gives zeros for the other
    table's codes. That is why the negative numbers, whose bits are all even, are stored halved.
    """
    positive, negative = _E4M3_INTEGERS[:8], bytes(0x40 | x >> 1 for x in _E4M3_INTEGERS[:0:-1])
    low, high = (
        ptx.permute(_word(table[:4]) + zero, _word(table[4:]), selector)
        for table, selector in ((negative, codes), (positive, codes ^ 0x8888))
    )
    return ptx.pure(Int32, "mad.lo.s32 #0, $0, 2, $1;", low, high)


def _int8(word: Int32, wide: str) -> list[Int32]:
    """Likewise. bf16 has seven bits of mantissa, but from zero up its first 256 numbers are evenly spaced."""
    codes, base = word ^ _word(b"\x80" * 4), _twice(_UNIT_STEPS[wide] if wide == "f16" else 0, wide)
    return [ptx.permute(codes, base, order) for order in (0x5150, 0x5352)]


def _times_f32(word: Int32, half: int, scale: Int32, wide: str) -> Int32:
    """Two e4m3, each times an f32."""
    pair = _fp8_pair(word, half, "e4m3", "f16")
    text = "{{\n.reg .b16 h<2>;\nmov.b32 {{ h0, h1 }}, $0;\ncvt.f32.f16 #0, h{};\n}}"
    halves = (ptx.pure(Float32, text.format(i), pair) for i in (0, 1))
    low, high = (ptx.f32("mul.rn", x, scale.bitcast(Float32)) for x in halves)
    return convert.encode_pair(low, high, wide)[0]


def _fp4(word: Int32, wide: str, zero: Int32) -> list[Int32]:
    """Four magnitudes at a time select their low and their high bytes from a table of eight."""
    table = b"".join(_bytes_of(value, wide) for value in _FP4_MAGNITUDES)
    planes = table[::2], table[1::2]
    magnitudes, even, pairs = word & 0x77777777, word << 4, []
    for selector, signs in ((magnitudes, 0x5140), (magnitudes >> 16, 0x7362)):
        low, high = (ptx.permute(_word(x[:4]) + zero, _word(x[4:]), selector) for x in planes)
        high = _masked_or(ptx.permute(even, word, signs), 0x80808080, high)
        pairs += [ptx.permute(0 if wide == "f16" else low, high, order) for order in (0x5140, 0x7362)]
    return pairs


def _rotated(word: Int32, by: int) -> Int32:
    """To the left."""
    return ptx.pure(Int32, f"shf.l.wrap.b32 #0, $0, $0, {by};", word) if by else word


def _masked(word: Int32, mask: int) -> Int32:
    return word & _word(mask.to_bytes(4, "little"))


class Factor(NamedTuple):
    """A scale that is already converted, in both halves of a word."""

    twice: Int32


def _two_ue4m3(bits: Int32, wide: str) -> Int32:
    """They are the low bytes of the two halves for bf16, and the two low bytes for f16."""
    if wide == "f16":
        return _fp8_pair(bits, 0, "e4m3", wide)
    # Multiplications, since the elements keep the integer unit busy. NaN, read as 480, overflows.
    pair = _apply("mul", wide, bits * 16, _twice(2.0**120, wide))
    return _apply("fma", wide, _apply("mul", wide, pair, _twice(1.125 * 2.0**119, wide)), Int32(0), pair)


def _scale_pair(bits: Int32, scale: str, wide: str) -> Int32:
    if scale == "ue4m3":
        return _two_ue4m3(bits * (0x10001 if wide == "bf16" else 0x0101), wide)
    if scale == "ue8m0":  # whose NaN first becomes an infinity
        return _twin_scales(_apply("fma", "bf16", bits * 0x800080, Int32(0), bits * 0x800080), "bf16", wide)
    return _twin_scales(bits * 0x10001, scale, wide)


def _twin_scales(pair: Int32, scale: str, wide: str) -> Int32:
    """From one 16-bit type to the other."""
    if scale == "f16":
        return _from_f16(pair, wide)
    text = "{\n.reg .b32 x;\nshl.b32 x, $0, 16;\ncvt.rn.f16x2.f32 #0, x, x;\n}"
    return pair if wide == "bf16" else ptx.pure(Int32, text, pair)


@dataclass(frozen=True)
class Converter:
    """One operand's stages as they were loaded."""

    ctx: Context
    operand: str

    @property
    def format(self) -> Format:
        return FORMATS[getattr(self.ctx.plan, self.operand)]

    @property
    def tile(self) -> geometry.OperandTile:
        return geometry.operand_tile(self.ctx.plan, self.operand)

    @property
    def wide(self) -> str:
        return str(self.ctx.plan.widened)

    @property
    def grain(self) -> int:
        """From a stage's start, each run of so many elements has one scale."""
        depth = self.ctx.plan.tile[2]
        return depth if self.format.block == WHOLE_ROW else gcd(self.format.block, depth)

    @property
    def piece_length(self) -> int:
        return 8 * PIECE_BYTES // self.format.bits

    def address(self, stage: Int32, row: Int32, k_offset: ptx.Int, along: ptx.Int = 0) -> Int32:
        """Of element `k_offset + along` of a row, where the second term stays within a panel."""
        tile, start = self.tile, self.ctx.layout.regions[self.operand].start
        panel, byte = _split(k_offset * tile.bits >> 3, tile.swizzle_bytes)
        place = ptx.swizzled(row, byte + (along * tile.bits >> 3), tile.swizzle_bytes)
        return self.ctx.smem + stage * tile.bytes + place + (start + panel * tile.panel_bytes)

    def scale(
        self,
        work: Work,
        k: Int32,
        stage: Int32,
        row: Int32,
        k_offset: ptx.Int,
        along: ptx.Int = 0,
        count: int = 1,
    ) -> Int32:
        """The bits of that element's scale and zero point, or of `count` scales. `along` is below 32."""
        plan, format = self.ctx.plan, self.format
        atom, block = self.place_of_scale(k, k_offset, along)
        if format.is_blockwise:
            region = self.ctx.layout.regions["weight_scales"]
            run = ptx.divide(row, geometry.rows_per_weight_scale(plan, self.operand))[0]
            if self.operand == "a" and geometry.in_halves(plan, "a"):
                run = run & -2 | row & 1
            index = run * geometry.scale_atoms_along_k(plan, self.operand) + atom
            return ptx.load_shared(self.ctx.smem + stage * region.bytes + 4 * index + region.start)[0]
        tile, size = geometry.scale_tile(plan, self.operand), format.scale_bytes
        row = self.row_among_scales(work, row)
        line = (row >> 7) * (tile.k_atoms * geometry.SCALE_ATOM_BYTES) + geometry.place_in_scale_atom(row)
        start = self.ctx.layout.regions[f"{self.operand}_scales"].start + atom * geometry.SCALE_ATOM_BYTES
        return ptx.load_shared(
            self.ctx.smem + stage * tile.bytes + line + block * size + start, size * count
        )[0]

    def nvfp4_factors(
        self, work: Work, k: Int32, stage: Int32, row: Int32, first: int, count: int
    ) -> list[Factor]:
        """Two or four scales that follow each other in an atom, converted two at a time."""
        bits = self.scale(work, k, stage, row, first, count=count)
        orders = (0x4140, 0x4342) if self.wide == "bf16" else (0x4410, 0x4432)
        pairs = [self.two_factors(ptx.permute(bits, 0, order)) for order in orders[: count // 2]]
        text = "{{\n.reg .b16 h<2>;\nmov.b32 {{ h0, h1 }}, $0;\nmov.b32 #0, {{ h{0}, h{0} }};\n}}"
        return [Factor(ptx.pure(Int32, text.format(half), pair)) for pair in pairs for half in (0, 1)]

    def two_factors(self, bits: Int32) -> Int32:
        return _two_ue4m3(bits, self.wide)

    def place_of_scale(self, k: Int32, k_offset: ptx.Int, along: ptx.Int) -> tuple[ptx.Int, ptx.Int]:
        """Which of the stage's atoms has it, and which of that atom's blocks it is for."""
        depth, block, atom_k = self.ctx.plan.tile[2], self.format.block, self.format.atom_k
        if block == WHOLE_ROW:
            return 0, 0
        skipped = ptx.divide(k * depth, atom_k)[1] if depth % atom_k else 0
        if atom_k % depth == 0:
            return 0, _split(k_offset + (along + skipped), block)[0] if block < atom_k else 0
        if depth % atom_k == 0 and atom_k % 32 == 0:  # the second term stays within an atom
            atom, within = _split(k_offset, atom_k)
            return atom, _split(within + along, block)[0] if block < atom_k else 0
        return _split(_split(skipped + k_offset + along, block)[0], atom_k // block)

    def row_among_scales(self, work: Work, row: Int32) -> Int32:
        """A tile may start within an atom, and its gate and up each have their own atoms."""
        plan, is_a = self.ctx.plan, self.operand == "a"
        halved = int(geometry.in_halves(plan, self.operand))
        if not is_a:
            row += (self.ctx.rank & plan.cta_group - 1) * self.tile.rows
        if halved:
            run, within = ptx.divide(row, self.tile.run)
            half = geometry.scale_tile(plan, self.operand).row_atoms // 2 * geometry.SCALE_ATOM_ROWS
            row = (run & 1) * half + (run >> 1) * self.tile.run + within
        if (geometry.cta_tile(plan)[not is_a] >> halved) % geometry.SCALE_ATOM_ROWS:
            row += (work.m if is_a else work.n) >> halved & geometry.SCALE_ATOM_ROWS - 1
        return row

    def restored(self, words: Sequence[Int32], index: ptx.Int) -> Int32:
        """One of the four words that 16 prepared bytes had."""
        moves, own = prepared.rotations(self.format.element, True).items(), 0x40 + 0x11 * index
        plain = [reduce(or_, (_masked(_rotated(word, by), mask) for by, mask in moves)) for word in words]
        low, high = (ptx.permute(plain[i], plain[i + 1], own) for i in (0, 2))
        return ptx.permute(low, high, 0x5410)

    def plain_words(self, stage: Int32, row: Int32, k_offset: ptx.Int) -> Sequence[Int32]:
        words = ptx.load_shared(self.address(stage, row, k_offset), PIECE_BYTES)
        return tuple(self.restored(words, i) for i in range(4)) if self.format.is_prepared else words

    def piece(self, work: Work, k: Int32, stage: Int32, row: Int32, k_offset: ptx.Int) -> Piece:
        """One of a row's pieces, as `pairs` takes it."""
        words, length = self.plain_words(stage, row, k_offset), self.piece_length
        runs = range(0, length, gcd(self.grain, length)) if self.format.scale else ()
        return words, [self.scale(work, k, stage, row, k_offset, along) for along in runs]

    def converted(self, piece: Piece) -> list[Int32]:
        """The words that the MMA reads."""
        return self.pairs(*piece)

    def pairs(self, words: Sequence[Int32], scales: Sequence[Int32 | Factor]) -> list[Int32]:
        """The scales, if there are any, are those of equally long runs of the words' elements."""
        format, wide = self.format, self.wide
        if format.bits == 16:
            return list(words)
        count = len(words) * 32 // format.bits
        each: list[Any] = [scales[i * len(scales) // count] if scales else None for i in range(count)]
        if format.is_blockwise:
            return [_times_f32(words[i // 4], i // 2 & 1, each[i], wide) for i in range(0, count, 2)]
        found = [pair for word in words for pair in self.unscaled(word)]
        return list(map(self.scaled, found, each[::2], each[1::2]))

    def unscaled(self, word: Int32) -> list[Int32]:
        """Integers may be left with the offset that `scaled` takes away."""
        element, wide = self.format.element, self.wide
        if self.is_native:
            return _natively(word, element, wide)
        if element in ("s4", "s8"):
            return (_int4 if element == "s4" else _int8)(word, wide)
        if element == "e2m1":  # ptxas cannot see that this is zero, so it keeps the table in registers
            return _fp4(word, wide, self.ctx.smem & self.ctx.lane)
        return [_fp8_pair(word, half, element, wide) for half in (0, 1)]

    def scaled(self, pair: Int32, first: Int32 | None, second: Int32 | None) -> Int32:
        """A group of an odd size may end between the two elements, which then differ in their scales."""
        element, wide = self.format.element, self.wide

        def of_both(function: Callable[[Int32 | None], Int32]) -> Int32:
            return (
                function(first) if first is second else ptx.permute(function(first), function(second), 0x7610)
            )

        if self.is_subnormal:
            pair = _apply("fma", wide, pair, _twice(2.0**127, wide), of_both(self.offset))
        elif self.format.zero_points or (element in ("s4", "s8") and not self.is_native):
            pair = _apply("sub", wide, pair, of_both(self.offset))
        return (
            _apply("mul", wide, pair, of_both(self.factor))
            if self.format.scale or self.is_subnormal
            else pair
        )

    @property
    def is_native(self) -> bool:
        """Blackwell has an instruction for the narrow floats, and one from int8 to bf16."""
        element, chip = self.format.element, CHIPS[self.ctx.plan.arch]
        if element == "s8":
            return self.wide == "bf16" and chip.has(Capability.FIXED_POINT)
        return element != "s4" and chip.has(Capability.FP4)

    @property
    def is_subnormal(self) -> bool:
        return (self.format.element, self.wide) == ("s8", "bf16") and not self.is_native

    def offset(self, scale: Int32 | None) -> Int32:
        """What an integer of the value zero has become, twice. As a subnormal, it is negated and enlarged."""
        wide, middle = self.wide, 1 << self.format.bits - 1
        base = 0 if self.is_subnormal else _UNIT_STEPS[wide]
        if not self.format.zero_points:
            return _twice(-middle * _INT8_AS_BF16 if self.is_subnormal else base + middle, wide)
        if self.is_native:
            return _natively(ptx.permute(scale, 0, 0x2222) ^ 0x8080, "s8", wide)[0]
        pair = ptx.permute(scale, _twice(base, wide), 0x5252)
        return _apply("mul", wide, pair, _twice(-(2.0**127), wide)) if self.is_subnormal else pair

    def factor(self, scale: Int32 | None) -> Int32:
        format, wide = self.format, self.wide
        if isinstance(scale, Factor):
            return scale.twice
        if scale is None:
            return _twice(1 / _INT8_AS_BF16, wide)
        if format.zero_points:
            pair = _twin_scales(ptx.permute(scale, 0, 0x1010), str(format.scale), wide)
        elif self.is_native and format.scale == "ue4m3":
            pair = _natively(scale * 0x0101, "e4m3", wide)[0]
        else:
            pair = _scale_pair(scale, str(format.scale), wide)
        return _apply("mul", wide, pair, self.factor(None)) if self.is_subnormal else pair


class PreparedConverter(Converter):
    """For a lane that has read its own words of prepared weights."""

    @property
    def shrinking(self) -> int:
        """How many times too small its pairs are. That saves NVFP4 a multiplication, and rounds nothing."""
        return 256 if (self.format.scale, self.wide) == ("ue4m3", "bf16") else 1

    def unscaled(self, word: Int32) -> list[Int32]:
        wide = self.wide
        if self.format.element == "s4":
            return [_masked_or(word >> 4 * i, 0x000F000F, _twice(_UNIT_STEPS[wide], wide)) for i in range(4)]
        # A code's sign is at the top and its magnitude where the exponent ends, which makes a tiny number.
        last = ptx.pure(Int32, "mul.lo.s32 #0, $0, 0x4108;", word & 0x001B001B)
        pairs = [_masked(x, 0x81C081C0) for x in (*(_rotated(word, by) for by in (0, 29, 26)), last)]
        if wide == "f16":
            pairs = [x + (x & 0x01C001C0) * 7 for x in pairs]
        return pairs if self.shrinking > 1 else [self.enlarged(x) for x in pairs]

    def enlarged(self, pair: Int32) -> Int32:
        return _apply("mul", self.wide, pair, _twice(_FP4_UNIT[self.wide] / self.shrinking, self.wide))

    def two_factors(self, bits: Int32) -> Int32:
        pair = super().two_factors(bits)
        return self.enlarged(pair) if self.shrinking > 1 else pair


class E4m3Converter(Converter):
    """int4's codes as e4m3 numbers. Their scales are left for the sums."""

    def e4m3(self, codes: Int32) -> Int32:
        return int4_as_e4m3(codes, self.ctx.smem & self.ctx.lane)

    def piece(self, work: Work, k: Int32, stage: Int32, row: Int32, k_offset: ptx.Int) -> Piece:
        return self.plain_words(stage, row, k_offset), ()

    def converted(self, piece: Piece) -> list[Int32]:
        return [self.e4m3(codes) for word in piece[0] for codes in (word, word >> 16)]

    def fragment(self, words: Sequence[Int32], half: int) -> Int32:
        """Of a row's 16 bytes, lane t's register for an MMA: four elements from 16 * half + 4t on."""
        t = self.ctx.lane & 3
        if not self.format.is_prepared:
            return self.e4m3(ptx.permute(words[2 * half], words[2 * half + 1], 0x10 + 0x22 * t))
        own = (ptx.select(t & 1 == 1, words[2 + i], words[i]) >> 4 * (t >> 1) for i in (0, 1))
        first, second = (x & 0x0F0F | x >> 12 & 0xF0F0 for x in own)
        return self.e4m3(ptx.permute(first, second, 0x40 + 0x11 * half))

    def f32_scale(self, work: Work, k: Int32, stage: Int32, row: Int32, k_offset: int) -> Float32:
        kind = self.format.scale
        return convert.decode(self.scale(work, k, stage, row, k_offset), kind) if kind else Float32(1)

    def scale_word(self, work: Work, k: Int32, stage: Int32, row: Int32, k_offset: int) -> Int32:
        return Int32(self.f32_scale(work, k, stage, row, k_offset).bitcast(Int32))


def converter_of(ctx: Context, operand: str) -> Converter:
    return (E4m3Converter if ctx.plan.widened == "e4m3" else Converter)(ctx, operand)


def spread(scales: Sequence[Int32], first: int, own: Int32) -> Float32:
    """The f32 scale of row `first + own`, where lane i has the bits of those of rows i, i + 32 and so on."""
    return Float32(ptx.shuffle(scales[first // 32], first % 32 + own).bitcast(Float32))


def _split(number: ptx.Int, unit: int) -> tuple[ptx.Int, ptx.Int]:
    return divmod(number, unit) if isinstance(number, int) else ptx.divide(number, unit)
