"""`assert_correct`: run a kernel on a problem whose sums are exact, and compare every output with float64."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional

from cutebuild.runtime import allocate, machine
from cutebuild.runtime.gemm import Gemm
from cutebuild.runtime.tensors import TensorSpec
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import aux_tensors
from cutebuild.spec.plan import Plan
from cutebuild.testing.operands import DTYPES, POISON, Operands
from cutebuild.testing.problems import Call, Size, legal_size, make_call, ragged_size
from cutebuild.testing.reference import answers, double
from cutebuild.testing.rounding import assert_quantises_to, assert_rounds_to

Equivalent = Callable[[Call], Call]


def assert_correct(
    gemm: Gemm,
    problem: Sequence[int] | None = None,
    *,
    seed: int = 0,
    equivalent: Equivalent | None = None,
    **keywords: Any,
) -> None:
    """Make operands, run the kernel on the local GPU with poisoned outputs, and compare with float64.

    `problem` is (M, N, K), then any batch dimensions or the number of groups. It is rounded up to what the
    formats allow. Without it, the size is several tiles each way, with ragged edges. Other keywords go to
    the call, and replace the made ones of their names. One that is a function is given the made keywords, and
    returns its value. If a part changes what is computed, `equivalent` takes the call's keywords, and returns
    those for which a plain kernel would give the same result.
    """
    if not (callable(gemm) and isinstance(getattr(gemm, "plan", None), Plan)):
        raise TypeError(f"assert_correct takes what build_gemm returns, not a {type(gemm).__name__}")
    plan, operands = gemm.plan, Operands(local_device(), seed)
    if outputs := [
        x for x in keywords if x == "out" or (x in aux_tensors(plan) and aux_tensors(plan)[x].op != "load")
    ]:
        raise TypeError(
            f"assert_correct makes the outputs, so that it can poison them: leave out {outputs[0]}"
        )
    if problem is None:
        sizes = [ragged_size(plan, operands.random, large=operands.device == "cuda")]
    else:
        sizes = [_size(plan, problem)]
    if plan.group_by == "list":
        *extents, (count,) = sizes[0]
        smaller = [[operands.random.randint(min(x, 1), x) for x in extents] for _ in range(count - 1)]
        sizes = [legal_size(plan, Size(*each)) for each in (*smaller, extents)]
    trials = [Trial(plan, size, operands) for size in sizes]
    for i, trial in enumerate(trials):
        for name, x in keywords.items():
            own = x[i] if plan.group_by == "list" and isinstance(x, list) else x
            trial.call[name] = own(trial.call) if callable(own) else own
    if plan.group_by == "list":
        lists: Call = {name: [trial.call[name] for trial in trials] for name in trials[0].call}
        results = gemm(**lists | {name: x for name, x in keywords.items() if not callable(x)})
    else:
        results = [gemm(**trials[0].call)]
    for i, (trial, result) in enumerate(zip(trials, results, strict=True)):
        try:
            trial.verify(result, equivalent)
        except AssertionError as error:
            m, n, k, batch = trial.size
            which = f"problem {i} of the list" if plan.group_by == "list" else "the problem"
            request = ", ".join(f"{key}={x!r}" for key, x in plan.keywords().items() if x is not None)
            raise AssertionError(
                f"{error}\nThe kernel is {gemm!r}, {which} is {(m, n, k, *batch)}, and the seed is {seed}.\n"
                f"Its request is {request:.2000}"
            ) from None


def local_device() -> str:
    """Where the tensors of the machine's current GPU are."""
    current = machine.current()
    if current.local_gpu() is None:
        raise RuntimeError("checking a kernel needs a GPU to run it on, and torch sees none")
    return "cpu" if current.gpu_of(torch.empty(0, device="cpu")) else "cuda"


