"""`torch.autocast`. The operators apply it too, for lists and for scripted or exported programs."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard

_ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)

_library = torch.library.Library("cutebuild", "FRAGMENT")


def register(operator: Any) -> None:
    """Make autocast cast an operator's arguments named a, b and bias."""
    for device, key in (("cuda", DispatchKey.AutocastCUDA), ("cpu", DispatchKey.AutocastCPU)):
        _library.impl(
            operator, torch._disable_dynamo(partial(_cast_and_call, operator, device, key)), key.name
        )


def cast_operands(given: dict[str, Any], device: str) -> dict[str, Any]:
    """The same arguments, with the plain tensors of a, b and bias in autocast's type."""
    dtype = torch.get_autocast_dtype(device)
    return {name: _cast(x, dtype) if name in ("a", "b", "bias") else x for name, x in given.items()}


def _cast(x: Any, dtype: torch.dtype) -> Any:
    if isinstance(x, (list, tuple)):
        return [_cast(each, dtype) for each in x]
    return x.to(dtype) if isinstance(x, Tensor) and x.dtype in _ELIGIBLE else x


def _cast_and_call(operator: Any, device: str, key: DispatchKey, *arguments: Any) -> Any:
    given = {each.name: x for each, x in zip(operator._schema.arguments, arguments, strict=False)}
    if not given.get("as_f16"):
        given = cast_operands(given, device)
    with _ExcludeDispatchKeyGuard(DispatchKeySet(key)):
        return operator(*given.values())
