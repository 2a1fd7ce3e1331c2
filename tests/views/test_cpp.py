"""`Plan.to_cpp` compiles against the CUTLASS headers that the nvidia-cutlass package ships."""

import shutil
import subprocess
from importlib.metadata import distribution

import pytest
from proving import label

import cutebuild as cb
from cutebuild.spec.arch import CHIPS

REQUESTS = [
    {"arch": "sm90", "a": "bf16", "bias": "bf16", "epilogue": "gelu"},
    {"arch": "sm90", "a": "e4m3", "d": "f16", "schedule": "KernelTmaWarpSpecializedPingpongFP8FastAccum"},
    {"arch": "sm90", "a": "f16", "sparse": True},
    {"arch": "sm90", "a": "fp8_1x128", "b": "fp8_128x128"},
    {"arch": "sm90", "a": "bf16", "grouped": True},
    {"arch": "sm100", "a": "tf32", "layout_a": "col", "c": "f32", "scheduler": "stream_k"},
    {"arch": "sm100", "a": "s8", "tile": (64, 64, 128), "epilogue_schedule": "NoSmemWarpSpecialized1Sm"},
    {"arch": "sm100", "a": "e2m1", "b": "e3m2", "swap_ab": True},
    {"arch": "sm100", "a": "nvfp4", "epilogue": "relu"},
    {"arch": "sm100", "a": "mxfp8", "b": "mxfp4", "grouped": True},
    {"arch": "sm100", "a": "nvfp4", "sparse": True},
    {"arch": "sm100", "a": "fp8_1x128", "b": "fp8_128x128"},
    {"arch": "sm103", "a": "nvfp4"},
    {"arch": "sm120", "a": "e4m3"},
    {"arch": "sm120", "a": "mxfp4"},
    {"arch": "sm120", "a": "mxfp8", "sparse": True},
]


@pytest.mark.sweep
@pytest.mark.parametrize("request_", REQUESTS, ids=label)
def test_the_declaration_compiles(tmp_path, request_):
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path="/usr/local/cuda/bin")
    if not nvcc:
        pytest.skip("needs nvcc")
    plan, source = cb.select(**request_), tmp_path / "kernel.cu"
    fits = f"static_assert(sizeof(Kernel::SharedStorage) <= {CHIPS[plan.arch].smem_bytes});"
    source.write_text(f"{plan.to_cpp()}\n{fits}\n")
    include = distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    flags = ["-std=c++17", "--expt-relaxed-constexpr", f"-arch={plan.target}", f"-I{include}", "-ptx"]
    result = subprocess.run([nvcc, *flags, source], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, "\n".join(x[-400:] for x in result.stderr.splitlines() if "error" in x)
