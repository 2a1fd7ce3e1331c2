"""Whether an epilogue expression is one that the device code can compute."""

from __future__ import annotations

import keyword
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

from cutebuild.schedules.report import Report, one_of
from cutebuild.schedules.request import Request
from cutebuild.spec import sums
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.exchange import MAX_RANKS
from cutebuild.spec.expression import ACC, ARITIES, BY_COLUMN, MAX_DEPTH, MAX_NODES, OUTPUTS, SIDES, Expr
from cutebuild.spec.fusion import steps
from cutebuild.spec.geometry import in_halves
from cutebuild.spec.indexing import INDICES
from cutebuild.spec.plan import Plan
from cutebuild.spec.widths import uses, widths

PLAIN_TYPES = ("f32", "f16", "bf16", "e4m3", "e5m2", "s32", "s8", "u8")
"""The types that the epilogue can read, and write beside D."""

_SUB_BYTE = ("e2m1", "e2m3", "e3m2")
_AXES = {"load": ("", "m", "n", "mn"), "store": ("mn",), "amax": ("", "m", "n"), "sum": ("", "m", "n")}
_ALIGNMENTS = (1, 2, 4, 8, 16)
_TAKEN = (
    *("a", "b", "c", "d", "m", "n", "k", "out", "alpha", "beta", "offs", "valid_rows", "max_sms"),
    *("partials", "counters", "batches", "clusters", "band"),
    *("self", "zero_rest", "up_scale_row", "fault_word"),
    *("peers", "rank", "signature", "half_bytes", "timeout", "status", "multicast"),
    *(f"{name}{ending}" for name in INDICES for ending in ("", "_length", "_limit")),
    *(f"peer_{rank}" for rank in range(MAX_RANKS)),
    *(
        f"{x}_{part}"
        for x in ("a", "b", "d", "out")
        for part in ("scales", "format", "global_scale", "metadata")
    ),
)
_TAKEN_ENDINGS = ("_pitch", "_batch")


def is_taken(name: str) -> bool:
    """Whether a call's keyword of that name could be confused with one of the kernel's own arguments."""
    return name in _TAKEN or name.endswith(_TAKEN_ENDINGS)


def _shapes(expression: Expr) -> Iterator[str]:
    for node in expression.walk():
        if node.op != "function" and len(node.args) != ARITIES.get(node.op):
            known = f"takes {ARITIES[node.op]} arguments" if node.op in ARITIES else "is no operation"
            yield f"{node.op!r:.40} with {len(node.args)} arguments: it {known}"
        elif node.axes not in _AXES.get(node.op, ("",)):
            legal = one_of([repr(axes) for axes in _AXES.get(node.op, ("",))])
            yield f"a {node.op} has axes {legal}, not {node.axes!r:.40}"
        elif fault := _range_fault(node):
            yield f"{f'{node.op} {node.name}'.strip():.60} {fault}"
    if not expression.find("acc"):
        yield "the expression does not use acc, so it would discard the product"


def _range_fault(node: Expr) -> str | None:
    if node.align and not (node.axes == "mn" and node.align in _ALIGNMENTS):
        return f"has align={node.align}: a matrix takes {one_of([str(x) for x in _ALIGNMENTS])} elements"
    if not (node.columns or node.op in ("in_columns", "first_columns")):
        return None
    from_zero = node.op in ("load", "first_columns")
    start, stop = node.columns if len(node.columns) == 2 else (0, 0)
    if not 0 <= start < stop < 2**31 or (from_zero and start) or (node.name and node.axes != "mn"):
        first = "0" if from_zero else "0 or more"
        return f"has columns {node.columns}: a matrix's are a start of {first} and a larger stop, below 2**31"
    if node.align and (start % node.align or stop % node.align):
        return f"has columns {node.columns}, which align={node.align} does not divide: lower it"
    return None


def _types(expression: Expr, arch: str) -> Iterator[str]:
    casts = (*PLAIN_TYPES, *_SUB_BYTE) if CHIPS[arch].has(Capability.FP4) else PLAIN_TYPES
    for node in expression.find("load", "cast", *OUTPUTS):
        legal = {"amax": ("f32",), "sum": ("f32",), "cast": casts}.get(node.op, PLAIN_TYPES)
        if node.dtype not in legal:
            what = f"{node.op} {node.name}".strip()
            yield f"{what} has type {node.dtype!r:.40}; on {arch} it takes {', '.join(legal)}"


