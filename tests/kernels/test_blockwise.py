"""FP8 with f32 block scales against float64, on every MMA."""

import pytest
import torch
from proving import label, prove

import cutebuild as cb
from cutebuild.collectives import TmaLoader

TMA = "KernelTmaWarpSpecialized"
DEEPSEEK = {"a": "fp8_1x128", "b": "fp8_128x128"}
REQUESTS = [
    {"schedule": f"{TMA}CooperativeFP8Blockwise", "tile": (128, 128, 128), "d": "fp8_1x128"},
    {
        "schedule": "KernelPtrArrayTmaWarpSpecializedPingpongFP8Blockwise",
        "tile": (64, 96, 128),
        "bias": "f32",
    },
    {"arch": "sm90", **DEEPSEEK, "tile": (64, 24, 128), "swap_ab": True, "split_k": 2},
    {"arch": "sm90", **DEEPSEEK, "mma": "warp", "tile": (64, 64, 128), "epilogue": "swiglu"},
    {"schedule": f"{TMA}Blockwise2SmSm100", "tile": (256, 128, 128), "d": "fp8_1x128"},
    {"schedule": f"{TMA}Blockwise1SmSm100", "b": "fp8_1x128", "tile": (64, 80, 128), "scheduler": "clc"},
    {"schedule": f"{TMA}BlockwisePingpongSm120", "tile": (64, 64, 128), "group_by": "list"},
]


@pytest.mark.parametrize(
    ("seed", "request_"), [pytest.param(*case, id=label(case[1])) for case in enumerate(REQUESTS)]
)
def test_matches_float64(chip, seed, request_):
    gemm = prove(chip, request_, seed=seed)
    assert (gemm.resources.smem_bytes, gemm.resources.spill_bytes) == (gemm.plan.smem_bytes, 0)


class PlainLoader(TmaLoader):
    """It knows nothing of f32 scales."""


@pytest.mark.parametrize("loader", [None, PlainLoader()], ids=["staged", "fetched"])
def test_a_piece_past_the_end_of_k_reads_no_scale_there(chip, loader):
    pytest.importorskip("cutlass")
    request = {"arch": "sm90", **DEEPSEEK, "tile": (64, 32, 128), "split_k": 4, "loader": loader}
    prove(chip, request, (70, 40, 256))


def test_a_scale_that_is_no_power_of_two_is_applied_as_it_is(chip):
    with chip("sm100", sms=2) as device:
        ones = torch.ones(128, 128, device=device).to(torch.float8_e4m3fn)
        a = cb.Quantized(ones, torch.ones(128, 1, device=device), "fp8_1x128", scale_layout="linear")
        b = cb.Quantized(ones, torch.full((1, 1), 0.3, device=device), "fp8_128x128", scale_layout="linear")
        torch.testing.assert_close(
            cb.linear(a, b, out_dtype=torch.float32).cpu(), torch.full((128, 128), 38.4)
        )
    refusal = cb.explain(schedule=f"{TMA}1SmMxf8f6f4Sm100", arch="sm100", **DEEPSEEK)
    assert "ue8m0" in refusal.violations[0].message
    assert refusal.fixes[0] == {"schedule": f"{TMA}Blockwise2SmSm100"}


@pytest.mark.parametrize(("format", "rows"), [("fp8_1x128", 1), ("fp8_128x128", 128)])
def test_quantize_scales_each_block_to_448(format, rows):
    torch.manual_seed(0)
    x = torch.randn(2, 130, 300) * torch.logspace(-3, 3, 300)
    x[1, :128, 128:256] = 0
    quantized = cb.quantize(x, format)
    assert quantized.scales.shape == (2, -(-130 // rows), 3)
    torch.testing.assert_close(quantized.scales[0, 0, 2], x[0, :rows, 256:].abs().max() / 448)
    assert not quantized.dequantize()[1, :128, 128:256].any()
    assert (quantized.dequantize() - x).norm() < 0.03 * x.norm()
    assert torch.equal(quantized[0][128:].dequantize(), quantized.dequantize()[0, 128:])


def test_scales_as_checkpoints_have_them():
    data, scales = torch.ones(200, 256).to(torch.float8_e4m3fn), torch.tensor([[1.0, 2], [3, 4]])
    for given in (scales, scales.view(2, 1, 2, 1), scales.bfloat16()):
        weight = cb.Quantized(data, given, "fp8_128x128", scale_layout="linear")
        assert weight.dequantize()[[0, 0, 199, 199], [0, 255, 0, 255]].tolist() == [1, 2, 3, 4]
    with pytest.raises(ValueError, match=r"1x128, which is \(200, 2\)"):
        cb.Quantized(data, scales, "fp8_1x128", scale_layout="linear")
    with pytest.raises(ValueError, match="multiples of 128"):
        weight[100:]


@pytest.mark.parametrize("order", ["columns", "rows", "unaligned"])
def test_scales_in_any_order_serve_groups_that_start_at_any_row(chip, order):
    with chip("sm90", sms=2) as device:
        torch.manual_seed(0)
        x, w = cb.quantize(torch.randn(300, 640) * torch.rand(300, 1), "fp8_1x128"), torch.randn(3, 64, 640)
        w, ends = cb.quantize(w, "fp8_128x128"), (67, 198, 300)
        assert x.scales.stride() == (1, 300)
        wanted = torch.cat(
            [a @ b.T for a, b in zip(x.dequantize().tensor_split(ends[:2]), w.dequantize(), strict=True)]
        )
        scales = x.scales.to(device)
        if order != "columns":
            scales = (
                scales.contiguous() if order == "rows" else scales.new_empty(5, 301)[:, 1:].T.copy_(scales)
            )
        x = cb.Quantized(x.data.to(device), scales, "fp8_1x128", scale_layout="linear")
        gemm = cb.build_gemm(arch="sm90", **DEEPSEEK, d="f32", group_by="m", tile=(64, 64, 128))
        found = gemm(x, w.to(device).mT, offs=torch.tensor(ends, dtype=torch.int32, device=device))
        torch.testing.assert_close(found.cpu(), wanted, atol=0.05, rtol=1e-3)
