"""The quantiser's kernels: the conversion, and the searches for a global scale."""

from dataclasses import dataclass
from typing import Any

from cutlass import cute

from cutebuild.collectives import ptx
from cutebuild.collectives.quantize import blocks, search
from cutebuild.collectives.quantize.job import WARPS, Job

_STEPS = {"convert": blocks.quantize, "find_scale": search.find_scale, "by_rows": search.by_rows}


@dataclass(frozen=True)
class Quantizer:
    job: Job

    @cute.jit
    def __call__(self, *values: Any) -> None:
        self.launch(dict(zip(self.job.arguments, values[:-1], strict=True)), values[-1])

    def launch(self, args: dict[str, Any], stream: Any) -> None:
        step = self.job.step
        self.entry.set_name_prefix(f"cutebuild_quantize_{self.job.format}_{step}", keep_mangled_name=False)
        self.entry(args).launch(
            grid=(args["ctas"], 1, 1),
            block=(32 * WARPS, 1, 1),
            smem=4 * WARPS if step == "by_rows" else 0,
            min_blocks_per_mp=int(step != "convert"),  # or ptxas makes a search's loads wait their turn
            use_pdl=True,
            stream=stream,
        )

    @cute.kernel
    def entry(self, args: Any) -> None:
        self.run(args)

    def run(self, args: dict[str, Any]) -> None:
        thread = cute.arch.thread_idx()[0]
        warp, lane = cute.arch.block_idx()[0] * WARPS + (thread >> 5), thread & 31
        cute.arch.griddepcontrol_wait()
        cute.arch.griddepcontrol_launch_dependents()
        _STEPS[self.job.step](self.job, args, warp, lane)


def entry(job: Job) -> tuple[Quantizer, tuple[Any, ...]]:
    return Quantizer(job), ptx.example_arguments(job.arguments)
