"""The process in which the benchmark's measurements run.

A peer can break a graph's capture, spoil the CUDA context, abort or hang. Torch recovers from none of these,
so after any failure the next measurement gets a new process.
"""

from __future__ import annotations

import multiprocessing.connection
import os
import signal
import threading
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import suppress
from typing import Any, TypeVar

Result = TypeVar("Result")
_GRACE_SECONDS = 2


class Lost(RuntimeError):
    """A measurement raised or took too long, or its process died."""


class Worker:
    seconds: float = 1200  # for one measurement, with its rivals' compiling and tuning
    _pool: ProcessPoolExecutor | None = None
    _group = 0

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        try:
            if not self._pool:
                self._pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
                self._group = self._pool.submit(_lead_a_group).result()
            if not wait([job := self._pool.submit(_attempt, function, *arguments)], self.seconds).done:
                raise Lost(f"it took more than {self.seconds:g} seconds")
            return job.result()
        except (Lost, BrokenProcessPool) as error:
            self.close()
            raise Lost(str(error) if isinstance(error, Lost) else "its process died") from None

    def close(self) -> None:
        """It has a moment to release its semaphores, and is then killed.

        Otherwise it would wait for ever for a pool of processes that a rival left running.
        """
        sentinels = [x.sentinel for x in multiprocessing.active_children() if x.pid == self._group]
        if self._pool:
            self._pool.shutdown(wait=False)
        if sentinels:
            multiprocessing.connection.wait(sentinels, _GRACE_SECONDS)
        if self._group:
            with suppress(ProcessLookupError):
                os.killpg(self._group, signal.SIGKILL)
        self._pool, self._group = None, 0


def _lead_a_group() -> int:
    """So that what it starts ends with it, also if the benchmark itself is killed."""
    os.setpgrp()
    threading.Thread(target=_end_with_the_parent, daemon=True).start()
    return os.getpid()


def _end_with_the_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os.killpg(0, signal.SIGKILL)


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
