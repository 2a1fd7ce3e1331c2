"""From a call's operands to its launch: the call's key, the cache that it indexes, and repeating a launch.

Launching takes about 6 µs of the host, so every Python operation here counts.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import filterfalse
from operator import attrgetter
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import Tensor, is_grad_enabled
from torch.autograd import forward_ad

from cutebuild.quantization.operand import StoredOperand
from cutebuild.runtime import faults, guards, machine

if TYPE_CHECKING:
    from cutebuild.runtime.arguments import Call

PLAIN = (Tensor, torch.nn.Parameter)
_layout = attrgetter("layout")

Key = tuple[Any, ...]
Repeat = tuple["Call", list[Any], Sequence[tuple[int, ...]], list[Tensor], Callable[[list[Any]], Any] | None]
"""A launch to repeat: its call and arguments; each tensor's index, position among those, and alignment mask;
the constants that it reads; and the real machine's `repeater`. A plain tuple is the quickest to unpack."""

Entry = TypeVar("Entry")


def call_key(options: Any, operands: Iterable[Any]) -> tuple[Key, list[Tensor]]:
    """The key that calls share if they differ only in their operands' addresses and values; and the tensors.

    Raises RuntimeError for a tensor that has no strides.
    """
    key, tensors, tracking = [options], [], is_grad_enabled()
    for x in operands:
        if x is None:
            key.append(None)
        elif type(x) in PLAIN:
            key += x.shape, x.stride(), x.dtype, x.get_device(), x.is_neg(), tracking and x.requires_grad
            tensors.append(x)
        elif isinstance(x, StoredOperand):
            is_tracked = tracking and x.origins and x.requires_grad
            key += x.format, x.shape, x.block_axis, x.packed_axis, x.pattern, is_tracked
            for y in x._tensors:
                if y is None:
                    key.append(None)
                else:
                    key += type(y), y.shape, y.stride(), y.dtype, y.get_device(), y.is_neg()
                    key.append(tracking and y.requires_grad)
                    tensors.append(y)
        elif isinstance(x, Tensor):
            key += type(x), x.shape, x.stride(), x.dtype, x.device, x.is_neg(), tracking and x.requires_grad
            tensors.append(x)
        else:
            key.append(type(x))
    return tuple(key), tensors


def sizeless(key: Key, tensors: Iterable[Tensor]) -> Key:
    """A call's key without shapes and strides. It gains layouts, as only its strides told a sparse tensor."""
    return key[0], *filterfalse(tuple.__instancecheck__, key), *map(_layout, tensors)


class CallCache(dict[Key, Entry]):
    """What earlier calls have worked out, by `call_key`. A server may see no end of shapes, so it is bounded.

    It starts afresh when full. Unlike a least-recently-used cache, that adds nothing to the cost of a hit.
    """

    __slots__ = ()
    CAPACITY = 8192

    def keep(self, key: Key, entry: Entry) -> Entry:
        if len(self) >= self.CAPACITY:
            self.clear()
        self[key] = entry
        return entry


def repeat(calls: CallCache[Any], options: Any, operands: Sequence[Any], alpha: float = 1.0) -> Tensor | None:
    """Launch as this call's entry says. None: nothing was done, and the call must go the long way."""
    try:
        key, tensors = call_key(options, operands)
        entry = calls.get(key)
    except (RuntimeError, TypeError):  # a tensor with no strides, or an option that cannot be hashed
        return None
    if entry is None or (known := entry.repeat) is None or forward_ad._current_level >= 0:
        return None
    call, arguments, pointers, constants, repeater = known
    if call.machine is not machine.current():
        return None
    for word in faults.words:
        if word.value:
            faults.check()
    arguments = arguments.copy()
    for index, position, mask in pointers:
        address = arguments[position] = tensors[index].data_ptr()
        if address & mask or not address:
            return None
    if alpha != 1.0:
        call.set_alpha(alpha, arguments)
    if repeater:
        return repeater(arguments)
    if call.allocate:
        tensors.append(result := call.allocate())
        arguments[call.interface.positions["d"]] = result.data_ptr()
    else:
        result = tensors[-1]
        guards.protect_inputs(call, tensors, arguments, False)
    tensors += constants
    if call.workspace:
        call.add_workspace(tensors, arguments)
    call.machine.launch(call.interface.kernel, call.gpu, arguments, tensors)
    return result


def repeat_of(call: Call, tensors: Sequence[Tensor], arguments: list[Any]) -> Repeat | None:
    """A repeatable call's launch, with these tensors and arguments, as one with alpha = 1 to repeat."""
    if call.constants and call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None  # they may be that graph's alone
    interface, count = call.interface, call.names.index("d")
    result, *constants = tensors[count:]
    call.set_alpha(1.0, arguments := arguments.copy())
    repeater = None
    if call.allocate is None:
        count += 1  # `out` is the caller's too
    elif isinstance(call.machine, machine.Cuda) and result.is_cuda and not call.workspace:
        repeater = call.machine.repeater(interface.kernel, call.gpu, result, interface.positions["d"])
    return call, arguments, call.pointers[:count], constants, repeater


def reordered(
    known: Repeat, launched: Sequence[Tensor], given: Sequence[Tensor], zero_rest: bool
) -> Repeat | None:
    """A repeat for a caller that has the launch's tensors in another order. None if it has others."""
    call, arguments, pointers, constants, repeater = known
    used, own = ([x.data_ptr() for x in tensors] for tensors in (launched[: len(pointers)], given))
    if own != used:  # an operand's global scale may have become scale_a or scale_b
        if sorted(set(own)) != sorted(used) or len(own) != len(used):
            return None
        pointers = [(i, *pointers[used.index(address)][1:]) for i, address in enumerate(own)]
    if (position := call.interface.positions.get("zero_rest")) is not None:
        arguments = [*arguments[:position], int(zero_rest), *arguments[position + 1 :]]
    return call, arguments, pointers, constants, repeater
