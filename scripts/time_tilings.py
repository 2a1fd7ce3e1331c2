"""Time the builder's candidates on random products, for `fit_cost_model.py`. It needs an H100.

    python scripts/time_tilings.py --build blockwise int4    # only compiles, on any machine
    python scripts/time_tilings.py blockwise int4            # adds a file for each to scripts/timings

The model errs most on the tilings that it chooses and that were never timed, so time and fit in turns.
A file's first line has the request and its tilings. Each other has a problem, the tilings that were timed on
it, and their microseconds. The operands are slices of large random ones, so no call finds its own in L2.
"""

import argparse
import gzip
import itertools
import json
import random
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

import cutebuild as cb
from cutebuild.bench import cases, shapes, timing
from cutebuild.runtime import parallel
from cutebuild.runtime.program import GemmProgram
from cutebuild.schedules import resolve
from cutebuild.schedules.heuristics import ranking
from cutebuild.schedules.heuristics.candidates import Tiling
from cutebuild.schedules.heuristics.search_space import search_space
from cutebuild.spec.formats import FORMATS
from cutebuild.testing.operands import DTYPES, Operands

BLOCKWISE = {"a": "fp8_1x128", "b": "fp8_128x128"}
FAMILIES: dict[str, tuple[dict[str, Any], tuple[str, ...]]] = {  # a request, and its groups of listed shapes
    "bf16": ({}, (*shapes.DENSE, "awkward")),
    "bf16_dx": ({"layout_b": "row"}, (*shapes.DENSE, "awkward")),
    "bf16_dw": ({"layout_a": "col", "layout_b": "row"}, (*shapes.DENSE, "awkward")),
    "tf32": ({"a": "tf32"}, ("square", "prefill")),
    "tf32_dx": ({"a": "tf32", "layout_b": "row"}, ("square", "prefill")),
    "gelu": ({"bias": "bf16", "epilogue": "gelu_tanh"}, shapes.DENSE),
    "swiglu": ({"epilogue": "swiglu"}, shapes.DENSE),
    "fp8": ({"a": "e4m3"}, shapes.DENSE),
    "sparse": ({"sparse": True, "swap_ab": True}, shapes.DENSE),
    "blockwise": (BLOCKWISE, ("deepseek",)),
    "grouped": ({"group_by": "m"}, ("experts",)),
    "grouped_blockwise": ({**BLOCKWISE, "group_by": "m"}, ("even_experts",)),
    "grouped_int4": ({"b": "int4_prepared", "group_by": "m"}, ("experts",)),
    "int4": ({"b": "int4"}, ("weights",)),
    "int4_prepared": ({"b": "int4_prepared"}, ("weights",)),
    "nvfp4": ({"b": "nvfp4"}, ("weights",)),
    "nvfp4_prepared": ({"b": "nvfp4_prepared"}, ("weights",)),
    "int4_fp8": ({"a": "e4m3", "b": "int4"}, ("weights",)),
}
POOL_BYTES, LARGE = 1 << 31, 1e12
Problem = tuple[int, int, int, int]


def request_of(family: str) -> dict[str, Any]:
    return {"arch": "sm90", "a": "bf16", **FAMILIES[family][0]}


def next_file(family: str) -> Path:
    folder = Path(__file__).with_name("timings")
    return folder / f"{family}.{len([*folder.glob(f'{family}.*')]) + 1}.jsonl.gz"


