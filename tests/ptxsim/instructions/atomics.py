"""atom and red, and multimem, which does the same to every device's copy of a buffer."""

from collections.abc import Callable

import numpy as np

from ptxsim import numbers
from ptxsim.barriers import Signal
from ptxsim.errors import BadAddress, Unsupported
from ptxsim.instructions import flags, places
from ptxsim.instructions.loads import HINTS, SPACES, assign, rows_of, space_of
from ptxsim.instructions.table import Execute, any_of, instruction
from ptxsim.lanes import U16, Value, in_lane, members, signed
from ptxsim.parser import Instruction, slots, vector
from ptxsim.warp import Warp

OPERATIONS = {
    **{"add": np.add, "min": np.fmin, "max": np.fmax, "exch": lambda old, b: b},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor},
    "inc": lambda old, b: np.where(old >= b, 0, old + 1),
    "dec": lambda old, b: np.where((old == 0) | (old > b), b, old - 1),
    "cas": lambda old, b, c: np.where(old == b, c, old),
}
_MODIFIERS = any_of(SPACES, *flags.QUALIFIERS, *HINTS, *OPERATIONS, "noftz", "v[248]", "acc::f32")
_TYPE = r"((?:[bsuf]|bf)(16|32|64))(x2)?"


def reduction(name: str, element: str) -> Callable[..., np.ndarray]:
    """The operation on arrays of bit patterns. Several operands of a float type are rounded once."""
    function = OPERATIONS[name]

    def floats(first: np.ndarray, *rest: np.ndarray) -> np.ndarray:
        parts = [np.ascontiguousarray(x).view(U16) if "16" in element else x for x in (first, *rest)]
        result = function.reduce([numbers.decode(x, element) for x in parts])
        return numbers.encode(result, element).astype(parts[0].dtype).view(first.dtype)

    def integers(*words: np.ndarray) -> np.ndarray:
        inputs = [signed(x, 8 * x.itemsize) for x in words] if element[0] == "s" else words
        return function(*inputs).astype(words[0].dtype)

    return floats if "f" in element else integers


def _operation(given: list[str]) -> str:
    if not (names := [name for name in given if name in OPERATIONS]):
        raise Unsupported("an atomic with no operation")
    return names[0]


def _update(
    found: list[places.Place], function: Callable, operands: list[np.ndarray]
) -> tuple[np.ndarray, bool]:
    """Apply it lane after lane. Gives the old values, and whether any changed."""
    old, changed = np.zeros_like(operands[0]), False
    for data, index, mask, _ in found:
        lanes = np.array(members(mask))
        distinct = len(set(index[0].tolist())) == len(lanes)
        for turn in [slice(None)] if distinct else [slice(i, i + 1) for i in range(len(lanes))]:
            old[:, lanes[turn]] = before = data[index[:, turn]]
            data[index[:, turn]] = after = function(before, *(x[:, lanes[turn]] for x in operands))
            changed |= bool((before != after).any())
    return old, changed


@instruction(rf"(atom|red){_MODIFIERS}\.{_TYPE}", waits=True)
def _(ins: Instruction, name, modifiers, element, bits, pair) -> Execute:
    given, unit = modifiers.split("."), int(bits) // (4 if pair else 8)
    operation, space, order = _operation(given), space_of(given), flags.Order.of(given, atomic=True)
    results, address, *values = ins.operands if name == "atom" else [None, *ins.operands]
    sources = [slots(x, 8 * unit) for x in values[: 2 if operation == "cas" else 1]]
    function = reduction(operation, element)

    def execute(w: Warp) -> Signal | None:
        where, operands = places.addresses(w, address), [rows_of(w, x, unit) for x in sources]
        state = w.world.flag_changes, in_lane(where, w.lanes[0]), operands[0].tobytes()
        if results and w.polls_in_vain(ins, state):
            return w.world.flags
        found = places.locate(
            w, space, where, w.mask, unit, len(sources[0]), "write", w.stamp(ins, strong=True)
        )
        old, changed = _update(found, function, operands)
        if results:
            assign(w, results, old, uniform=len(w.lanes) == 1)
            flags.observe(w, found, order)
        flags.publish(w, found, order, continues=True)
        if changed:
            flags.changed(w)

    return execute


def _copies(w: Warp, where: Value) -> list[Value]:
    """The same place in each device's copy."""
    first = in_lane(where, w.lanes[0])
    for (start, end), copies in w.world.memory.multicast.items():
        if start <= first < end:
            return [where - start + copy for copy in copies]
    raise BadAddress(f"{first:#x} is not a multimem address")


@instruction(rf"multimem\.(ld_reduce|st|red){_MODIFIERS}\.{_TYPE}", waits=True)
def _(ins: Instruction, name, modifiers, element, bits, pair) -> Execute:
    given, unit = modifiers.split("."), int(bits) // (4 if pair else 8)
    order = None if "weak" in given else flags.Order.of(["relaxed", *given] if name == "red" else given)
    values, address = ins.operands if name == "ld_reduce" else ins.operands[::-1]
    function = name != "st" and reduction(_operation(given), element)
    sources, verb = slots(values, 8 * unit), "read" if name == "ld_reduce" else "write"

    def each_copy(w: Warp) -> list[list[places.Place]]:
        stamp, count = w.stamp(ins, strong=bool(order)), len(vector(values))
        copies = _copies(w, places.addresses(w, address))
        return [places.locate(w, "global", where, w.mask, unit, count, verb, stamp) for where in copies]

    def gather(w: Warp) -> Signal | None:
        if order and w.polls_in_vain(ins, (w.world.flag_changes, w.address(address, w.lanes[0]))):
            return w.world.flags
        copies = each_copy(w)
        total, *rest = map(places.load, copies)
        for parts in [rest] if "acc::f32" in given else [[part] for part in rest]:
            total = function(total, *parts)
        assign(w, values, total, uniform=False)
        for found in copies if order else ():
            flags.observe(w, found, order)

    def broadcast(w: Warp) -> None:
        for found in each_copy(w):
            if function:
                _update(found, function, [rows_of(w, sources, unit)])
            else:
                places.store(found, rows_of(w, sources, unit))
            if order:
                flags.publish(w, found, order, continues=bool(function))
                flags.changed(w)

    return gather if name == "ld_reduce" else broadcast
