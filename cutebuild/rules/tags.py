"""Schedule tags as the rules take them: the class itself, or its name."""

from __future__ import annotations

import re

from cutebuild.schedules.catalog import TAGS, Kind, Tag
from cutebuild.spec.spelling import UnknownName

TagLike = Tag | str

_BY_FOLDED_NAME = {name.lower(): tag for name, tag in TAGS.items()}


def as_tag(tag: TagLike, kind: Kind | None = None) -> Tag:
    """The tag of that name, in any letter case, with or without its C++ namespace."""
    name = re.sub(r"<\s*\d+\s*>$", "", str(tag).rpartition("::")[2].strip())  # SM120's take a stage count
    found = tag if isinstance(tag, Tag) else _BY_FOLDED_NAME.get(name.lower())
    if found is None or kind not in (None, found.kind):
        known = (other for other, each in TAGS.items() if kind in (None, each.kind) and not each.template)
        what = "an epilogue schedule tag" if kind == "epilogue" else "a kernel schedule tag"
        raise UnknownName(what, name, known)
    return found


def is_base_of(base: TagLike, derived: TagLike) -> bool:
    """C++'s `is_base_of`: a tag counts as its own base."""
    return issubclass(as_tag(derived), as_tag(base))
