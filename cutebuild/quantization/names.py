"""Which formats a `Quantized` can have."""

from cutebuild.schedules.type_names import format_name
from cutebuild.spec.formats import FORMATS, LARGEST, Format, unlisted

NARROW = {name: format for name, format in FORMATS.items() if format.element in (*LARGEST, "s4", "s8")}


def narrow_format(name: object) -> Format:
    """Takes every spelling that a request does."""
    is_own = isinstance(name, str) and (found := NARROW.get(name) or unlisted(name)) and found.name == name
    known = str(name) if is_own else format_name(name)  # which torch.compile warns of
    if known not in NARROW and not unlisted(known):
        raise ValueError(f"{known} is not a format of quantised tensors, which are {', '.join(NARROW)}")
    return FORMATS[known]
