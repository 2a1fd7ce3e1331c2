"""Check and time one GEMM case beside its peer."""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from cutebuild.bench import check, timing, trial, tune
from cutebuild.bench.cases import Case, Shape, Source
from cutebuild.bench.worker import Lost, Worker
from cutebuild.ops import kernel_cache, tuning_results
from cutebuild.runtime.machine import Gpu
from cutebuild.spec.errors import IllegalConfig
from cutebuild.testing.reference import exact

_CEILING_SHAPE = (4096, 4096, 4096)


@dataclass
class Row:
    group: str
    shape: Shape
    kernel: str = ""
    us: float | None = None
    peer_us: float | None = None
    ratio: float | None = None  # the peer's time over ours
    tuned_kernel: str = ""
    tuned_us: float | None = None
    tuned_ratio: float | None = None
    tflop_per_s: float | None = None
    tb_per_s: float | None = None
    share_of_ceiling: float | None = None
    failure: str | None = None  # ours was refused, or gave a wrong answer
    peer_failure: str | None = None


def measure_apart(
    worker: Worker, case: Callable[[], Case], group: str, shape: Shape, *options: Any, **keywords: Any
) -> Row:
    """`measure` in the worker. If that fails, ours is measured again alone, to see whose fault it was."""
    try:
        return worker.call(partial(_measure_made, case, group, shape, *options, **keywords))
    except Lost as error:
        with_peer = str(error)
    try:
        row = worker.call(partial(_measure_made, case, group, shape, *options, **keywords, with_peer=False))
    except Lost as error:
        return Row(group, shape, failure=str(error))
    row.peer_failure = f"the run with it failed: {with_peer}"
    return row


def _measure_made(case: Callable[[], Case], *arguments: Any, **keywords: Any) -> Row:
    return measure(case(), *arguments, **keywords)


def _peer_us(made: Callable[[], Case], shape: Shape) -> float:
    case = made()
    return timing.device_us({"peer": lambda x: case.peer(*x)}, [case.operands(Source("cuda"), *shape)])[
        "peer"
    ]


def summarise(
    worker: Worker, case: Callable[[], Case], rows: Sequence[Row], tb_per_s: float
) -> dict[str, Any]:
    """The ceiling is the lower of memory's and the best rate of arithmetic that either side reached."""
    rates = [_teraflops(row.shape, us) for row in rows for us in (row.us, row.peer_us) if us]
    probe = next(filter(case().takes, (_CEILING_SHAPE, (1, *_CEILING_SHAPE))), None)
    if probe and any(row.peer_us for row in rows):
        with suppress(Lost):  # then the rows' own rates must do
            rates.append(_teraflops(probe, worker.call(_peer_us, case, probe)))
    for row in rows:
        if row.tflop_per_s and row.tb_per_s:
            row.share_of_ceiling = max(row.tflop_per_s / max(rates), row.tb_per_s / tb_per_s)
    return {
        "peer": case().peer_name,
        "ceiling_tflop_per_s": max(rates, default=0.0),
        "rows": [asdict(row) for row in rows],
        "geometric_means": geometric_means(rows, "ratio"),
        "tuned_geometric_means": geometric_means(rows, "tuned_ratio"),
    }


def geometric_means(rows: Sequence[Row], figure: str) -> dict[str, float]:
    groups = {row.group: {row.group} for row in rows}
    if {"square", "prefill"} <= groups.keys():
        groups["square and prefill"] = {"square", "prefill"}
    groups["all"] = {row.group for row in rows}
    known = [(row.group, getattr(row, figure)) for row in rows if getattr(row, figure)]
    ratios = {name: [x for group, x in known if group in members] for name, members in groups.items()}
    return {name: statistics.geometric_mean(each) for name, each in ratios.items() if each}


def measure(
    case: Case,
    group: str,
    shape: Shape,
    gpu: Gpu,
    candidates: int,
    device: str = "cuda",
    with_peer: bool = True,
) -> Row:
    """With `candidates`, it tunes first. The tuned figures are there whenever a winner is stored."""
    row, make = Row(group, shape), partial(case.operands, Source(device, for_peer=with_peer), *shape)
    torch.manual_seed(0)
    first = make()

    def ours(untuned: bool, operands: tuple[Any, ...]) -> Any:
        kernel_cache.ignore_tuning(untuned)
        return case.ours(*operands)

    try:
        ((query, call),) = tune.products_of(lambda: ours(True, first))
        gemm = kernel_cache.gemm_for(query)
    except IllegalConfig as refusal:
        row.failure = f"refused: {refusal.violations[0]}"
        return row
    finally:
        kernel_cache.ignore_tuning(False)
    row.kernel, wanted = tune.describe(gemm.plan), exact(gemm.plan, call)
    row.failure = check.failure(gemm, call, wanted)
    if row.failure:
        return row
    contenders: dict[str, Callable[[Any], Any]] = {"ours": partial(ours, True)}
    if with_peer:
        try:
            row.peer_failure = check.mismatch(gemm.plan, case.peer(*first), wanted, lenient=True)
        except (RuntimeError, ValueError) as error:
            row.peer_failure = f"refused: {str(error).partition(chr(10))[0]}"
        if not row.peer_failure:
            contenders["peer"] = lambda operands: case.peer(*operands)
    if candidates:
        tune.tune(case.ours, *first, candidates=candidates)
    if tuning_results.find(query.tuning_key, query.request):
        winner = kernel_cache.gemm_for(query)
        row.tuned_kernel, row.failure = tune.describe(winner.plan), check.failure(winner, call, wanted)
        contenders["tuned"] = partial(ours, False)
    read, written = trial.stored_bytes(call["a"]) + trial.stored_bytes(call["b"]), 2 * wanted.numel()
    del wanted

    copies = timing.copies_to_defeat(gpu.l2_bytes, read)
    times = timing.device_us(contenders, [first, *(make() for _ in range(copies - 1))])
    kernel_cache.ignore_tuning(False)
    row.us, row.peer_us, row.tuned_us = times["ours"], times.get("peer"), times.get("tuned")
    row.ratio = row.peer_us and row.peer_us / row.us
    row.tuned_ratio = row.peer_us and row.tuned_us and row.peer_us / row.tuned_us
    row.tflop_per_s, row.tb_per_s = _teraflops(shape, row.us), (read + written) / row.us / 1e6
    return row


def _teraflops(shape: Shape, us: float) -> float:
    return 2 * math.prod(shape[-3:]) / us / 1e6
