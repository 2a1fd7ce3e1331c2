"""Everything that the runtime asks of the hardware. Tests put a simulated machine in its place."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, partial
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch._C._dynamo.guards import _empty_strided_cuda  # type: ignore[attr-defined]

from cutebuild.runtime import context, graph_edges
from cutebuild.spec import local

if TYPE_CHECKING:
    from cutebuild.runtime.kernel import Kernel


@dataclass(frozen=True)
class Gpu:
    index: int
    arch: str  # such as "sm90"
    sms: int
    name: str
    l2_bytes: int

    def runs(self, target: str) -> bool:
        return _runs(self.arch, target)


@cache
def _runs(arch: str, target: str) -> bool:
    """A target is for one chip, and an "f" target also for the later chips of its family."""
    built, own = (int(name.strip("sm_af")) for name in (target, arch))
    return built == own or (target[-1] == "f" and built // 10 == own // 10 and built < own)


class Machine(Protocol):
    def local_gpu(self) -> Gpu | None:
        """The current GPU, or None when there is none."""

    def gpu_of(self, tensor: torch.Tensor) -> Gpu | None:
        """The GPU that holds the tensor, or None when it is not on one."""

    def stream(self, gpu: Gpu) -> int:
        """The handle of torch's current stream on that GPU."""

    def max_clusters(self, kernel: Kernel, gpu: Gpu, ctas_per_cluster: int) -> int:
        """How many clusters of the kernel can be resident at once."""

    def launch(
        self, kernel: Kernel, gpu: Gpu, arguments: Sequence[int | float], tensors: Sequence[torch.Tensor]
    ) -> None:
        """Run the kernel on the current stream. `tensors` hold all the memory that it may touch."""


class Cuda:
    """The real machine."""

    def local_gpu(self) -> Gpu | None:
        return _gpu(torch.cuda.current_device()) if torch.cuda.is_available() else None

    def gpu_of(self, tensor: torch.Tensor) -> Gpu | None:
        return _gpu(tensor.get_device()) if tensor.is_cuda else None

    def stream(self, gpu: Gpu) -> int:
        # What torch's own compiled code calls: `torch.cuda.current_stream` costs more than our whole launch.
        return torch._C._cuda_getCurrentRawStream(gpu.index)

    def max_clusters(self, kernel: Kernel, gpu: Gpu, ctas_per_cluster: int) -> int:
        from cutebuild.runtime.occupancy import max_active_clusters

        return max_active_clusters(kernel, gpu, ctas_per_cluster)

    def launch(
        self, kernel: Kernel, gpu: Gpu, arguments: Sequence[int | float], tensors: Sequence[torch.Tensor]
    ) -> None:
        if not context.is_ready(gpu.index):
            with context.made_ready(gpu.index):
                return self.launch(kernel, gpu, arguments, tensors)
        kernel.function(*arguments, stream := torch._C._cuda_getCurrentRawStream(gpu.index))
        if stream and torch._C._cuda_isCurrentStreamCapturing():  # the default stream cannot be captured
            graph_edges.settle(stream)
        return None

    def repeater(
        self, kernel: Kernel, gpu: Gpu, sample: torch.Tensor, position: int
    ) -> Callable[[list[Any]], torch.Tensor | None]:
        """A function that launches into a new tensor like `sample`, or gives None if the thread is not ready.

        One check then serves both the allocation and the launch.
        """
        function, index, stream = kernel.function, gpu.index, torch._C._cuda_getCurrentRawStream
        allocate = partial(_empty_strided_cuda, tuple(sample.shape), sample.stride(), sample.dtype)

        def repeat(arguments: list[Any]) -> torch.Tensor | None:
            if not context.is_ready(index):
                return None
            arguments[position] = (result := allocate()).data_ptr()
            function(*arguments, handle := stream(index))
            if handle and torch._C._cuda_isCurrentStreamCapturing():
                graph_edges.settle(handle)
            return result

        return repeat


@dataclass(frozen=True)
class Absent:
    """A GPU that is somewhere else. Kernels are chosen and built for it, and launches do nothing."""

    gpu: Gpu

    @classmethod
    def like(cls, arch: str) -> Absent:
        if arch.endswith("f"):
            raise ValueError(
                f"{arch} is a family, and the operators use only kernels of the GPU's own chip: name it, as "
                f"in {arch[:-1]!r}"
            )
        return cls(Gpu(0, arch, 132, arch, 50 << 20))

    def local_gpu(self) -> Gpu | None:
        return self.gpu

    def gpu_of(self, tensor: torch.Tensor) -> Gpu | None:
        return self.gpu

    def stream(self, gpu: Gpu) -> int:
        return 0

    def max_clusters(self, kernel: Kernel, gpu: Gpu, ctas_per_cluster: int) -> int:
        return max(gpu.sms // ctas_per_cluster, 1)

    def launch(
        self, kernel: Kernel, gpu: Gpu, arguments: Sequence[int | float], tensors: Sequence[torch.Tensor]
    ) -> None:
        pass


@cache
def _gpu(index: int) -> Gpu:
    chip = torch.cuda.get_device_properties(index)
    return Gpu(
        index, f"sm{chip.major}{chip.minor}", chip.multi_processor_count, chip.name, chip.L2_cache_size
    )


_current = ContextVar[Machine]("machine", default=Cuda())  # noqa: B039 - it has no state
current = _current.get
"""The machine of this thread, or of this asyncio task."""


def _local_arch() -> str | None:
    gpu = current().local_gpu()
    return gpu.arch if gpu else None


local.probe = _local_arch


@contextmanager
def using(replacement: Machine) -> Iterator[None]:
    token = _current.set(replacement)
    try:
        yield
    finally:
        _current.reset(token)
