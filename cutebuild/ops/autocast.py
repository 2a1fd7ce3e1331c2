"""The operators under `torch.autocast`, for lists and for scripted or exported programs, which call them."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet, _ExcludeDispatchKeyGuard
from torch.utils._pytree import tree_map_only

ELIGIBLE = (torch.float32, torch.float16, torch.bfloat16)

_library = torch.library.Library("cutebuild", "FRAGMENT")


def register(operator: Any) -> None:
    """Make autocast cast an operator's arguments named a, b and bias."""
    for device, key in (("cuda", DispatchKey.AutocastCUDA), ("cpu", DispatchKey.AutocastCPU)):
        _library.impl(
            operator, torch._disable_dynamo(partial(_cast_and_call, operator, device, key)), key.name
        )


def _cast_and_call(operator: Any, device: str, key: DispatchKey, *arguments: Any) -> Any:
    def cast(x: Tensor) -> Tensor:
        return x.to(torch.get_autocast_dtype(device)) if x.dtype in ELIGIBLE else x

    given = {each.name: x for each, x in zip(operator._schema.arguments, arguments, strict=False)}
    if not given.get("as_f16"):
        given |= {
            name: tree_map_only(Tensor, cast, given[name]) for name in given.keys() & {"a", "b", "bias"}
        }
    with _ExcludeDispatchKeyGuard(DispatchKeySet(key)):
        return operator(*given.values())
