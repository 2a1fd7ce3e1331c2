"""The host's side of `spec.faults`: the word that kernels report to, and the error that a report becomes."""

from __future__ import annotations

import ctypes
import struct
from functools import cache

import torch

from cutebuild.runtime import context
from cutebuild.spec.faults import Fault

words: list[ctypes.c_uint64] = []
_NAN = "Its result is NaN, or zero in a type that has no NaN"
_MESSAGES = {
    Fault.EXPERT: "of moe found the id {integer} in experts[{index}]. Each must be from 0 to E - 1, where E "
    "is len(w1), or be -1 or E for an expert of another rank. That token's result is NaN. To turn the whole "
    "model's ids into a rank's, pass (experts - first).clamp(-1, E)",
    Fault.OFFS: "found offs[{index}] = {integer}. Each entry is where a group ends: at least 0 and the entry "
    f"before it, and at most the length of the axis. {_NAN}. From group sizes, pass sizes.cumsum(0).int()",
    Fault.VALID_ROWS: "found that count {index} of valid_rows is {integer}, and each must be from 0 to M. "
    f"{_NAN}. To let a larger count mean all rows, pass valid_rows.clamp(0, M)",
    Fault.GATHER: "found {integer} at place {index} of gather_a or gather_b. Each entry is a row of its "
    "operand, counted from 0, or -1 for zeros. That row was read as NaN, or as zeros in a type that has "
    "no NaN",
    Fault.SCATTER: "found scatter_d[{index}] = {integer}. Each entry is a row of the result, counted from 0, "
    "or -1 for none. That row of the product was not written",
    Fault.OUT_GLOBAL_SCALE: "found an out_global_scale of {real:g}, and it must be finite and at least "
    "2**-120. The rows that it scales are NaN",
    Fault.GLOBAL_SCALE: "of quantize found a global_scale of {real:g}, and it must be finite and at least "
    "2**-120. The rows that it scales are NaN, or meaningless in a type that has no NaN",
    Fault.RESULT_NOT_FINITE: "computed an infinity or a NaN for an output of integers, FP6 or FP4, which "
    "cannot hold one, so that output is wrong. To see where, ask for an output of f32",
    Fault.INPUT_NOT_FINITE: "of quantize found {real:g} in x. Integers, FP6 and FP4 cannot hold it, so the "
    "result is wrong. With no global_scale given, such an x gets a scale of NaN instead",
}


def check() -> None:
    """Raise, once, if a kernel has found a bad value on the device. Every launch does this first.

    It does not wait for kernels that are still running: for those, call `torch.cuda.synchronize()` before it.
    """
    for word in words:
        if word.value:
            report = bytes(word)
            word.value = 0
            (low, integer), (real,) = struct.unpack("<Ii", report), struct.unpack("<4xf", report)
            if low:  # unless another thread has just taken it
                message = _MESSAGES[Fault(low & 0xFF)].format(index=low >> 8, integer=integer, real=real)
                raise RuntimeError(f"an earlier kernel {message}")


@cache
def word(device: torch.device) -> torch.Tensor:
    """Host memory that the device's kernels can write. It is kept for good, so graphs may capture it."""
    size = ctypes.sizeof(ctypes.c_uint64)
    new = ctypes.c_uint64()
    if device.type == "cuda":
        new = ctypes.c_uint64.from_address(context.allocate_pinned(device.index, size))
        new.value = 0
    words.append(new)
    return torch.frombuffer(new, dtype=torch.int64)
