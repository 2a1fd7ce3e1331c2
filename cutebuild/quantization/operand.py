"""What `Quantized` and `Compressed` share: their tensors, and how pickles and pytrees hold them."""

from __future__ import annotations

from typing import Any, Self

import torch
from torch.utils import _pytree as pytree

from cutebuild.derivatives import origins as history
from cutebuild.derivatives.operators import is_traced

VERSION = 1


class StoredOperand:
    """An operand that is held in the tensors that `spec.operands` lists."""

    _fields: tuple[str, ...]  # the attributes that hold those tensors
    _tensors: Any  # their values
    format: Any
    shape: Any
    block_axis: Any
    packed_axis: Any
    pattern: Any
    origins: Any
    requires_grad: Any
    T: Any

    def _flatten(self) -> tuple[dict[str, Any], tuple[Any, ...]]:
        """The children of its pytree node, by attribute, and all else as constants that JSON can hold."""
        raise NotImplementedError

    @classmethod
    def _unflatten(cls, children: dict[str, Any], *constants: Any) -> Any:
        """The children may be anything, such as the dynamic shapes of an export."""
        raise NotImplementedError

    @property
    def mT(self) -> Self:
        return self.T

    def t(self) -> Self:
        return self.T

    @property
    def origin(self) -> torch.Tensor:
        """What an exported program's guards read at the path of the leaf that `with_history` may add."""
        return self._flatten()[0]["origin"]

    def __getstate__(self) -> dict[str, Any]:
        """As with a tensor, a history is not stored."""
        state = {name: x for name, x in vars(self).items() if name not in ("origins", "is_view")}
        state |= {name: x.detach() for name, x in state.items() if getattr(x, "grad_fn", None)}
        return state | {"version": VERSION}

    def __copy__(self) -> Any:
        copy = object.__new__(type(self))
        vars(copy).update(vars(self))
        return copy

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = dict(state)
        if (version := fields.pop("version", VERSION)) > VERSION:
            raise ValueError(
                f"this {type(self).__name__} was saved in format version {version}, and this release reads "
                f"up to {VERSION}: upgrade cutebuild"
            )
        vars(self).update(fields)


def with_history(children: dict[str, Any], origins: tuple[history.Origin, ...]) -> dict[str, Any]:
    """A pytree has only its leaves, so one of them must carry the history that makes a derivative raise.

    That is the last of floats, which is the smallest. Bytes alone get an `origin` as one more leaf.
    """
    sources = [x for x in history.alive(origins) if is_traced() or history.is_tracked(x)]
    if not sources:
        return children
    floats = [name for name, x in children.items() if isinstance(x, torch.Tensor) and x.is_floating_point()]
    name = floats[-1] if floats else "origin"
    leaf = children[name] if floats else sources[0].new_zeros((), dtype=torch.float32)
    return children | {name: history.refused_alias(leaf, sources)}


def register(kind: type[StoredOperand]) -> None:
    """Make the class a pytree node, and let `torch.load` and `torch.export.load` read it."""

    def flatten(x: StoredOperand) -> tuple[list[Any], tuple[Any, ...]]:
        children, constants = x._flatten()
        return list(children.values()), (" ".join(children), *constants)

    def flatten_with_keys(x: StoredOperand) -> tuple[list[Any], tuple[Any, ...]]:
        children, context = flatten(x)
        return list(zip(map(pytree.GetAttrKey, context[0].split()), children, strict=True)), context

    def unflatten(children: Any, context: tuple[Any, ...]) -> Any:
        return kind._unflatten(dict(zip(context[0].split(), children, strict=True)), *context[1:])

    pytree.register_pytree_node(
        kind,
        flatten,
        unflatten,
        serialized_type_name=f"cutebuild.{kind.__name__}",
        to_dumpable_context=list,
        from_dumpable_context=tuple,
        flatten_with_keys_fn=flatten_with_keys,
    )
    torch.serialization.add_safe_globals([kind])
