"""Requests that other GEMM libraries have failed to build, or built wrongly."""

import re

import pytest
import torch
from proving import prove
from ptxsim import Finding, simulating

import cutebuild as cb

SM120_BYTES = 101_376


def test_r01_too_many_stages_are_refused_with_a_count_that_fits():
    request = {"arch": "sm120", "a": "e4m3", "tile": (128, 128, 128)}
    with pytest.raises(cb.IllegalConfig, match=r"13\d,\d{3}.*101,376") as refusal:
        cb.build_gemm(**request, stages=4)
    assert cb.build_gemm(**request, **refusal.value.fixes[0]).resources.smem_bytes <= SM120_BYTES


@pytest.mark.parametrize("arch", ["sm120", "sm121"])
def test_r02_r04_grouped_nvfp4_fits_and_reports_its_true_size(arch):
    gemm = cb.build_gemm(arch=arch, a="nvfp4", grouped=True, tile=(128, 256, 128))
    assert gemm.plan.smem_bytes == gemm.resources.smem_bytes <= SM120_BYTES
    assert f".target sm_{arch[2:]}a" in gemm.ptx


@pytest.mark.parametrize("arch", ["sm120", "sm121"])
def test_r03_a_tcgen05_schedule_names_its_sm120_twin(arch):
    with pytest.raises(cb.IllegalConfig, match=r"(?s)no tcgen05.*tensor memory.*Nvf4Sm120"):
        cb.build_gemm(schedule="KernelTmaWarpSpecialized2SmNvf4Sm100", arch=arch)


def test_r05_sm103_gets_a_binary_of_its_own():
    request = {"schedule": "KernelTmaWarpSpecialized2SmNvf4Sm100"}
    x = cb.quantize(torch.ones(8, 64), "nvfp4")
    assert ".target sm_103a" in cb.build_gemm(**request, arch="sm103").ptx
    with simulating("sm103"), pytest.raises(ValueError, match="built for sm_100a"):
        cb.build_gemm(**request, arch="sm100")(x, x.T)


@pytest.mark.parametrize("format", ["bf16", "f16"])
def test_r06_plain_16_bit_on_sm120(chip, format):
    prove(chip, {"arch": "sm120", "a": format}, (256, 256, 256))


@pytest.mark.parametrize("tile", [(256, 128, 256), (128, 128, 128)], ids=str)
def test_r07_a_sparse_nvfp4_tile_builds_or_names_one_that_does(tile):
    request = {"arch": "sm120", "a": "nvfp4", "sparse": True, "tile": tile}
    explanation = cb.explain(**request)
    fix = {} if explanation.legal else next(each for each in explanation.fixes if each.get("tile"))
    assert "mma.sp" in cb.build_gemm(**request | fix).ptx


def test_r15_an_f32_scale_is_not_rounded_to_a_power_of_two(chip):
    with chip("sm100") as device:
        ones = torch.ones(128, 128, device=device).to(torch.float8_e4m3fn)
        x = cb.Quantized(ones, torch.ones(128, 1, device=device), "fp8_1x128", scale_layout="linear")
        w = cb.Quantized(ones, torch.full((1, 1), 0.3, device=device), "fp8_128x128", scale_layout="linear")
        torch.testing.assert_close(cb.linear(x, w, out_dtype=torch.float32), 38.4 * ones.float())
        with pytest.raises(cb.IllegalConfig):
            cb.select(schedule="KernelTmaWarpSpecialized1SmMxf8f6f4Sm100", a=x.format, b=w.format)


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_r24_no_warp_reads_offs_before_the_previous_kernel_ends(arch):
    """The simulator would say so, as it does when any one of the waits is taken out."""
    x, w = torch.ones(8, 64, dtype=torch.bfloat16), torch.ones(2, 64, 64, dtype=torch.bfloat16)
    offs = torch.tensor([3, 8], dtype=torch.int32)
    with simulating(arch) as simulator:
        gemm = cb.build_gemm(grouped=True, tile=(128, 128, 64))
        assert torch.equal(gemm(x, w.mT, offs=offs), 64 * x)
        waits = list(re.finditer(r"griddepcontrol\.wait;", gemm.ptx))
        assert len(waits) >= 2
        for wait in waits:
            simulator.edit = lambda ptx, wait=wait: ptx[: wait.start()] + ptx[wait.end() :]
            with pytest.raises(Finding, match="griddepcontrol"):
                gemm(x, w.mT, offs=offs)
