"""A whole run of the benchmark: which cases, on which shapes, with the results as plain data."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch

from cutebuild.bench import experts, extras, layers, llama, suite, timing
from cutebuild.bench.cases import CASES, Source, allowing_tf32, case_named
from cutebuild.bench.report import Printer
from cutebuild.bench.shapes import GROUPS, Shape, drawn_shapes
from cutebuild.bench.tune import tune
from cutebuild.bench.worker import Lost, Worker
from cutebuild.runtime import cache, machine
from cutebuild.schedules.select import select
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.errors import IllegalConfig
from cutebuild.spec.spelling import UnknownName

REPORT_VERSION = 2
HOST, QUANTIZE = "host", "quantize"
LAYERS: dict[str, layers.Layer] = {**experts.LAYERS, **llama.LAYERS}


@dataclass(frozen=True)
class Choice:
    cases: list[str]
    groups: list[str] | None  # None: each case's own
    given: list[Shape]
    seed: int | None = None  # of drawn shapes
    candidates: int = 0  # to tune among; 0: do not tune
    named: bool = False  # the cases were asked for by name

    @classmethod
    def of(
        cls,
        cases: Sequence[str],
        groups: Sequence[str],
        shapes: Sequence[str],
        candidates: int,
        seed: int | None = None,
    ) -> Choice:
        chosen = _names("a case", cases, [*CASES, *LAYERS, QUANTIZE, HOST])
        own = [_shape(text) for text in shapes]
        listed = (
            _names("a group of shapes", groups, GROUPS) if groups else [] if own or seed is not None else None
        )
        return cls(chosen, listed, own, seed, candidates, bool(cases))

    def shapes(self, case: str) -> list[tuple[str, Shape]]:
        """Each with its group. Every case draws its own."""
        groups = {name: GROUPS[name] for name in (CASES[case].groups if self.groups is None else self.groups)}
        groups |= {"given": self.given, "drawn": [] if self.seed is None else drawn_shapes((self.seed, case))}
        return [
            (name, shape) for name, shapes in groups.items() for shape in shapes if CASES[case].takes(shape)
        ]

    def products(self, arch: str) -> dict[str, list[tuple[str, Shape]]]:
        """The shapes of each GEMM case that has any. Unless named, one that the chip lacks is left out."""
        found = {
            name: self.shapes(name)
            for name in self.cases
            if name in CASES and (self.named or CHIPS[arch].has(CASES[name].needs))
        }
        return {name: shapes for name, shapes in found.items() if shapes}

    def layers(self) -> list[str]:
        """They have sizes of their own, so unless they are named, asking for shapes leaves them out."""
        return [name for name in self.cases if name in LAYERS and (self.named or self.groups is None)]


def layer_named(name: str) -> layers.Layer:
    return LAYERS[name]


def _names(what: str, given: Sequence[str], known: Collection[str]) -> list[str]:
    names = [name.strip().lower() for text in given for name in text.split(",")]
    for name in names:
        if name not in known:
            raise UnknownName(what, name, known)
    return list(dict.fromkeys(names or known))


def _shape(text: str) -> Shape:
    numbers = re.split(r"\s*[,x×]\s*", text.strip())
    if len(numbers) not in (3, 4) or not all(re.fullmatch("[1-9][0-9]{0,8}", each) for each in numbers):
        raise ValueError(f"{text!r} is not a shape: write positive numbers, M,N,K or experts,tokens,N,K")
    return tuple(map(int, numbers))


@allowing_tf32()
def build_only(choice: Choice, arch: str) -> dict[str, Any]:
    """Fill the cache with every kernel that `run` would need on that chip."""
    arch, source = select(arch=arch).arch, Source("cpu", blank=True)
    with machine.using(machine.Absent.like(arch)):
        for name, shapes in choice.products(arch).items():
            for _, shape in shapes:
                with suppress(IllegalConfig):  # `run` reports it
                    operands = CASES[name].operands(source, *shape)
                    if CASES[name].kernel:
                        CASES[name].ours(*operands)
                    else:
                        tune(CASES[name].ours, *operands, candidates=max(choice.candidates, 1))
                    for rival in (x for x in CASES[name].rivals if x.package == "cutebuild"):
                        rival.bind(*operands)()
        for layer in map(layer_named, choice.layers()):
            for size in layer.sizes.values():
                with suppress(IllegalConfig):
                    layer.ours(*layer.operands(source, *size))()
        if QUANTIZE in choice.cases:
            extras.build_quantizers(source)
        if HOST in choice.cases:
            for name, call in extras.host_calls(source).items():
                if not name.startswith(("torch.", "F.")):
                    call()
            extras.new_m_us(source)
    kernels = list(cache.cache_folder().glob(f"{CHIPS[arch].target}-*.cbk"))
    return {"arch": arch, "kernels": len(kernels), "cache": str(cache.cache_folder())}


def run(choice: Choice, printer: Printer) -> dict[str, Any]:
    gpu = machine.current().local_gpu()
    if gpu is None:
        raise ValueError(
            "the benchmark needs a GPU, and torch sees none: --build-only ARCH works without one"
        )
    results: dict[str, Any] = {"version": REPORT_VERSION, "gpu": gpu.name, "torch": torch.__version__}
    products = choice.products(select(arch=gpu.arch).arch)
    rivals = {rival.name: rival for name in products for rival in CASES[name].rivals}
    rivals |= {rival.name: rival for name in choice.layers() for rival in LAYERS[name].rivals}
    results["not_installed"] = [name for name, rival in rivals.items() if not rival.is_installed]
    if "quack" in rivals and rivals["quack"].is_installed:
        build_only(choice, gpu.arch)  # importing quack changes the compiler, so ours come first
    with closing(Worker()) as worker:
        results["ceiling_tb_per_s"] = bandwidth = worker.call(timing.copy_tb_per_s)
        printer.heading(results)
        results["cases"], results["layers"], results["lost"] = {}, {}, {}
        for name, shapes in products.items():
            case, rows = partial(case_named, name), []
            installed = [rival for rival in CASES[name].rivals if rival.is_installed]
            for group, shape in shapes:
                row = suite.measure_apart(worker, case, installed, group, shape, gpu, choice.candidates)
                printer.row(name, asdict(row))
                rows.append(row)
            results["cases"][name] = suite.summarise(rows, bandwidth)
            printer.case(name, results["cases"][name])
        for name in choice.layers():
            results["layers"][name] = _measure_layer(worker, name, printer)
            printer.layer(name, results["layers"][name])
        for name, key, job, show in (
            (QUANTIZE, "quantize", partial(extras.quantizer_table, bandwidth), printer.quantize),
            (HOST, "host_us", extras.host_us, printer.host),
        ):
            if name in choice.cases:
                try:
                    results[key] = worker.call(job)
                    show(results[key])
                except Lost as error:
                    results["lost"][name] = str(error)
                    printer.lost(name, str(error))
    return results


def _measure_layer(worker: Worker, name: str, printer: Printer) -> dict[str, Any]:
    rows, installed = [], [rival for rival in LAYERS[name].rivals if rival.is_installed]
    for label, size in LAYERS[name].sizes.items():
        row = suite.measure_apart(
            worker, partial(layer_named, name), installed, label, size, by=layers.measure
        )
        rows.append(asdict(row))
        printer.row(name, rows[-1], label)
    return {"rows": rows}


def failed(results: dict[str, Any]) -> bool:
    tables = [*results["cases"].values(), *results["layers"].values(), results.get("quantize", {"rows": []})]
    return bool(results["lost"]) or any(row["failure"] for table in tables for row in table["rows"])
