"""A sparse kernel's compressed operand: is it the one that the kernel takes, and how is it addressed?"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cutebuild.quantization.quantized import Quantized
from cutebuild.quantization.sparse import Compressed, compress
from cutebuild.runtime import tensors
from cutebuild.runtime.tensors import TensorSpec, View
from cutebuild.spec import sparsity
from cutebuild.spec.plan import Plan


def check(plan: Plan, given: Mapping[str, Any]) -> None:
    wanted = sparsity.operand(plan)
    for name, x in given.items():
        if name != wanted and isinstance(x, Compressed):
            fix = {"a": "sparse=True", "b": "sparse=True and swap_ab=True"}.get(name)
            rebuild = f", or build with {fix}" if fix else ""
            raise TypeError(f"{name} is compressed, and this kernel takes it dense: decompress it{rebuild}")
    if wanted is None:
        return
    x, pattern, turn = given[wanted], sparsity.pattern_of(plan.kind), ".T" * (wanted == "b")
    fix = f"pass cutebuild.compress(w, pattern={pattern!r}){turn}, where w is [rows, K]"
    if not isinstance(x, Compressed):
        raise TypeError(f"{wanted} is not compressed, and this kernel is sparse: {fix}")
    if x.transposed != (wanted == "b"):
        raise ValueError(f"{wanted} is sparse along {'MN'[wanted == 'b']}, and must be along K: {fix}")
    if x.pattern != pattern:
        raise ValueError(f"{wanted} is {x.pattern} sparse, and the {plan.kind} MMA takes {pattern}: {fix}")


def views(spec: TensorSpec, x: Compressed, batch: tuple[int, ...]) -> dict[str, View]:
    name, values = spec.keyword, x.values.mT if x.transposed else x.values
    found = {
        name: tensors.matrix_view(spec, x.data, (values.shape[-2], values.shape[-1]), batch),
        f"{name}_metadata": View(16, 0, tensors.batch_steps(x.metadata, 3, batch), "", name == "a"),
    }
    if isinstance(values, Quantized):
        tensors.check_axes(spec, values)
        if values.scales is not None:
            found[f"{name}_scales"] = tensors.scales_view(spec, values, batch)
    return found


def as_taken(plan: Plan, name: str, zeros: Any) -> Any:
    """An operand of zeros, compressed if the kernel wants that."""
    if name != sparsity.operand(plan):
        return zeros
    packed = compress(zeros.mT if name == "b" else zeros, pattern=sparsity.pattern_of(plan.kind))
    return packed.T if name == "b" else packed
