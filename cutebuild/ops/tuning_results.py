"""Tuning results, stored beside the kernel cache: one small file for each key.

A key is a GPU model, a request and a range of sizes. It also names a bundle's kernel.
"""

from __future__ import annotations

import hashlib
import json
import math
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from cutebuild.runtime import cache
from cutebuild.spec.expression import Expr
from cutebuild.spec.geometry import round_up
from cutebuild.spec.plan import Plan

VERSION = 2
Size = tuple[int, ...]  # M, N, K, and perhaps the number of batches or groups


class TuningKey(NamedTuple):
    gpu: str
    request: str  # as JSON with sorted keys, which holds every field of an expression
    m: int  # the top of its range
    n: int
    k: int
    batches: int = 1

    @classmethod
    def of(cls, gpu: str, request: Mapping[str, Any], size: Size) -> TuningKey:
        return cls(gpu, _as_json(request), range_top(size[0]), *size[1:])

    def distance(self, other: TuningKey) -> tuple[float, ...]:
        """The same weight comes first: all its kernels for `batch_invariant` sum in one order."""
        m, n, k, batches = (abs(math.log(x / y)) for x, y in zip(self[2:], other[2:], strict=True))
        return n + k > 0, m + n + k + batches


def range_top(m: int) -> int:
    """Ranges of M end at 8, 16, 32, 64, 128, and from there at four places in each doubling."""
    power = max(1 << (m - 1).bit_length(), 8)
    step = power if power <= 128 else max(power // 8, 64)
    return round_up(m, step)


def _as_json(request: Mapping[str, Any]) -> str:
    return json.dumps(request, sort_keys=True, default=lambda x: x.to_json() if type(x) is Expr else str(x))


def format_1_text(request: Mapping[str, Any]) -> str:
    """Format 1 keyed on how a request prints, which leaves out an expression's types and its gating."""
    return ", ".join(f"{keyword}={value}" for keyword, value in sorted(request.items()))


def from_format_1(key: TuningKey, plan: Plan) -> TuningKey:
    """The key that a kernel of format 1 really serves. Its plan has what the text left out."""
    pairs = (pair.partition("=") for pair in re.split(r", (?=\w+=)", key.request))
    request: dict[str, Any] = {
        keyword: int(text) if text.isdigit() else {"True": True, "False": False}.get(text, text)
        for keyword, _, text in pairs
    }
    if isinstance(plan.epilogue, Expr):
        request["epilogue"] = plan.epilogue
    return key._replace(request=_as_json(request))


def _path(key: TuningKey) -> Path:
    name = hashlib.sha256(json.dumps(key).encode()).hexdigest()[:32]
    return cache.cache_folder() / "tuned" / f"{name}.json"


def store(key: TuningKey, keywords: Mapping[str, Any], us: float) -> None:
    stored = {"version": VERSION, **key._asdict(), "keywords": keywords, "us": us}
    cache.store(_path(key), json.dumps(stored).encode())


def find(key: TuningKey, request: Mapping[str, Any]) -> dict[str, Any] | None:
    """The fastest kernel's keywords. A file that this release cannot read is as none.

    They only tile the caller's own request, so a result of format 1 is right for all that print alike.
    """
    for version, stored_key in ((VERSION, key), (1, key._replace(request=format_1_text(request)))):
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(_path(stored_key).read_bytes())
            if stored["version"] == version:
                return dict(stored["keywords"])
    return None
