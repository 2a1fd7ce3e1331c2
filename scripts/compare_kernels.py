"""Our Blackwell kernels beside NVIDIA's and quack's at the same tile, as far as their machine code shows.

    PYTHONPATH=tests python scripts/compare_kernels.py sm100      # or sm120, or weight_only; one table a run

Prints the rows of a table in docs/blackwell.md. Needs the test extra, and no GPU. A second argument names a
folder for the listings.
"""

import os
import sys
import tempfile
import warnings
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from sass import LOAD, MMA, TMEM_STORE, Listing

import cutebuild as cb
from cutebuild.runtime.resources import Resources, measure

ONE, TWO = "KernelTmaWarpSpecialized1Sm", "KernelTmaWarpSpecialized2Sm"
COOPERATIVE, PINGPONG = "KernelTmaWarpSpecializedCooperative", "KernelTmaWarpSpecializedPingpong"
# (operands, our schedule, tile, cluster)
CASES = {
    "sm100": [
        ("bf16", f"{ONE}Sm100", (128, 256, 64), (1, 1)),
        ("bf16", f"{TWO}Sm100", (256, 256, 64), (2, 1)),
        ("e4m3", f"{TWO}Sm100", (256, 256, 128), (2, 1)),
        ("nvfp4", f"{ONE}Nvf4Sm100", (128, 128, 256), (1, 1)),
        ("nvfp4", f"{TWO}Nvf4Sm100", (256, 256, 256), (2, 1)),
    ],
    "sm120": [
        ("bf16", COOPERATIVE, (128, 128, 64), (1, 1)),
        ("bf16", PINGPONG, (64, 128, 64), (1, 1)),
        ("e4m3", COOPERATIVE, (128, 128, 128), (1, 1)),
        ("nvfp4", "KernelTmaWarpSpecializedNvf4Sm120", (128, 128, 128), (1, 1)),
    ],
}
# (the weights, which are A, tile, cluster) against bf16 on SM100
WEIGHT_ONLY = [
    ("s8", (128, 128, 64), (1, 1)),
    ("s8", (256, 128, 128), (2, 1)),
    ("int4", (128, 128, 128), (1, 1)),
    ("int4", (256, 128, 128), (2, 1)),
]


@dataclass
class Built:
    stages: int
    resources: Resources
    cubin: bytes


def cells(built: Built, listing: Listing, mmas: int, loads: int) -> list[str]:
    """An unrolled MMA loop is counted by the stage, and the loader on a tile that is not ragged."""
    most, length = max(listing.paths(MMA).items())
    used, total = built.resources, len(listing.code)
    figures = (
        built.stages,
        used.registers,
        used.spill_bytes,
        length * mmas / most,
        min(length for count, length in listing.paths(LOAD).items() if count >= loads),
        total,
    )
    return [f"{x:g}" for x in figures]


def theirs(arch: str, operands: str, schedule: str, tile: tuple[int, ...], cluster: tuple[int, int]) -> Built:
    """With every size known only at run time, as ours are."""
    import cutlass
    from cuda.bindings.driver import CUstream
    from cutlass import cute
    from simulator import outside

    scaled = operands == "nvfp4"
    problem = outside.Problem(
        (128, 128, 256, 1), "e2m1" if scaled else operands, d="bf16", scale=outside.NVFP4 if scaled else None
    )
    arrays, kernels = problem.make(), []

    @dataclass
    class Sized:
        element: str
        shape: tuple[Any, ...]

        def tensor(self, pointer: Any, axes: tuple[int, ...] | None = None) -> Any:
            layout = cute.make_ordered_layout(self.shape, tuple(range(len(self.shape)))[::-1])
            return cute.make_tensor(pointer, cute.select(layout, list(axes)) if axes else layout)

    def call(pointers: Any, size: Any, stream: Any) -> None:
        m, n, k, batch = size[0], cute.assume(size[1], 32), cute.assume(size[2], 32), size[3]
        atoms = [(batch, cute.ceil_div(rows, 128), cute.ceil_div(k, 64), 32, 4, 4) for rows in (m, n)]
        shapes = (batch, m, k), (batch, n, k), (batch, m, n), *atoms
        common = (
            replace(problem, size=size),
            [Sized(x.element, s) for x, s in zip(arrays, shapes, strict=False)],
            pointers,
            stream,
        )
        if arch == "sm120":
            kernels.append(outside.quack(*common, 120, tile, pingpong=schedule == PINGPONG))
        elif scaled:
            kernels.append(outside.sm100_scaled(*common, tile[:2], cluster))
        else:
            kernels.append(outside.sm100(*common, tile[:2], cluster, TWO in schedule))

    @cute.jit
    def entry(pointers: Any, size: Any, stream: Any) -> None:
        call(pointers, size, stream)

    with tempfile.TemporaryDirectory() as folder:
        arguments = tuple(x.pointer for x in arrays), tuple(map(cutlass.Int32, problem.size)), CUstream(0)
        compiled = cute.compile(
            entry, *arguments, options=f"--gpu-arch sm_{arch[2:]}a --keep-cubin --dump-dir {folder}"
        )
        stages = kernels[0].ab_stage if arch == "sm120" else kernels[0].num_ab_stage
        return Built(stages, measure(compiled.__cubin__, str(compiled.ir_module)), compiled.__cubin__)


