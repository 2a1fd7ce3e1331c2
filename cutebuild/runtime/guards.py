"""The checks that no earlier call can vouch for: addresses, numbers and autograd."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from cutebuild.runtime import overlap
from cutebuild.runtime.call import Call
from cutebuild.runtime.checks import label


def misaligned(name: str, address: int, alignment: int) -> ValueError:
    return ValueError(
        f"{label(name)} starts {address % alignment} bytes past a {alignment}-byte boundary, and this "
        f"kernel needs {alignment}-byte alignment: pass a clone, or a view that starts on a boundary"
    )


def number(name: str, value: object, type_name: str) -> int | float:
    if not isinstance(value, numbers.Real):
        hint = (
            ": for a tensor, pass its .item()"
            if isinstance(value, torch.Tensor)
            else f": pass {name}=<a number>"
        )
        raise TypeError(f"{name} must be a number, not {type(value).__name__}{hint}")
    real = float(value)
    if type_name == "f32":
        return real
    if not (real.is_integer() and -(2**31) <= real < 2**31):
        raise ValueError(
            f"{name} is {value}, and a kernel with s32 output computes in integers: pass a 32-bit integer, "
            "or build with a float d"
        )
    return int(real)


def protect_inputs(
    call: Call, tensors: Sequence[torch.Tensor], arguments: Sequence[int], reads_c: bool
) -> None:
    """Tiles finish in any order, so `out` may share memory only with a C whose elements are its own."""
    for i, j, written_span, read_span in call.hazards:
        if -read_span < arguments[call.pointers[j][0]] - arguments[call.pointers[i][0]] < written_span:
            written, name = call.names[i], call.names[j]
            if name == "c" and not reads_c:
                continue
            if (written, name) == ("d", "c") and overlap.same_elements(tensors[i], tensors[j]):
                continue
            if overlap.overlap(tensors[i], tensors[j]):
                raise ValueError(
                    f"{label(written)} shares memory with {label(name)}, which is still in use while it is "
                    "written: give it memory of its own (out may be c itself)"
                )
    for i in call.written:
        torch.autograd.graph.increment_version(tensors[i])


def without_gradient(result: Any, given: Mapping[str, Any]) -> Any:
    """The same result as under `no_grad`, and an error instead of a silently missing gradient."""
    tracked = {name: x for name, x in given.items() if getattr(x, "requires_grad", False)}
    if given.get("out") is not None:
        raise ValueError(
            f"{', '.join(tracked)} requires grad, and out= cannot be differentiated: call under "
            "torch.no_grad(), or detach it"
        )
    if tracked and isinstance(result, torch.Tensor) and result.is_floating_point():
        return _NoGradient.apply([result], *tracked.values())
    return result


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: list[torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
        return result[0]

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        raise RuntimeError(
            "this product has no gradient: only the torch operators have one, for bf16, f16 and f32"
        )
