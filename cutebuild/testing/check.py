"""`assert_correct`: run a kernel on a problem whose sums are exact, and compare every output with float64."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any

import torch
from torch.nn import functional

from cutebuild.quantization.elements import as_integers
from cutebuild.runtime import allocate, machine
from cutebuild.runtime.gemm import Gemm
from cutebuild.runtime.tensors import TensorSpec
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.fusion import AuxTensor, aux_tensors
from cutebuild.spec.plan import Plan
from cutebuild.testing.complex import ComplexTrial
from cutebuild.testing.operands import DTYPES, POISON, Operands
from cutebuild.testing.problems import SUM_START, Call, Size, legal_size, make_call, ragged_size, stored_size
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
    written = {"out", *(name for name, aux in aux_tensors(plan).items() if aux.op != "load")}
    if output := next((name for name in keywords if name in written), None):
        raise TypeError(f"assert_correct makes the outputs, so that it can poison them: leave out {output}")
    large = operands.device == "cuda"
    sizes = [ragged_size(plan, operands.random, large) if problem is None else _size(plan, problem)]
    if plan.group_by == "list":
        *extents, (count,) = sizes[0]
        smaller = [[operands.random.randint(min(x, 1), x) for x in extents] for _ in range(count - 1)]
        sizes = [legal_size(plan, Size(*each)) for each in (*smaller, extents)]
    trials: list[Any] = [(ComplexTrial if plan.is_complex else Trial)(plan, size, operands) for size in sizes]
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


def _scattered(call: Call, written: torch.Tensor, rows: int, *tensors: torch.Tensor) -> list[torch.Tensor]:
    """Tensors of the product's rows, as so many rows of D. The others are zeros."""
    index = call["scatter_d"].long()
    kept = ((index >= 0) & written.reshape(-1, len(index)).any(0)).nonzero()[:, 0]
    blanks = (x.new_zeros((*x.shape[:-2], rows, x.shape[-1])) for x in tensors)
    return [
        blank.index_copy(-2, index[kept], x[..., kept, :]) for blank, x in zip(blanks, tensors, strict=True)
    ]


class Trial:
    """One problem, with poisoned outputs."""

    def __init__(self, plan: Plan, size: Size, operands: Operands) -> None:
        self.plan, self.size = plan, size
        self.call, self.buffers = make_call(plan, size, operands)
        shape = (stored_size(plan, "scatter_d", size) if plan.scatter_d else size).of_result(plan)
        if plan.d in DTYPES:
            self.call["out"], self.buffers["out"] = operands.framed(
                shape, plan.d, plan.layout_d, plan.align_d
            )
        else:
            out = allocate.empty(TensorSpec.of(plan, "d"), shape, torch.device(operands.device))
            self.call["out"] = allocate.filled(out, POISON)

    def verify(self, result: Any, equivalent: Equivalent | None = None) -> None:
        """It leaves the outputs poisoned again."""
        plan, call = self.plan, equivalent(dict(self.call)) if equivalent else self.call
        if result is not self.call["out"]:
            raise AssertionError("the kernel did not return the `out` that it was given")
        # Every rank has the same operands, so their sum is a multiple.
        for name, answer in answers(plan, call | {"alpha": call["alpha"] * plan.ranks}).items():
            aux, got = aux_tensors(plan).get(name), self.call[name]
            written = self._written_rows(call)
            padding = (0, 0, 0, self.size.m - answer.value.shape[-2])  # the rows past the last group
            want, error = (functional.pad(x, padding).where(written, 0) for x in answer)
            if plan.scatter_d and not aux:
                want, error, written = _scattered(call, written, got.shape[-2], want, error, written)
            if aux and aux.op != "store":
                want, error = (self._combined(aux, x, call) for x in (want, error))
                if aux.op == "sum":  # rows that are not written keep their start, overwritten or not
                    keeps = ~written[..., 0] if aux.axes == "m" else False
                    want = want + SUM_START * (keeps | (not aux.overwrite))
                    error = error + 2.0**-23 * want.abs()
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

    def _combined(self, aux: AuxTensor, terms: torch.Tensor, call: Call) -> torch.Tensor:
        """An amax or a sum, of each batch or group."""
        combine = torch.amax if aux.op == "amax" else torch.sum
        axes = {"m": (-1,), "n": (-2,), "": (-2, -1)}[aux.axes]
        if self.plan.group_by != "m" or aux.axes == "m":
            return combine(terms, axes)
        groups = pairwise([0, *call["offs"].tolist()])
        return torch.stack([combine(functional.pad(terms[x:y], (0, 0, 0, 1)), axes) for x, y in groups])

    def _assert_margins_kept(self, name: str, written: torch.Tensor) -> None:
        got, buffer = self.call[name], self.buffers[name]
        as_integers(got).masked_fill_(written, int.from_bytes([POISON] * got.itemsize))
        if not torch.equal(buffer, torch.full_like(buffer, POISON)):
            *batch, line, byte = (buffer != POISON).nonzero()[0].tolist()
            place = (line, byte // got.itemsize)[:: 1 if self.plan.layout_d == "row" else -1]
            raise AssertionError(
                f"the kernel wrote outside the rows and columns of {name} that it was given: "
                f"first at {[*batch, *place]}, and the shape is {tuple(got.shape)}"
            )
