"""Schedule tags under their CUTLASS names, such as `KernelTmaWarpSpecialized2SmSm100`."""

from cutebuild.schedules.catalog import TAGS, Tag

__all__ = ["TAGS", "Tag", *TAGS]


def __getattr__(name: str) -> Tag:
    if name not in TAGS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return TAGS[name]


def __dir__() -> list[str]:
    return list(__all__)
