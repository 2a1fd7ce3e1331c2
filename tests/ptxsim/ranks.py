"""Several devices at once: each rank's host code is a thread, and only one of them runs at a time."""

from __future__ import annotations

import contextvars
import threading
from collections.abc import Callable
from typing import Any

from ptxsim.launch import Launch
from ptxsim.program import Program
from ptxsim.world import World


class _Abandoned(BaseException):
    """Unwinds a rank's host code when another rank, or the simulation, has failed."""


class Ranks:
    """A launch returns when its kernel is over. Until then the other ranks go on, host code and all."""

    def __init__(self, world: World) -> None:
        self.world, self.current = world, 0
        self._turns = [threading.Semaphore(0) for _ in range(world.devices)]
        self._back = threading.Semaphore(0)
        self._failure: BaseException | None = None

    def launch(self, program: Program, launch: Launch) -> None:
        rank = self.current
        self.world.start(program, launch, rank)
        self._back.release()
        self._await_turn(rank)

    def run(self, function: Callable[[int], Any]) -> list[Any]:
        order = list(range(self.world.devices))
        results: list[Any] = [None] * len(order)

        def host(rank: int) -> None:
            try:
                self._await_turn(rank)
                results[rank] = function(rank)
            except BaseException as error:
                self._failure = self._failure or error
            self._back.release()

        threads = [  # each sees the machine that the caller is using
            threading.Thread(target=contextvars.copy_context().run, args=(host, rank), daemon=True)
            for rank in order
        ]
        for thread in threads:
            thread.start()
        self.world.random.shuffle(order)
        try:
            for rank in order:
                self._give_turn(rank)
            while self.world.grids:
                self._give_turn(self.world.run().device)
        except BaseException as error:
            self._failure = error
            raise
        finally:
            for thread, turn in zip(threads, self._turns, strict=True):
                turn.release()
                thread.join()
        return results

    def _give_turn(self, rank: int) -> None:
        self.current = rank
        self._turns[rank].release()
        self._back.acquire()
        if self._failure:
            raise self._failure

    def _await_turn(self, rank: int) -> None:
        self._turns[rank].acquire()
        if self._failure:
            raise _Abandoned
