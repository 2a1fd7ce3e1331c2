"""ld and st in every state space, and the conversions between addresses."""

import re

import numpy as np

from ptxsim.barriers import Signal
from ptxsim.errors import Unsupported
from ptxsim.instructions import flags, places
from ptxsim.instructions.elementwise import elementwise
from ptxsim.instructions.table import SHARED, Execute, any_of, arithmetic, instruction
from ptxsim.lanes import UNSIGNED, Value, resized, signed, spread, storage
from ptxsim.onchip import OFFSET_MASK, RANK_SHIFT
from ptxsim.parser import Instruction, Operand, slots, vector
from ptxsim.warp import Warp

SPACES = rf"param(?:::entry)?|global|local|{SHARED}"
HINTS = (r"L[12]::(?:evict_\w+|no_allocate|cache_hint|\d+B)", "ca", "cg", "cs", "lu", "cv", "wb", "wt", "nc")
_WEAK = any_of(SPACES, "weak", *HINTS, "v[248]")
_MODIFIERS = any_of(SPACES, *flags.QUALIFIERS, *HINTS, "v[248]")


def space_of(modifiers: list[str]) -> str | None:
    return next((x.removesuffix("::entry") for x in modifiers if re.fullmatch(SPACES, x)), None)


def rows_of(w: Warp, sources: list[int], unit: int) -> np.ndarray:
    """Registers as [element, lane], in elements of `unit` bytes."""
    rows = np.empty((len(sources), 32), UNSIGNED[unit])
    for row, slot in zip(rows, sources, strict=True):
        value = w.regs[slot]
        row[:] = value & (1 << 8 * unit) - 1 if type(value) is int else value
    return rows


def assign(w: Warp, results: Operand, rows: np.ndarray, uniform: bool, extend: int = 0) -> None:
    """The inverse. `extend` is the width of a signed element."""
    for register, row in zip(vector(results), rows, strict=True):
        value = row.item(w.lanes[0]) if uniform else row
        w.set(register.index, resized(signed(value, extend) if extend else value, register.bits))


@instruction(rf"ld{_WEAK}\.([bsuf])(8|16|32|64|128)")
@instruction(rf"ld(?=.*\.(?:volatile|relaxed|acquire)){_MODIFIERS}\.([bsuf])(8|16|32|64|128)", waits=True)
def _(ins: Instruction, modifiers: str, kind: str, bits: str) -> Execute:
    given, (results, address, *_) = modifiers.split("."), ins.operands
    space, order, extend = space_of(given), flags.Order.of(given), int(bits) * (kind == "s")
    unit, count = (8, 2) if bits == "128" else (int(bits) // 8, len(vector(results)))

    def execute(w: Warp) -> Signal | None:
        where = places.addresses(w, address)
        uniform = type(where) is int and space != "local"
        if order and w.polls_in_vain(ins, (w.world.flag_changes, spread(where, storage(64)).tobytes())):
            return w.world.flags
        found = places.locate(w, space, where, w.mask, unit, count, "read", w.stamp(ins, strong=bool(order)))
        rows = places.load(found)
        if bits == "128":
            w.set(results.index, tuple(rows))
        else:
            assign(w, results, rows, uniform, extend)
        if order:
            flags.observe(w, found, order)

    def parameter(w: Warp) -> None:
        start = w.regs[address.base.index] + address.offset
        value = int.from_bytes(w.grid.parameters[start : start + unit], "little")
        w.set(results.index, resized(signed(value, extend), results.bits) if extend else value)

    named = address.base.text in address.base.file.named
    return (
        parameter if space == "param" and named and count == 1 and not isinstance(results, tuple) else execute
    )


@instruction(rf"st{_MODIFIERS}\.[bsuf](8|16|32|64)")
def _(ins: Instruction, modifiers: str, bits: str) -> Execute:
    given, (address, values, *_) = modifiers.split("."), ins.operands
    space, order, unit, sources = (
        space_of(given),
        flags.Order.of(given),
        int(bits) // 8,
        slots(values, int(bits)),
    )

    def execute(w: Warp) -> None:
        stamp = w.stamp(ins, strong=bool(order))
        found = places.locate(
            w, space, places.addresses(w, address), w.mask, unit, len(sources), "write", stamp
        )
        places.store(found, rows_of(w, sources, unit))
        if order:
            flags.publish(w, found, order, continues=False)
            flags.changed(w)

    return execute


@arithmetic(rf"cvta(\.to)?\.({SPACES})\.u(32|64)")
def _(ins: Instruction, to: str | None, space: str, bits: str) -> Execute:
    if bits == "32":
        raise Unsupported("32-bit generic addresses")
    window = places.WINDOWS[space.partition("::")[0]]
    step = -window % 2**64 if to else window
    return elementwise(ins, 64, lambda a: a + step & 2**64 - 1)


@arithmetic(r"mapa(?:\.shared::cluster)?\.u(32|64)")
def _(ins: Instruction, bits: str) -> Execute:
    width = int(bits)
    kept = (2**width - 2**32) | OFFSET_MASK

    def in_peer(address: Value, rank: Value) -> Value:
        return address & kept | resized(rank & 255, width) << RANK_SHIFT

    return elementwise(ins, (width, 32), in_peer)


@arithmetic(r"createpolicy\.fractional\.L2::evict_(?:first|normal|last|unchanged)\.b64")
def _(ins: Instruction) -> Execute:
    """The policy is opaque, and only ever a hint."""
    return lambda w: w.set(ins.operands[0].index, 0)


@instruction(r"prefetchu?(?:\.global|\.param)?\.L[12](?:::evict_\w+)?")
def _(ins: Instruction) -> Execute:
    """A hint: it neither reads nor faults."""
    return lambda w: None
