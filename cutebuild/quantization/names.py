"""Which formats a `Quantized` can have."""

from cutebuild.schedules.type_names import format_name
from cutebuild.spec.formats import FORMATS, LARGEST, Format

NARROW = {name: format for name, format in FORMATS.items() if format.element in (*LARGEST, "s4", "s8")}


def narrow_format(name: object) -> Format:
    """Takes every spelling that a request does."""
    known = format_name(name)
    if known not in NARROW:
        raise ValueError(f"{known} is not a format of quantised tensors, which are {', '.join(NARROW)}")
    return NARROW[known]
