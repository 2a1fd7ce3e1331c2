"""The text that `dumpOptions` prints, or an entry of a generated header -> the options' values."""

from __future__ import annotations

import re

from cutebuild.spec.spelling import UnknownName
from cutebuild.trtllm.options import BATCHED_NAMES, DTYPES, ENUMS, FORMER_NAMES, OPTIONS

Values = dict[str, int | str]  # an enumeration's value is its name

_NAMES = {name.lower(): FORMER_NAMES.get(name, name) for name in (*OPTIONS, *FORMER_NAMES)}
_BATCHED = {name.lower() for name in BATCHED_NAMES}
_INTEGERS = {"true": "1", "false": "0"}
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


def _options(text: str, first_line: int) -> Values:
    """The options that the text gives, as `name=value` or, as in generated headers, `/* name */ value`."""
    values: Values = {}
    shuffles_a = False
    for number, line in enumerate(text.lstrip("\ufeff").splitlines(), first_line):
        line = re.sub(r"/\* ?(\w+) ?\*/", r"\1=", " ".join(line.split()))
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


def parse(text: str, kernel: str | None) -> tuple[Values, str | None]:
    """The options and the chip of that kernel's entry, or the only one's. A dump has no entries or chip."""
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
        return _options(text, first_line=1), None
    first = found[0]
    if any(each["options"] != first["options"] for each in found):
        remedy = "keep only one entry"
        if first["kernel"] and kernel is None:
            remedy += f", or pass read_gemm_options a name, such as kernel={first['kernel']!r}"
        raise ValueError(f"it lists {len(found):,} kernels: {remedy}")
    return _options(first["options"], 1 + text.count("\n", 0, first.start("options"))), first["chip"]
