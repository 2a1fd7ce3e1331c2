"""What a failed `static_assert` becomes in Python."""

from __future__ import annotations


class StaticAssertError(ValueError):
    """The C++ would not compile with these arguments. `check` is a stable name for the assertion."""

    def __init__(self, check: str, message: str) -> None:
        super().__init__(check, message)
        self.check = check
        self.message = message

    def __str__(self) -> str:
        return self.message
