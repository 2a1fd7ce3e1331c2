"""Our choice of kernel beside nvidia-matmul-heuristics' for the benchmark's bf16 shapes on Blackwell.

    pip install nvidia-matmul-heuristics && python scripts/compare_choices.py

Prints the table in docs/blackwell.md. Nothing is measured: each side's model rates the other's choice.
"""

import ctypes
from functools import partial
from statistics import geometric_mean
from typing import Any

import nvMatmulHeuristics as nvidia

import cutebuild as cb
from cutebuild.bench.shapes import DENSE, GROUPS
from cutebuild.schedules.heuristics.cost import estimates
from cutebuild.spec import geometry
from cutebuild.spec.plan import Plan

BOARDS = {"B200": "sm100", "RTX_5090": "sm120"}
SHAPES = [shape for group in DENSE for shape in GROUPS[group]]
BF16 = "TST"
LAYOUTS = nvidia.NvMatmulHeuristicsMatmulLayout


def problem(model: Any, shape: tuple[int, ...], swapped: bool) -> Any:
    m, n, k = shape
    frame = (n, m, k, LAYOUTS.TN_COL_MAJOR) if swapped else (m, n, k, LAYOUTS.TN_ROW_MAJOR)
    return model.makeNvMatmulHeuristicsProblem(*frame)


def their_time(model: Any, plan: Plan, shape: tuple[int, ...]) -> float:
    """Their model knows a CTA's tile and no pairs, so a pair is a cluster of two to it."""
    asked = problem(model, shape, plan.swap_ab)
    config = model.get(asked, 1, BF16)[0]["nvmmhKernelConfiguration"]
    tile = (*geometry.cta_tile(plan)[:2], plan.tile[2])
    config.cta[:], config.warp[:] = tile, [min(x, y) for x, y in zip(tile, config.warp, strict=True)]
    config.cluster[:], config.splitK, config.loadStages = plan.cluster[:2], plan.split_k, plan.stages
    # The C function itself, because the wrappers of it in 0.1.0.27 fail.
    arguments = BF16.encode(), ctypes.c_int(model.target), ctypes.byref(asked), ctypes.byref(config)
    return model.nvMatmulHeuristicsEstimateRuntime(model.handle, *arguments, model.hardware_descriptor)


def estimate(plan: Plan, shape: tuple[int, ...]) -> float:
    return estimates([plan], shape)[0]


def as_plan(arch: str, shape: tuple[int, ...], kernel: Any, swapped: bool) -> Plan:
    """The best of our plans with their CTA tile, cluster and split. SM120 has no clusters."""
    cluster = (kernel.cluster_m, kernel.cluster_n) if arch == "sm100" else (1, 1)
    requests = [
        {"tile": (kernel.cta_tile_m * ctas, kernel.cta_tile_n, kernel.cta_tile_k), "cluster": cluster}
        | {"arch": arch, "split_k": kernel.split_k, "swap_ab": swapped, "problem": shape}
        for ctas in (1, 2)[: 2 - cluster[0] % 2]
    ]
    return min((cb.select(**x) for x in requests if cb.explain(**x).legal), key=lambda x: estimate(x, shape))


def described(plan: Plan) -> str:
    words = ["×".join(map(str, geometry.cta_tile(plan)[:2]))]
    words += [f"cluster {plan.cluster[0]}×{plan.cluster[1]}"] * (plan.cluster[:2] != (1, 1))
    words += [f"split {plan.split_k}"] * (plan.split_k > 1) + ["stream-K"] * (plan.scheduler == "stream_k")
    return ", ".join(words + ["swapped"] * plan.swap_ab)


def main() -> None:
    for board, arch in BOARDS.items():
        gpu = nvidia.NvMatmulHeuristicsNvidiaGpu[board]
        ratios: tuple[list[float], list[float]] = [], []
        model = nvidia.NvMatmulHeuristicsInterfaceEx(nvidia.NvMatmulHeuristicsTarget.CUTLASS3, gpu=gpu)
        print(f"\n| {board.replace('_', ' ')} | ours | theirs | by our model | by theirs |\n{'|---' * 5}|")
        for shape in SHAPES:
            offers = [(model.get(problem(model, shape, swap), 1, BF16)[0], swap) for swap in (False, True)]
            offer, swapped = min(offers, key=lambda pair: pair[0]["runtime"])
            ours, theirs = cb.select(arch=arch, problem=shape), as_plan(arch, shape, offer["kernel"], swapped)
            cells = ["×".join(map(str, shape)), described(ours), described(theirs)]
            for column, time in zip(ratios, (estimate, partial(their_time, model)), strict=True):
                times = time(theirs, shape), time(ours, shape)  # their model gives 0 for a tile that it lacks
                column += [times[0] / times[1]] if all(times) else []
                cells.append(f"{column[-1]:.2f}" if all(times) else "no estimate")
            print(f"| {' | '.join(cells)} |")
        print("| geometric mean | | | {:.2f} | {:.2f} |".format(*map(geometric_mean, ratios)))


if __name__ == "__main__":
    main()
