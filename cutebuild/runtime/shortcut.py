"""The commonest call, repeated: plain tensors in, a new tensor out, and one launch.

Launching takes about 6 µs of the host, so every Python operation here counts.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cutebuild.runtime import machine
from cutebuild.runtime.call import Call
from cutebuild.runtime.kernel import Kernel

PLAIN = (torch.Tensor, torch.nn.Parameter)
_REMEMBERED = 4096
_is_grad_enabled = torch.is_grad_enabled


class Shortcuts:
    """For calls with the same `options` and tensors of the same form, what to launch."""

    def __init__(self) -> None:
        self._known: dict[tuple[Any, ...], tuple[Any, ...]] = {}

    def clear(self) -> None:
        self._known.clear()

    def remember(
        self,
        options: Any,
        tensors: Sequence[Any],
        call: Call,
        kernel: Kernel,
        slots: Mapping[str, int],
        arguments: list[Any],
    ) -> None:
        """Only if the launch reads these very tensors, and not copies of them."""
        given = [x for x in tensors if x is not None]
        simple = (
            call.allocates_tensor
            and call.names[len(given) :] == ["d"]
            and not (call.later_launches or call.hazards)
        )
        pairs = zip(given, call.pointers, strict=False)
        if simple and all(
            type(x) in PLAIN and x.numel() and x.data_ptr() == arguments[at[0]] for x, at in pairs
        ):
            key = [options]
            for x in tensors:
                key += (None,) if x is None else (x.shape, x.stride(), x.dtype, x.device)
            if len(self._known) >= _REMEMBERED:
                self._known.clear()
            self._known[tuple(key)] = call, kernel, slots, arguments

    def run(self, options: Any, *tensors: Any) -> torch.Tensor | None:
        """The result. None: nothing was done, and the call must go the long way."""
        key, given, tracking = [options], [], _is_grad_enabled()
        try:
            for x in tensors:
                if x is None:
                    key.append(None)
                elif type(x) not in PLAIN or (tracking and x.requires_grad):
                    return None
                else:
                    key += x.shape, x.stride(), x.dtype, x.device
                    given.append(x)
            known = self._known.get(tuple(key))
        except (RuntimeError, TypeError):  # a tensor with no strides, or an option that cannot be hashed
            return None
        if known is None:
            return None
        call, kernel, slots, arguments = known
        if call.machine is not machine.current:
            return None
        arguments = arguments.copy()
        for x, (slot, mask) in zip(given, call.pointers):  # noqa: B905 - the keyword costs time
            address = arguments[slot] = x.data_ptr()
            if address & mask:
                return None
        given.append(result := call.allocate())
        arguments[slots["d"]] = result.data_ptr()
        if call.workspace:
            call.add_workspace(given, arguments, slots)
        call.machine.launch(kernel, call.gpu, arguments, given)
        return result


Lesson = tuple[Shortcuts, Any, Sequence[Any]]  # where to remember a call, and its options and tensors