def _names(expression: Expr, has_bias: bool) -> Iterator[str]:
    meanings: dict[str, set[Expr]] = defaultdict(set)
    for node in expression.find("scalar", "load", *OUTPUTS):
        meanings[node.name].add(node)
    of_sums = {node.name + suffix for node in expression.find("sum") for suffix in sums.ARGUMENTS}
    for name, nodes in meanings.items():
        if not (name.isidentifier() and name.isascii()) or keyword.iskeyword(name):
            yield f"{name!r:.40} is passed as a keyword, so it must be an ASCII identifier"
        elif is_taken(name) or name in of_sums or (name == "bias" and has_bias):
            yield f"{name!r} is, or ends like, an argument of the kernel's own: rename it"
        elif len(nodes) > 1:
            yield f"{name!r} names {len(nodes)} different things: give each its own name"


def _gates(expression: Expr) -> Iterator[str]:
    halves = expression.find(*SIDES, "join")
    if not halves:
        return
    if {node.name for node in halves} not in ({"halves"}, {"interleaved"}):
        yield "gate and up must pair the columns in one way: in halves, or interleaved"
    used = uses(expression)
    if any(node.op in SIDES and node.args[0].find(*SIDES) for node in halves):
        yield "one gate is inside another, and the columns can be halved only once"
    elif any(node.op in SIDES and (node, True) in used for node in halves):
        yield "a gate or an up stands beside a value of twice its columns: take that one's gate and up too"
    if any(node.op == "join" and (node, False) in used for node in halves):
        yield "a join stands beside a value of half its columns: use that one inside the join"
    seen: dict[Expr, set[int | None]] = defaultdict(set)
    for step in steps(expression):
        seen[step.node].add(step.side)
    if widths(expression).gated and None in seen[ACC]:
        yield "acc has twice as many columns as a gated result: use it inside gate and up"
    if not widths(expression).gated and (ACC, True) in used:
        yield "acc has half as many columns as a join: use it inside the join"
    for node, sides in seen.items():
        if node.op in _AXES and None in sides and len(sides) > 1:
            yield f"{node.name} is both inside and outside the gate, which halves its width"
        elif node.op in OUTPUTS and sides in ({0}, {1}):
            yield f"{node.name} is under only one of gate and up, so half of it is missing"


def _columns(expression: Expr) -> Iterator[str]:
    if any(arg.find("first_columns") for arg in expression.args):
        yield "first_columns and split say which columns D has, so they come last: move them outside the rest"
    used = uses(expression)
    for node in expression.walk():
        if (node.op in BY_COLUMN or node.columns) and (node, True) in used:
            what = f"{node.op} {node.name}".strip()
            yield f"{what} counts columns, so it cannot be wide: use it after the gate, or inside the join"


def _faults(expression: Expr, arch: str, has_bias: bool) -> list[tuple[str, str]]:
    if expression.size > MAX_NODES or expression.depth > MAX_DEPTH:  # first: the other checks recurse
        size = f"{min(expression.size, 10**9):,} operations, {expression.depth} deep"
        return [("epilogue_size", f"the expression has {size}; the limits are {MAX_NODES:,} and {MAX_DEPTH}")]
    if malformed := [("epilogue_expression", each) for each in _shapes(expression)]:
        return malformed
    checks = _types(expression, arch), _names(expression, has_bias), _gates(expression), _columns(expression)
    rules = "epilogue_type", "epilogue_name", "epilogue_gating", "epilogue_columns"
    return [(rule, message) for rule, messages in zip(rules, checks, strict=True) for message in messages]


def swapped_halves_misfit(draft: Plan) -> str | None:
    """As the MMA's A, gate and up meet only if TMA takes a row of each half in turn. What prevents that."""
    if not in_halves(draft, "a"):
        return None
    if draft.layout_a == "col":
        return "needs b contiguous along K, not layout_b='row'"
    if draft.sparse:
        return "the metadata of a sparse b cannot follow"
    if CHIPS[draft.arch].has(Capability.TCGEN05) and draft.multiplied("a").mma_scale:
        return f"tcgen05's atoms of {draft.a} scales cannot follow"
    return None


def check_swapped_halves(draft: Plan, report: Report) -> None:
    if misfit := swapped_halves_misfit(draft):
        message = (
            f"with A and B swapped, gate and up in halves are loaded a row of each in turn, which {misfit}. "
            "An interleaved gate has no such limit"
        )
        report.refuse("swap_ab", message, {"layout_b": "col"}, {"swap_ab": False}, {"epilogue": None})


def check_epilogue(request: Request, arch: str, report: Report) -> Request:
    """The request, less an expression that cannot be computed."""
    if isinstance(request.epilogue, Expr):
        faults = _faults(request.epilogue, arch, bool(request.bias))
        for rule, message in faults:
            report.refuse(rule, f"epilogue: {message}", {"epilogue": None})
        request = replace(request, epilogue=None if faults else request.epilogue.as_of_now())
    return request
