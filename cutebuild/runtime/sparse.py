"""A sparse kernel's compressed operand: whether it is the one that the kernel takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from cutebuild.quantization.sparse import Compressed, compress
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
    x, pattern, turn = given[wanted], sparsity.pattern_of(plan.kind), ".T" if wanted == "b" else ""
    fix = f"pass cutebuild.compress(w, pattern={pattern!r}){turn}, where w is [rows, K]"
    if not isinstance(x, Compressed):
        raise TypeError(f"{wanted} is not compressed, and this kernel is sparse: {fix}")
    if x.transposed != (wanted == "b"):
        raise ValueError(f"{wanted} is sparse along {'MN'[wanted == 'b']}, and must be along K: {fix}")
    if x.pattern != pattern:
        raise ValueError(f"{wanted} is {x.pattern} sparse, and the {plan.kind} MMA takes {pattern}: {fix}")


def as_taken(plan: Plan, name: str, zeros: Any) -> Any:
    """An operand of zeros, compressed if the kernel wants that."""
    if name != sparsity.operand(plan):
        return zeros
    packed = compress(zeros.mT if name == "b" else zeros, pattern=sparsity.pattern_of(plan.kind))
    return packed.T if name == "b" else packed
