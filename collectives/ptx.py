"""Inline PTX, and the small instructions that several parts use. Addresses are plain integers."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import cutlass
from cutlass import Boolean, Float32, Int32, Int64, Uint32, cute

from cutebuild.collectives import target
from cutebuild.spec.arch import Capability

Int = Any  # a Python int or a run-time integer
NUMBERS = {"i32": Int32, "i64": Int64, "f32": Float32}  # the types of launch arguments


def example_arguments(kinds: dict[str, str]) -> tuple[Any, ...]:
    """A value of each launch argument's type, for the compiler to trace with."""
    return tuple(NUMBERS[kind](0) for kind in kinds.values())


@cutlass.dsl_user_op  # so that line information names the caller
def asm(
    text: str, *inputs: Any, out: Sequence[type] = (), only_if: Boolean | None = None, loc: Any = None
) -> Any:
    """Emit `text`, in which $0, $1... are the inputs and #0, #1... the outputs.

    `only_if` guards the first instruction. The outputs come back as a tuple.
    """
    text, used = _operands(text, inputs)
    result = cute.arch.inline_ptx(
        text, write_only_types=list(out), read_only_args=used, predicate=only_if, loc=loc
    )
    return (result,) if len(out) == 1 else result


@cutlass.dsl_user_op
def pure(result: type, text: str, *inputs: Any, loc: Any = None) -> Any:
    """Like `asm`, for a function of its inputs that the compiler may move, merge or drop."""
    text, used = _operands(text, inputs)
    return cute.arch.inline_ptx(
        text, write_only_types=[result], read_only_args=used, has_side_effects=False, loc=loc
    )


def _operands(text: str, inputs: Sequence[Any]) -> tuple[str, list[Any]]:
    """In the DSL's notation, and only the inputs that the text names: the DSL miscounts past any other."""
    named = {number: i for i, number in enumerate(sorted({*map(int, re.findall(r"\$(\d+)", text))}))}
    text = re.sub(
        r"([$#])(\d+)", lambda m: f"{{$r{named[int(m[2])]}}}" if m[1] == "$" else f"{{$w{m[2]}}}", text
    )
    return text, [inputs[number] for number in named]


def vector(sigil: str, count: int, first: int = 0) -> str:
    """A vector operand of consecutive names, such as "{ $1, $2 }"."""
    return "{ " + ", ".join(f"{sigil}{first + i}" for i in range(count)) + " }"


def f32(opcode: str, *inputs: Any) -> Float32:
    """One instruction, which the compiler can neither fuse with another nor approximate."""
    operands = ", ".join(f"${i}" for i in range(len(inputs)))
    return pure(Float32, f"{opcode}.f32 #0, {operands};", *map(Float32, inputs))


def permute(low: Int, high: Int, selector: Int) -> Int32:
    """Four of the eight bytes, each named by a nibble of the selector."""
    return pure(Int32, "prmt.b32 #0, $0, $1, $2;", Int32(low), Int32(high), Int32(selector))


def read_registers(*names: str) -> tuple[Int32, ...]:
    """The values of registers that were declared in PTX."""
    return asm("\n".join(f"mov.b32 #{i}, {x};" for i, x in enumerate(names)), out=[Int32] * len(names))


def select(condition: Boolean, then: Any, otherwise: Any, kind: Any = Int32) -> Any:
    return kind(cutlass.select_(condition, kind(then), kind(otherwise)))


def minimum(x: Int, y: Int) -> Int32:
    return Int32(cutlass.min(Int32(x), Int32(y)))


def maximum(x: Int, y: Int) -> Int32:
    return Int32(cutlass.max(Int32(x), Int32(y)))


