"""The quantiser's kernels: the conversion, and the search for NVFP4's global scale that may precede it."""

from dataclasses import dataclass
from typing import Any

from cutlass import Float32, Int32, cute

from cutebuild.collectives import convert, flow, ptx
from cutebuild.collectives.ptx import f32
from cutebuild.collectives.quantize.blocks import quantize
from cutebuild.collectives.quantize.job import ARGUMENTS, WARPS, Job
from cutebuild.collectives.quantize.share import Share
from cutebuild.spec import scaling


@dataclass(frozen=True)
class Quantizer:
    job: Job

    @cute.jit
    def __call__(self, *values: Any) -> None:
        self.launch(dict(zip(ARGUMENTS, values[:-1], strict=True)), values[-1])

    def launch(self, args: dict[str, Any], stream: Any) -> None:
        name = f"quantize_{self.job.format}" if self.job.format else "global_scale"
        self.entry.set_name_prefix(f"cutebuild_{name}", keep_mangled_name=False)
        self.entry(args).launch(
            grid=(args["ctas"], 1, 1),
            block=(32 * WARPS, 1, 1),
            smem=0,
            min_blocks_per_mp=int(not self.job.format),  # or ptxas makes the search's loads wait their turn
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
        if self.job.format:
            quantize(Share.of(self.job, args, warp, lane))
        else:
            self.raise_global_scale(args, warp, lane)

    def raise_global_scale(self, args: dict[str, Any], warp: Int32, lane: Int32) -> None:
        """The scale starts at zero. Each warp raises it to what the finite values of its own shares need."""
        warps = args["ctas"] * WARPS

        def step(turn: Int32, largest: Float32) -> Float32:
            share = Share.of(self.job, args, turn * warps + warp, lane)
            for run in share.load():
                for value in share.values(run):
                    nan_if_infinite = f32("fma.rn", value, 0.0, value)
                    largest = f32("max", largest, f32("abs", nan_if_infinite))
            return largest

        largest = flow.repeat(0, ptx.ceil_divide(args["shares"], warps), Float32(0.0), step)
        scale = f32("div.rn", ptx.across_lanes("max", largest, 32), scaling.NVFP4_RANGE)
        bits = convert.bits_of(f32("max", scale, scaling.LEAST_GLOBAL_SCALE))
        ptx.asm("red.relaxed.gpu.global.max.s32 [$0], $1;", args["global_scale"], bits, only_if=lane == 0)


def entry(job: Job) -> tuple[Quantizer, tuple[Any, ...]]:
    return Quantizer(job), ptx.example_arguments(ARGUMENTS)
