"""Tuning results, stored beside the kernel cache: one small file for each GPU model and range of sizes."""

from __future__ import annotations

import hashlib
import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from cutebuild.runtime.cache import cache_folder
from cutebuild.runtime.files import write
from cutebuild.spec.geometry import round_up

VERSION = 1
Size = tuple[int, ...]  # M, N, K, and perhaps the number of batches or groups


class Slot(NamedTuple):
    """What a winner is good for."""

    gpu: str
    request: str
    m: int  # the top of its range
    n: int
    k: int
    batches: int = 1

    @classmethod
    def of(cls, gpu: str, request: Mapping[str, Any], size: Size) -> Slot:
        text = ", ".join(f"{keyword}={value}" for keyword, value in sorted(request.items()))
        return cls(gpu, text, range_top(size[0]), *size[1:])

    def distance(self, other: Slot) -> float:
        return sum(abs(math.log(x / y)) for x, y in zip(self[2:], other[2:], strict=True))


def range_top(m: int) -> int:
    """Ranges of M end at 8, 16, 32, 64, 128, and from there at four places in each doubling."""
    power = max(1 << (m - 1).bit_length(), 8)
    step = power if power <= 128 else max(power // 8, 64)
    return round_up(m, step)


def _path(slot: Slot) -> Path:
    return cache_folder() / "tuned" / f"{hashlib.sha256(json.dumps(slot).encode()).hexdigest()[:32]}.json"


def store(slot: Slot, keywords: Mapping[str, Any], us: float) -> None:
    path = _path(slot)
    path.parent.mkdir(parents=True, exist_ok=True)
    write(path, json.dumps({"version": VERSION, **slot._asdict(), "keywords": keywords, "us": us}).encode())


def find(slot: Slot) -> dict[str, Any] | None:
    """The winner's keywords. A file that this release cannot read is as none."""
    try:
        stored = json.loads(_path(slot).read_bytes())
        return dict(stored["keywords"]) if stored["version"] == VERSION else None
    except (OSError, ValueError, KeyError, TypeError):
        return None
