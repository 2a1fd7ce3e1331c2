"""The process in which the benchmark's measurements run.

A peer can break a graph's capture, spoil the CUDA context or abort. Torch recovers from none of these, so
after any failure the next measurement gets a new process.
"""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, TypeVar

Result = TypeVar("Result")


class Lost(RuntimeError):
    """A measurement raised, or its process died."""


class Worker:
    _pool: ProcessPoolExecutor | None = None

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        self._pool = self._pool or ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            return self._pool.submit(_attempt, function, *arguments).result()
        except (Lost, BrokenProcessPool) as error:
            self.close()
            raise Lost(str(error) if isinstance(error, Lost) else "its process died") from None

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown()
        self._pool = None


def _attempt(function: Callable[..., Result], *arguments: Any) -> Result:
    """Only the message comes back, as not every exception can be unpickled. The first one is the cause."""
    try:
        return function(*arguments)
    except Exception as error:
        cause: BaseException = error
        while cause.__context__ and not cause.__suppress_context__:
            cause = cause.__context__
        summary = str(cause).strip().partition("\n")[0]
        raise Lost(f"{type(cause).__name__}: {summary}") from None
