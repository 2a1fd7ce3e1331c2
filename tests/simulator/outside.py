"""Other people's kernels, which are known to work on hardware, in the simulator.

`CUTE_DSL_ARCH=sm_100a python -m simulator.outside [CASE...]` prints a line of JSON for each case. It is a
process of its own because importing quack patches the DSL, and both packages read that variable.
"""

import importlib
import json
import os
import sys
import warnings
from dataclasses import dataclass
from functools import partial

import cutlass
import ml_dtypes  # noqa: F401 (it gives NumPy the narrow types)
import numpy as np
import torch
from cuda.bindings.driver import CUstream
from cutlass import cute
from cutlass.cute.runtime import make_ptr
from ptxsim import capture, program
from ptxsim.global_memory import Span
from ptxsim.world import World

RANDOM = np.random.default_rng(0)
RAGGED, EVEN, SCALED = (296, 264, 328, 2), (288, 288, 352, 1), (288, 288, 896, 1)
CLUSTERS = 2  # few, so that every persistent CTA takes several tiles
SEEDS = (0, 1)
DSL_TYPES = {
    **{"f16": "Float16", "bf16": "BFloat16", "f32": "Float32", "s8": "Int8", "u8": "Uint8", "s32": "Int32"},
    **{"e4m3": "Float8E4M3FN", "e5m2": "Float8E5M2", "e3m2": "Float6E3M2FN", "e2m3": "Float6E2M3FN"},
    **{"e2m1": "Float4E2M1FN", "ue8m0": "Float8E8M0FNU"},
}
NUMPY_TYPES = {
    **{"f16": "float16", "bf16": "bfloat16", "f32": "float32", "s8": "int8", "u8": "uint8", "s32": "int32"},
    **{"e4m3": "float8_e4m3fn", "e5m2": "float8_e5m2", "e3m2": "float6_e3m2fn", "e2m3": "float6_e2m3fn"},
    **{"e2m1": "float4_e2m1fn", "ue8m0": "float8_e8m0fnu"},
}


def dsl_type(element):
    return getattr(cutlass, DSL_TYPES[element])


@dataclass
class Array:
    """Values and their bytes. ml_dtypes encodes them, so nothing here shares the simulator's formats."""

    element: str
    values: object
    order: tuple  # the axes as they lie in memory, outermost first

    def __post_init__(self):
        codes = self.encoded(self.values)
        self.bytes = torch.from_numpy(codes).clone().numpy()  # torch aligns to 64 bytes

    def encoded(self, values):
        codes = (
            values.transpose(self.order).astype(NUMPY_TYPES[self.element], order="C").view(np.uint8).ravel()
        )
        bits = min(8, dsl_type(self.element).width)
        return np.packbits(np.unpackbits(codes[:, None], 1, bits, "little"), bitorder="little")

    @property
    def pointer(self):
        element = "u8" if dsl_type(self.element).width == 6 else self.element
        return make_ptr(
            dsl_type(element), self.bytes.ctypes.data, cutlass.AddressSpace.gmem, assumed_align=32
        )

    def tensor(self, pointer, axes=None):
        shape = list(self.values.shape)
        if dsl_type(self.element).width == 6:  # quack takes FP6 as bytes
            shape[-1] = shape[-1] * 3 // 4
        ranks = tuple(len(shape) - 1 - self.order.index(axis) for axis in range(len(shape)))
        layout = cute.make_ordered_layout(tuple(shape), ranks)
        return cute.make_tensor(pointer, cute.select(layout, list(axes)) if axes else layout)


def operand(element, batch, rows, k, major="k"):
    """On a coarse grid, so that sums are exact in any order. Between them the values set every bit."""
    if element in ("s8", "u8"):
        grid = (0, 1, 3, 130) if element == "u8" else (-5, -1, 0, 2, 3)
    else:
        grid = (
            0,
            0.5,
            1,
            1.5,
            2,
            *{"e2m1": (3, 4, 6), "e2m3": (0.125, 5.5), "e3m2": (0.25, 3.5)}.get(element, ()),
        )
        grid = (*grid, *(-x for x in grid))
    return Array(
        element, RANDOM.choice(grid, (batch, rows, k)).astype(float), (0, 1, 2) if major == "k" else (0, 2, 1)
    )


