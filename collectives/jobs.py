"""The launch of a small kernel that is no GEMM, such as the quantiser's."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from cutlass import cute

from cutebuild.collectives import dependent_launch, ptx, target
from cutebuild.spec.arch import chip_of


@dataclass(frozen=True)
class JobKernel:
    """`body` takes the job, its `arguments` by name, and a function to call before touching global memory.

    The argument `ctas` is the size of the grid.
    """

    job: Any
    name: str
    body: Callable[[Any, dict[str, Any], Callable[[], None]], None]
    warps: int
    smem_bytes: int = 0
    keeps_registers: bool = False  # or ptxas, to fit more CTAs, makes independent loads wait their turn

    def trace(self) -> tuple[Callable[..., None], tuple[Any, ...]]:
        return self, ptx.example_arguments(self.job.arguments)

    @cute.jit
    def __call__(self, *values: Any) -> None:
        with target.tracing_for(chip_of(self.job.target)):
            self.launch(dict(zip(self.job.arguments, values[:-1], strict=True)), values[-1])

    def launch(self, args: dict[str, Any], stream: Any) -> None:
        self.entry.set_name_prefix(f"cutebuild_{self.name}", keep_mangled_name=False)
        self.entry(args).launch(
            grid=(args["ctas"], 1, 1),
            block=(32 * self.warps, 1, 1),
            smem=self.smem_bytes,
            min_blocks_per_mp=int(self.keeps_registers),
            use_pdl=dependent_launch.is_available(),
            stream=stream,
        )

    @cute.kernel
    def entry(self, args: Any) -> None:
        self.body(self.job, args, _wait_for_earlier_kernels)


def _wait_for_earlier_kernels() -> None:
    dependent_launch.wait()
    dependent_launch.admit_next()