def _size(plan: Plan, problem: Any) -> Size:
    is_size = isinstance(problem, Sequence) and all(isinstance(x, numbers.Integral) for x in problem)
    if not (is_size and len(problem) >= 3 and problem[2] >= 0 and min(*problem[:2], *problem[3:]) > 0):
        raise ValueError(
            f"problem is {problem!r:.80}: give (M, N, K) or (M, N, K, L), of which only K may be 0"
        )
    if plan.group_by and len(problem) > 4:
        raise ValueError(f"problem is {problem}, and a grouped kernel has no batch: give (M, N, K, groups)")
    return legal_size(plan, Size.of(plan, tuple(map(int, problem))))


class Trial:
    """One problem, with poisoned outputs."""

    def __init__(self, plan: Plan, size: Size, operands: Operands) -> None:
        self.plan, self.size = plan, size
        self.call, self.buffers = make_call(plan, size, operands)
        shape = size.of_result(plan)
        if plan.d in DTYPES:
            self.call["out"], self.buffers["out"] = operands.framed(
                shape, plan.d, plan.layout_d, plan.align_d
            )
        else:
            out = self.call["out"] = allocate.empty(
                TensorSpec.of(plan, "d"), shape, torch.device(operands.device)
            )
            for part in (out.data, getattr(out, "scales", None)):
                if part is not None:
                    part.view(torch.uint8 if part.itemsize == 1 else part.dtype).fill_(POISON)

    def verify(self, result: Any, equivalent: Equivalent | None = None) -> None:
        """It leaves the outputs poisoned again."""
        plan, call = self.plan, equivalent(dict(self.call)) if equivalent else self.call
        if result is not self.call["out"]:
            raise AssertionError("the kernel did not return the `out` that it was given")
        written = self._written_rows(call)
        # Every rank has the same operands, so their sum is a multiple.
        for name, answer in answers(plan, call | {"alpha": call["alpha"] * plan.ranks}).items():
            aux, got = aux_tensors(plan).get(name), self.call[name]
            padding = (0, 0, 0, self.size.m - answer.value.shape[-2])  # the rows past the last group
            want, error = (functional.pad(x, padding).where(written, 0) for x in answer)
            if aux and aux.op == "amax":
                want, error = (x[..., 0] if aux.axes else self._largest(x, call) for x in (want, error))
                assert_rounds_to(got, want, "f32", error, name)
            elif not aux and FORMATS[plan.d].scale:
                assert_quantises_to(got, want, plan.d, call.get("out_global_scale"), written)
            else:
                assert_rounds_to(
                    double(got).where(written, 0), want, aux.dtype if aux else plan.d, error, name
                )
            if name in self.buffers:
                self._assert_margins_kept(name, written)

    def _written_rows(self, call: Call) -> torch.Tensor:
        rows = torch.arange(self.size.m, device=call["a"].device)[:, None]
        if self.plan.valid_rows:
            return rows < call["valid_rows"][..., None, None]
        return rows < (call["offs"][-1] if self.plan.group_by == "m" else self.size.m)

    def _largest(self, by_row: torch.Tensor, call: Call) -> torch.Tensor:
        """Of each batch or group."""
        if self.plan.group_by != "m":
            return by_row.amax((-2, -1))
        groups = pairwise([0, *call["offs"].tolist()])
        return torch.stack([functional.pad(by_row[begin:end, 0], (0, 1)).max() for begin, end in groups])

    def _assert_margins_kept(self, name: str, written: torch.Tensor) -> None:
        got, buffer = self.call[name], self.buffers[name]
        as_integers = got.view({1: torch.uint8, 2: torch.int16, 4: torch.int32}[got.itemsize])
        as_integers.masked_fill_(written, int.from_bytes([POISON] * got.itemsize))
        if not torch.equal(buffer, torch.full_like(buffer, POISON)):
            *batch, line, byte = (buffer != POISON).nonzero()[0].tolist()
            place = (line, byte // got.itemsize)[:: 1 if self.plan.layout_d == "row" else -1]
            raise AssertionError(
                f"the kernel wrote outside the rows and columns of {name} that it was given: "
                f"first at {[*batch, *place]}, and the shape is {tuple(got.shape)}"
            )