def problems(family: str, large: bool) -> Iterator[Problem]:
    """The benchmark's, and then no end of random ones. Large ones are slow to time, so they come apart."""
    request, generator = request_of(family), random.Random(family)
    listed = [shape for group in FAMILIES[family][1] for shape in shapes.GROUPS[group]]
    seed = f"fit {next_file(family).name}"  # so that each turn has new ones
    drawn = (shape for i in itertools.count() for shape in shapes.drawn_shapes(f"{seed} {i}"))
    step = 128 if request.get("b") or request.get("sparse") else 16
    for shape in itertools.chain(listed, drawn):
        *groups, m, n, k = shape
        if shape not in listed:
            n, k = (-(-extent // step) * step for extent in (n, k))
            m = round(2 ** generator.uniform(2, 11)) if "4" in request.get("b", "") else m
            if "group_by" in request:
                groups = [generator.choice((8, 16, 32, 64, 128))]
                m, n, k = groups[0] * round(2 ** generator.uniform(1, 11)), n // 256 * 128, k // 256 * 128
        is_wanted = m * n * k >= LARGE / 2.5 if large else m * n * k <= LARGE
        if is_wanted and max(m * n, n * k * max(groups, default=1)) <= POOL_BYTES // 2:
            m, n, k = {"dx": (m, k, n), "dw": (n, k, m)}.get(family[-2:], (m, n, k))
            yield m, n, k, max(groups, default=1)


def estimates(family: str, some: list[Problem]) -> tuple[list[Tiling], np.ndarray]:
    """Every candidate, and its clocks on each problem."""
    draft = resolve.begin(request_of(family) | {"problem": some[0]})[1]
    space = search_space(draft.request, draft.plan)
    every, (m, n, *rest) = ranking.of_space(space, space.tile_ks[0]), np.array(some, float).T
    clocks = every.clocks(*((n, m) if draft.request.swap_ab else (m, n)), *rest)
    return list(every.tilings), clocks / every.handicaps / every.distrust


def kernels(family: str, large: bool, count: int) -> dict[Tiling, cb.Plan]:
    """The candidates that are most often close to the best of all, or to the best so far left out."""
    tilings, clocks = estimates(family, [*itertools.islice(problems(family, large), 300)])
    plans = [next(resolve.ranked(request_of(family), lambda *_, x=x: [x]), None) for x in tilings]
    clocks[[plan is None for plan in plans]] = np.inf
    merit, weight, found = (clocks.min(0) / clocks) ** 10, np.ones(clocks.shape[1]), {}
    while (
        len(found) < count and (plan := plans[best := int((merit @ weight).argmax())]) and merit[best].any()
    ):
        found[tilings[best]] = plan
        weight, merit[best] = weight * (1 - merit[best] / 2), 0
    return found


class Slices:
    """Operands of any size, each from the next part of the memory of one large one."""

    def __init__(self, format: str, sparse: bool = False) -> None:
        self.format, self.sparse, self.at = format, sparse, 0
        if sparse:
            sample = cases.CASES["sparse"].operands(cases.Source("cuda"), 1, 1024, 4096)[1]
        else:
            sample = Operands("cuda", 0, for_timing=True).operand(format, (1024, 4096))
        leaves = [x.flatten() for x in self.tensors(sample)]
        self.pools = [x.repeat(POOL_BYTES // leaves[0].nbytes) for x in leaves]

    def tensors(self, x: Any) -> list[torch.Tensor]:
        return pytree.tree_leaves(x._with(global_scale=None) if isinstance(x, cb.Quantized) else x)

    def form(self, *shape: int) -> Any:
        if self.sparse:
            return cases.CASES["sparse"].operands(cases.Source("cuda", blank=True), 1, *shape)[1]
        if self.format in DTYPES:
            return torch.empty(shape, dtype=DTYPES[self.format], device="meta")
        return cb.Quantized._empty(FORMATS[self.format], torch.Size(shape), torch.device("meta"))

    def like(self, form: Any) -> Any:
        leaves, tree = pytree.tree_flatten(form)
        share = max(x.numel() / len(pool) for x, pool in zip(leaves, self.pools, strict=True)) + 1e-5
        start = self.at if self.at + share <= 1 else 0
        self.at = start + share
        views = (
            pool.as_strided(x.shape, x.stride(), int(start * len(pool)) // 512 * 512)
            for x, pool in zip(leaves, self.pools, strict=True)
        )
        return pytree.tree_unflatten(list(views), tree)


def measure(family: str, large: bool, count: int, seconds: float, best: int, others: int) -> Iterator[Any]:
    gemms = {tiling: cb.build_gemm(plan) for tiling, plan in kernels(family, large, count).items()}
    print(family, "spills in", [tiling.tile for tiling, gemm in gemms.items() if gemm.resources.spill_bytes])
    yield {"request": request_of(family), "tilings": list(gemms)}
    plan, generator, spacer = (
        next(iter(gemms.values())).plan,
        random.Random(0),
        torch.zeros(1024, device="cuda"),
    )
    of_a, of_b, end = Slices(plan.a), Slices(plan.b, plan.sparse), time.monotonic() + seconds
    for m, n, k, groups in itertools.takewhile(lambda _: time.monotonic() < end, problems(family, large)):
        tilings, clocks = estimates(family, [(m, n, k, groups)])
        us = clocks[[tilings.index(x) for x in gemms], 0] / 1700
        order = [int(i) for i in us.argsort() if us[i] < 2 * us.min()]
        chosen = order[:best] + generator.sample(order[best:], min(len(order[best:]), others))
        chosen, calls = generator.sample(chosen, len(chosen)), int(np.clip(200 / us.min(), 1, 8))
        more = {"bias": spacer.new_zeros(n).bfloat16()} if plan.bias else {}
        if plan.grouped:
            more["offs"] = (
                torch.randint(groups, (m,), device="cuda").bincount(minlength=groups).cumsum(0).int()
            )
        a = of_a.form(m, k) if plan.layout_a == "row" else of_a.form(k, m).mT
        b = of_b.form(*[groups] * plan.grouped, *((n, k) if plan.layout_b == "col" else (k, n)))

        def run(gemm: Any, operands: tuple[Any, Any], more: dict[str, Any] = more) -> None:
            a, b = operands
            more["out"] = gemm(a, b.mT if plan.layout_b == "col" else b, **more)

        torch.cuda.empty_cache()  # of the last product's graphs
        graphs = [
            timing._capture(partial(run, gemm), [(of_a.like(a), of_b.like(b)) for _ in range(calls)], spacer)
            for gemm in ([*gemms.values()][i] for i in chosen)
        ]
        yield (m, n, k, groups), chosen, [float(f"{x / calls:.4g}") for x in timing._replay_us(graphs, 3)]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("families", nargs="+", choices=FAMILIES)
    parser.add_argument("--build", action="store_true")
    parser.add_argument("--large", action="store_true", help="only products that take a millisecond or more")
    parser.add_argument("--kernels", type=int, default=250, help="for each family")
    parser.add_argument("--seconds", type=float, default=30, help="of timing, for each family")
    parser.add_argument("--best", type=int, default=14, help="tilings of a product, in the model's order")
    parser.add_argument("--others", type=int, default=10, help="and how many more at random")
    options = parser.parse_args()
    for name in options.families:
        parallel.fill_cache(
            [GemmProgram(plan) for plan in kernels(name, options.large, options.kernels).values()]
        )
        if not options.build:
            with torch.cuda.stream(torch.cuda.Stream()):
                lines = [
                    json.dumps(x, separators=(",", ":"))
                    for x in measure(
                        name, options.large, options.kernels, options.seconds, options.best, options.others
                    )
                ]
            next_file(name).write_bytes(gzip.compress("\n".join(lines).encode(), mtime=0))
            print(name, len(lines) - 1, "products")
