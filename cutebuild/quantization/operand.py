"""What `Quantized` and `Compressed` share: their tensors, and what `torch.save` and pickle store."""

from typing import Any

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

    def __getstate__(self) -> dict[str, Any]:
        """As with a tensor, a history is not stored."""
        return {name: x for name, x in vars(self).items() if name not in ("origins", "is_view")} | {
            "version": VERSION
        }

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
