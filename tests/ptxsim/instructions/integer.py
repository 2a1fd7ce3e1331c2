"""Integer and predicate arithmetic, comparisons and moves."""

import operator
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from ptxsim.errors import Unsupported
from ptxsim.instructions.elementwise import elementwise, lane_by_lane
from ptxsim.instructions.table import Execute, arithmetic
from ptxsim.lanes import FULL, U64, Value, flags, ones, resized, signed, spread, storage, to_mask
from ptxsim.parser import Instruction, Scalar, slots
from ptxsim.warp import TIMERS, Warp

INTEGER = r"([bsu])(16|32|64)"


def _reader(kind: str, bits: int) -> Callable[[Value], Value]:
    return (lambda x: signed(x, bits)) if kind == "s" else (lambda x: x)


_WRAPPING = {"add": operator.add, "sub": operator.sub, "mul.lo": operator.mul}
_LOGIC = {"and": operator.and_, "or": operator.or_, "xor": operator.xor}


@arithmetic(rf"(add|sub|mul\.lo)\.{INTEGER}")
def _(ins: Instruction, name: str, _kind: str, bits: str) -> Execute:
    function, mask = _WRAPPING[name], ones(int(bits))
    return elementwise(ins, int(bits), lambda a, b: function(a, b) & mask)


@arithmetic(rf"mad\.lo\.{INTEGER}")
def _(ins: Instruction, _kind: str, bits: str) -> Execute:
    mask = ones(int(bits))
    return elementwise(ins, int(bits), lambda a, b, c: (a * b & mask) + c & mask)


@arithmetic(r"(and|or|xor)\.(?:pred|b(16|32|64))")
def _(ins: Instruction, name: str, bits: str | None) -> Execute:
    if not bits and any(x.negated for x in ins.operands):
        raise Unsupported("a negated operand")
    return elementwise(ins, int(bits or 1), _LOGIC[name])


@arithmetic(r"not\.(?:pred|b(16|32|64))")
def _(ins: Instruction, bits: str | None) -> Execute:
    mask = ones(int(bits or 32))
    return elementwise(ins, int(bits or 1), lambda a: a ^ mask)


@arithmetic(r"(neg|abs)\.s(16|32|64)")
def _(ins: Instruction, name: str, bits: str) -> Execute:
    function, width = getattr(operator, name), int(bits)
    return elementwise(ins, width, lambda a: resized(function(signed(a, width)), width))


@arithmetic(rf"(shl|shr)\.{INTEGER}")
def _(ins: Instruction, name: str, kind: str, bits: str) -> Execute:
    width, mask = int(bits), ones(int(bits))
    keeps_sign, dtype = name == "shr" and kind == "s", storage(width)

    def shift(a: Value, count: Value) -> Value:
        if type(count) is int:
            count = min(count, width)
        else:
            a, count = spread(a, dtype), np.minimum(count, width).astype(np.int8 if keeps_sign else dtype)
        if keeps_sign:
            return resized(signed(a, width) >> count, width)
        return a << count & mask if name == "shl" else a >> count

    return elementwise(ins, (width, 32), shift)


@arithmetic(r"(min|max)(\.relu)?\.([su])(16|32|64)")
def _(ins: Instruction, name: str, relu: str | None, kind: str, bits: str) -> Execute:
    width, read = int(bits), _reader(kind, int(bits))
    of_ints, of_arrays = (min, np.minimum) if name == "min" else (max, np.maximum)

    def choose(a: Value, b: Value) -> Value:
        result = (of_ints if type(a) is type(b) is int else of_arrays)(read(a), read(b))
        return resized(result * (result > 0) if relu else result, width)

    return elementwise(ins, width, choose)


@arithmetic(r"(div|rem)\.([su])(16|32|64)")
def _(ins: Instruction, name: str, kind: str, bits: str) -> Execute:
    read = _reader(kind, int(bits))

    def divide(a: int, b: int) -> int:
        a, b = read(a), read(b)
        quotient = abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1) if b else -1
        return quotient if name == "div" else a - quotient * b

    return elementwise(ins, int(bits), lane_by_lane(divide, int(bits)))


@arithmetic(r"(mul|mad)\.(hi|wide)\.([su])(16|32|64)")
def _(ins: Instruction, _name: str, mode: str, kind: str, bits: str) -> Execute:
    width, read = int(bits), _reader(kind, int(bits))
    shift, out = (width, width) if mode == "hi" else (0, 2 * width)
    wide, mask = np.int64 if kind == "s" else np.uint64, ones(out)

    def product(a: Value, b: Value) -> Value:
        a, b = (x if type(x) is int else x.astype(wide) for x in (read(a), read(b)))
        return resized(a * b >> shift, out)

    multiply = lane_by_lane(product, 64) if width == 64 else product
    if len(ins.operands) == 3:
        return elementwise(ins, width, multiply)
    return elementwise(ins, (width, width, out), lambda a, b, c: multiply(a, b) + c & mask)


