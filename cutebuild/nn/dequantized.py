"""What a quantised layer gives as its `weight`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from cutebuild.ops.frozen import as_matrix
from cutebuild.quantization.frozen import Frozen


class Dequantized(Tensor):
    """A tensor with no memory of its own. Most readers, such as PEFT, want only its device or its type."""

    source: Frozen
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: Frozen, dtype: torch.dtype) -> Dequantized:
        self = Tensor._make_wrapper_subclass(
            cls, source.weight.shape, dtype=dtype, device=source.weight.device
        )
        self.source = source
        return self

    def __init__(self, source: Frozen, dtype: torch.dtype) -> None:
        pass

    @classmethod
    def __torch_dispatch__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if function is torch.ops.aten.detach.default:
            return cls(args[0].source, args[0].dtype)
        given = dict(zip((x.name for x in function._schema.arguments), args, strict=False)) | (kwargs or {})
        written = [
            given.get(x.name) for x in function._schema.arguments if x.alias_info and x.alias_info.is_write
        ]
        if any(isinstance(x, cls) for x in tree_leaves(written)):
            raise RuntimeError(
                "a quantised layer's weight cannot be changed, as merging an adapter would: merge into the "
                "unquantised model, and then quantise that"
            )
        args, kwargs = tree_map_only(cls, lambda x: as_matrix(x.source, x.dtype), (args, kwargs or {}))
        return function(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Dequantized({self.source.weight}, {self.dtype})"
