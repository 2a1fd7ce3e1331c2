"""Synchronisation through memory: what strong accesses and fences release and acquire."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from ptxsim.instructions.places import Place
from ptxsim.ordering import Clock
from ptxsim.warp import Warp

SCOPES = ("cta", "cluster", "gpu", "sys")
QUALIFIERS = ("weak", "volatile", "relaxed", "acquire", "release", "acq_rel", "mmio", *SCOPES)


@dataclass(frozen=True)
class Order:
    """The memory-order qualifiers of a strong access."""

    scope: str
    acquires: bool
    releases: bool

    @staticmethod
    def of(modifiers: list[str], atomic: bool = False) -> Order | None:
        """None for a weak access."""
        if not atomic and not {"volatile", "relaxed", "acquire", "release"} & {*modifiers}:
            return None
        scope = next((scope for scope in SCOPES if scope in modifiers), "gpu" if atomic else "sys")
        both = "acq_rel" in modifiers
        return Order(scope, both or "acquire" in modifiers, both or "release" in modifiers)


def within(scope: str) -> tuple[str, ...]:
    return SCOPES[: SCOPES.index(scope) + 1]


def _audience(w: Warp, scope: str) -> object:
    return {"cta": w.cta, "cluster": w.cta.cluster, "gpu": w.grid.device, "sys": "sys"}[scope]


def _flags(places: list[Place]) -> Iterator[tuple[object, int]]:
    for data, index, _, owner in places:
        base = data.ctypes.data
        for element in set(index[0].tolist()):
            yield owner, base + element * data.itemsize


def _join(clocks: dict, key: object, clock: Clock) -> None:
    clocks[key] = np.maximum(clocks[key], clock) if key in clocks else clock


def publish(w: Warp, places: list[Place], order: Order, continues: bool) -> None:
    """A strong write. A read-modify-write `continues` what was released there before."""
    now = w.now().copy() if order.releases else None
    offered = {
        _audience(w, scope): w.fenced.get(scope) if now is None else now for scope in within(order.scope)
    }
    for flag in _flags(places):
        released = w.world.releases.setdefault(flag, {})
        if not continues:
            released.clear()
        for audience, clock in offered.items():
            if clock is not None:
                _join(released, audience, clock)


def observe(w: Warp, places: list[Place], order: Order) -> None:
    """A strong read."""
    seen = set()
    for flag in _flags(places):
        released = w.world.releases.get(flag, {})
        for scope in within(order.scope):
            clock = released.get(_audience(w, scope))
            if clock is not None and id(clock) not in seen:
                seen.add(id(clock))
                if order.acquires:
                    w.acquire(clock)
                else:
                    _join(w.observed, scope, clock)


def changed(w: Warp) -> None:
    w.world.flag_changes += 1
    w.world.flags.fire()


def fence(w: Warp, scope: str, acquires: bool = True, releases: bool = True) -> None:
    if acquires:
        for inner in within(scope):
            w.acquire(w.observed.pop(inner, None))
    if releases:
        w.fenced.update(dict.fromkeys(within(scope), w.now().copy()))
