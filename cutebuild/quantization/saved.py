"""What `torch.save` and pickle store of an operand: its fields, under a format version."""

from typing import Any

VERSION = 1


class Saved:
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
