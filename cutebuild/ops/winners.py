"""Tuning results, stored beside the kernel cache: one small file for each GPU model and range of sizes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cutebuild.ops.slots import Slot, format_1_text
from cutebuild.runtime import cache

VERSION = 2


def _path(slot: Slot) -> Path:
    name = hashlib.sha256(json.dumps(slot).encode()).hexdigest()[:32]
    return cache.cache_folder() / "tuned" / f"{name}.json"


def store(slot: Slot, keywords: Mapping[str, Any], us: float) -> None:
    stored = {"version": VERSION, **slot._asdict(), "keywords": keywords, "us": us}
    cache.store(_path(slot), json.dumps(stored).encode())


def find(slot: Slot, request: Mapping[str, Any]) -> dict[str, Any] | None:
    """The winner's keywords. A file that this release cannot read is as none.

    They only tile the caller's own request, so a winner of format 1 is right for all that print alike.
    """
    for version, key in ((VERSION, slot), (1, slot._replace(request=format_1_text(request)))):
        with suppress(OSError, ValueError, KeyError, TypeError):
            stored = json.loads(_path(key).read_bytes())
            if stored["version"] == version:
                return dict(stored["keywords"])
    return None
