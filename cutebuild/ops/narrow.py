"""The operators that take or give a `Quantized`, which crosses them as a list of tensors and a few facts.

They have no derivative. Each takes its operands' origins, and a quantised result comes with one of its own.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from cutebuild.derivatives import origins
from cutebuild.derivatives.operators import Named, define
from cutebuild.ops.expressions import Activation, widths_of
from cutebuild.ops.library import count_flops, flops
from cutebuild.ops.product import product
from cutebuild.ops.request import Options, problem_of, result_format
from cutebuild.quantization.parts import as_global_scale
from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.recipe import Recipe
from cutebuild.quantization.sparse import Compressed
from cutebuild.runtime import allocate, guards, quantizer
from cutebuild.runtime.tensors import Operand, TensorSpec
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.indexing import INDICES


def schema_of(name: str) -> str:
    """The arguments by which an operand crosses an operator."""
    return f"Tensor?[] {name}, str? {name}_format, SymInt[] {name}_facts"


_NAMES = ("bias", "scale_a", "scale_b", "offs", "out_global_scale")  # `others`, before the origins
OPERANDS = f"{schema_of('a')}, {schema_of('b')}, Tensor?[] others"
OPTIONS = (
    "str d, bool fast_accum, bool batch_invariant, bool zero_rest, Tensor? gather_a=None, "
    "Tensor? gather_b=None, Tensor? scatter_d=None"
)


def taken_apart(x: Operand) -> tuple[list[Tensor | None], str | None, list[int]]:
    if isinstance(x, Tensor):
        return [x], None, []
    if isinstance(x, Compressed):
        parts, stored, facts = taken_apart(x.values)
        return [x.metadata, *parts], f"{x.format} {x.pattern} {stored or ''}", [x.depth, x.block_axis, *facts]
    return [x.data, x.scales, x.global_scale], x.format, [x.block_axis, x.packed_axis, *x.shape]


def put_together(parts: Sequence[Tensor | None], format: str | None, facts: Sequence[int]) -> Any:
    if format is None:
        return parts[0]
    if " " in format:
        name, pattern, stored = format.split(" ")
        values, metadata = put_together(parts[1:], stored or None, facts[2:]), parts[0]
        assert metadata is not None
        return Compressed(values, metadata, name, pattern, facts[0], int(facts[1]) == -2)
    tensors = dict(zip(("data", "scales", "global_scale"), parts, strict=True))
    axes = {"block_axis": int(facts[0]), "packed_axis": int(facts[1])}
    return Quantized._of(**tensors, **axes, format=format, shape=torch.Size(facts[2:]))


def as_arguments(name: str, x: Operand) -> Named:
    parts, format, facts = taken_apart(x)
    return {name: parts, f"{name}_format": format, f"{name}_facts": facts}


def from_arguments(name: str, named: Named) -> Any:
    return put_together(named[name], named[f"{name}_format"], named[f"{name}_facts"])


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


def arguments_of(given: Named, options: Options) -> Named:
    """Those in `OPERANDS` and `OPTIONS`."""
    a, b, others = given["a"], given["b"], [given.get(name) for name in _NAMES]
    others += [each for x in (a, b) if not isinstance(x, Tensor) for each in x._sources()]
    named = {"others": others, "d": result_format(given, options), "fast_accum": options.fast_accum}
    named |= {name: given[name] for name in INDICES if name in given}
    for x in "ab":
        named |= as_arguments(x, given[x])
    return named | {"batch_invariant": options.batch_invariant, "zero_rest": options.zero_rest}


def call_of(activation: Activation = None, **named: Any) -> tuple[Named, Options]:
    """The inverse of `arguments_of`."""
    given = {x: from_arguments(x, named) for x in "ab"}
    given |= {name: x for name, x in zip(_NAMES, named["others"], strict=False) if x is not None}
    given |= {name: x for name in INDICES if (x := named.get(name)) is not None}
    return given, Options(activation, **{name: named[name] for name in Options._fields[1:] if name in named})


def fake_result(given: Named, options: Options) -> list[Tensor]:
    shape = problem_of(given["a"], given["b"], options.activation, given.get("offs"), given).result
    return tensors_of(blank(str(options.d), shape, given["a"].device))


def flops_of(**named: Any) -> int:
    return flops(**call_of(**named)[0])


_matmul = define(
    f"quantized_matmul({OPERANDS}, str? activation, {OPTIONS}) -> Tensor[]",
    lambda **named: tensors_of(product(*call_of(**named))),
    lambda **named: fake_result(*call_of(**named)),
    lambda **_: guards.NO_DERIVATIVE,
)
count_flops(_matmul, flops_of)


def matmul(given: Named, options: Options) -> Operand:
    return result_of(_matmul(**arguments_of(given, options), activation=options.activation), given, options)


def result_of(parts: Sequence[Tensor], given: dict[str, Any], options: Options) -> Operand:
    kind = FORMATS[result_format(given, options)]
    if not kind.scale and kind.bits >= 8:
        return parts[0]
    columns = widths_of(options.activation).of_result(given["b"].shape[-1])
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


def _quantize(run: Any, x: Tensor, format: str, rounding: Any, global_scale: Any, per: Any) -> list[Tensor]:
    """With no `per` and no `global_scale`, only NVFP4 gets a scale."""
    kind = FORMATS[format]
    per = per or ("tensor" if kind.has_global_scale and global_scale is None else None)
    result = run(x, Recipe(kind, rounding or "floor", global_scale, per))
    return tensors_of(result, result.global_scale if per else None)


def _unfilled(x: Tensor, recipe: Recipe) -> Quantized:
    scale = x.new_empty(x.shape[:-1] if recipe.per == "row" else (), dtype=torch.float32)
    return Quantized._empty(recipe.kind, x.shape, x.device)._with(global_scale=scale)


_quantize_operator = define(
    "quantize(Tensor x, str format, str? rounding, Tensor? global_scale, str? per=None) -> Tensor[]",
    partial(_quantize, quantizer.run),
    partial(_quantize, _unfilled),
    lambda **_: origins.ROUNDING,
)


def quantize(x: Tensor, recipe: Recipe) -> Quantized:
    format, scale = recipe.kind.name, as_global_scale(recipe.global_scale, x.shape, x.device)
    return _quantized(
        _quantize_operator(x, format, recipe.rounding, scale, recipe.per), scale, format, x.shape
    )
