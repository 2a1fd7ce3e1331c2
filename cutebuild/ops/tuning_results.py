"""Tuning results, stored beside the kernel cache: one small file for each GPU model and range of sizes."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from cutebuild.ops.tuning_keys import TuningKey, format_1_text
from cutebuild.runtime import cache

VERSION = 2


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
