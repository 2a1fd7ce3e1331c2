"""Failures that people have hit in other GEMM libraries, each cut down to one input, on running kernels."""

import pytest
import torch
from exact import ends, product, small

import cutebuild as cb
from cutebuild.testing.operands import DTYPES

E4M3 = torch.float8_e4m3fn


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


def test_an_operand_may_be_an_expanded_row(chip):
    with chip("sm90") as device:
        x, w = (
            small(1, 64, device=device, dtype=E4M3).expand(200, 64),
            small(24, 64, device=device, dtype=E4M3),
        )
        assert torch.equal(fp8_gemm("sm90")(x, w.T), product(x, w.T))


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


BLACKWELL = ["sm100", "sm120"]


def nvfp4(rows, k, device, global_scale=1.0):
    """Blocks of different scales, whose products still sum exactly."""
    sizes = 2.0 ** small(rows, k // 16, device="cpu").repeat_interleave(16, -1)
    values = 3 * small(rows, k, device="cpu") * sizes
    return cb.quantize(values, "nvfp4", global_scale=global_scale).to(device)


@pytest.mark.parametrize("arch", BLACKWELL)
def test_r08_r09_nvfp4_shards_and_empty_sizes(chip, arch):
    with chip(arch) as device:
        for m, n, k in ((8, 464, 256), (8, 256, 464), (0, 256, 256), (8, 256, 0)):
            x, w = nvfp4(m, k, device), nvfp4(n, k, device)
            x.data, w.data = x.data.contiguous(), w.data.contiguous()
            assert torch.equal(cb.linear(x, w), product(x, w.T))


def test_r09_r11_sizes_and_addresses_that_tma_cannot_take(chip):
    with chip("sm90") as device:
        n = 257 if chip.simulates("sm90") else 50257
        for k in (64, 27):
            x, w = small(8 * k + 1, device=device)[1:].view(8, k), small(n, k, device=device)
            logits = cb.linear(x, w)
            assert logits.is_contiguous()
            assert torch.equal(logits, product(x, w.T))


def test_r12_offsets_are_64_bit(chip):
    """Untouched pages cost nothing, so the simulator can have these sizes too."""
    with chip("sm90", max_bytes=1 << 40) as device:
        gemm = cb.build_gemm(arch="sm90", grouped=True, tile=(128, 128, 64))
        x = small(16, 64, device=device)
        w = torch.empty(64, 14336, 4096, dtype=torch.bfloat16, device=device)[:, :128, :64]
        w[-1] = small(128, 64, device=device)
        assert torch.equal(gemm(x, w.mT, offs=ends(device, *[0] * 63, 16)), product(x, w[-1].T))


def test_tensors_past_two_to_the_31_elements(chip):
    with chip("sm90", simulate=False) as device:
        x = torch.empty(2**21 + 200, 1024, dtype=torch.bfloat16, device=device)
        w = small(1024, 1024, device=device)
        x[-300:] = small(300, 1024, device=device)
        assert torch.equal(cb.linear(x, w)[-300:], product(x[-300:], w.T))


@pytest.mark.parametrize("arch", BLACKWELL)
def test_r13_padding_rows_of_scales_do_not_matter_and_ours_are_zero(chip, arch):
    with chip(arch) as device:
        x, w = nvfp4(8, 256, device), nvfp4(256, 256, device)
        is_padding = nvfp4(8, 256, device, 0.001).scales.view(torch.uint8) == 0
        for byte in (0x7F, 0x7E):
            dirty = x.scales.view(torch.uint8).masked_fill(is_padding, byte)
            assert torch.equal(
                cb.linear(cb.Quantized(x.data, dirty, "nvfp4", scale_layout="128x4"), w), product(x, w.T)
            )
        written = cb.linear(x, w, out_dtype="nvfp4", out_global_scale=1).scales.view(torch.uint8)
        assert torch.equal(written == 0, is_padding)


@pytest.mark.parametrize("arch", BLACKWELL)
def test_r14_projections_and_experts_keep_their_global_scales(chip, arch):
    with chip(arch) as device:

        def ones(rows, global_scale):
            unit = torch.ones(rows, 4, device=device).to(E4M3)
            data = torch.full((rows, 32), 0x22, dtype=torch.uint8, device=device)
            return cb.Quantized(data, unit, "nvfp4", scale_layout="linear", global_scale=global_scale)

        def fused(*scales):
            return cb.Quantized.cat([ones(128, scale) for scale in scales])

        def columns(*values):
            return torch.tensor(values, device=device).bfloat16().repeat_interleave(128, -1)

        assert torch.equal(cb.linear(ones(1, None), fused(0.5, 2)), columns([32, 128]))
        experts = cb.Quantized.stack([fused(0.5, 2, 1), fused(4, 1, 0.25)])
        result = cb.grouped_matmul(ones(2, None), experts.mT, ends(device, 1, 2))
        assert torch.equal(result, columns([32, 128, 64], [256, 64, 16]))


@pytest.mark.parametrize("arch", BLACKWELL)
def test_r16_an_nvfp4_output_keeps_zeros_and_saturates(chip, arch):
    with chip(arch) as device:
        x, w = nvfp4(8, 256, device), nvfp4(256, 256, device)
        w.data[16:32] = 0
        x.data[3] = 0
        exact = product(x, w.T, torch.float32)
        calibrated = exact.abs().max() / 10
        result = cb.linear(x, w, out_dtype="nvfp4", out_global_scale=calibrated / 2688)
        values, is_zero = result.dequantize(), exact == 0
        assert torch.equal(result.scales.float().isnan(), torch.zeros_like(result.scales, dtype=torch.bool))
        assert torch.equal(values[is_zero], exact[is_zero])
        torch.testing.assert_close(values.abs().max(), calibrated)


def test_r17_empty_groups(chip):
    with chip("sm90") as device:
        ones = torch.ones(32, 32, dtype=torch.bfloat16, device=device)
        weights = torch.stack([(expert + 1) * ones[:8, :16] for expert in range(3)])
        result = cb.grouped_matmul(ones[:8, :16], weights.mT, ends(device, 3, 3, 8))
        assert torch.equal(result, torch.cat([16 * ones[:3, :8], 48 * ones[:5, :8]]))
        gemm = cb.build_gemm(arch="sm90", group_by="k", layout_a="col", layout_b="row", tile=(128, 128, 64))
        out = torch.full((3, 32, 32), torch.nan, dtype=torch.bfloat16, device=device)
        gemm(ones.T, ones, offs=ends(device, 8, 8, 32), out=out)
        assert torch.equal(out, torch.stack([8 * ones, 0 * ones, 24 * ones]))


def test_r18_rows_past_the_last_group_forward_and_backward(chip):
    with chip("sm90") as device:
        x, w = small(256, 64, device=device), small(2, 32, 64, device=device).requires_grad_()
        x[100:] = torch.nan
        result = cb.grouped_matmul(x.requires_grad_(), w.mT, ends(device, 40, 100))
        expected = torch.cat(
            [product(x[:40], w[0].T), product(x[40:100], w[1].T), torch.zeros_like(result[100:])]
        )
        assert torch.equal(result, expected)
        grad = small(256, 32, device=device)
        assert all(map(torch.equal, *(torch.autograd.grad(y, (x, w), grad) for y in (result, expected))))


@pytest.mark.parametrize(
    "request_", [{"split_k": 4, "reduction": "global"}, {"scheduler": "stream_k"}], ids=str
)
def test_r21_a_captured_workspace_outlives_larger_calls_and_other_streams(chip, request_):
    with chip("sm90", simulate=False) as device:
        gemm = cb.build_gemm(arch="sm90", tile=(128, 128, 64), d="f32", **request_)
        if device != "cuda":
            return
        x, w = small(8192, 2048, device=device), small(4096, 2048, device=device)
        expected, graphs, results = product(x, w.T, torch.float32), [torch.cuda.CUDAGraph() for _ in "12"], []
        for graph in graphs:
            with torch.cuda.graph(graph):
                results.append(gemm(x[:256], w[:256].T))
        assert torch.equal(gemm(x, w.T), expected)
        torch.cuda.empty_cache()
        streams = [torch.cuda.Stream() for _ in graphs]
        for _ in range(5):
            for graph, stream, result in zip(graphs, streams, results[:2], strict=True):
                with torch.cuda.stream(stream):
                    result.fill_(torch.nan)
                    graph.replay()
                    results.append(gemm(x[:256], w[:256].T))
        torch.cuda.synchronize()
        assert all(torch.equal(result, expected[:256, :256]) for result in results)


@pytest.mark.parametrize(("arch", "format"), [("sm90", "bf16"), ("sm100", "nvfp4")])
def test_r25_a_row_can_be_independent_of_its_batch(chip, arch, format):
    m, n, k = (200, 128, 2048) if chip.simulates(arch) else (1024, 4096, 4096)
    with chip(arch) as device:
        torch.manual_seed(0)
        x, w = (torch.randn(rows, k, device=device).bfloat16() for rows in (m, n))
        x, w = (x, w) if format == "bf16" else (cb.quantize(x, format), cb.quantize(w, format))
        options = {"batch_invariant": True, "out_dtype": torch.float32}
        alone, *batched = (cb.linear(x[:rows], w, **options)[0] for rows in (1, 33, m))
        assert all(torch.equal(alone, row) for row in batched)


def test_operators_replay_in_a_graph_and_under_inductor(chip):
    with chip("sm90", simulate=False) as device:
        x, w, experts = (
            small(100, 27, device=device),
            small(64, 27, device=device),
            small(2, 64, 40, device=device),
        )
        offs = ends(device, 30, 100)

        def layers(x):
            return cb.grouped_matmul(cb.linear(x, w, None, "relu"), experts, offs)

        def expected(cut):
            hidden = product(x, w.T).relu()
            return torch.cat([product(hidden[:cut], experts[0]), product(hidden[cut:], experts[1])])

        assert torch.equal(layers(x), expected(30))
        if device == "cuda":
            assert torch.equal(torch.compile(layers, fullgraph=True)(x), expected(30))
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                result = layers(x)
            x.neg_()
            offs[0] = 77
            graph.replay()
            assert torch.equal(result, expected(77))


def test_what_a_call_keeps_stays_out_of_the_compilers_graph_pool(chip, monkeypatch):
    with chip("sm90", simulate=False) as device:
        gemm = cb.build_gemm(arch="sm90", tile=(128, 128, 64), split_k=2, reduction="global", bias="f32")
        if device != "cuda":
            return
        monkeypatch.setattr("cutebuild.runtime.workspace._constants", {})
        layer = torch.library.custom_op(
            "tests::layer", lambda x: gemm(x, x.T), mutates_args=(), schema="(Tensor x) -> Tensor"
        )
        layer.register_fake(lambda x: x.new_empty(len(x), len(x)))
        compiled = torch.compile(lambda x: layer(x).neg(), mode="reduce-overhead", fullgraph=True)
        for turn in range(4):  # a warm-up, the recording, and replays
            x = small(128, 256, device=device).roll(turn, 0)
            assert torch.equal(compiled(x), -product(x, x.T))


@pytest.mark.parametrize(
    "request_",
    [
        {"arch": "sm90", "c": "f32"},
        {"arch": "sm100", "c": "bf16"},
        {"arch": "sm120", "c": "f16", "layout_d": "col"},
    ],
    ids=lambda request: request["arch"],
)
def test_f13_c_may_be_the_output(chip, request_):
    with chip(request_["arch"]) as device:
        gemm, x = cb.build_gemm(**request_, d=request_["c"]), small(128, 128, device=device)
        c = small(128, 128, device=device, dtype=DTYPES[request_["c"]]).flip(0)
        c = c.T if "layout_d" in request_ else c
        expected = (product(x, x.T, torch.float64) + c).to(c.dtype)
        assert torch.equal(gemm(x, x.T, c, out=c, beta=1), expected)


@pytest.mark.parametrize(
    ("arch", "x_format", "w_format"),
    [
        ("sm100", "nvfp4", "nvfp4"),
        ("sm120", "mxfp8", "mxfp8"),
        ("sm90", None, "nvfp4"),
        ("sm90", "fp8_1x128", "fp8_128x128"),
    ],
)
def test_r45_gate_and_up_need_not_fill_their_tiles_of_scales(chip, arch, x_format, w_format):
    with chip(arch) as device:
        torch.manual_seed(0)
        x, w = torch.randn(9, 128).bfloat16(), torch.randn(352, 128) * torch.rand(352, 1) / 4
        x, w = (cb.quantize(x, x_format) if x_format else x).to(device), cb.quantize(w, w_format).to(device)
        gate, up = product(x, w.T, torch.float32).chunk(2, -1)
        for _ in range(2):
            result = cb.linear(x, w, None, "swiglu", out_dtype=torch.float32)
            torch.testing.assert_close(result, torch.nn.functional.silu(gate) * up, rtol=2e-3, atol=1e-2)
