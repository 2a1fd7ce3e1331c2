"""The commonest call, repeated: the same form of operands in, a new tensor out, and one launch.

Launching takes about 6 µs of the host, so every Python operation here counts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import is_grad_enabled
from torch.autograd import forward_ad

from cutebuild.quantization.quantized import Quantized
from cutebuild.runtime import faults, machine
from cutebuild.runtime.arguments import Call
from cutebuild.runtime.kernel import Kernel
from cutebuild.runtime.memo import Memo

PLAIN = (torch.Tensor, torch.nn.Parameter)


def _describe(options: Any, operands: Sequence[Any]) -> tuple[tuple[Any, ...], list[torch.Tensor]]:
    """A call's form, and its tensors. The form is empty if no shortcut may serve it."""
    if forward_ad._current_level >= 0:  # any tensor may have a tangent
        return (), []
    key, tensors, tracking = [options], [], is_grad_enabled()
    for x in operands:
        if x is None:
            key.append(None)
        elif type(x) in PLAIN and not (tracking and x.requires_grad):
            key += x.shape, x.stride(), x.dtype, x.get_device(), x.is_neg()
            tensors.append(x)
        elif type(x) is Quantized and not (tracking and x.origins and x.requires_grad):
            key += x.format, x.shape, x.block_axis, x.packed_axis
            for part in (x.data, x.scales, x.global_scale):
                if part is None:
                    key.append(None)
                elif tracking and part.requires_grad:
                    return (), tensors
                else:
                    key += part.shape, part.stride(), part.dtype, part.get_device()
                    tensors.append(part)
        else:
            return (), tensors
    return tuple(key), tensors


class Shortcuts:
    """For calls with the same `options` and operands of the same form, what to launch."""

    def __init__(self) -> None:
        self._known = Memo[tuple[Any, ...]]()

    def clear(self) -> None:
        self._known.clear()

    def remember(
        self,
        options: Any,
        operands: Sequence[Any],
        launch: tuple[Call, Kernel, Mapping[str, int], list[Any]],
        launched: Sequence[torch.Tensor],
    ) -> None:
        """Only if the launch reads these very operands, and not copies of them."""
        (key, tensors), (call, kernel, slots, arguments) = _describe(options, operands), launch
        if not (key and call.allocates_tensor) or call.later_launches or call.hazards or call.short_tensors:
            return
        if call.constants and call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            return  # they may be that graph's alone
        own = [x.data_ptr() if x.numel() else 0 for x in tensors]
        pointers = call.pointers[: call.names.index("d")]
        used = [arguments[slot] for slot, _ in pointers]
        if own != used:  # an operand's global scale may have become scale_a or scale_b
            if sorted(set(own)) != sorted(used) or len(own) != len(used):
                return
            pointers = [pointers[used.index(address)] for address in own]
        result, *constants = launched[len(tensors) :]
        repeat = None
        if isinstance(call.machine, machine.Cuda) and result.is_cuda and not call.workspace:
            repeat = call.machine.repeater(kernel, call.gpu, result, slots["d"])
        self._known.keep(key, (*launch, pointers, constants, repeat))

    def run(self, options: Any, *operands: Any) -> torch.Tensor | None:
        """The result. None: nothing was done, and the call must go the long way."""
        try:
            key, tensors = _describe(options, operands)
            known = self._known.get(key)
        except (RuntimeError, TypeError):  # a tensor with no strides, or an option that cannot be hashed
            return None
        if known is None:
            return None
        call, kernel, slots, arguments, pointers, constants, repeat = known
        if call.machine is not machine.current():
            return None
        faults.check()
        arguments = arguments.copy()
        for x, (slot, mask) in zip(tensors, pointers):  # noqa: B905 - the keyword costs time
            address = arguments[slot] = x.data_ptr()
            if address & mask or not address:
                return None
        if repeat:
            return repeat(arguments)
        tensors.append(result := call.allocate())
        tensors += constants
        arguments[slots["d"]] = result.data_ptr()
        if call.workspace:
            call.add_workspace(tensors, arguments, slots)
        call.machine.launch(kernel, call.gpu, arguments, tensors)
        return result


Lesson = tuple[Shortcuts, Any, Sequence[Any]]  # where to remember a call, and its options and operands
