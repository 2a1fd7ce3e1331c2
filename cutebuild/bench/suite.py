"""Check and time one GEMM case beside its peer."""

import statistics
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from cutebuild.api import build_gemm
from cutebuild.bench import timing
from cutebuild.bench.cases import CASES, Case, Operands, Shape
from cutebuild.bench.check import mismatch
from cutebuild.runtime.gemm import Gemm
from cutebuild.runtime.machine import Gpu
from cutebuild.spec.errors import IllegalConfig

_CEILING_SHAPE = (4096, 4096, 4096)
_HOST_SHAPE = (128, 128, 128)


@dataclass
class Row:
    group: str
    shape: Shape
    kernel: str = ""
    us: float | None = None
    peer_us: float | None = None
    ratio: float | None = None  # the peer's time over ours
    tflop_per_s: float | None = None
    tb_per_s: float | None = None
    share_of_ceiling: float | None = None
    failure: str | None = None  # ours was refused, or gave a wrong answer
    peer_failure: str | None = None


def gemm_for(case: Case, shape: Shape) -> Gemm:
    return build_gemm(**case.request, problem=shape)


def run_case(case: Case, shapes: Sequence[tuple[str, Shape]], gpu: Gpu, tb_per_s: float) -> dict[str, Any]:
    """The ceiling is the lower of memory's and the best rate of arithmetic that either side reached."""
    rows = [measure(case, group, shape, gpu) for group, shape in shapes]
    probe = timing.device_us({"peer": case.peer}, [case.operands(_CEILING_SHAPE, "cuda")])["peer"]
    rates = [_teraflops(row.shape, us) for row in rows for us in (row.us, row.peer_us) if us]
    best = max([_teraflops(_CEILING_SHAPE, probe), *rates])
    for row in rows:
        if row.tflop_per_s and row.tb_per_s:
            row.share_of_ceiling = max(row.tflop_per_s / best, row.tb_per_s / tb_per_s)
    return {
        "peer": case.peer_name,
        "ceiling_tflop_per_s": best,
        "rows": [asdict(row) for row in rows],
        "geometric_means": geometric_means(rows),
    }


def geometric_means(rows: Sequence[Row]) -> dict[str, float]:
    groups = {row.group: {row.group} for row in rows}
    if {"square", "prefill"} <= groups.keys():
        groups["square and prefill"] = {"square", "prefill"}
    groups["all"] = {row.group for row in rows}
    ratios = {
        name: [r.ratio for r in rows if r.ratio and r.group in members] for name, members in groups.items()
    }
    return {name: statistics.geometric_mean(each) for name, each in ratios.items() if each}


def measure(case: Case, group: str, shape: Shape, gpu: Gpu, device: str = "cuda") -> Row:
    row = Row(group, shape)
    try:
        gemm = gemm_for(case, shape)
    except IllegalConfig as refusal:
        row.failure = f"refused: {refusal.violations[0]}"
        return row
    plan = gemm.plan
    row.kernel = f"{'×'.join(map(str, plan.tile))} c{plan.cluster[0]}×{plan.cluster[1]} s{plan.stages}"
    row.kernel += " pingpong" * (plan.teams > 1)
    torch.manual_seed(0)
    first = case.operands(shape, device)
    contenders: dict[str, Callable[[Operands], Any]] = {"ours": partial(case.ours, gemm), "peer": case.peer}
    failures = _check(contenders, first, case.exact(first))
    row.failure, row.peer_failure = failures["ours"], failures["peer"]
    if row.failure:
        return row
    if row.peer_failure:
        del contenders["peer"]
    copies = timing.copies_to_defeat(gpu.l2_bytes, first.input_bytes)
    times = timing.device_us(contenders, [first, *(case.operands(shape, device) for _ in range(copies - 1))])
    row.us, row.peer_us = times["ours"], times.get("peer")
    row.ratio = row.peer_us and row.peer_us / row.us
    row.tflop_per_s = _teraflops(shape, row.us)
    row.tb_per_s = (first.input_bytes + first.out.nbytes) / row.us / 1e6
    return row


def _check(
    contenders: Mapping[str, Callable[[Operands], Any]], operands: Operands, exact: torch.Tensor
) -> dict[str, str | None]:
    failures: dict[str, str | None] = {}
    for name, run in contenders.items():
        operands.out.fill_(torch.nan)
        try:
            run(operands)
        except (RuntimeError, ValueError) as error:
            failures[name] = f"refused: {str(error).partition(chr(10))[0]}"
        else:
            failures[name] = mismatch(operands.out, exact, relative=2**-7, of_typical=2**-6)
    return failures


def _teraflops(shape: Shape, us: float) -> float:
    m, n, k = shape
    return 2 * m * n * k / us / 1e6


def host_gemm() -> Gemm:
    return gemm_for(CASES["bf16"], _HOST_SHAPE)


def host_times() -> dict[str, float]:
    """Microseconds of CPU for a call that allocates its result."""
    gemm, (a, b, *_) = host_gemm(), CASES["bf16"].operands(_HOST_SHAPE, "cuda")
    return timing.host_us({"ours": lambda: gemm(a, b), "torch.mm": lambda: torch.mm(a, b)})
