"""Failures that people have hit in other GEMM libraries, each cut down to one input, on running kernels."""

import pytest
import torch

import cutebuild as cb

E4M3 = torch.float8_e4m3fn


def small(*shape, device, dtype=torch.bfloat16):
    """Small integers: their products and sums are exact in any order."""
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randint(-2, 3, shape, generator=generator).to(device).to(dtype)


def product(a, b, dtype=torch.bfloat16):
    a, b = (x.dequantize(torch.float64) if isinstance(x, cb.Quantized) else x.double() for x in (a, b))
    return (a @ b).to(dtype)


def fp8_gemm(arch):
    return cb.build_gemm(arch=arch, a="e4m3", c="bf16", bias="bf16", tile=(128, 128, 128))


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_r08_empty_m_and_empty_k(chip, arch):
    with chip(arch) as device:
        gemm = fp8_gemm(arch)
        x, w = (small(rows, 256, device=device, dtype=E4M3) for rows in (32, 256))
        c, bias = small(32, 256, device=device), small(256, device=device)
        assert gemm(x[:0], w.T).shape == (0, 256)
        assert torch.equal(gemm(x[:, :0], w.T[:0], c, beta=2, bias=bias), 2 * c + bias)


@pytest.mark.parametrize("arch", ["sm90", "sm100"])
def test_r10_corners_of_larger_buffers(chip, arch):
    with chip(arch) as device:
        x = small(1024, 1024, device=device, dtype=E4M3)[:512, :512]
        w = small(1025, 1024, device=device, dtype=E4M3)[:512, :512]
        buffer = torch.full((1024, 1024), 7, dtype=torch.bfloat16, device=device)
        expected = buffer.clone()
        expected[:512, :512] = product(x, w.T)
        fp8_gemm(arch)(x, w.T, out=buffer[:512, :512])
        assert torch.equal(buffer, expected)


@pytest.mark.parametrize("name", ["a", "b", "out"])
def test_r11_an_address_one_element_in_is_refused_by_name(chip, name):
    with chip("sm90") as device:
        buffers = {x: small(64 * 64 + 8, device=device, dtype=E4M3) for x in "ab"}
        buffers["out"] = small(64 * 64 + 8, device=device)
        views = {x: buffer[int(x == name) :][: 64 * 64].view(64, 64) for x, buffer in buffers.items()}
        with pytest.raises(ValueError, match=f"^{name} starts . bytes past a 16-byte boundary"):
            fp8_gemm("sm90")(views["a"], views["b"].T, out=views["out"])


def test_r20_an_exported_kernel_takes_every_size(chip, tmp_path):
    with chip("sm90") as device:
        fp8_gemm("sm90").export(tmp_path / "gemm.cbk")
        gemm, w = cb.load(tmp_path / "gemm.cbk"), small(24, 32, device=device, dtype=E4M3)
        for m in (1, 7, 128, 1000, *[4096] * (device == "cuda")):
            x = small(m, 32, device=device, dtype=E4M3)
            assert torch.equal(gemm(x, w.T), product(x, w.T))


@pytest.mark.parametrize("warm", [True, False])
def test_r22_a_graph_replays_on_new_values(chip, warm):
    with chip("sm90", simulate=False) as device:
        gemm = fp8_gemm("sm90")
        x, w = (small(rows, 256, device=device, dtype=E4M3) for rows in (200, 264))
        if device != "cuda":
            return
        if warm:
            gemm(x, w.T)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            result = gemm(x, w.T)
        x.copy_(small(201, 256, device=device, dtype=E4M3)[1:])
        graph.replay()
        assert torch.equal(result, product(x, w.T))