def scales(element, block, batch, rows, k):
    """(atoms of 128 rows by 4 blocks, one factor an element)."""
    row_atoms, k_atoms = -(-rows // 128), -(-k // (4 * block))
    grid = (0.5, 1, 2) if element == "ue8m0" else (0.5, 0.75, 1, 1.5, 2)
    values = RANDOM.choice(grid, (batch, 128 * row_atoms, 4 * k_atoms))
    atoms = values.reshape(batch, row_atoms, 4, 32, k_atoms, 4).transpose(0, 1, 4, 3, 2, 5)
    return Array(element, atoms, tuple(range(6))), values.repeat(block, 2)[:, :rows, :k]


@dataclass
class Problem:
    """D[l, m, n] = A[l, m, k] B[l, n, k]. `arrays` are A, B, D and then the scales."""

    size: tuple
    a: str = "f16"
    b: str | None = None
    d: str = "f32"
    majors: str = "kkn"
    scale: tuple | None = None  # (element, block)

    def make(self):
        m, n, k, batch = self.size
        a, b = (
            operand(self.a, batch, m, k, self.majors[0]),
            operand(self.b or self.a, batch, n, k, self.majors[1]),
        )
        (a_scales, a_factors), (b_scales, b_factors) = (
            scales(*self.scale, batch, rows, k) if self.scale else (None, 1) for rows in (m, n)
        )
        product = (a.values * a_factors) @ (b.values * b_factors).swapaxes(1, 2)
        d = Array(self.d, product, (0, 1, 2) if self.majors[2] == "n" else (0, 2, 1))
        return [a, b, d, *([a_scales, b_scales] if self.scale else [])]


def nvidia(module):
    return importlib.import_module(f"cutlass.operators.providers.cutedsl.gemm.implementations.{module}")


def plain_tensors(arrays, pointers):
    """As NVIDIA's operators take them: A[l, m, k], B[l, k, n] and D[l, m, n]."""
    return [x.tensor(p, axes) for x, p, axes in zip(arrays, pointers, (None, (0, 2, 1), None), strict=True)]


def accumulator(problem):
    return dsl_type("s32" if problem.a in ("s8", "u8") else "f32")


def sm100(
    problem, arrays, pointers, stream, tile, cluster=(1, 1), pair=False, tma_store=True, clc=False, acc=None
):
    module = nvidia("sm100_persistent_impl")
    scheduler = module.PersistentTileSchedulerType["CLC" if clc else "STATIC_PERSISTENT"]
    acc = dsl_type(acc) if acc else accumulator(problem)
    kernel = module.PersistentDenseGemmKernel(acc, pair, tile, cluster, tma_store, scheduler, lambda x: x)
    kernel(*plain_tensors(arrays, pointers), stream, CLUSTERS)
    return kernel


def sm100_preferred(problem, arrays, pointers, stream, tile, preferred, fallback):
    module = nvidia("sm100_persistent_preferred_cluster_impl")
    kernel = module.PersistentDenseGemmPreferredClusterKernel(
        accumulator(problem),
        True,
        tile,
        preferred,
        fallback,
        True,
        module.PersistentTileSchedulerType.CLC,
        lambda x: x,
    )
    kernel(*plain_tensors(arrays, pointers), CLUSTERS, CLUSTERS, stream)


def sm100_mixed(problem, arrays, pointers, stream, tile, cluster=(1, 1), pair=False):
    """It converts A in registers, and hands it to the MMA through tensor memory."""
    kernel = nvidia("sm100_mixed_input_impl").MixedInputGemmKernel(
        0, 0, cutlass.Float32, pair, tile, cluster, True, False, dsl_type(problem.a)
    )
    a, b, d = plain_tensors(arrays, pointers)
    kernel(a, None, b, d, CLUSTERS, stream)


def sm100_scaled(problem, arrays, pointers, stream, tile, cluster=(1, 1), operator=False):
    if operator:  # this copy of the kernel hangs at a tile N of 256, which its package never asks for
        kind = nvidia("sm100_dense_blockscaled_static_persistent_impl").PersistentDenseBlockScaledGemmKernel
    else:
        module = importlib.import_module(
            "cutlass.kernels.rubin.gemm.base.blackwell_blockscaled_dense_gemm_persistent"
        )
        kind = module.Sm100BlockScaledPersistentDenseGemmKernel
    return call_scaled(kind(problem.scale[1], tile, cluster), problem, pointers, stream)


def call_scaled(kernel, problem, pointers, stream):
    modes = cute.nvgpu.OperandMajorMode
    layouts = (
        *(modes.K if x == "k" else modes.MN for x in problem.majors[:2]),
        cutlass.tensor_utils.LayoutEnum.ROW_MAJOR,
    )
    a, b, d, a_scales, b_scales = pointers
    size = tuple(map(cutlass.Int32, problem.size))
    kernel(a, b, a_scales, b_scales, d, layouts, size, CLUSTERS, stream)
    return kernel


def sm107(problem, arrays, pointers, stream, tile, instruction_k, cluster=(1, 1)):
    module = importlib.import_module("cutlass.kernels.rubin.gemm.base.dense_gemm_persistent")
    instruction = (*tile[:2], instruction_k)
    kernel = module.SM107PersistentDenseGemmKernel(
        accumulator(problem), tile[0] == 256, tile, instruction, cluster, True
    )
    kernel(*(x.tensor(p, (1, 2, 0)) for x, p in zip(arrays, pointers, strict=True)), CLUSTERS, stream)


def sm107_scaled(problem, arrays, pointers, stream, tile, instruction_k, cluster=(1, 1)):
    module = importlib.import_module("cutlass.kernels.rubin.gemm.base.dense_blockscaled_gemm_persistent")
    kind = module.Sm107BlockScaledPersistentDenseGemmKernel
    call_scaled(kind(problem.scale[1], (*tile[:2], instruction_k), tile, cluster), problem, pointers, stream)


def sm90(problem, arrays, pointers, stream, tile, cluster=(1, 1)):
    kernel = nvidia("sm90_static_persistent_impl").Sm90StaticPersistentGemmKernel(
        accumulator(problem), tile, cluster
    )
    kernel(*plain_tensors(arrays, pointers), CLUSTERS, stream)


def sm80(problem, arrays, pointers, stream):
    types = *(dsl_type(x.element) for x in arrays), cutlass.Float32
    nvidia("sm80_tensorop_gemm_impl").Sm80TensorOpGemmKernel(*types)(*plain_tensors(arrays, pointers), stream)


def quack(problem, arrays, pointers, stream, chip, tile, cluster=(1, 1, 1), **options):
    from quack import gemm_default_epi
    from quack.tile_scheduler import TileSchedulerOptions

    if problem.scale:
        options["sf_vec_size"] = problem.scale[1]
    if problem.b:
        options |= {"a_mma_dtype": dsl_type(problem.a), "b_mma_dtype": dsl_type(problem.b)}
    kernel = getattr(gemm_default_epi, f"GemmDefaultSm{chip}")(
        accumulator(problem), pointers[0].dtype, tile, cluster, **options
    )
    a, b, d, *block_scales = (x.tensor(p) for x, p in zip(arrays, pointers, strict=True))
    scheduler = TileSchedulerOptions(max_active_clusters=cutlass.Int32(CLUSTERS))
    kernel(a, b, d, None, kernel.EpilogueArguments(), scheduler, None, stream, *block_scales)
    return kernel


NVFP4, MX = ("e4m3", 16), ("ue8m0", 32)
SMALL, SMALL_SCALED = (160, 160, 224, 1), (160, 160, 384, 1)
CASES = {
    "sm_90a": {
        "f16": (Problem(RAGGED, d="f16"), partial(sm90, tile=(128, 256), cluster=(2, 1))),
        "bf16-mn-major": (
            Problem(RAGGED, "bf16", majors="mnm"),
            partial(sm90, tile=(128, 128), cluster=(1, 2)),
        ),
        "fp8": (Problem(EVEN, "e4m3", "e5m2", "bf16"), partial(sm90, tile=(64, 128))),
        "int8": (Problem(EVEN, "s8", d="s32"), partial(sm90, tile=(128, 128))),
        "cp-async": (Problem(SMALL, d="f16"), sm80),
        "quack-a-in-registers": (
            Problem(EVEN, "bf16"),
            partial(quack, chip=90, tile=(128, 128), mma_is_rs=True),
        ),
    },
    "sm_100a": {
        "1sm": (Problem(RAGGED, d="f16"), partial(sm100, tile=(128, 128))),
        "2sm-multicast": (
            Problem(RAGGED, "bf16", d="bf16"),
            partial(sm100, tile=(256, 128), cluster=(4, 2), pair=True),
        ),
        "1sm-m64": (Problem(RAGGED, d="f16"), partial(sm100, tile=(64, 128), cluster=(2, 2))),
        "2sm-m128-clc": (
            Problem(RAGGED),
            partial(sm100, tile=(128, 128), cluster=(2, 1), pair=True, clc=True),
        ),
        "mn-major": (
            Problem(RAGGED, d="f16", majors="mnm"),
            partial(sm100, tile=(256, 64), cluster=(2, 1), pair=True),
        ),
        "mn-major-n16": (Problem((128, 48, 128, 1), majors="knn"), partial(sm100, tile=(128, 16))),
        "mn-major-n8": (
            Problem((128, 48, 128, 1), majors="knn"),
            partial(sm100, tile=(128, 8), tma_store=False),
        ),
        "fp8": (Problem(EVEN, "e4m3", d="bf16"), partial(sm100, tile=(128, 128), cluster=(1, 2))),
        "fp8-mn-major": (Problem(EVEN, "e5m2", majors="mnn"), partial(sm100, tile=(128, 64))),
        "fp8-mn-major-n32": (Problem(SMALL, "e4m3", majors="knn"), partial(sm100, tile=(128, 32))),
        "fp8-mn-major-n16": (Problem(SMALL, "e4m3", majors="knn"), partial(sm100, tile=(128, 16))),
        "f16-accumulator": (Problem((160, 160, 64, 1), d="f16"), partial(sm100, tile=(128, 64), acc="f16")),
        "tf32": (Problem(RAGGED, "f32"), partial(sm100, tile=(128, 64))),
        "tf32-mn-major": (Problem(RAGGED, "f32", majors="mnn"), partial(sm100, tile=(128, 64))),
        "int8": (Problem(EVEN, "s8", d="s32"), partial(sm100, tile=(128, 128))),
        "direct-store": (Problem((256, 256, 328, 1)), partial(sm100, tile=(128, 128), tma_store=False)),
        "preferred-cluster": (
            Problem((1024, 256, 128, 1)),
            partial(sm100_preferred, tile=(256, 64), preferred=(4, 1), fallback=(2, 1)),
        ),
        "a-in-tmem": (Problem(EVEN, "s8", "bf16"), partial(sm100_mixed, tile=(128, 128, 64))),
        "a-in-tmem-2sm": (
            Problem(EVEN, "s8", "bf16"),
            partial(sm100_mixed, tile=(256, 128, 64), cluster=(2, 1), pair=True),
        ),
        "nvfp4-1sm": (
            Problem(SCALED, "e2m1", scale=NVFP4),
            partial(sm100_scaled, tile=(128, 128), operator=True),
        ),
        "nvfp4-2sm": (
            Problem(SCALED, "e2m1", d="bf16", scale=NVFP4),
            partial(sm100_scaled, tile=(256, 256), cluster=(2, 2)),
        ),
        "nvfp4-n192": (Problem(SCALED, "e2m1", scale=NVFP4), partial(sm100_scaled, tile=(128, 192))),
        "nvfp4-n64": (
            Problem(SCALED, "e2m1", scale=NVFP4),
            partial(sm100_scaled, tile=(256, 64), cluster=(2, 1), operator=True),
        ),
        "mxfp4": (Problem(SCALED, "e2m1", scale=MX), partial(sm100_scaled, tile=(128, 256))),
        "mxfp8": (Problem(SCALED, "e4m3", scale=MX), partial(sm100_scaled, tile=(256, 128), cluster=(2, 1))),
        "quack-bf16": (Problem(EVEN, "bf16"), partial(quack, chip=100, tile=(256, 128), cluster=(2, 2, 1))),
        "quack-mxfp4": (Problem(SCALED, "e2m1", scale=MX), partial(quack, chip=100, tile=(128, 128))),
        "quack-k32": (Problem(SMALL, "bf16"), partial(quack, chip=100, tile=(128, 128, 32))),
        "quack-k16": (Problem(SMALL, "bf16"), partial(quack, chip=100, tile=(128, 128, 16))),
        "quack-mxfp8-mxfp4": (
            Problem(SCALED, "e4m3", "e2m1", scale=MX),
            partial(quack, chip=100, tile=(128, 128)),
        ),
        "quack-mxfp6-mxfp8": (
            Problem(SCALED, "e3m2", "e5m2", scale=MX),
            partial(quack, chip=100, tile=(256, 128), cluster=(2, 1, 1)),
        ),
    },
    "sm_107a": {
        "fp8-k64": (Problem(SCALED, "e4m3", "e5m2"), partial(sm107, tile=(128, 128, 128), instruction_k=64)),
        "fp8-k64-2sm-mn-major": (
            Problem(SCALED, "e4m3", majors="mnn"),
            partial(sm107, tile=(256, 256, 128), instruction_k=64, cluster=(2, 1)),
        ),
        **{
            f"{name}-n{n}{'-2sm' * (m == 256)}": (
                Problem(SCALED, element, scale=scale),
                partial(sm107_scaled, tile=(m, n, 2 * k), instruction_k=k, cluster=(m // 128, 1)),
            )
            for name, element, scale, k in (
                ("mxfp8", "e4m3", MX, 64),
                ("mxfp4", "e2m1", MX, 128),
                ("nvfp4", "e2m1", NVFP4, 128),
            )
            for m, n in ((128, 64), (128, 128), (256, 192), (256, 256))
        },
    },
    "sm_120a": {
        "f16": (Problem(EVEN, d="bf16"), partial(quack, chip=120, tile=(128, 128))),
        "bf16-pingpong-mn-major": (
            Problem(SMALL, "bf16", d="bf16", majors="mnm"),
            partial(quack, chip=120, tile=(64, 128), pingpong=True),
        ),
        "fp8-clc": (
            Problem(EVEN, "e4m3", d="bf16"),
            partial(quack, chip=120, tile=(128, 128), use_clc_persistence=True),
        ),
        "nvfp4": (Problem(SCALED, "e2m1", d="bf16", scale=NVFP4), partial(quack, chip=120, tile=(128, 128))),
        "mxfp4": (Problem(SMALL_SCALED, "e2m1", scale=MX), partial(quack, chip=120, tile=(128, 128))),
        "mxfp8-n-major": (
            Problem(SMALL_SCALED, "e4m3", majors="knn", scale=MX),
            partial(quack, chip=120, tile=(128, 128)),
        ),
        "mxfp8-mxfp4": (
            Problem(SMALL_SCALED, "e4m3", "e2m1", scale=MX),
            partial(quack, chip=120, tile=(128, 128)),
        ),
        "mxfp6-mxfp8": (
            Problem(SMALL_SCALED, "e2m3", "e5m2", scale=MX),
            partial(quack, chip=120, tile=(128, 128)),
        ),
    },
}


def run(target, problem, call):
    """The forms that the kernel exercised. Raises unless it is exact, with no finding, under every seed."""
    arrays = problem.make()

    @cute.jit
    def entry(pointers, stream):
        call(problem, arrays, pointers, stream)

    ptx, launch = capture.outside_launch(entry, (tuple(x.pointer for x in arrays), CUstream(0)), target)
    code, d = program.load(ptx), arrays[2]
    forms = set(code.opcodes)
    for seed in SEEDS:
        d.bytes[:] = 0x7F
        world = World(CLUSTERS * int(np.prod(launch.preferred_cluster or launch.cluster)), seed, strict=False)
        world.memory.expose(Span(x.bytes.ctypes.data, x.bytes.ctypes.data + x.bytes.size) for x in arrays)
        world.start(code, launch)
        world.run()
        kind = NUMPY_TYPES[d.element]
        wrong = d.bytes.view(kind) != d.encoded(d.values).view(kind)
        assert not wrong.any(), f"{wrong.sum()} of {wrong.size} outputs are wrong with seed {seed}"
        forms |= world.forms
    return sorted(forms)


def main(target, *names):
    for name in names or CASES[target]:
        try:
            outcome = {"forms": run(target, *CASES[target][name])}
        except Exception as error:
            outcome = {"error": f"{type(error).__name__}: {error}"}
        print(json.dumps({"case": name, **outcome}), flush=True)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main(os.environ["CUTE_DSL_ARCH"], *sys.argv[1:])