@arithmetic(r"(dp4a|dp2a\.lo|dp2a\.hi)\.([su])32\.([su])32")
def _(ins: Instruction, name: str, a_kind: str, b_kind: str) -> Execute:
    width, first = 8 if name == "dp4a" else 16, 2 * (name == "dp2a.hi")

    def part(word: Value, index: int, bits: int, kind: str) -> Value:
        return resized(_reader(kind, bits)(word >> index * bits & ones(bits)), 32)

    def dot(a: Value, b: Value, total: Value) -> Value:
        for i in range(32 // width):
            total = total + (part(a, i, width, a_kind) * part(b, first + i, 8, b_kind) & FULL) & FULL
        return total

    return elementwise(ins, 32, dot)


@arithmetic(r"(mul|mad)24\.(lo|hi)\.([su])32")
def _(ins: Instruction, _name: str, half: str, kind: str) -> Execute:
    def product(a: int, b: int, c: int = 0) -> int:
        a, b = (signed(x, 24) if kind == "s" else x & ones(24) for x in (a, b))
        return (a * b >> 16 * (half == "hi")) + c

    return elementwise(ins, 32, lane_by_lane(product, 32))


def comparison(ins: Instruction, bits: int, combine: str | None, test: Callable[..., object]) -> Execute:
    """setp's forms: one result or a result and its negation, maybe combined with a third predicate."""
    if len(ins.operands) == 3:
        return elementwise(ins, bits, lambda a, b: to_mask(test(a, b)))
    operands = list(ins.operands)
    third = operands.pop() if combine else None
    *results, a, b = (x.slot(bits) for x in operands)

    def execute(w: Warp) -> None:
        truth = to_mask(test(w.regs[a], w.regs[b]))
        other = third and w.regs[third.slot(1)] ^ FULL * third.negated
        for d, value in zip(results, (truth, truth ^ FULL), strict=False):
            w.set(d, _LOGIC[combine](value, other) if combine else value)

    return execute


@arithmetic(rf"setp\.(eq|ne|lt|le|gt|ge|lo|ls|hi|hs)(?:\.(and|or|xor))?\.{INTEGER}")
def _(ins: Instruction, name: str, combine: str | None, kind: str, bits: str) -> Execute:
    test, width = (
        getattr(operator, {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(name, name)),
        int(bits),
    )
    if kind == "s" and name not in ("eq", "ne"):
        sign = 1 << width - 1  # flipping it maps the signed order onto the unsigned
        return comparison(ins, width, combine, lambda a, b: test(a ^ sign, b ^ sign))
    return comparison(ins, width, combine, test)


@arithmetic(r"selp\.[bsuf](16|32|64)")
def _(ins: Instruction, bits: str) -> Execute:
    width, dtype = int(bits), storage(int(bits))

    def select(a: Value, b: Value, chosen: Value) -> Value:
        if type(chosen) is int:
            if chosen in (0, FULL):
                return a if chosen else b
            chosen = flags(chosen)
        return np.where(chosen, spread(a, dtype), spread(b, dtype))

    return elementwise(ins, (width, width, 1), select)


@arithmetic(r"mov\.(?:pred|[bsuf](16|32|64|128))")
def _(ins: Instruction, bits: str | None) -> Execute:
    width, (d, a) = int(bits or 1), ins.operands
    if isinstance(a, tuple):
        return _pack(ins, d, a, width)
    if isinstance(d, tuple):
        return _unpack(d, a, width)
    if a.text in TIMERS:
        return lambda w: w.set(d.index, w.world.nanoseconds & ones(width))
    source, result = a.slot(width), d.index

    def execute(w: Warp) -> None:
        value = w.regs[source]
        if type(value) not in (int, np.ndarray, tuple):
            raise TypeError("the register is in flight")
        w.set(result, value)

    return execute


def _pack(ins: Instruction, d: Scalar, parts: tuple[Scalar, ...], bits: int) -> Execute:
    width = bits // len(parts)
    sources = slots(parts, width)
    if bits == 128:  # held as its two halves
        return lambda w: w.set(d.index, tuple(w.regs[x] for x in sources))

    def join(*values: Value) -> Value:
        total = 0
        for part in reversed(values):
            total = total << width | (part.astype(U64) if bits == 64 and type(part) is not int else part)
        return total

    return elementwise(replace(ins, operands=[d, *parts]), width, join)


def _unpack(parts: tuple[Scalar, ...], a: Scalar, bits: int) -> Execute:
    width, source = bits // len(parts), a.slot(bits)

    def execute(w: Warp) -> None:
        whole = w.regs[source]
        for i, part in enumerate(parts):
            w.set(part.index, whole[i] if bits == 128 else resized(whole >> i * width, width))

    return execute
