"""Which formats a `Quantized` can have."""

from cutebuild.spec.formats import FORMATS, LARGEST, Format
from cutebuild.spec.spelling import UnknownName

NARROW = {name: format for name, format in FORMATS.items() if format.element in LARGEST}


def narrow_format(name: object) -> Format:
    if (folded := str(name).lower()) not in NARROW:
        raise UnknownName("a quantised format", name, NARROW)
    return NARROW[folded]
