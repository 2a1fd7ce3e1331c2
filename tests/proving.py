"""Build a request and check it, on silicon or in the simulator."""

import cutebuild as cb
from cutebuild import epilogue
from cutebuild.runtime.gemm import build
from cutebuild.spec import geometry
from cutebuild.spec.plan import amend
from cutebuild.testing import assert_correct

NT = {"layout_a": "col", "layout_b": "row"}
MAINLOOPS = [
    {"arch": "sm90", "tile": (128, 64, 64), "cluster": (2, 1)},
    {"arch": "sm90", "schedule": "KernelTmaWarpSpecializedPingpong", "tile": (64, 96, 32), "cluster": (1, 1)},
    {"arch": "sm90", "mma": "warp", "tile": (64, 64, 32)},
    {"arch": "sm120", "schedule": "KernelTmaWarpSpecializedPingpong", "tile": (32, 64, 32)},
    {"arch": "sm100", "tile": (128, 64, 32), "cluster": (1, 2)},
    {
        "arch": "sm100",
        "schedule": "KernelTmaWarpSpecialized2SmSm100",
        "tile": (128, 64, 32),
        "cluster": (2, 1),
    },
]


def tagged(request):
    if "group_by" in request and "schedule" in request:
        return request | {"schedule": request["schedule"].replace("Kernel", "KernelPtrArray")}
    return request


def for_hopper(plan):
    """An older chip's kernel, instruction for instruction, compiled for sm_90a."""
    return build(amend(plan, target="sm_90a"))


def prove(chip, request, problem=None, seed=0):
    """Build a request and check it, on silicon if that is here, and else on a few simulated clusters."""
    plan = cb.select(**request)
    clusters = 3 if plan.scheduler == "stream_k" else 2  # so that there is a last wave to split
    arch = "sm90" if chip.stands_in_for(plan.arch) else plan.arch.removesuffix("f")
    with chip(arch, sms=clusters * geometry.cluster_size(plan), seed=seed, max_bytes=1 << 27):
        gemm = for_hopper(plan) if chip.stands_in_for(plan.arch) else cb.build_gemm(**request)
        assert_correct(gemm, problem, seed=seed)
    return gemm


def label(request):
    def text(value):
        if isinstance(value, epilogue.Expr):
            return f"{value.op}{value.size}"
        return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)

    words = (key if value is True else text(value) for key, value in request.items())
    return "-".join(word.replace("KernelTmaWarpSpecialized", "") for word in words)
