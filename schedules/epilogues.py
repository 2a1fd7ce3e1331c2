"""Whether an epilogue expression is one that the device code can compute."""

from __future__ import annotations

import keyword
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from cutebuild.schedules.report import Report, one_of
from cutebuild.schedules.request import Request
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.exchange import MAX_RANKS
from cutebuild.spec.expression import ACC, ARITIES, MAX_DEPTH, MAX_NODES, SIDES, Expr
from cutebuild.spec.fusion import gating, steps

PLAIN_TYPES = ("f32", "f16", "bf16", "e4m3", "e5m2", "s32", "s8", "u8")
"""The types that the epilogue can read, and write beside D."""

_SUB_BYTE = ("e2m1", "e2m3", "e3m2")
_AXES = {"load": ("", "m", "n", "mn"), "store": ("mn",), "amax": ("", "m")}
_TAKEN = (
    *("a", "b", "c", "d", "m", "n", "k", "out", "alpha", "beta", "offs", "valid_rows", "max_sms"),
    *("partials", "counters", "batches", "clusters", "band"),
    *("self", "zero_rest", "up_scale_row", "fault_word"),
    *("peers", "rank", "signature", "half_bytes", "timeout", "status", "multicast"),
    *(f"peer_{rank}" for rank in range(MAX_RANKS)),
    *(
        f"{x}_{part}"
        for x in ("a", "b", "d", "out")
        for part in ("scales", "format", "global_scale", "metadata")
    ),
)
_TAKEN_ENDINGS = ("_pitch", "_batch")

Fault = tuple[str, str]


def is_taken(name: str) -> bool:
    """Whether a call's keyword of that name could be confused with one of the kernel's own arguments."""
    return name in _TAKEN or name.endswith(_TAKEN_ENDINGS)


def _shapes(expression: Expr) -> Iterator[Fault]:
    for node in expression.walk():
        if node.op != "function" and len(node.args) != ARITIES.get(node.op):
            known = f"takes {ARITIES[node.op]} arguments" if node.op in ARITIES else "is no operation"
            yield "epilogue_expression", f"{node.op!r:.40} with {len(node.args)} arguments: it {known}"
        elif node.axes not in _AXES.get(node.op, ("",)):
            legal = one_of([repr(axes) for axes in _AXES.get(node.op, ("",))])
            yield "epilogue_expression", f"a {node.op} has axes {legal}, not {node.axes!r:.40}"
    if not expression.find("acc"):
        yield "epilogue_expression", "the expression does not use acc, so it would discard the product"


def _types(expression: Expr, arch: str) -> Iterator[Fault]:
    casts = (*PLAIN_TYPES, *_SUB_BYTE) if CHIPS[arch].has(Capability.FP4) else PLAIN_TYPES
    for node in expression.find("load", "store", "amax", "cast"):
        legal = {"amax": ("f32",), "cast": casts}.get(node.op, PLAIN_TYPES)
        if node.dtype not in legal:
            what = f"{node.op} {node.name}".strip()
            yield (
                "epilogue_type",
                f"{what} has type {node.dtype!r:.40}; on {arch} it takes {', '.join(legal)}",
            )


def _names(expression: Expr, has_bias: bool) -> Iterator[Fault]:
    meanings: dict[str, set[Expr]] = defaultdict(set)
    for node in expression.find("scalar", "load", "store", "amax"):
        meanings[node.name].add(node)
    for name, nodes in meanings.items():
        if not (name.isidentifier() and name.isascii()) or keyword.iskeyword(name):
            yield "epilogue_name", f"{name!r:.40} is passed as a keyword, so it must be an ASCII identifier"
        elif is_taken(name) or (name == "bias" and has_bias):
            yield "epilogue_name", f"{name!r} is, or ends like, an argument of the kernel's own: rename it"
        elif len(nodes) > 1:
            yield "epilogue_name", f"{name!r} names {len(nodes)} different things: give each its own name"


def _gates(expression: Expr) -> Iterator[Fault]:
    halves = expression.find(*SIDES)
    if not halves:
        return
    if {node.name for node in halves} not in ({"halves"}, {"interleaved"}):
        yield "epilogue_gating", "gate and up must pair the columns in one way: in halves, or interleaved"
    if any(node.args[0].find(*SIDES) for node in halves):
        yield "epilogue_gating", "one gate is inside another, and the columns can be halved only once"
    seen: dict[Expr, set[int | None]] = defaultdict(set)
    for step in steps(expression):
        seen[step.node].add(step.side)
    if None in seen[ACC]:
        yield "epilogue_gating", "acc has twice as many columns as a gated result: use it inside gate and up"
    for node, sides in seen.items():
        if node.op in _AXES and None in sides and len(sides) > 1:
            yield (
                "epilogue_gating",
                f"{node.name} is both inside and outside the gate, which halves its width",
            )
        elif node.op in ("store", "amax") and sides in ({0}, {1}):
            yield "epilogue_gating", f"{node.name} is under only one of gate and up, so half of it is missing"


def _faults(expression: Expr, arch: str, has_bias: bool) -> list[Fault]:
    if expression.size > MAX_NODES or expression.depth > MAX_DEPTH:  # first: the other checks recurse
        size = f"{min(expression.size, 10**9):,} operations, {expression.depth} deep"
        return [("epilogue_size", f"the expression has {size}; the limits are {MAX_NODES:,} and {MAX_DEPTH}")]
    return list(_shapes(expression)) or [
        *_types(expression, arch),
        *_names(expression, has_bias),
        *_gates(expression),
    ]


def check_epilogue(request: Request, arch: str, report: Report) -> Request:
    """The request, less an expression that cannot be computed."""
    if isinstance(request.epilogue, Expr):
        faults = _faults(request.epilogue, arch, bool(request.bias))
        for rule, message in faults:
            report.refuse(rule, f"epilogue: {message}", {"epilogue": None})
        request = replace(request, epilogue=None if faults else request.epilogue.as_of_now())
    if request.swap_ab and gating(request.epilogue):
        message = "swap_ab=True puts gate and up in different rows of the MMA, which different threads hold"
        report.refuse("swap_ab", message, {"swap_ab": False}, {"epilogue": None})
        return replace(request, swap_ab=False)
    return request
