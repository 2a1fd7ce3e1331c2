"""Build a request and check it, on silicon or in the simulator."""

import cutebuild as cb
from cutebuild import epilogue
from cutebuild.spec import geometry
from cutebuild.testing import assert_correct


def prove(chip, request, problem=None, seed=0):
    """Build a request and check it, on silicon if that is here, and else on a few simulated clusters."""
    plan = cb.select(**request)
    clusters = 3 if plan.scheduler == "stream_k" else 2  # so that there is a last wave to split
    with chip(plan.arch, sms=clusters * geometry.cluster_size(plan), seed=seed):
        gemm = cb.build_gemm(**request)
        assert_correct(gemm, problem, seed=seed)
    return gemm


def label(request):
    def text(value):
        if isinstance(value, epilogue.Expr):
            return f"{value.op}{value.size}"
        return "x".join(map(str, value)) if isinstance(value, tuple) else str(value)

    words = (key if value is True else text(value) for key, value in request.items())
    return "-".join(word.replace("KernelTmaWarpSpecialized", "") for word in words)
