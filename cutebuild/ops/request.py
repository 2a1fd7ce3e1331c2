"""The request that a call's tensors imply."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import lru_cache
from typing import Any, NamedTuple

import torch

from cutebuild.ops import operands
from cutebuild.ops.expressions import Activation, Fused, parse, widths_of
from cutebuild.quantization.sparse import Compressed
from cutebuild.runtime import indexed
from cutebuild.runtime.problem import MAX_EXTENT, Problem
from cutebuild.runtime.tensors import Operand
from cutebuild.schedules.heuristics.rows import rounded_rows
from cutebuild.schedules.select import explain
from cutebuild.spec.arch import CHIPS, Capability
from cutebuild.spec.expression import ACC, Expr, check_activation, named
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.indexing import INDICES

_TWO_TILES = 256


class Options(NamedTuple):
    activation: Activation = None  # or an expression
    d: str | None = None
    fast_accum: bool = False
    batch_invariant: bool = False
    zero_rest: bool = True
    fast_fp32: bool = False  # these two follow from the operands: see `product.for_operands`
    conjugated: str = ""  # of "ab"


def problem_of(
    a: Operand,
    b: Operand,
    activation: Activation,
    offs: torch.Tensor | None,
    given: Mapping[str, Any] | None = None,
) -> Problem:
    """`given` is for its index vectors."""
    if not isinstance(activation, Fused):
        check_activation(activation)
    if offs is not None and offs.ndim != 1:
        raise ValueError(
            f"offs has shape {tuple(offs.shape)}: it must be a vector of the places where groups end"
        )
    grouping = () if offs is None else ("m" if b.ndim == 3 else "k", offs.shape[0])
    shapes = indexed.shapes({**(given or {}), "a": a, "b": b}, grouping[0] if grouping else None)
    return Problem.of(*shapes, widths_of(activation), *grouping)


def result_format(given: Mapping[str, Any], options: Options) -> str:
    """Integers stay integers only if nothing after the product makes fractions of them."""
    kind, bias = FORMATS[operands.format_name("a", given["a"])], given.get("bias")
    fractions = "scale_a" in given or "scale_b" in given or (bias is not None and bias.is_floating_point())
    if (
        kind.is_integer
        and FORMATS[operands.format_name("b", given["b"])].is_integer
        and not (fractions or options.activation)
    ):
        return options.d or "s32"
    return options.d or (kind.name if kind.bits >= 16 else "bf16")


def infer(arch: str, given: Mapping[str, Any], problem: Problem, options: Options) -> dict[str, Any]:
    """Every keyword but `problem`. `given` has a, b and whichever of bias, scale_a and scale_b there are."""
    scaled = "scale_a" in given or "scale_b" in given
    epilogue = parse(options.activation.text) if isinstance(options.activation, Fused) else options.activation
    d = FORMATS[result_format(given, options)]
    request: dict[str, Any] = {x: operands.format_name(x, given[x]) for x in "ab"}
    request |= {"arch": arch, "d": d.name, "group_by": problem.group_by, "epilogue": epilogue}
    request |= {"fast_accum": options.fast_accum, "batch_invariant": options.batch_invariant}
    request |= {"fast_fp32": options.fast_fp32, **{f"conj_{x}": True for x in options.conjugated}}
    bias = operands.format_name("bias", given["bias"]) if "bias" in given else None
    request |= {"epilogue": _scaled(given, bias, epilogue)} if scaled else {"bias": bias}
    own = widths_of(options.activation)
    run = problem.width if own.joined and own.pairing == "halves" else problem.columns
    if not d.scale and d.bits >= 8 and run * d.bits % 128:
        request["align_d"] = math.gcd(run, 2)  # the result is contiguous, as torch's is
    request |= _sparsity(arch, given) | {name: name in given for name in INDICES}
    request = {keyword: value for keyword, value in request.items() if value}
    return request | _layouts(request, given, problem)


def in_place(request: Mapping[str, Any], given: Mapping[str, Any], problem: Problem) -> dict[str, Any] | None:
    """The request that reads operands of only 4 or 8 bytes' alignment by cp.async, if there are such."""
    is_plain = not (problem.group_by or problem.width != problem.n or request.get("batch_invariant"))
    if not (is_plain and all(isinstance(given[x], torch.Tensor) and given[x].numel() for x in "ab")):
        return None
    found = {key: value for key, value in request.items() if key not in ("layout_a", "layout_b")}
    for x in "ab":
        if (form := operands.form_in_place(x, given[x])) is None:
            return None
        found |= {f"layout_{x}": form[0]} if form[0] != operands.K_MAJOR[x] else {}
        found |= {f"align_{x}": form[1]} if form[1] * given[x].itemsize < 16 else {}
    return found if found.keys() & {"align_a", "align_b"} and is_legal(**found) else None


