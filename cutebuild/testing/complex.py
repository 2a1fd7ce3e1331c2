"""`assert_correct` for a complex kernel. Its small whole numbers make every sum exact."""

from __future__ import annotations

from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch

from cutebuild.quantization.planar import Planar
from cutebuild.spec.plan import Plan
from cutebuild.testing.operands import POISON, Operands
from cutebuild.testing.problems import Call, Size, device_counts
from cutebuild.testing.rounding import assert_rounds_to


def _double(x: Any) -> torch.Tensor:
    return torch.complex(x.real.double(), x.imag.double())


class ComplexTrial:
    """One problem, with a poisoned output."""

    def __init__(self, plan: Plan, size: Size, operands: Operands) -> None:
        self.plan, self.size, self.operands, self.buffers = plan, size, operands, list[torch.Tensor]()
        result, (m, n, k, batch) = size.of_result(plan), size
        a_batch, b_batch = (() if plan.group_by in each else batch for each in (("m", "k"), ("k",)))
        self.call: Call = {"a": self._filled("a", (*a_batch, m, k)), "b": self._filled("b", (*b_batch, k, n))}
        self.call |= {"alpha": 0.125 - 0.25j, **device_counts(plan, size, operands)}
        if plan.c:
            self.call |= {"c": self._filled("c", result), "beta": operands.random.choice((2j, -2, 1 + 1j))}
        if plan.bias:
            self.call["bias"] = self._filled("bias", (1, n))
        self.call["out"] = self._framed("d", result, self.buffers)

    def _framed(self, name: str, shape: tuple[int, ...], buffers: list[torch.Tensor]) -> Any:
        plan = self.plan
        form = getattr(plan, name), getattr(plan, f"layout_{name}", "row"), getattr(plan, f"align_{name}", 1)
        parts, frames = zip(
            *(self.operands.framed(shape, *form) for _ in range(1 + plan.planar)), strict=True
        )
        buffers += frames
        return Planar(*parts) if plan.planar else parts[0]

    def _filled(self, name: str, shape: tuple[int, ...]) -> Any:
        x = self._framed(name, shape, [])
        for part in (x.real, x.imag):
            part.copy_(self.operands.values("f16", shape))
        return x

    def verify(self, result: Any, equivalent: Callable[[Call], Call] | None = None) -> None:
        plan, call = self.plan, equivalent(dict(self.call)) if equivalent else self.call
        a, b = (_double(call[x]).conj() if getattr(plan, f"conj_{x}") else _double(call[x]) for x in "ab")
        groups = [slice(*ends) for ends in pairwise([0, *call["offs"].tolist()])] if "offs" in call else []
        if plan.group_by == "m":
            want = torch.cat(
                [*(a[rows] @ b[i] for i, rows in enumerate(groups)), a[groups[-1].stop :] @ b[0]]
            )
        else:
            want = torch.stack([a[:, group] @ b[group] for group in groups]) if groups else a @ b
        want = call["alpha"] * want + (call["beta"] * _double(call["c"]) if "c" in call else 0)
        want += _double(call["bias"]) if "bias" in call else 0
        rows = torch.arange(self.size.m, device=want.device)[:, None]
        ends = (
            call["valid_rows"][..., None, None]
            if plan.valid_rows
            else call["offs"][-1]
            if plan.group_by == "m"
            else self.size.m
        )
        written, element = rows < ends, plan.d.replace("c64", "f32")
        for name in ("real", "imag"):
            got, wanted = getattr(result, name), getattr(want, name)
            assert_rounds_to(
                got.where(written, 0), wanted.where(written, 0), element, name=f"the {name} part"
            )
            poison = torch.full((got.itemsize,), POISON, dtype=torch.uint8, device=got.device).view(got.dtype)
            got.copy_(poison.where(written, got))
        if not all(torch.equal(buffer, torch.full_like(buffer, POISON)) for buffer in self.buffers):
            raise AssertionError("the kernel wrote outside the rows and columns of out that it was given")
