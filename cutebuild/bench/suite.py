"""Check and time one GEMM case beside its rivals."""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from functools import partial
from statistics import geometric_mean
from typing import Any

import torch

from cutebuild.bench import timing, trial, tune
from cutebuild.bench.cases import Case, Source, allowing_tf32
from cutebuild.bench.rivals import Rival
from cutebuild.bench.shapes import Shape
from cutebuild.bench.worker import Lost, Worker
from cutebuild.ops import kernel_cache, tuning_results
from cutebuild.runtime.machine import Gpu
from cutebuild.spec.errors import IllegalConfig
from cutebuild.testing.reference import exact

_OURS, _TUNED = "ours", "tuned"


@dataclass
class Row:
    group: str
    shape: Shape
    kernel: str = ""
    us: float | None = None
    peer: str = ""  # the strongest rival here
    peer_us: float | None = None
    ratio: float | None = None  # its time over ours
    ratios: dict[str, float] = field(default_factory=dict)  # of each rival
    tuned_kernel: str = ""
    tuned_us: float | None = None
    tuned_ratio: float | None = None
    tflop_per_s: float | None = None
    tb_per_s: float | None = None
    share_of_ceiling: float | None = None
    outside_products: float | None = None  # the share of a whole layer's time
    failure: str | None = None  # ours was refused, or gave a wrong answer
    left_out: dict[str, str] = field(default_factory=dict)  # rivals, each with the reason

    def settle(self, rivals: Sequence[Rival]) -> None:
        timed = [rival for rival in rivals if rival.name in self.ratios]
        if self.us and timed:
            self.peer = min(timed, key=lambda rival: (not rival.like_for_like, self.ratios[rival.name])).name
            self.ratio = self.ratios[self.peer]
            self.peer_us = self.ratio * self.us
            self.tuned_ratio = self.tuned_us and self.peer_us / self.tuned_us


def measure_apart(
    worker: Worker,
    case: Callable[[], Any],
    rivals: Sequence[Rival],
    group: str,
    shape: Shape,
    *options: Any,
    by: Callable[..., Row] | None = None,
) -> Row:
    """`measure`, or `by`, in the worker. If that fails, ours is measured alone and then beside each rival."""

    def beside(*some: Rival) -> Row:
        only = [rival.name for rival in some]
        return worker.call(partial(_measure_made, by or measure, case, group, shape, *options, only=only))

    with suppress(Lost):
        return beside(*rivals)
    try:
        row = beside()
    except Lost as error:
        return Row(group, shape, failure=str(error))
    for rival in rivals:
        try:
            pair = beside(rival)
            row.ratios |= pair.ratios
            row.left_out |= pair.left_out
        except Lost as error:
            row.left_out[rival.name] = f"the run with it failed: {error}"
    row.settle(rivals)
    return row


def _measure_made(by: Callable[..., Row], case: Callable[[], Any], *arguments: Any, **keywords: Any) -> Row:
    return by(case(), *arguments, **keywords)


def summarise(rows: Sequence[Row], tb_per_s: float) -> dict[str, Any]:
    """The ceiling is the lower of memory's and the best rate of arithmetic that either side reached."""
    rates = [_teraflops(row.shape, us) for row in rows for us in (row.us, row.peer_us) if us]
    for row in rows:
        if row.tflop_per_s and row.tb_per_s:
            row.share_of_ceiling = max(row.tflop_per_s / max(rates), row.tb_per_s / tb_per_s)
    return {
        "rivals": _geometric_means([each for row in rows for each in row.ratios.items()]),
        "ceiling_tflop_per_s": max(rates, default=0.0),
        "rows": [asdict(row) for row in rows],
        "geometric_means": _by_group(rows, "ratio"),
        "tuned_geometric_means": _by_group(rows, "tuned_ratio"),
    }


def _by_group(rows: Sequence[Row], figure: str) -> dict[str, float]:
    known = [(row.group, getattr(row, figure)) for row in rows if getattr(row, figure)]
    return _geometric_means([*known, *(("all", x) for _, x in known)])


def _geometric_means(figures: list[tuple[str, float]]) -> dict[str, float]:
    return {name: geometric_mean(x for each, x in figures if each == name) for name in dict(figures)}


@allowing_tf32()
def measure(
    case: Case,
    group: str,
    shape: Shape,
    gpu: Gpu,
    candidates: int,
    device: str = "cuda",
    only: Collection[str] | None = None,
) -> Row:
    """With `candidates`, it tunes first. The tuned figures are there whenever a winner is stored."""
    row, make = Row(group, shape), partial(case.operands, Source(device), *shape)
    torch.manual_seed(0)
    first = make()

    def ours(untuned: bool, operands: tuple[Any, ...]) -> Any:
        kernel_cache.ignore_tuning(untuned)
        return case.ours(*operands)

    try:
        if case.kernel:
            query, gemm, call = None, case.kernel(first[0]), dict(zip("ab", first, strict=True))
        else:
            ((query, call),) = tune.products_of(lambda: ours(True, first))
            gemm = kernel_cache.gemm_for(query)
    except IllegalConfig as refusal:
        row.failure = f"refused: {refusal.violations[0]}"
        return row
    finally:
        kernel_cache.ignore_tuning(False)
    row.kernel, wanted = tune.describe(gemm.plan), exact(gemm.plan, call)
    row.failure = trial.failure(gemm, call, wanted)
    if row.failure:
        return row
    rivals = [rival for rival in case.rivals if only is None or rival.name in only]
    for rival in rivals:
        try:
            result = rival.answer(rival.bind(*first)(), *first)
            if rival.like_for_like and (wrong := trial.mismatch(gemm.plan, result, wanted, lenient=True)):
                row.left_out[rival.name] = wrong
        except (RuntimeError, ValueError, AssertionError) as error:
            row.left_out[rival.name] = f"refused: {str(error).partition(chr(10))[0]}"
    binders = {rival.name: rival.bind for rival in rivals if rival.name not in row.left_out}
    binders = {_OURS: lambda *operands: partial(ours, True, operands)} | binders
    if query and candidates:
        tune.tune(case.ours, *first, candidates=candidates)
    if query and tuning_results.find(query.tuning_key, query.request):
        winner = kernel_cache.gemm_for(query)
        row.tuned_kernel, row.failure = tune.describe(winner.plan), trial.failure(winner, call, wanted)
        binders[_TUNED] = lambda *operands: partial(ours, False, operands)
    read, written = trial.stored_bytes((call["a"], call["b"])), 2 * wanted.numel()
    del wanted

    copies = timing.copies_to_defeat(gpu.l2_bytes, read)
    inputs = [first, *(make() for _ in range(copies - 1))]
    runs = [{name: bind(*operands) for name, bind in binders.items()} for operands in inputs]
    times = timing.device_us({name: partial(run_named, name) for name in binders}, runs)
    kernel_cache.ignore_tuning(False)
    row.us, row.tuned_us = (us := times.pop(_OURS)), times.pop(_TUNED, None)
    row.ratios = {name: theirs / us for name, theirs in times.items()}
    row.settle(rivals)
    row.tflop_per_s, row.tb_per_s = _teraflops(shape, row.us), (read + written) / row.us / 1e6
    return row


def run_named(name: str, runs: dict[str, Callable[[], Any]]) -> Any:
    return runs[name]()


def _teraflops(shape: Shape, us: float) -> float:
    return 2 * math.prod(shape[-3:]) / us / 1e6