def divide(x: Int, y: Int) -> tuple[Int32, Int32]:
    """Quotient and remainder of two numbers that are not negative."""
    quotient = Int32(Uint32(x) // Uint32(y))
    return quotient, x - quotient * y


def ceil_divide(x: Int, y: Int) -> Int32:
    return divide(x + (y - 1), y)[0]


def shuffle(word: Int32, lane: Int, mode: str = "idx") -> Int32:
    limit = 0 if mode == "up" else 31
    return asm(f"shfl.sync.{mode}.b32 #0, $0, $1, {limit}, 0xffffffff;", word, Int32(lane), out=[Int32])[0]


def scan(value: Int32, lane: Int32, combine: Callable[[Int32, Int32], Int32]) -> Int32:
    """Each lane's value combined with those of the lanes before it."""
    for distance in (1, 2, 4, 8, 16):
        value = select(lane >= distance, combine(value, shuffle(value, distance, "up")), value)
    return value


def across_lanes(opcode: str, value: Float32, lanes: int) -> Float32:
    """The values of each run of `lanes` lanes, combined by an f32 instruction."""
    for bit in range(lanes.bit_length() - 1):
        value = f32(opcode, value, shuffle(Int32(value.bitcast(Int32)), 1 << bit, "bfly").bitcast(Float32))
    return value


def largest_magnitude(values: Sequence[Float32], lanes: int) -> Float32:
    """Of a block that so many lanes hold between them. It is NaN if any value is."""
    return across_lanes("max.NaN", reduce(partial(f32, "max.NaN"), (f32("abs", x) for x in values)), lanes)


def ballot(condition: Boolean) -> Int32:
    return asm("vote.sync.ballot.b32 #0, $0, 0xffffffff;", condition, out=[Int32])[0]


def count_lanes(condition: Boolean) -> Int32:
    return asm("vote.sync.ballot.b32 #0, $0, 0xffffffff;\npopc.b32 #0, #0;", condition, out=[Int32])[0]


def in_cta(address: Int32, rank: Int) -> Int32:
    """The same place in the shared memory of another CTA of the cluster."""
    return pure(Int32, "mapa.shared::cluster.u32 #0, $0, $1;", address, Int32(rank))


def sync_cluster(relaxed: bool) -> None:
    asm(f"barrier.cluster.arrive{'.relaxed' if relaxed else ''}.aligned;\nbarrier.cluster.wait.aligned;")


def fence_async_shared() -> None:
    """Order this thread's own accesses to shared memory with those of TMA and the tensor cores."""
    if target.has(Capability.TMA):
        asm("fence.proxy.async.shared::cta;")


def fence_reads_before_async() -> None:
    """The same for this thread's reads alone, before TMA writes there. It needs no MEMBAR."""
    asm("fence.proxy.async::generic.release.sync_restrict::shared::cluster::read.cluster;")


def rounded_to_tf32(word: Int32) -> Int32:
    """To the nearest, where an MMA would cut an f32 short."""
    return pure(Int32, "cvt.rna.tf32.f32 #0, $0;", word)


def _access(size: int) -> tuple[str, int]:
    return (f"v{size // 4}.b32", size // 4) if size > 4 else (f"u{8 * size}", 1)


def _load(space: str, address: Int, size: int = 4, only_if: Boolean | None = None) -> tuple[Int32, ...]:
    """`size` bytes as words. They are zero where `only_if` is false."""
    suffix, words = _access(size)
    load = f"ld.{space}.{suffix} {vector('#', words) if words > 1 else '#0'}, [$0];"
    return load_words(load, address, words, only_if)


load_global = partial(_load, "global")
load_shared = partial(_load, "shared")
load_once = partial(_load, "global.cs")  # the first to leave the caches


def load_words(load: str, address: Int64, words: int, only_if: Boolean | None) -> tuple[Int32, ...]:
    if only_if is None:
        return asm(load, address, out=[Int32] * words)
    zeros = "".join(f"mov.b32 #{i}, 0;\n" for i in range(words))
    return asm(f"{zeros}@$1 {load}", address, only_if, out=[Int32] * words)


def store(
    space: str, address: Int, size: int, words: Sequence[Int32], only_if: Boolean | None = None
) -> None:
    suffix, count = _access(size)
    data = vector("$", count, 1) if count > 1 else "$1"
    asm(f"st.{space}.{suffix} [$0], {data};", address, *words, only_if=only_if)


def swizzled(line: Int, byte: Int, swizzle_bytes: int) -> Int:
    """Where TMA puts a byte of a line, in a panel whose lines are `swizzle_bytes` bytes long."""
    if swizzle_bytes not in (32, 64, 128):
        return line * swizzle_bytes + byte
    return line * swizzle_bytes + (byte ^ (line * swizzle_bytes >> 7 & swizzle_bytes // 16 - 1) << 4)
