"""The checks that no earlier call can vouch for: addresses and autograd."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from cutebuild.derivatives import origins
from cutebuild.quantization.planar import Planar
from cutebuild.quantization.quantized import Quantized
from cutebuild.runtime import overlap
from cutebuild.runtime.checks import label

if TYPE_CHECKING:
    from cutebuild.runtime.arguments import Call

_TRACKED = ("store", "sum")
NO_DERIVATIVE = (
    "this product has no gradient or tangent. Only the torch operators have them, for operands and a result "
    "of bf16, f16, f32 or complex64 with no scale_a, scale_b or index vector: call it under "
    "torch.no_grad(), or "
    "detach its inputs and whatever they were quantised from"
)


def bad_address(name: str, address: int, alignment: int) -> ValueError:
    if not address:
        return ValueError(
            f"{label(name)} has no memory, as when its storage has been freed: restore it first"
        )
    return ValueError(
        f"{label(name)} starts {address % alignment} bytes past a {alignment}-byte boundary, and this "
        f"kernel needs {alignment}-byte alignment: pass a clone, or a view that starts on a boundary"
    )


def protect_inputs(
    call: Call, tensors: Sequence[torch.Tensor], arguments: Sequence[int], reads_c: bool
) -> None:
    """Tiles finish in any order, so `out` may share memory only with a C whose elements are its own."""
    for i, j, written_at, read_at, least, most in call.hazards:
        if least < arguments[read_at] - arguments[written_at] < most:
            written, name = call.names[i], call.names[j]
            is_c = name == "c" or (name == "c_imag" and call.interface.plan.planar)
            if is_c and not reads_c:
                continue
            in_place = is_c and written == f"d{name[1:]}" and not call.interface.plan.scatter_d
            if in_place and overlap.same_elements(tensors[i], tensors[j]):
                continue
            if overlap.overlap(tensors[i], tensors[j]):
                raise ValueError(
                    f"{label(written)} shares memory with {label(name)}, which is still in use while it is "
                    "written: give it memory of its own (out may be c itself, unless it is scattered)"
                )
    for i in call.written:
        torch._C._increment_version((tensors[i],))


def tracked(given: Mapping[str, Any]) -> list[torch.Tensor]:
    """The tensors behind these operands that autograd follows, in either mode."""
    sources = [
        each for x in given.values() for each in ([x] if isinstance(x, torch.Tensor) else x._sources())
    ]
    return [x for x in sources if origins.is_tracked(x)]


def refused(result: Any, sources: Sequence[torch.Tensor]) -> Any:
    """The same result, whose derivative raises instead of being silently missing."""
    if isinstance(result, Planar):
        return Planar(*(refused(part, sources) for part in result._tensors))
    if not isinstance(result, Quantized):
        return origins.refuse(result, sources, NO_DERIVATIVE)
    result.origins = origins.of(*sources)
    return result


def without_gradient(result: Any, given: Mapping[str, Any], call: Call) -> None:
    """A `Gemm` has no derivative, for its result or for any other tensor that it stores."""
    stored = [name for i, name in enumerate(call.names) if call.written.get(i) in _TRACKED and name in given]
    read = {name: x for name, x in given.items() if name != "out" and name not in stored}
    if "out" in given and torch.is_grad_enabled():
        if names := [
            name
            for name, x in read.items()
            if isinstance(x, torch.Tensor) and x.requires_grad and x is not result
        ]:
            raise ValueError(
                f"{', '.join(names)} requires grad, and out= cannot be differentiated: call under "
                "torch.no_grad(), or detach it"
            )
    sources = tracked(read)
    for written in (result, *(given[name] for name in stored)):
        # A tensor's history from before it was overwritten must not stand either.
        refused(written, [*sources, written] if isinstance(written, torch.Tensor) else sources)
