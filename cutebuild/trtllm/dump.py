"""The text that `dumpOptions` prints -> the options' values."""

from __future__ import annotations

import re

from cutebuild.spec.spelling import UnknownName
from cutebuild.trtllm.options import BATCHED_NAMES, DTYPES, ENUMS, FORMER_NAMES, OPTIONS

Values = dict[str, int | str]  # an enumeration's value is its name

_NAMES = {name.lower(): FORMER_NAMES.get(name, name) for name in (*OPTIONS, *FORMER_NAMES)}
_BATCHED = {name.lower() for name in BATCHED_NAMES}
_INTEGERS = {"true": "1", "false": "0"}


def _enumerator(type: str, text: str) -> str:
    """From `gemm::BiasType(1)`, `BiasType::M`, `M` or `1`."""
    names = {code: name for name, code in DTYPES.items()} if type == "Dtype" else dict(enumerate(ENUMS[type]))
    if number := re.fullmatch(r"(?:[\w:]+\()?([0-9]{1,10})\)?", text):
        code = int(number[1])
        if type == "Dtype" and code >> 8 == DTYPES["Void"] >> 8:  # its serial number grows with each release
            return "Void"
        if code not in names:
            raise ValueError(f"no {type} that a GEMM can have is numbered {code}")
        return names[code]
    name = text.rpartition("::")[2]
    for known in names.values():
        if known.lower() == name.lower():
            return known
    raise UnknownName(f"a {type}", name, names.values())


def _value(name: str, text: str) -> int | str:
    type, text = OPTIONS[name].type, "".join(text.split())
    if text.lower() == "std::nullopt" and name.startswith("mSfBlockSize"):
        return OPTIONS[name].default
    if type not in ("int", "bool"):
        return text if type == "any" else _enumerator(type, text)
    text = _INTEGERS.get(text.lower(), text)
    if not re.fullmatch("[01]" if type == "bool" else "-?[0-9]{1,10}", text):
        raise ValueError(f"{text!r:.60} is not {'0 or 1' if type == 'bool' else 'an integer'}")
    return int(text)


def parse(text: str, first_line: int = 1) -> Values:
    """The options that the text gives, as `name=value` or, as in generated headers, `/* name */ value`."""
    values: Values = {}
    shuffles_a = False
    for number, line in enumerate(text.lstrip("\ufeff").splitlines(), first_line):
        line = re.sub(r"/\* ?(\w+) ?\*/", r"\1=", " ".join(line.partition("//")[0].split()))
        for item in filter(None, (each.strip() for each in line.split(","))):
            given, equals, value = (part.strip() for part in item.partition("="))
            try:
                if not equals:
                    raise ValueError(f"expected an option such as mTileM=128, not {item!r:.60}")
                if given.lower() in _BATCHED:
                    raise ValueError(
                        "it belongs to a batched or gated GEMM's options, and only GemmOptions are read: "
                        "build_gemm has grouped=True and epilogue='swiglu'"
                    )
                if given.lower() not in _NAMES:
                    raise UnknownName("one of the GemmOptions", given, OPTIONS)
                name = _NAMES[given.lower()]
                parsed = _value(name, value)
                if values.setdefault(name, parsed) != parsed:
                    raise ValueError(f"it is already {values[name]}")
                shuffles_a |= given.lower() == "museshuffledmatrixa" and bool(parsed)
            except ValueError as error:
                raise ValueError(f"line {number}{f', {given:.60}' if equals else ''}: {error}") from None
    if not values:
        raise ValueError("there are no options in it")
    if shuffles_a and not values.get("mTransposeMmaOutput"):
        raise ValueError("mUseShuffledMatrixA=1 needs mTransposeMmaOutput=1: only a weight is shuffled")
    return values
