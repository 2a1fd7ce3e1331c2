"""Bit fields, counts and permutations."""

import numpy as np

from ptxsim.instructions.elementwise import elementwise, lane_by_lane
from ptxsim.instructions.table import Execute, arithmetic
from ptxsim.lanes import U32, U64, Value, ones, resized, signed, spread
from ptxsim.parser import Instruction

_COUNTS = {
    "popc": lambda a, _: a.bit_count(),
    "clz": lambda a, bits: bits - a.bit_length(),
    "brev": lambda a, bits: int(f"{a:0{bits}b}"[::-1], 2),
}


def _joined(low: Value, high: Value) -> Value:
    if type(low) is type(high) is int:
        return high << 32 | low
    return spread(high).astype(U64) << 32 | spread(low)


@arithmetic(r"(popc|clz|brev)\.b(32|64)")
def _(ins: Instruction, name: str, bits: str) -> Execute:
    width = int(bits)
    return elementwise(
        ins, width, lane_by_lane(lambda a: _COUNTS[name](a, width), width if name == "brev" else 32)
    )


@arithmetic(r"bfind(\.shiftamt)?\.([su])(32|64)")
def _(ins: Instruction, shift: str | None, kind: str, bits: str) -> Execute:
    width = int(bits)

    def find(a: int) -> int:
        position = (a ^ ones(width) if kind == "s" and a >> width - 1 else a).bit_length() - 1
        return width - 1 - position if shift and position >= 0 else position

    return elementwise(ins, width, lane_by_lane(find, 32))


@arithmetic(r"bfe\.([su])(32|64)")
def _(ins: Instruction, kind: str, bits: str) -> Execute:
    width = int(bits)

    def extract(a: int, start: int, length: int) -> int:
        start, length = start & 255, length & 255
        if kind == "u" or not length:
            return a >> start & ones(length)
        return signed(signed(a, width) >> start, length)

    start, length = (x.number for x in ins.operands[2:])
    if kind == "u" and None not in (start, length) and start + length <= width:
        return elementwise(ins, (width, 32, 32), lambda a, *_: a >> start & ones(length))
    return elementwise(ins, (width, 32, 32), lane_by_lane(extract, width))


@arithmetic(r"bfi\.b(32|64)")
def _(ins: Instruction, bits: str) -> Execute:
    def insert(a: int, b: int, start: int, length: int) -> int:
        mask = ones(length & 255) << (start & 255)
        return b & ~mask | a << (start & 255) & mask

    return elementwise(ins, (int(bits), int(bits), 32, 32), lane_by_lane(insert, int(bits)))


@arithmetic(r"szext\.(clamp|wrap)\.([su])32")
def _(ins: Instruction, mode: str, kind: str) -> Execute:
    def extend(a: int, bits: int) -> int:
        bits = min(bits, 32) if mode == "clamp" else bits & 31
        return signed(a, bits) if kind == "s" and bits else a & ones(bits)

    return elementwise(ins, 32, lane_by_lane(extend, 32))


@arithmetic(r"bmsk\.(clamp|wrap)\.b32")
def _(ins: Instruction, mode: str) -> Execute:
    def mask(*both: int) -> int:
        start, length = (min(x, 32) if mode == "clamp" else x & 31 for x in both)
        return ones(length) << start

    return elementwise(ins, 32, lane_by_lane(mask, 32))


@arithmetic(r"shf\.([lr])\.(clamp|wrap)\.b32")
def _(ins: Instruction, direction: str, mode: str) -> Execute:
    def funnel(low: Value, high: Value, count: Value) -> Value:
        count = (
            count & 31 if mode == "wrap" else min(count, 32) if type(count) is int else np.minimum(count, 32)
        )
        both = _joined(low, high if type(count) is int else spread(high))
        return resized(both << count >> 32 if direction == "l" else both >> count, 32)

    return elementwise(ins, 32, funnel)


@arithmetic(r"lop3\.b32")
def _(ins: Instruction) -> Execute:
    table = ins.operands[4].number
    terms = [[0 if row >> bit & 1 else ones(32) for bit in (2, 1, 0)] for row in range(8) if table >> row & 1]

    def logic(a: Value, b: Value, c: Value, _table: int) -> Value:
        result = 0
        for x, y, z in terms:
            result = result | (a ^ x) & (b ^ y) & (c ^ z)
        return result

    return elementwise(ins, 32, logic)


@arithmetic(r"prmt\.b32")
def _(ins: Instruction) -> Execute:
    def permute(a: Value, b: Value, selector: Value) -> Value:
        if type(selector) is not int:
            a = spread(a)
        elif not selector & 0x8888 and not type(a) is type(b) is int:
            picked = (
                _joined(a, b)[..., None].view(np.uint8).take([selector >> at & 7 for at in (0, 4, 8, 12)], -1)
            )
            return picked.view(U32)[..., 0]
        both, result = _joined(a, b), 0
        for i in range(4):
            byte, sign = both >> 8 * (selector >> 4 * i & 7) & 255, selector >> 4 * i + 3 & 1
            result = result | (byte * (1 - sign) + (byte >> 7) * 255 * sign) << 8 * i
        return resized(result, 32)

    return elementwise(ins, 32, permute)
