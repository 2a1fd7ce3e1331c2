"""A small kernel for each instruction form that no other quick test is sure to run."""

import pytest
from proving import NT, prove
from simulator import vouching

F16_SUMS, SPARSE = {"acc": "f16"}, {"sparse": True}
FAST = {"fast_accum": True}
UNSCALED = {"schedule": "KernelScheduleSparseF8f6f4Sm120"}
KERNELS = {
    "mma.m16n8k16.f16.F16": ("sm120", (64, 32, 32), {"a": "f16", **F16_SUMS}),
    "mma.m16n8k32.f16.F8": ("sm90", (64, 32, 64), {"a": "e4m3", "mma": "warp", **F16_SUMS}),
    "mma.kind::f8f6f4.m16n8k32.f16": ("sm120", (64, 32, 128), {"a": "e2m1", **F16_SUMS}),
    "mma.kind::mxf4nvf4.scale_vec::4X.m16n8k64.f32.e2m1.ue8m0": ("sm120", (128, 32, 128), {"a": "mxfp4_16"}),
    "mma.sp.m16n8k32.f16.F16": ("sm120", (64, 32, 64), {"a": "f16", **F16_SUMS, **SPARSE}),
    "mma.sp.kind::f8f6f4.m16n8k64.f16": ("sm120", (64, 32, 256), {"a": "e2m3", **F16_SUMS, **SPARSE}),
    "mma.sp.kind::f8f6f4.m16n8k64.f32": ("sm120", (64, 32, 256), {"a": "e2m1", **UNSCALED}),
    "mma.sp.kind::mxf4nvf4.scale_vec::4X.m16n8k128.f32.e2m1.ue8m0": (
        "sm120",
        (128, 32, 256),
        {"a": "mxfp4_16", **SPARSE},
    ),
    "wgmma.mma_async.m64nNk32.f16.F8": ("sm90", (64, 32, 64), {"a": "e4m3", **F16_SUMS, **FAST}),
    "wgmma.mma_async.sp.m64nNk32.f16.F16": ("sm90", (64, 32, 64), {"a": "f16", **F16_SUMS, **SPARSE}),
    "wgmma.mma_async.sp.m64nNk64.f16.F8": (
        "sm90",
        (64, 32, 128),
        {"a": "e5m2", **F16_SUMS, **FAST, **SPARSE},
    ),
    "cvt from s2f6": ("sm100", (128, 32, 128), {"a": "int8_128", "b": "bf16"}),
    "tcgen05 descriptor: MN-major 16-bit, 32B swizzle": ("sm100", (64, 16, 32), NT),
    "tcgen05 descriptor: MN-major 8-bit, 32B swizzle": ("sm100", (64, 32, 32), {"a": "e4m3", **NT}),
    "tcgen05 descriptor: MN-major 8-bit, no swizzle": ("sm100", (64, 16, 32), {"a": "e4m3", **NT}),
    "tcgen05.alloc.exclusive.cta_group::2": ("sm107", (256, 256, 256), {"a": "nvfp4", "cluster": (2, 1)}),
    "tcgen05.mma.sp.kind::i8": ("sm100", (128, 32, 128), {"a": "s8", **SPARSE}),
}


@pytest.mark.parametrize("form", KERNELS)
def test_a_kernel_with_that_form_is_right(chip, form):
    arch, tile, request = KERNELS[form]
    prove(chip, {"arch": arch, "tile": tile, **request}, (100, 48, 300))
    if chip.simulates(arch):
        assert form in vouching.forms(chip.forms)
