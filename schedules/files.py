"""Requests as JSON files."""

from __future__ import annotations

import json
import os
from typing import Any, Unpack

from cutebuild.schedules.report import Report
from cutebuild.schedules.request import parse
from cutebuild.schedules.select import select
from cutebuild.spec import storage
from cutebuild.spec.expression import Expr
from cutebuild.spec.plan import KEYWORDS, Plan
from cutebuild.spec.request import RequestKeywords, takes_request

REQUEST_FORMAT = 1
MOST_BYTES = 1 << 20
PathLike = str | os.PathLike[str]


def read_text(path: PathLike) -> str:
    """A small file in UTF-8, UTF-16 or UTF-32, with or without a byte-order mark."""
    with open(path, "rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"{path} is larger than {MOST_BYTES:,} bytes, which no request is")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not text in UTF-8 or UTF-16: {error}") from None


@takes_request
def save_request(path: PathLike, /, **request: Unpack[RequestKeywords]) -> None:
    """Write the keywords, each in its usual spelling, for `load_request` or `cutebuild --request`."""
    report = Report()
    parsed = parse(request, report)
    if report.violations:
        select(**request)
    values = {key: getattr(parsed, key) for key in vars(parsed) if key in request or key == "grouped"}
    if parsed.own_parts:
        raise ValueError(
            f"{parsed.own_parts[0].name} is a part of yours, which JSON cannot hold: export the kernel"
        )
    if isinstance(parsed.epilogue, Expr):
        if parsed.epilogue.find("function"):
            raise ValueError(
                "the epilogue calls a function of yours, which JSON cannot hold: export the kernel"
            )
        values["epilogue"] = parsed.epilogue.to_json()
    stored = {"format": REQUEST_FORMAT, **{key: value for key, value in values.items() if value is not None}}
    lines = (f"  {json.dumps(key)}: {json.dumps(value, default=str)}" for key, value in stored.items())
    storage.write(path, ("{\n" + ",\n".join(lines) + "\n}\n").encode())


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        name = key.strip().lower().replace("-", "_")
        if name in found:
            raise ValueError(f"{name} is given twice")
        found[name] = value
    return found


def from_json(text: str, source: object) -> dict[str, Any]:
    try:
        stored = json.loads(text, object_pairs_hook=_once_each)
        if not isinstance(stored, dict):
            raise ValueError("it must be an object of keywords")
        if isinstance(stored.get("plan"), dict):  # what `--json` prints
            if beside := [key for key in stored if key in KEYWORDS]:
                raise ValueError(f'{beside[0]} stands beside "plan": move it into the plan, or remove it')
            stored = stored["plan"]
        if "mainloop" in stored:
            return Plan.from_json(stored).keywords()
        if (version := stored.pop("format", REQUEST_FORMAT)) != REQUEST_FORMAT:
            raise ValueError(f"it has format {version!r}, and this cutebuild reads {REQUEST_FORMAT}")
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{source} is not a request in JSON: {error}") from None
    return stored


def load_request(path: PathLike) -> dict[str, Any]:
    """The keywords in a JSON file: one that `save_request` wrote, one written by hand, or a stored plan."""
    return from_json(read_text(path), path)
