"""Narrow elements and their scales -> pairs of bf16 or f16, in order. Only the scaling can round."""

from __future__ import annotations

import struct
from dataclasses import dataclass

from cutlass import Int32

from cutebuild.collectives import ptx
from cutebuild.collectives.contracts import Context, Work
from cutebuild.spec import geometry
from cutebuild.spec.formats import FORMATS, Format

_FP4_MAGNITUDES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_UNIT_STEPS = {"bf16": 128, "f16": 1024}  # from these on, the last bit of the mantissa is worth 1


def _bytes_of(value: float, wide: str) -> bytes:
    return struct.pack("<e", value) if wide == "f16" else struct.pack("<f", value)[2:]


def _twice(value: float, wide: str) -> Int32:
    return _word(2 * _bytes_of(value, wide))


def _word(data: bytes) -> Int32:
    return Int32(int.from_bytes(data, "little", signed=True))


def _masked_or(word: Int32, mask: int, others: Int32) -> Int32:
    return ptx.pure(Int32, f"lop3.b32 #0, $0, {mask:#x}, $1, 0xea;", word, others)


def _apply(operation: str, wide: str, *pairs: Int32) -> Int32:
    return ptx.pure(Int32, f"{operation}.rn.{wide}x2 #0, {ptx.vector('$', len(pairs))[2:-2]};", *pairs)


def _from_f16(pair: Int32, wide: str) -> Int32:
    text = (
        "{\n.reg .b16 h<2>;\n.reg .f32 f<2>;\nmov.b32 { h0, h1 }, $0;\n"
        "cvt.f32.f16 f0, h0;\ncvt.f32.f16 f1, h1;\ncvt.rn.bf16x2.f32 #0, f1, f0;\n}"
    )
    return pair if wide == "f16" else ptx.pure(Int32, text, pair)


def _fp8_pair(word: Int32, half: int, element: str, wide: str) -> Int32:
    text = f"{{\n.reg .b16 h<2>;\nmov.b32 {{ h0, h1 }}, $0;\ncvt.rn.f16x2.{element}x2 #0, h{half};\n}}"
    return _from_f16(ptx.pure(Int32, text, word), wide)


def _int4(word: Int32, wide: str) -> list[Int32]:
    """Each code becomes the low bits of a mantissa, and a subtraction leaves its value."""
    base, offset, odd = _twice(_UNIT_STEPS[wide], wide), _twice(_UNIT_STEPS[wide] + 8, wide), word >> 4
    spread = (ptx.permute(word, odd, 0x0400 + 0x0101 * byte) for byte in range(4))
    return [_apply("sub", wide, _masked_or(codes, 0x000F000F, base), offset) for codes in spread]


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


def _scale_pair(bits: Int32, scale: str, wide: str) -> Int32:
    if (scale, wide) == ("ue4m3", "bf16"):
        # Multiplications, since the elements keep the integer unit busy. NaN, read as 480, overflows.
        pair = _apply("mul", wide, bits * 0x100010, _twice(2.0**120, wide))
        return _apply("fma", wide, _apply("mul", wide, pair, _twice(1.125 * 2.0**119, wide)), Int32(0), pair)
    if scale == "ue4m3":
        return _fp8_pair(bits * 0x0101, 0, "e4m3", wide)
    if scale == "f16":
        return _from_f16(bits * 0x10001, wide)
    pair = bits * (0x10001 if scale == "bf16" else 0x800080)
    if scale == "ue8m0":  # whose NaN has so far become an infinity
        pair = _apply("fma", "bf16", pair, Int32(0), pair)
    text = "{\n.reg .b32 x;\nshl.b32 x, $0, 16;\ncvt.rn.f16x2.f32 #0, x, x;\n}"
    return pair if wide == "bf16" else ptx.pure(Int32, text, pair)


@dataclass(frozen=True)
class Converter:
    """One operand's stages as TMA left them."""

    ctx: Context
    operand: str

    @property
    def format(self) -> Format:
        return FORMATS[getattr(self.ctx.plan, self.operand)]

    @property
    def tile(self) -> geometry.OperandTile:
        return geometry.operand_tile(self.ctx.plan, self.operand)

    def address(self, stage: Int32, row: Int32, k_offset: ptx.Int, along: ptx.Int = 0) -> Int32:
        """Of element `k_offset + along` of a row, where the second term stays within a panel."""
        tile, start = self.tile, self.ctx.layout.regions[self.operand].start
        panel, byte = _split(k_offset * tile.bits >> 3, tile.swizzle_bytes)
        place = ptx.swizzled(row, byte + (along * tile.bits >> 3), tile.swizzle_bytes)
        return self.ctx.smem + stage * tile.bytes + place + (start + panel * tile.panel_bytes)

    def scale(
        self, work: Work, k: Int32, stage: Int32, row: Int32, k_offset: ptx.Int, along: ptx.Int = 0
    ) -> Int32:
        """The bits of that element's scale. The second term stays within an atom."""
        plan, format = self.ctx.plan, self.format
        tile, size = geometry.scale_tile(plan, self.operand), format.scale_bytes
        atom, within = _split(k_offset, format.atom_k)
        if plan.tile[2] < format.atom_k:
            along = along + (k * plan.tile[2] & format.atom_k - 1)
        row = self.row_among_scales(work, row)
        line = (row >> 7) * (tile.k_atoms * geometry.SCALE_ATOM_BYTES) + geometry.place_in_scale_atom(row)
        block = _split(within + along, format.block)[0]
        start = self.ctx.layout.regions[f"{self.operand}_scales"].start + atom * geometry.SCALE_ATOM_BYTES
        return ptx.load_shared(self.ctx.smem + stage * tile.bytes + line + block * size + start, size)[0]

    def row_among_scales(self, work: Work, row: Int32) -> Int32:
        """A tile may start within an atom, and its gate and up each have their own atoms."""
        plan, is_a = self.ctx.plan, self.operand == "a"
        halved = int(geometry.in_halves(plan, self.operand))
        if not is_a:
            row += (self.ctx.rank & plan.cta_group - 1) * self.tile.rows
        if halved:
            run, within = ptx.divide(row, self.tile.run)
            half = geometry.scale_tile(plan, "b").row_atoms // 2 * geometry.SCALE_ATOM_ROWS
            row = (run & 1) * half + (run >> 1) * self.tile.run + within
        if (geometry.cta_tile(plan)[not is_a] >> halved) % geometry.SCALE_ATOM_ROWS:
            row += (work.m if is_a else work.n) >> halved & geometry.SCALE_ATOM_ROWS - 1
        return row

    def pairs(self, word: Int32, scale: Int32 | None) -> list[Int32]:
        format, wide = self.format, self.ctx.plan.widened
        assert wide
        if format.bits == 16:
            return [word]
        if format.bits == 8:
            found = [_fp8_pair(word, half, format.element, wide) for half in (0, 1)]
        elif format.element == "s4":
            found = _int4(word, wide)
        else:  # ptxas cannot see that this is zero, so it keeps the table in registers
            found = _fp4(word, wide, self.ctx.smem & self.ctx.lane)
        return found if scale is None else [self.scaled(pair, scale) for pair in found]

    def scaled(self, pair: Int32, scale: Int32) -> Int32:
        wide = str(self.ctx.plan.widened)
        return _apply("mul", wide, pair, _scale_pair(scale, str(self.format.scale), wide))


def _split(number: ptx.Int, unit: int) -> tuple[ptx.Int, ptx.Int]:
    return divmod(number, unit) if isinstance(number, int) else ptx.divide(number, unit)
