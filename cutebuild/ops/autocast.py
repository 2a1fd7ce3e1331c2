"""`torch.autocast`. The operators apply it too, for lists and for scripted or exported programs."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard
from torch.utils._pytree import tree_map

from cutebuild.derivatives.operators import by_name

_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)

_library = torch.library.Library("cutebuild", "FRAGMENT")


def register(operator: Any) -> None:
    """Make autocast cast an operator's arguments named a, b and bias."""
    for device, key in (("cuda", DispatchKey.AutocastCUDA), ("cpu", DispatchKey.AutocastCPU)):
        _library.impl(
            operator, torch._disable_dynamo(partial(_cast_and_call, operator, device, key)), key.name
        )


def cast(a: Any, b: Any, bias: Any) -> tuple[Any, Any, Any]:
    """The same operands, with the plain tensors in autocast's type if it is on for the device of `a`."""
    device = "cuda" if getattr(a, "is_cuda", False) else getattr(getattr(a, "device", None), "type", "meta")
    if device == "meta" or not torch.is_autocast_enabled(device):
        return a, b, bias
    dtype = torch.get_autocast_dtype(device)
    return _cast(a, dtype), _cast(b, dtype), _cast(bias, dtype)


def _cast(x: Any, dtype: torch.dtype) -> Any:
    return x.to(dtype=dtype) if isinstance(x, Tensor) and x.dtype != dtype and x.dtype in _ELIGIBLE else x


def _cast_and_call(operator: Any, device: str, key: DispatchKey, *arguments: Any) -> Any:
    given = by_name(operator, arguments)
    if not given.get("as_f16"):
        to_autocasts = partial(_cast, dtype=torch.get_autocast_dtype(device))
        given |= {x: tree_map(to_autocasts, given[x]) for x in given.keys() & {"a", "b", "bias"}}
    with _ExcludeDispatchKeyGuard(DispatchKeySet(key)):
        return operator(*given.values())
