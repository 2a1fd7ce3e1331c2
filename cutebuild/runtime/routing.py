"""Launching the kernels that sort an expert layer's tokens, and that combine its results."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import torch
from torch import Tensor

from cutebuild.collectives.routing.job import COMBINE_WARPS, LOADS, Combine, Sort
from cutebuild.runtime import faults, guards, jobs, machine
from cutebuild.runtime.machine import Gpu
from cutebuild.runtime.tensors import FORMAT_OF
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.geometry import ceil_div

_MOST_SORTERS = 32  # CTAs. Each reads all the ids, so more would wait for L2 longer than they would save.


class Routing(NamedTuple):
    """The pairs of a token and an expert, sorted by expert. Those with no expert here come last."""

    offs: Tensor  # [experts]: where each one's rows end
    rows: Tensor  # [tokens * top]: each row's token
    places: Tensor  # [tokens, top]: each pair's row, or DROPPED or BAD

    @classmethod
    def empty(cls, ids: Tensor, experts: int) -> Routing:
        shapes = (experts,), (ids.numel(),), ids.shape
        return cls(*(ids.new_empty(shape, dtype=torch.int32) for shape in shapes))


def sort(ids: Tensor, experts: int, gpu: Gpu) -> Routing:
    """`ids` is [tokens, top], and not empty."""
    faults.check()
    ids = (ids if ids.dtype in (torch.int32, torch.int64) else ids.long()).resolve_neg().contiguous()
    job, values = _sort_form(gpu, experts, *ids.shape, ids.itemsize)
    routing = Routing.empty(ids, experts)
    if isinstance(machine.current(), machine.Absent):  # nothing will be launched, and torch indexes with them
        routing.places.zero_()
    _launch(job, gpu, values, {"ids": ids, **routing._asdict(), "fault_word": faults.word(ids.device)})
    return routing


@lru_cache(maxsize=4096)
def _sort_form(gpu: Gpu, experts: int, tokens: int, top: int, id_bytes: int) -> tuple[Sort, dict[str, int]]:
    job, pairs = Sort(CHIPS[gpu.arch].target, experts), tokens * top
    run_bits = max((ceil_div(pairs, job.warps * min(gpu.sms, _MOST_SORTERS)) - 1).bit_length(), 5)
    ctas = ceil_div(pairs, job.warps << run_bits)
    return job, {"pairs": pairs, "top": top, "run_bits": run_bits, "ctas": ctas, "id_bytes": id_bytes}


def combine(y: Tensor, places: Tensor, weights: Tensor | None, gpu: Gpu) -> Tensor:
    """For each token, the sum of the rows of `y` at its places, each times its weight. Nothing is empty."""
    y, places = y.contiguous(), places.contiguous()
    is_aligned = y.shape[1] % 8 == y.data_ptr() % 16 == 0
    form = None if weights is None else (weights.dtype, weights.stride())
    job, values = _combine_form(gpu, y.dtype, *places.shape, y.shape[1], is_aligned, form)
    tensors = {"y": y, "places": places, "out": y.new_empty((places.shape[0], y.shape[1]))}
    _launch(job, gpu, values, tensors if weights is None else tensors | {"weights": weights.resolve_neg()})
    return tensors["out"]


@lru_cache(maxsize=4096)
def _combine_form(
    gpu: Gpu,
    dtype: torch.dtype,
    tokens: int,
    top: int,
    columns: int,
    is_aligned: bool,
    weights: tuple[torch.dtype, tuple[int, ...]] | None,
) -> tuple[Combine, dict[str, int]]:
    weight = FORMAT_OF[weights[0]] if weights else None
    at_once = min(1 << (top - 1).bit_length(), LOADS)
    job = Combine(CHIPS[gpu.arch].target, FORMAT_OF[dtype], weight, 8 if is_aligned else 1, at_once)
    across = ceil_div(columns, job.columns)
    values = {"columns": columns, "top": top, "across": across, "shares": tokens * across}
    values |= {"ctas": ceil_div(tokens * across, COMBINE_WARPS), "weights": 0}
    pitches = [stride * weights[0].itemsize for stride in weights[1]] if weights else [0, 0]
    return job, values | dict(zip(("weights_pitch", "weights_step"), pitches, strict=True))


def _launch(job: Sort | Combine, gpu: Gpu, values: dict[str, int], tensors: dict[str, Tensor]) -> None:
    addresses = {name: x.data_ptr() for name, x in tensors.items()}
    for name, address in addresses.items():
        if not address:
            raise guards.bad_address("experts" if name == "ids" else name, address, 1)
    jobs.launch(job, gpu, values | addresses, [*tensors.values()])
