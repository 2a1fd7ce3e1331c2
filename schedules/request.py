"""A request's keywords, from any of their spellings to one."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable, Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from cutebuild.rules.elements import bare
from cutebuild.rules.tags import as_tag
from cutebuild.schedules.catalog import TAGS, Tag
from cutebuild.schedules.report import Report
from cutebuild.schedules.type_names import VOID, format_name
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.expression import ACTIVATIONS, GATED_ACTIVATIONS, Expr
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.parts.base import Part
from cutebuild.spec.parts.choose import SCHEDULERS
from cutebuild.spec.plan import PART_KEYWORDS
from cutebuild.spec.request import TABLE
from cutebuild.spec.spelling import LONGEST_NAME, UnknownName

AUTO, EPILOGUE_AUTO = TAGS["KernelScheduleAuto"], TAGS["EpilogueScheduleAuto"]
CHIP_SCHEDULER = "PersistentScheduler"  # in CUTLASS, it takes cluster launch control where a chip has that
GROUP_SCHEDULER = "GroupScheduler"
LARGEST_NUMBER = 2**31 - 1
_MOST_MISSPELLINGS = 8  # each is looked up again at every step of the search for a fix


@dataclass(frozen=True)
class Request:
    """A request, with each value in its one spelling. None leaves a choice to the builder."""

    schedule: Tag = AUTO
    epilogue_schedule: Tag = EPILOGUE_AUTO
    arch: str | None = None
    a: str | None = None
    b: str | None = None
    c: str | None = None
    d: str | None = None
    acc: str | None = None
    fast_accum: bool | None = None
    fast_fp32: bool | None = None
    planar: bool | None = None
    conj_a: bool = False
    conj_b: bool = False
    layout_a: str = "row"
    layout_b: str = "col"
    layout_c: str | None = None
    layout_d: str = "row"
    align_a: int | None = None
    align_b: int | None = None
    align_c: int | None = None
    align_d: int | None = None
    tile: tuple[int, int, int] | None = None
    cluster: tuple[int, int, int] | None = None
    stages: int | None = None
    mma: str | None = None
    warp_policy: str | None = None
    sparse: bool | None = None
    grouped: bool | None = None
    group_by: str | None = None
    scheduler: str | None = None
    split_k: int | None = None
    reduction: str | None = None
    raster: str = "n"
    swizzle: int | None = None
    fallback_cluster: tuple[int, int, int] | None = None
    batch_invariant: bool = False
    valid_rows: bool = False
    gather_a: bool = False
    gather_b: bool = False
    scatter_d: bool = False
    all_reduce: str | None = None
    ranks: int = 1
    multimem: bool = False
    swap_ab: bool | None = None
    bias: str | None = None
    epilogue: str | Expr | None = None
    problem: tuple[int, ...] | None = None
    own_parts: tuple[Part, ...] = ()


class NoKernel(ValueError):
    """A real value that cutebuild cannot build yet."""

    def __init__(self, what: str) -> None:
        super().__init__(f"there is no kernel yet for {what}")


def _integer(value: Any, least: int = 1) -> int:
    if isinstance(value, str) and re.fullmatch(r"\s*-?[0-9]{1,10}\s*", value):
        value = int(value)
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise ValueError(f"{value!r:.{LONGEST_NAME}} is not an integer")
    number = operator.index(value)
    if not least <= number <= LARGEST_NUMBER:
        shown = number if number.bit_length() < 100 else "that number"
        raise ValueError(f"{shown} is not between {least} and {LARGEST_NUMBER}")
    return number


def _extents(value: Any, form: str, lengths: tuple[int, ...] = (3,)) -> list[Any]:
    if isinstance(value, str):
        value = re.split(r"\s*[,x×]\s*|\s+", value[:LONGEST_NAME].lower().strip("()[] "))
    if isinstance(value, Mapping | set) or not hasattr(value, "__len__") or len(value) not in lengths:
        raise ValueError(f"{value!r:.{LONGEST_NAME}} is not of the form {form}")
    return list(value)


def _cluster(value: Any) -> tuple[int, ...]:
    extents = _extents(value, "(M, N) or (M, N, 1)", (2, 3))
    if any(extent is None or extent == "dynamic" for extent in extents):
        raise NoKernel("a cluster that is set at the call; give cluster and fallback_cluster")
    return (*map(_integer, extents), 1)[:3]


def _choice(what: str, *names: str, **synonyms: str) -> Callable[[Any], str]:
    """A reader of one of `names` that ignores letter case, `_`, `-` and C++ namespaces."""
    known = {name.replace("_", ""): name for name in names} | synonyms

    def read(value: Any) -> str:
        folded = bare(str(value)[:LONGEST_NAME]).lower().replace("_", "").replace("-", "")
        if folded not in known:
            raise UnknownName(what, value, names)
        return known[folded]

    return read


_row_or_column = _choice(
    "a layout", "row", "col", rowmajor="row", column="col", columnmajor="col", colmajor="col"
)
_truth = _choice("a boolean", "true", "false", yes="true", no="false", **{"1": "true", "0": "false"})
_activation = _choice("an activation", *ACTIVATIONS, *GATED_ACTIVATIONS, swish="silu")


def _arch(value: Any) -> str:
    text = (
        "".join(map(str, value[:3])) if isinstance(value, tuple | list) else bare(str(value)[:LONGEST_NAME])
    )
    number = re.fullmatch(r"(?:sm_?)?([0-9]+)[.,]?([0-9])(?:a|(f))?", text.lower())
    name = f"sm{number[1]}{number[2]}" if number else text
    name += "f" if number and number[3] and f"{name}f" in CHIPS else ""
    if number and int(number[1]) < 8:
        raise ValueError(
            f"{name} is older than Ampere, and the CuTe DSL has no such target: take sm80 or later"
        )
    if text.lower().startswith("gfx"):
        raise ValueError(f"{text} is AMD's, and the CuTe DSL has only NVIDIA's targets: take sm80 or later")
    if name not in CHIPS:
        raise UnknownName("a chip that cutebuild builds for", name, CHIPS)
    return name


def _format(value: Any, schedule: Tag = AUTO, optional: bool = False) -> str | None:
    name = format_name(value, schedule)
    if name == VOID and not optional:
        raise ValueError("only c and bias can be void")
    return None if name == VOID else name


def _epilogue(value: Any) -> str | Expr | None:
    if isinstance(value, Expr):
        return value
    if isinstance(value, Mapping):
        return Expr.from_json(value)
    return None if str(value).lower() in ("none", "identity") else _activation(value)


_BY_KIND: dict[str, Callable[[Any], Any]] = {
    "kernel tag": lambda value: as_tag(value, "kernel"),
    "epilogue tag": lambda value: as_tag(value, "epilogue"),
    "chip": _arch,
    "format": _format,
    "operand format": _format,
    "addend format": lambda value: _format(value, optional=True),
    "flag": lambda value: _truth(value) == "true",
    "layout": lambda value: _row_or_column(str(value).removesuffix("*")),
    "count": _integer,
    "count or zero": lambda value: _integer(value, least=0),  # CUTLASS writes 0 beside a void C
    "tile": lambda value: tuple(map(_integer, _extents(value, "(M, N, K)"))),
    "cluster": _cluster,
    "problem": lambda value: tuple(
        _integer(extent, least=0) for extent in _extents(value, "(M, N, K) or (M, N, K, L)", (3, 4))
    ),
    "epilogue": _epilogue,
}
_SYNONYMS = {
    "mma": {"umma": "tcgen05"},
    "raster": {"alongm": "m", "alongn": "n"},
    "scheduler": {
        "persistentscheduler": CHIP_SCHEDULER,
        "void": CHIP_SCHEDULER,
        "staticpersistentscheduler": "persistent",
        "dynamicpersistentscheduler": "clc",
        "streamkscheduler": "stream_k",
        "groupscheduler": GROUP_SCHEDULER,
    },
}
_READERS = {
    name: _BY_KIND.get(keyword.kind) or _choice(keyword.kind, *keyword.choices, **_SYNONYMS.get(name, {}))
    for name, keyword in TABLE.items()
    if keyword.kind != "part"
}


def _refuse_keywords(report: Report, strays: Mapping[str, Any]) -> None:
    if len(strays) > _MOST_MISSPELLINGS:
        names = ", ".join(f"{key!r:.{LONGEST_NAME}}" for key in strays)
        message = f"{len(strays):,} names are not keywords: {names}. The keywords are {', '.join(TABLE)}."
        report.refuse("unknown_keyword", message, dict.fromkeys(strays))
        return
    for key, value in strays.items():
        unknown = UnknownName("a keyword", key, TABLE)
        moved = [{key: None, unknown.match: value}] if unknown.match else []
        report.refuse("unknown_keyword", str(unknown), *moved, {key: None})


def _own_parts(keywords: Mapping[str, Any], report: Report) -> tuple[Mapping[str, Any], dict[str, Any]]:
    """The other keywords, with the parts' defaults for those left out; and the request's fields for parts."""
    rest, parts = dict(keywords), []
    for key in PART_KEYWORDS:
        part = rest.pop(key, None)
        if key == "scheduler" and not isinstance(part, Part | type):
            rest[key] = part
        elif key == "scheduler" and part in SCHEDULERS.values():
            rest[key] = next(name for name, ours in SCHEDULERS.items() if ours == part)
        elif isinstance(part, Part) and part.kind == key and isinstance(part, Hashable):
            parts.append(part)
        elif part is not None:
            hint = " If it is a dataclass, make it frozen." if isinstance(part, Part) else ""
            wanted = f"an instance of a subclass of cutebuild.collectives.{key.title()}"
            report.refuse("bad_value", f"{key}: {part!r:.{LONGEST_NAME}} is not {wanted}.{hint}", {key: None})
    fields: dict[str, Any] = {"own_parts": tuple(parts)}
    for part in parts:
        rest |= {key: value for key, value in part.defaults.items() if rest.get(key) is None}
        if part.kind == "scheduler":
            fields["scheduler"] = part.name if part.name not in SCHEDULERS else f"your {part.name}"
    return rest, fields


def parse(keywords: Mapping[str, Any], report: Report) -> Request:
    """The request. A keyword that cannot be read is reported, and its nearest match stands in for it."""
    keywords, values = _own_parts(keywords, report)
    _refuse_keywords(report, {key: x for key, x in keywords.items() if key not in _READERS and x is not None})
    for key, read in _READERS.items():
        value = keywords.get(key)
        if value is None or (isinstance(value, str) and value.lower() == "auto"):
            continue
        try:
            if TABLE[key].kind == "operand format":
                values[key] = _format(value, values.get("schedule", AUTO))
            else:
                values[key] = read(value)
        except (ValueError, TypeError, RecursionError) as error:
            rule = {NoKernel: "no_kernel", UnknownName: "unknown_name"}.get(type(error), "bad_value")
            match = getattr(error, "match", None)
            report.refuse(rule, f"{key}: {error}", *([{key: match}] if match else []), {key: None})
            if match:
                with suppress(ValueError):  # a match for one part of a block-scaled type's name is no format
                    values[key] = read(match)
    if any(str(keywords.get(key)).endswith("*") for key in values if key.startswith("layout")):
        values.setdefault("grouped", True)  # CUTLASS's pointer layouts
    if values.get("scheduler") == GROUP_SCHEDULER:
        values = {"grouped": True, **values, "scheduler": "persistent"}
    if values.get("align_d") == 128 // 6 and values.get("d") and FORMATS[values["d"]].bits == 6:
        del values["align_d"]  # CUTLASS's `128 / sizeof_bits` for 16 bytes, which leaves a remainder for FP6
    return Request(**values)
