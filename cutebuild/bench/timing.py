"""Timing on the current GPU. Contenders take turns, since a GPU's clock drops under sustained load."""

import math
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor

Inputs = TypeVar("Inputs")
Name = TypeVar("Name")

_LEAST_REPLAY_US = 1000  # long enough to hide a graph's own launch
_MOST_CALLS = 512
_TURNS = 15  # of each contender
_BURST = 200  # calls
_CACHES = 40
_SPACER_VALUES = 1024


def copies_to_defeat(l2_bytes: int, input_bytes: int) -> int:
    """How many sets of inputs to rotate through, so that no call finds its own in the L2 cache.

    A kernel whose loads are evicted first leaves older lines in place, so a few caches' worth is too few.
    """
    return min(math.ceil(_CACHES * l2_bytes / max(input_bytes, 1)), _MOST_CALLS)


def device_us(
    contenders: Mapping[Name, Callable[[Inputs], Any]], inputs: Sequence[Inputs]
) -> dict[Name, float]:
    """Each contender's median time for a call, from CUDA graphs that call it on each input in turn.

    A small torch kernel follows each call, and is part of its time. As a norm or an activation does in a
    model, it keeps a kernel from overlapping its set-up with the end of the last.
    """
    torch.cuda.empty_cache()  # nothing else frees the pools of earlier graphs, and a capture cannot
    spacer = torch.zeros(_SPACER_VALUES, device="cuda")
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        graphs = [_capture(run, inputs, spacer) for run in contenders.values()]
        rounds = math.ceil(_LEAST_REPLAY_US / min(_replay_us(graphs, 1)))
        rounds = max(min(rounds, _MOST_CALLS // len(inputs)), 1)
        if rounds > 1:
            graphs = [_capture(run, list(inputs) * rounds, spacer) for run in contenders.values()]
        times = _replay_us(graphs, _TURNS)
    return {name: us / (rounds * len(inputs)) for name, us in zip(contenders, times, strict=True)}


def _capture(run: Callable[[Inputs], Any], inputs: Sequence[Inputs], spacer: Tensor) -> torch.cuda.CUDAGraph:
    run(inputs[0])  # loading, and whatever else happens once for a stream
    spacer.neg_()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()  # `torch.cuda.graph` would empty the allocator's cache each time, which is slow
    try:
        for each in inputs:
            run(each)
            spacer.neg_()
    finally:
        graph.capture_end()
    return graph


def _replay_us(graphs: Sequence[torch.cuda.CUDAGraph], replays: int) -> list[float]:
    """All the replays are queued at once, after one each that is not timed, so the GPU never waits."""
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(replays * len(graphs) + 1)]
    for graph in graphs:
        graph.replay()
    marks[0].record()
    for graph, mark in zip(list(graphs) * replays, marks[1:], strict=True):
        graph.replay()
        mark.record()
    torch.cuda.synchronize()
    times = [1000 * marks[i].elapsed_time(marks[i + 1]) for i in range(len(marks) - 1)]
    rounds = [times[at : at + len(graphs)] for at in range(0, len(times), len(graphs))]
    # As shares of their own round: plain medians could fall on either side of a drop in the clock.
    typical = statistics.median(map(sum, rounds))
    return [typical * statistics.median(each[i] / sum(each) for each in rounds) for i in range(len(graphs))]


def kernels_us(run: Callable[[], Any]) -> float:
    """The times of a call's kernels and copies, added up. The gaps between them do not count."""
    for _ in range(_TURNS):
        run()
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(_TURNS):
            run()
        torch.cuda.synchronize()
    on_device = [each for each in profile.events() if each.device_type == torch.autograd.DeviceType.CUDA]
    if not on_device:
        raise RuntimeError("torch's profiler saw no kernel, as when this host does not allow CUPTI")
    return sum(each.time_range.elapsed_us() for each in on_device) / _TURNS


def host_us(contenders: Mapping[str, Callable[[], Any]]) -> dict[str, float]:
    """The CPU's time for a call. A burst is short enough never to wait for room in the launch queue."""
    times: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(_TURNS):
        for name, run in contenders.items():
            run()
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(_BURST):
                run()
            times[name].append((time.perf_counter() - start) / _BURST * 1e6)
    torch.cuda.synchronize()
    return {name: statistics.median(each) for name, each in times.items()}


def copy_tb_per_s(size: int = 1 << 29) -> float:
    """The bytes that a copying kernel reads and writes in a second. A graph's memcpy node is slower."""
    source = torch.randn(size // 4, device="cuda")
    us = device_us({"copy": partial(torch.neg, out=torch.empty_like(source))}, [source])["copy"]
    return 2 * size / us / 1e6
