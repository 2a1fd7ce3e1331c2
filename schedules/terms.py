"""The rules of FastFP32 and of complex products. None looks at the tile."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from cutebuild.schedules.report import Report, one_of
from cutebuild.schedules.request import Request
from cutebuild.schedules.traits import traits
from cutebuild.spec.formats import Format
from cutebuild.spec.indexing import INDICES
from cutebuild.spec.parts.reductions import NO_ALL_REDUCE
from cutebuild.spec.plan import Plan

_PLANES, _PLANAR_RESULTS = ("f16", "bf16"), ("f32", "f16", "bf16")


def implied(request: Request) -> dict[str, Any]:
    """The keywords that follow from the tag, or from each other, where the request leaves them out."""
    wanted = traits(request.schedule)
    found: dict[str, Any] = {
        x: True for x in ("fast_fp32", "planar") if getattr(wanted, x) and getattr(request, x) is None
    }
    usual = {"c64": wanted.interleaved, "f32": wanted.fast_fp32 or request.fast_fp32, "f16": wanted.planar}
    name = next((name for name, applies in usual.items() if applies), None)
    return found | {"a": request.b or name} if name and not request.a else found


def check_types(request: Request, a: Format, b: Format, report: Report) -> Request:
    """The request, less a `fast_fp32`, a `planar` or a `sparse` that its operands cannot have."""
    pair, tag, wanted = f"{a.name} x {b.name}", request.schedule, traits(request.schedule)
    is_c64, automatic = a.name == "c64", {"schedule": None, "a": a.name}
    untagged = {"schedule": None} if wanted.fast_fp32 or wanted.planar else {}
    if request.fast_fp32 and (a != b or a.name not in ("f32", "c64")):
        message = f"FastFP32 splits two f32 or two c64 operands into bf16, not {pair}"
        report.refuse("fast_fp32", message, {"a": "f32", "b": "f32"}, {"fast_fp32": False, **untagged})
        request = replace(request, fast_fp32=False)
    if request.planar and (a != b or a.name not in _PLANES):
        message = f"the parts of planar complex operands are {one_of(_PLANES)}, not {pair}"
        report.refuse("complex_types", message, {"a": "f16", "b": "f16"}, {"planar": False, **untagged})
        request = replace(request, planar=False)
    asked = bool(request.fast_fp32), bool(request.planar), is_c64 and not request.fast_fp32
    tagged = wanted.fast_fp32, wanted.planar, wanted.interleaved
    names_types = any(tagged) or wanted.scaled is False
    if names_types and asked != tagged and not report.violations:
        kinds = "FastFP32", "planar complex", "c64 in TF32"
        own, theirs = (
            next((x for x, on in zip(kinds, each, strict=True) if on), "a real MMA")
            for each in (asked, tagged)
        )
        kept = {"fast_fp32": request.fast_fp32, "planar": request.planar}
        report.refuse("schedule_types", f"{tag} is for {theirs}, and {pair} here is {own}", automatic | kept)
    for key in ("conj_a", "conj_b"):
        if getattr(request, key) and not (is_c64 or request.planar):
            report.refuse("complex_types", f"{key}=True, and {pair} is not complex", {key: False})
    if request.sparse and any(asked):
        message = "sparse=True: the planes of a complex or a FastFP32 operand are dense"
        real = {"schedule": None, "fast_fp32": False, "planar": False, "conj_a": False, "conj_b": False}
        report.refuse("sparse_terms", message, {"sparse": False}, real | {"a": "bf16", "b": "bf16"})
        request = replace(request, sparse=False)
    return request


def check(request: Request, draft: Plan, report: Report) -> None:
    """What such a kernel cannot be combined with."""
    for key in ("c", "bias", "d"):
        name, legal = getattr(draft, key), ("c64",) if draft.a == "c64" else _PLANAR_RESULTS
        if name and (name not in legal if draft.is_complex else name == "c64"):
            why = f"this complex product's is {one_of(legal)}" if draft.is_complex else "the product is real"
            report.refuse("complex_types", f"{key}={name!r}: {why}", {key: legal[0]})
    if not draft.is_complex:
        return
    conflicts: dict[str, Any] = {
        key: getattr(request, key) for key in ("epilogue", "swap_ab", "all_reduce", *INDICES)
    }
    conflicts |= {
        "split_k": draft.split_k > 1 and draft.split_k,
        "scheduler": draft.scheduler == "stream_k" and "stream_k",
    }
    conflicts |= {part.kind: part for part in draft.own_parts if part.kind in ("mainloop", "store")}
    for key, value in conflicts.items():
        if value:
            message = (
                f"{key}={value!s:.60}: a complex kernel computes alpha * A @ B + beta * C + bias in one pass"
            )
            repair = NO_ALL_REDUCE if key == "all_reduce" else {key: None, "reduction": None}
            report.refuse("complex_form", message, repair)