def their_mixed_input(weights: str, tile: tuple[int, ...], cluster: tuple[int, int]) -> Built:
    """On weights in a checkpoint's order, with a bf16 scale for each 128 of int4."""
    import cutlass
    from cuda.bindings.driver import CUstream
    from cutlass import cute
    from cutlass.cute.runtime import make_ptr
    from simulator import outside

    element, group = (cutlass.Int4, (1, 128)) if weights == "int4" else (cutlass.Int8, (0, 0))
    kernel = outside.nvidia("sm100_mixed_input_impl").MixedInputGemmKernel(
        *group, cutlass.Float32, cluster[0] == 2, tile, cluster, True, False, element
    )

    def call(pointers: Any, size: Any, stream: Any) -> None:
        m, n, k, batch = (
            cute.assume(size[0], 32),
            cute.assume(size[1], 32),
            cute.assume(size[2], 128),
            size[3],
        )
        shapes = (batch, m, k), (batch, m, k // 128), (batch, k, n), (batch, m, n)
        a, scales, b, d = (
            cute.make_tensor(pointer, cute.make_ordered_layout(shape, order))
            for pointer, shape, order in zip(
                pointers, shapes, ((2, 1, 0), (2, 0, 1), (2, 0, 1), (2, 1, 0)), strict=True
            )
        )
        kernel(a, scales if all(group) else None, b, d, outside.CLUSTERS, stream)

    @cute.jit
    def entry(pointers: Any, size: Any, stream: Any) -> None:
        call(pointers, size, stream)

    types = element, *[cutlass.BFloat16] * 3
    pointers = tuple(make_ptr(x, 0, cutlass.AddressSpace.gmem, assumed_align=32) for x in types)
    with tempfile.TemporaryDirectory() as folder:
        options = f"--gpu-arch sm_100a --keep-cubin --dump-dir {folder}"
        compiled = cute.compile(entry, pointers, (cutlass.Int32(256),) * 4, CUstream(0), options=options)
        cubin = compiled.__cubin__
        return Built(kernel.num_load2trans_stage, measure(cubin, str(compiled.ir_module)), cubin)


def weight_only(folder: str | None) -> None:
    for weights, tile, cluster in WEIGHT_ONLY:
        gemm = cb.build_gemm(
            arch="sm100", a=weights, b="bf16", tile=tile, cluster=cluster, scheduler="persistent"
        )
        name, sides = f"{weights} {'×'.join(map(str, tile))}", []
        for side, built in (
            ("ours", Built(gemm.plan.stages, gemm.resources, gemm.cubin)),
            ("theirs", their_mixed_input(weights, tile, cluster)),
        ):
            listing, used = Listing(built.cubin), built.resources
            if folder:
                Path(folder, f"{name} {side}.sass".replace(" ", "_")).write_text(listing.text)
            mmas, length = max(listing.paths(MMA).items())
            converting = max(listing.paths(TMEM_STORE).items())[1]
            figures = built.stages, used.registers, used.spill_bytes, converting, length * tile[2] / 16 / mmas
            sides.append([f"{x:g}" for x in (*figures, len(listing.code))])
        print(f"| {name} | {' | '.join(map(' / '.join, zip(*sides, strict=True)))} |")


def main(arch: str, folder: str | None = None) -> None:
    os.environ["CUTE_DSL_ARCH"] = "sm_120a" if arch == "sm120" else "sm_100a"  # their kernels read it
    warnings.simplefilter("ignore")
    if arch == "weight_only":
        return weight_only(folder)
    fixed = {"arch": arch, "d": "bf16", "scheduler": "persistent", "split_k": 1, "swap_ab": False}
    # All of ours come first, because importing quack patches the DSL.
    gemms = [cb.build_gemm(**fixed, a=a, schedule=s, tile=tile, cluster=c) for a, s, tile, c in CASES[arch]]
    for case, gemm in zip(CASES[arch], gemms, strict=True):
        plan, sides = gemm.plan, []
        name = f"{case[0]} {'×'.join(map(str, plan.tile))}"
        for side, built in (
            ("ours", Built(plan.stages, gemm.resources, gemm.cubin)),
            ("theirs", theirs(arch, *case)),
        ):
            listing = Listing(built.cubin)
            if folder:
                Path(folder, f"{arch} {name} {side}.sass".replace(" ", "_")).write_text(listing.text)
            if side == "ours":  # our loops are not unrolled, so they show what a stage takes
                mmas = max(listing.paths(MMA))
            sides.append(cells(built, listing, mmas, 4 if case[0] == "nvfp4" else 2))
        print(
            f"| {arch.upper()} | {name} | {mmas} | {' | '.join(map(' / '.join, zip(*sides, strict=True)))} |"
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