def reads_once(request: Mapping[str, Any], size: tuple[int, ...]) -> bool:
    """Whether the larger operand is such, and so few tiles read it that a copy would not pay."""
    m, n = rounded_rows(size[0]), size[1]
    return min(m, n) <= _TWO_TILES and ("align_b" if m <= n else "align_a") in request


def _sparsity(arch: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The MMA's sparse operand is its A, so a compressed b goes through the transposed product."""
    name = next((x for x in "ab" if isinstance(given[x], Compressed)), None)
    if name is None:
        return {}
    stays_packed = CHIPS[arch].has(Capability.SPARSE_FP4_2_4) and all(
        FORMATS[operands.format_name(x, given[x])].bits == 4 for x in "ab"
    )
    unpacked = FORMATS[given[name].format].scale and given[name].pattern == "2:4" and not stays_packed
    schedule = f"KernelScheduleSparseMxf8f6f4Sm{100 if CHIPS[arch].has(Capability.TCGEN05) else 120}"
    return {"sparse": True, "swap_ab": name == "b", "schedule": unpacked and schedule}


def _scaled(given: Mapping[str, Any], bias: str | None, epilogue: str | Expr | None) -> Expr:
    value = ACC
    for name, axis in (("scale_a", "m"), ("scale_b", "n")):
        if name in given:
            axes = "" if name == "scale_b" and given[name].numel() == 1 else axis  # no other kernel for M = 1
            value *= Expr("load", name=name, dtype=operands.format_name(name, given[name]), axes=axes)
    if bias:
        value += Expr("load", name="bias", dtype=bias, axes="n")
    return (named(epilogue) if isinstance(epilogue, str) else epilogue or ACC).replace(ACC, value)


def _layouts(request: Mapping[str, Any], given: Mapping[str, Any], problem: Problem) -> dict[str, str]:
    """The operands' own, as far as the chip takes them."""
    if problem.group_by == "k":
        return {"layout_a": "col", "layout_b": "row"}
    own = {x: operands.own_layout(x, given[x]) for x in "ab"}
    if problem.group_by == "m" or "gather_a" in given:
        own["a"] = "row"
    if problem.width != problem.n and problem.width % 128:
        own["b"] = "col"  # its second half might start where TMA cannot
    kept: dict[str, str] = {}
    for x in "ab" if problem.m > problem.n else "ba":  # if it takes only one, the smaller is copied
        if own[x] != operands.K_MAJOR[x] and is_legal(**request, **kept, **{f"layout_{x}": own[x]}):
            kept[f"layout_{x}"] = own[x]
    return kept


@lru_cache(maxsize=1024)
def is_legal(**request: Any) -> bool:
    return explain(**request).legal


def typical_size(problem: Problem, shares_b: bool) -> tuple[int, ...]:
    """M, N, K and the number of batches or groups, if there are several. Against one B they are more rows."""
    m, count = problem.m, math.prod(problem.batch)
    if shares_b and not problem.group_by:
        m, count = m * count, 1
    m, n, k = (min(max(extent, 1), MAX_EXTENT) for extent in (m, problem.n, problem.k))
    return (m, n, k, count)[: 4 if count > 1 else 3]
