"""The operators that take or give a `Quantized`, which crosses them as a list of tensors and a few facts.

They have no derivative. Each takes its operands' origins, and a quantised result comes with one of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from cutebuild.derivatives import origins
from cutebuild.derivatives.operators import define
from cutebuild.ops.expressions import Activation, gating_of
from cutebuild.ops.library import count_flops, flops, present
from cutebuild.ops.product import product
from cutebuild.ops.request import Options, problem_of, result_format
from cutebuild.quantization.parts import as_global_scale
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.recipe import Recipe
from cutebuild.quantization.sparse import Compressed
from cutebuild.runtime import allocate, guards, quantizer
from cutebuild.runtime.tensors import Operand, TensorSpec
from cutebuild.spec.formats import FORMATS

_NAMES = ("bias", "scale_a", "scale_b", "offs", "out_global_scale")


def _taken_apart(x: Operand) -> tuple[list[Tensor | None], str | None, list[int]]:
    if isinstance(x, Tensor):
        return [x], None, []
    if isinstance(x, Compressed):
        parts, stored, facts = _taken_apart(x.values)
        return [x.metadata, *parts], f"{x.format} {x.pattern} {stored or ''}", [x.depth, x.block_axis, *facts]
    return [x.data, x.scales, x.global_scale], x.format, [x.block_axis, x.packed_axis, *x.shape]


def _put_together(parts: Sequence[Tensor | None], format: str | None, facts: Sequence[int]) -> Any:
    if format is None:
        return parts[0]
    if " " in format:
        name, pattern, stored = format.split(" ")
        values, metadata = _put_together(parts[1:], stored or None, facts[2:]), parts[0]
        assert metadata is not None
        return Compressed(values, metadata, name, pattern, facts[0], int(facts[1]) == -2)
    tensors = dict(zip(("data", "scales", "global_scale"), parts, strict=True))
    axes = {"block_axis": int(facts[0]), "packed_axis": int(facts[1])}
    return Quantized._of(**tensors, **axes, format=format, shape=torch.Size(facts[2:]))


def tensors_of(x: Operand, found: Tensor | None = None) -> list[Tensor]:
    """A tensor alone, or the parts of a `Quantized` and then its origin, whose value is never read."""
    if isinstance(x, Tensor):
        return [x]
    parts = [part for part in (x.data, x.scales, found) if part is not None]
    return [*parts, x.data.new_empty((), dtype=torch.float32)]


def blank(format: str, shape: Sequence[int], device: torch.device) -> Operand:
    """A result as the kernels lay it out: contiguous, but for narrow rows that end off a 16-byte boundary."""
    kind = FORMATS[format]
    alignment = 16 if kind.scale or kind.bits < 8 else kind.bits // 8
    if not shape:
        return blank(format, (1,), device)[0]
    return allocate.empty(TensorSpec("out", "d", "MN", kind, "row", alignment, 1), tuple(shape), device)


def _matmul(
    a: Sequence[Tensor | None],
    a_format: str | None,
    a_facts: Sequence[int],
    b: Sequence[Tensor | None],
    b_format: str | None,
    b_facts: Sequence[int],
    others: Sequence[Tensor | None],  # as in `_NAMES`, and then the origins
    activation: str | None,
    d: str,
    fast_accum: bool,
    batch_invariant: bool,
    zero_rest: bool,
) -> list[Tensor]:
    given = given_of(a, a_format, a_facts, b, b_format, b_facts, others)
    return tensors_of(product(given, Options(activation, d, fast_accum, batch_invariant, zero_rest)))


def arguments_of(given: dict[str, Any]) -> tuple[Any, ...]:
    """An operator's first seven arguments."""
    a, b, others = given["a"], given["b"], [given.get(name) for name in _NAMES]
    others += [each for x in (a, b) if not isinstance(x, Tensor) for each in x._sources()]
    return *_taken_apart(a), *_taken_apart(b), others


def given_of(*arguments: Any) -> dict[str, Any]:
    """The inverse of `arguments_of`."""
    given = {"a": _put_together(*arguments[:3]), "b": _put_together(*arguments[3:6])}
    return given | present(**dict(zip(_NAMES, arguments[6], strict=False)))


def fake_result(given: dict[str, Any], activation: Activation, d: str) -> list[Tensor]:
    shape = problem_of(given["a"], given["b"], activation, given.get("offs")).result
    return tensors_of(blank(d, shape, given["a"].device))


def flops_of(*arguments: Any) -> int:
    given = given_of(*arguments)
    return flops(given["a"], given["b"], given.get("offs"))


_matmul_operator = define(
    "quantized_matmul", _matmul, lambda *x: fake_result(given_of(*x), *x[7:9]), lambda _: guards.NO_DERIVATIVE
)
count_flops(_matmul_operator, flops_of)


def matmul(given: dict[str, Any], options: Options) -> Operand:
    flags = options.fast_accum, options.batch_invariant, options.zero_rest
    parts = _matmul_operator(*arguments_of(given), options.activation, result_format(given, options), *flags)
    return result_of(parts, given, options)


def result_of(parts: Sequence[Tensor], given: dict[str, Any], options: Options) -> Operand:
    kind = FORMATS[result_format(given, options)]
    if not kind.scale and kind.bits >= 8:
        return parts[0]
    columns = given["b"].shape[-1] // (2 if gating_of(options.activation) else 1)
    return _quantized(
        parts, given.get("out_global_scale"), kind.name, torch.Size((*parts[0].shape[:-1], columns))
    )


def _quantized(
    parts: Sequence[Tensor], global_scale: Tensor | None, format: str, shape: torch.Size
) -> Quantized:
    """The inverse of `tensors_of`."""
    data, rest, origin = parts[0], list(parts[1:-1]), parts[-1]
    scales = rest.pop(0) if FORMATS[format].scale else None
    overall = rest[0] if rest else None if global_scale is None else global_scale.detach().clone()
    return Quantized._along_rows(data, scales, overall, format, shape)._with(origins=(origin,))


def _quantize(
    x: Tensor, format: str, rounding: str | None, global_scale: Tensor | None, per: str | None = None
) -> list[Tensor]:
    """With no `per` and no `global_scale`, only NVFP4 gets a scale."""
    kind = FORMATS[format]
    per = per or ("tensor" if kind.has_global_scale and global_scale is None else None)
    result = quantizer.run(x, Recipe(kind, rounding or "floor", global_scale, per))
    return tensors_of(result, result.global_scale if per else None)


def _fake_quantize(
    x: Tensor, format: str, rounding: str | None, global_scale: Tensor | None, per: str | None = None
) -> list[Tensor]:
    kind, found = FORMATS[format], None
    if per or (kind.has_global_scale and global_scale is None):
        found = x.new_empty(x.shape[:-1] if per == "row" else (), dtype=torch.float32)
    return tensors_of(Quantized._empty(kind, x.shape, x.device), found)


_quantize_operator = define("quantize", _quantize, _fake_quantize, lambda _: origins.ROUNDING)


def quantize(x: Tensor, recipe: Recipe) -> Quantized:
    format, scale = recipe.kind.name, as_global_scale(recipe.global_scale, x.shape, x.device)
    return _quantized(
        _quantize_operator(x, format, recipe.rounding, scale, recipe.per), scale, format, x.shape
    )
