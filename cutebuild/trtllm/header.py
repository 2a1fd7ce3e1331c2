"""A generated header, or a part of one -> the entries that list its kernels."""

from __future__ import annotations

import re
from dataclasses import dataclass

from cutebuild.spec.spelling import UnknownName

# {data, size, shared memory, "name", threads, "hash", ..., { /* mAllReduceAlgo */ ... }, chip}
_ENTRY = re.compile(
    r"""
    (?:\{[\w\s,]*+ "(?P<kernel>\w*+)" [\w\s,"]*+)?
    \{ (?P<options>\s*+ /\* (?:[^{}]++ | \{[^{}]*+\})*+) \}
    (?:\s*+,\s*+ (?:\w++::)++ (?P<chip>Sm[0-9]++))?
    """,
    re.VERBOSE,
)
_OPTION = re.compile(r"\b(m\w++)\s*+(?:=|\*/)", re.IGNORECASE)


@dataclass(frozen=True)
class Entry:
    options: str
    first_line: int = 1
    chip: str | None = None


def entry(text: str, kernel: str | None) -> Entry:
    """The entry of that kernel, or the only one. A text with no entries is all options."""
    text = "\n".join(line.partition("//")[0] for line in text.splitlines())
    found = list(_ENTRY.finditer(text))
    if found and (stray := _OPTION.search(_ENTRY.sub(" ", text))):
        raise ValueError(f"{stray[1]:.60} is in no whole entry: move it into one, or remove it")
    if kernel is not None:
        names = [each["kernel"] for each in found if each["kernel"]]
        if not names:
            raise ValueError(f"it names no kernels: leave out kernel={kernel!r:.200}")
        if kernel not in names:
            raise UnknownName("one of its kernels", kernel, names)
        found = [each for each in found if each["kernel"] == kernel]
    if not found:
        return Entry(text)
    first = found[0]
    if any(each["options"] != first["options"] for each in found):
        remedy = "keep only one entry"
        if first["kernel"] and kernel is None:
            remedy += f", or pass read_gemm_options a name, such as kernel={first['kernel']!r}"
        raise ValueError(f"it lists {len(found):,} kernels: {remedy}")
    return Entry(first["options"], 1 + text.count("\n", 0, first.start("options")), first["chip"])
