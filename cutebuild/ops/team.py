"""A process group's side of the row-parallel layer: agreeing on it, and the buffers of its all-reduce."""

from __future__ import annotations

import contextlib
import socket
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from cutebuild.runtime.launch import CallCache
from cutebuild.runtime.peers import TIMEOUT_S, Peers

_LEAST_BYTES = 1 << 24


class Unfusable(Exception):
    """Why the ranks cannot sum in the kernel. Every rank raises it, with the same reason."""


class Team:
    """What `linear(..., group=group)` keeps for that group on this rank.

    `path` says how its last call summed. `timeout` is how many seconds a kernel waits for another rank; set
    it before the first call.
    """

    def __init__(self, group: Any) -> None:
        self._group: Callable[[], Any] = weakref.ref(group)
        self.rank, self.ranks = group.rank(), group.size()
        self.timeout, self.path = TIMEOUT_S, "no call yet"
        self.layers: dict[Any, Any] = {}
        self.routes = CallCache[Any]()
        self._peers: list[Peers] = []  # all are kept, since a captured graph may use any
        self._handles: list[Any] = []

    def __repr__(self) -> str:
        return f"<Team, rank {self.rank} of {self.ranks}: {self.path}>"

    def check(self) -> None:
        """Raise if a kernel that has finished gave up on another rank."""
        for peers in self._peers:
            peers.check()

    def gather(self, value: Any, device: torch.device) -> list[Any]:
        with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
            if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
                raise RuntimeError(
                    "the ranks must first agree on this layer and size: call it once before capturing"
                )
            values: list[Any] = [None] * self.ranks
            dist.all_gather_object(values, value, self._group())
        return values

    def agree(self, facts: Mapping[str, Any], device: torch.device) -> None:
        everyone = self.gather(dict(facts), device)
        for rank, theirs in enumerate(everyone):
            if theirs != everyone[0]:
                keys = [key for key in {**everyone[0], **theirs} if everyone[0].get(key) != theirs.get(key)]
                first, other = (
                    ", ".join(f"{key}={x.get(key)}" for key in keys) for x in (everyone[0], theirs)
                )
                raise ValueError(f"the ranks disagree: rank 0 has {first}, and rank {rank} has {other}")

    def peers(self, size: int, facts: Mapping[str, Any], device: torch.device) -> Peers:
        """Buffers of at least that size. If they must grow, all ranks have to be here with the same facts."""
        if not self._peers or self._peers[-1].buffers[0].nbytes < size:
            self.check()
            self.agree(facts, device)
            self._peers.append(self._connect(max(1 << (size - 1).bit_length(), _LEAST_BYTES), device))
        return self._peers[-1]

    def _connect(self, size: int, device: torch.device) -> Peers:
        import torch.distributed._symmetric_memory as symmetric

        def on_all_ranks(step: Callable[[], Any]) -> Any:
            try:
                result, failure = step(), None
            except RuntimeError as error:
                result, failure = None, str(error).partition("\n")[0][:200]
            for rank, theirs in enumerate(self.gather(failure, device)):
                if theirs is not None:
                    raise Unfusable(f"rank {rank} cannot map its peers' memory ({theirs})")
            return result

        def allocate() -> torch.Tensor:
            buffer = symmetric.empty(size, dtype=torch.uint8, device=device).zero_()
            torch.cuda.synchronize(device)
            return buffer

        if len(set(self.gather(socket.gethostname(), device))) > 1:
            raise Unfusable("the ranks are on several hosts")
        own = on_all_ranks(allocate)
        handle = on_all_ranks(lambda: symmetric.rendezvous(own, self._group()))
        self._handles.append(handle)
        buffers = [
            own if i == self.rank else handle.get_buffer(i, (size,), torch.uint8) for i in range(self.ranks)
        ]
        multicast = handle.multicast_ptr if all(self.gather(bool(handle.multicast_ptr), device)) else 0
        return Peers(self.rank, buffers, multicast=multicast, timeout=self.timeout)


_teams: weakref.WeakKeyDictionary[Any, Team] = weakref.WeakKeyDictionary()


def team(group: Any) -> Team:
    """The `Team` of a `torch.distributed` process group."""
    if group not in _teams:
        _teams[group] = Team(group)
    return _teams[group]
