"""A table of what calls have worked out. Its keys hold shapes, of which a server may see no end."""

from typing import Any, TypeVar

V = TypeVar("V")


class Memo(dict[Any, V]):
    """It starts afresh when full. Unlike a least-recently-used cache, it makes a hit cost nothing more."""

    CAPACITY = 4096

    def keep(self, key: Any, value: V) -> V:
        if len(self) >= self.CAPACITY:
            self.clear()
        self[key] = value
        return value
