"""A whole run of the benchmark: which cases, on which shapes, with the results as plain data."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import torch

from cutebuild.bench import suite, timing
from cutebuild.bench.cases import CASES, GROUPS, Shape
from cutebuild.runtime import cache, machine
from cutebuild.schedules.select import select
from cutebuild.spec.errors import IllegalConfig
from cutebuild.spec.spelling import UnknownName

REPORT_VERSION = 1
HOST = "host"  # the CPU's time for a call


@dataclass(frozen=True)
class Choice:
    cases: list[str]
    shapes: list[tuple[str, Shape]]  # each with its group

    @classmethod
    def of(cls, cases: Sequence[str], groups: Sequence[str], shapes: Sequence[str]) -> Choice:
        chosen = _names("a case", cases, [*CASES, HOST])
        own = [("given", _shape(text)) for text in shapes]
        groups = _names("a group of shapes", groups, GROUPS) if groups or not own else []
        return cls(chosen, [(group, shape) for group in groups for shape in GROUPS[group]] + own)

    @property
    def gemm_cases(self) -> list[str]:
        return [name for name in self.cases if name in CASES]


def _names(what: str, given: Sequence[str], known: Collection[str]) -> list[str]:
    names = [name.strip().lower() for text in given for name in text.split(",")]
    for name in names:
        if name not in known:
            raise UnknownName(what, name, known)
    return list(dict.fromkeys(names or known))


def _shape(text: str) -> Shape:
    match = re.fullmatch(r"\s*" + r"\s*[,x×]\s*".join([r"([1-9][0-9]{0,8})"] * 3) + r"\s*", text)
    if not match:
        raise ValueError(f"{text!r} is not a shape: write three positive numbers, M,N,K")
    return int(match[1]), int(match[2]), int(match[3])


def build_only(choice: Choice, arch: str) -> dict[str, Any]:
    """Fill the cache with every kernel that `run` would need on that chip."""
    arch, kernels = select(arch=arch).arch, set()
    with machine.using(machine.Absent.like(arch)):
        for name in choice.gemm_cases:
            for _, shape in choice.shapes:
                with suppress(IllegalConfig):  # `run` reports it
                    kernels.add(suite.gemm_for(CASES[name], shape).cubin)
        if HOST in choice.cases:
            kernels.add(suite.host_gemm().cubin)
    return {"arch": arch, "kernels": len(kernels), "cache": str(cache.cache_folder())}


def run(choice: Choice) -> dict[str, Any]:
    gpu = machine.current.local_gpu()
    if gpu is None:
        raise ValueError(
            "the benchmark needs a GPU, and torch sees none: --build-only ARCH works without one"
        )
    results: dict[str, Any] = {"version": REPORT_VERSION, "gpu": gpu.name, "torch": torch.__version__}
    results["ceiling_tb_per_s"] = bandwidth = timing.copy_tb_per_s()
    results["cases"] = {
        name: suite.run_case(CASES[name], choice.shapes, gpu, bandwidth) for name in choice.gemm_cases
    }
    if HOST in choice.cases:
        results["host_us"] = suite.host_times()
    return results


def failed(results: dict[str, Any]) -> bool:
    return any(row["failure"] for case in results["cases"].values() for row in case["rows"])
