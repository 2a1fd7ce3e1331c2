"""How long `select`, a cold build and a cached one take on this machine. Needs no GPU.

Each build is the first of a new process that has imported torch. A cold one includes importing the compiler.
"""

import multiprocessing
import os
import statistics
import tempfile
import time
import timeit
from typing import Any

import cutebuild as cb

REQUESTS: list[dict[str, Any]] = [
    {"arch": "sm90", "a": "bf16"},
    {"arch": "sm100", "a": "bf16"},
    {"arch": "sm100", "a": "nvfp4"},
    {"arch": "sm120", "a": "bf16"},
    {"arch": "sm120", "a": "nvfp4"},
]


def select_seconds(request: dict[str, Any]) -> float:
    sizes = iter(range(1000, 8000, 100))  # a new problem each time, so that nothing is remembered
    runs = timeit.repeat(
        lambda: cb.select(**request, problem=(next(sizes), 4096, 4096)),
        number=1,
        repeat=51,
        timer=time.process_time,
    )
    return statistics.median(runs)


def build_seconds(request: dict[str, Any]) -> float:
    build_gemm = cb.build_gemm
    start = time.process_time()
    build_gemm(**request)
    return time.process_time() - start


if __name__ == "__main__":
    print("| request | select | cold build, CPU | cached build, CPU |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        os.environ["CUTEBUILD_CACHE_DIR"] = folder
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
            for request in REQUESTS:
                cold, cached = (pool.apply(build_seconds, [request]) for _ in range(2))
                figures = f"{1e3 * select_seconds(request):.2f} ms | {cold:.1f} s | {1e3 * cached:.0f} ms"
                print(f"| {' '.join(request.values())} | {figures} |")
