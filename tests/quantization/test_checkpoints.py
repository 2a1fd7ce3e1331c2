"""Checkpoints with no configuration, in their producers' conventions; and their files."""

import json
import pickle
from unittest import mock

import pytest
import safetensors
import torch
from abi_machine import following_the_abi
from safetensors.torch import save_file

import cutebuild as cb
from cutebuild.spec import spelling

E4M3 = torch.float8_e4m3fn
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def random_bytes(*shape, low=0, high=256):
    return torch.randint(low, high, shape, dtype=torch.uint8)


def fp4_values(data):
    return FP4[torch.stack([data & 15, data >> 4], -1).flatten(-2).long()]


def nvfp4_layer(producer, name, rows, scale):
    """Its tensors, and its values."""
    data, scales = random_bytes(rows, 32), random_bytes(rows, 4, low=40, high=80).view(E4M3)
    if producer == "modelopt":
        own = {"weight": data, "weight_scale_2": torch.tensor(scale), "input_scale": torch.tensor(4 * scale)}
    else:
        own = {"weight_packed": data, "weight_global_scale": torch.tensor([1 / scale])}
        own["input_global_scale"] = torch.tensor([0.25 / scale])
    values = fp4_values(data) * scales.float().repeat_interleave(16, -1) * scale
    return {f"{name}.{key}": x for key, x in {**own, "weight_scale": scales}.items()}, values


def saved(folder, tensors):
    save_file(tensors, folder / "model.safetensors")
    return cb.Checkpoint(folder)


@pytest.mark.parametrize("producer", ["modelopt", "compressed-tensors"])
def test_nvfp4_from_shards_with_fused_projections(tmp_path, producer):
    (gate, gate_values), (up, up_values) = (
        nvfp4_layer(producer, "gate", 24, 0.5),
        nvfp4_layer(producer, "up", 40, 2.0),
    )
    tensors = gate | up
    homes = {name: f"part {i % 2}.safetensors" for i, name in enumerate(tensors)}
    for home in set(homes.values()):
        save_file({name: x for name, x in tensors.items() if homes[name] == home}, tmp_path / home)
    for with_index in (False, True):
        if with_index:
            (tmp_path / "model.safetensors.index.json").write_text(
                json.dumps({"weight_map": homes}), "utf-8-sig"
            )
        checkpoint = cb.Checkpoint(str(tmp_path))
        assert torch.equal(checkpoint.weight("gate.weight").dequantize(), gate_values)
        assert torch.equal(checkpoint.weight("gate", "up").dequantize(), torch.cat([gate_values, up_values]))
        assert (checkpoint.input_scale("gate"), checkpoint.input_scale("gate", "up")) == (2, 8)


@pytest.mark.parametrize(("name", "joint"), [("experts.gate_up_proj", "_"), ("mlp.mlp1_weight", ".")])
def test_gpt_oss_experts(tmp_path, name, joint):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    blocks, scales = random_bytes(3, 20, 5, 16), random_bytes(3, 20, 5, low=120, high=130)
    weight = saved(tmp_path, {f"{name}{joint}blocks": blocks, f"{name}{joint}scales": scales}).weight(name)
    assert weight.format == "mxfp4"
    assert torch.equal(weight.T.dequantize(), convert_moe_packed_tensors(blocks, scales).float())


@pytest.mark.parametrize("format", ["mxfp4", "mxfp6_e2m3", "mxfp8"])
def test_mx_formats_are_told_apart(tmp_path, format):
    source = cb.quantize(torch.randn(8, 128), format)
    data = {"w.weight" if format == "mxfp8" else "w.weight_packed": source.data}
    weight = saved(tmp_path, data | {"w.weight_scale": source.scales_as("linear").view(torch.uint8)}).weight(
        "w"
    )
    assert weight.format == format
    assert torch.equal(weight.dequantize(), source.dequantize())


@pytest.mark.parametrize(("name", "shape"), [("weight_scale_inv", (2, 3)), ("weight_scale", (2, 1, 3, 1))])
def test_blockwise_fp8_multiplies_and_has_partial_blocks(tmp_path, name, shape):
    data, scales = torch.randn(130, 272).to(E4M3), torch.rand(2, 3)
    weight = saved(tmp_path, {"w.weight": data, f"w.{name}": scales.view(shape)}).weight("w")
    assert torch.equal(weight.dequantize(), data.float() * scales.kron(torch.ones(128, 128))[:130, :272])


@pytest.mark.parametrize("shape", [(), (1,), (8, 1)], ids=str)
def test_fp8_with_a_scale_for_the_tensor_or_each_channel(tmp_path, shape):
    data, scales = torch.randint(-3, 4, (8, 32)).to(E4M3), torch.randint(1, 5, shape).bfloat16()
    weight = saved(tmp_path, {"w.weight": data, "w.weight_scale": scales}).weight("w")
    x = cb.Quantized(data[:5], None, "e4m3", global_scale=torch.arange(1.0, 6))
    with following_the_abi("sm90"):
        result = cb.linear(x, weight, scale_a=0.5, out_dtype=torch.float32)
    assert torch.equal(result, 0.5 * x.dequantize() @ (data.float() * scales).T)


@pytest.mark.parametrize("producer", ["modelopt", "compressed-tensors"])
def test_a_missing_tensor_is_named(tmp_path, producer):
    tensors, _ = nvfp4_layer(producer, "mlp.up", 8, 1.0)
    for lost in (name for name in tensors if "scale" in name):
        checkpoint = saved(tmp_path, {name: x for name, x in tensors.items() if name != lost})
        with pytest.raises(ValueError, match=f"has no tensor '{lost}'"):
            checkpoint.weight("mlp.up"), checkpoint.input_scale("mlp.up")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"up.weight_scale": random_bytes(128, 4).view(E4M3)}, r"up in .*scales have shape \(128, 4\)"),
        ({"up.weight_scale_2": torch.zeros(())}, "up.weight_scale_2 .* positive and finite"),
        ({"up.weight": torch.ones(8, 64)}, "torch.float32, not quantised"),
        ({"up.weight_zero_point": torch.ones(8, 4)}, "zero points"),
        ({"up.weight_g_idx": torch.arange(64) % 4}, "reordered groups"),
        ({"up.weight_g_idx": (torch.arange(64) // 8).clamp(max=3)}, "reordered groups"),
        ({"up.weight_scale": torch.full((8, 4), 0x7F, dtype=torch.uint8).view(E4M3)}, "not finite"),
        ({"up.weight_scale": torch.full((8, 4), -1.0).to(E4M3)}, "negative"),
        ({"up.weight_shape": torch.tensor([8, 60])}, r"weight_shape is \[8, 60\]"),
        ({"up.weight_global_scale": torch.ones(1)}, "'weight_global_scale'"),
        ({"up.weight_scale_inv": random_bytes(8, 4, high=80).view(E4M3)}, "'weight_scale'"),
        ({"up.lora_A.weight": torch.ones(2, 64)}, "'lora_A.weight'"),
        ({"up.svdquant_lora_a": torch.ones(2, 64)}, "'svdquant_lora_a'"),
        ({"up.weight": torch.ones(8, 64), "up.pre_quant_scale": torch.ones(64)}, "tensor.*pre_quant_scale"),
    ],
)
def test_what_is_not_understood_is_refused(tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        saved(tmp_path, nvfp4_layer("modelopt", "up", 8, 1.0)[0] | changes).weight("up")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda whole: whole[:-1], "cut short"),
        (lambda whole: whole[:20], "cut short"),
        (lambda whole: b"", "cut short"),
        (lambda whole: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(tmp_path, damage, message):
    saved(tmp_path, nvfp4_layer("modelopt", "up", 8, 1.0)[0])
    (path := tmp_path / "model.safetensors").write_bytes(damage(path.read_bytes()))
    with pytest.raises(ValueError, match=rf"model\.safetensors .*{message}"):
        cb.Checkpoint(tmp_path)


def test_a_missing_file_is_named(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no \.safetensors files"):
        cb.Checkpoint(tmp_path)
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"up.weight": "two.safetensors"}}')
    with pytest.raises(FileNotFoundError, match=r"two\.safetensors"):
        cb.Checkpoint(tmp_path).weight("up")


@pytest.mark.parametrize("groups", [torch.full((64,), -1), torch.arange(64) // 16], ids=["unset", "in order"])
def test_zero_points_and_groups_that_change_nothing_are_passed_over(tmp_path, groups):
    tensors, values = nvfp4_layer("compressed-tensors", "up", 8, 1.0)
    tensors |= {"up.weight_zero_point": torch.zeros(8, 4).to(E4M3), "up.weight_g_idx": groups}
    assert torch.equal(saved(tmp_path, tensors).weight("up").dequantize(), values)


def test_what_is_beside_the_product_is_passed_over(tmp_path):
    tensors, values = nvfp4_layer("modelopt", "k_proj", 8, 1.0)
    tensors |= {f"k_proj{x}": torch.ones(8) for x in (".bias", ".k_scale", "_norm.weight", "2.other")}
    assert torch.equal(saved(tmp_path, tensors).weight("k_proj").dequantize(), values)


@pytest.mark.parametrize(
    "config",
    [None, {}, {"expert_dtype": "fp4"}],
    ids=["no configuration", "the first release", "with expert_dtype"],
)
@pytest.mark.parametrize("pairs", [torch.int8, torch.float4_e2m1fn_x2], ids=str)
def test_deepseek_v4(tmp_path, config, pairs):
    if config is not None:
        fp8 = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [128, 128]}
        (tmp_path / "config.json").write_text(json.dumps(config | {"quantization_config": fp8}))
    dense, experts = torch.randn(130, 256).to(E4M3), random_bytes(24, 128)
    blocks, groups = random_bytes(2, 2, low=115, high=130), random_bytes(24, 8, low=115, high=130)
    powers = 2 ** (blocks - 127.0)
    tensors = {
        **{"shared_experts.w1.weight": dense, "shared_experts.w1.scale": blocks.view(torch.float8_e8m0fnu)},
        **{"base.w1.weight": dense.clone(), "base.w1.scale": powers},
        **{
            "experts.0.w1.weight": experts.view(pairs),
            "experts.0.w1.scale": groups.view(torch.float8_e8m0fnu),
        },
    }
    checkpoint = saved(tmp_path, tensors)
    for name in ("shared_experts.w1", "base.w1"):
        weight = checkpoint.weight(name)
        assert weight.format == "fp8_128x128"
        assert torch.equal(weight.dequantize(), dense.float() * powers.kron(torch.ones(128, 128))[:130])
    values = fp4_values(experts) * (2 ** (groups - 127.0)).repeat_interleave(32, -1)
    assert checkpoint.weight("experts.0.w1").format == "mxfp4"
    assert torch.equal(checkpoint.weight("experts.0.w1").dequantize(), values)


def gate_and_up(folder, format, rows=176):
    """A checkpoint, and the values of its two layers."""
    tensors, values = {}, []
    for name, size in (("gate", 0.05), ("up", 0.2)):
        source = cb.quantize(size * torch.randn(rows, 256), format)
        scales = source.scales_as("linear")
        parts = {"weight": source.data, "weight_scale": scales, "weight_scale_2": source.global_scale}
        tensors |= {f"{name}.{key}": x.contiguous() for key, x in parts.items() if x is not None}
        values.append(source.dequantize())
    return saved(folder, tensors), *values


@pytest.mark.parametrize("format", ["nvfp4", "mxfp4", "mxfp8", "fp8_128x128"])
@pytest.mark.parametrize("rows", [176, 128])
def test_halves_of_any_length_are_joined(tmp_path, format, rows):
    checkpoint, gate, up = gate_and_up(tmp_path, format, rows)
    weight = checkpoint.weight("gate", "up")
    assert weight.format == ("fp8_1x128" if (format, rows) == ("fp8_128x128", 176) else format)
    assert torch.equal(weight.dequantize(), torch.cat([gate, up]))


@pytest.mark.parametrize(("format", "of_input"), [("nvfp4", "nvfp4"), ("fp8_128x128", "fp8_1x128")])
def test_joined_halves_of_176_rows_compute_swiglu(chip, tmp_path, format, of_input):
    checkpoint, gate, up = gate_and_up(tmp_path, format)
    x = cb.quantize(torch.randn(8, 256), of_input)
    with chip("sm100") as device:
        weight = checkpoint.weight("gate", "up").to(device)
        y = cb.linear(x.to(device), weight, activation="swiglu", out_dtype=torch.float32).cpu()
    answer = torch.nn.functional.silu(x.dequantize() @ gate.T) * (x.dequantize() @ up.T)
    torch.testing.assert_close(y, answer, rtol=0.01, atol=0.01)


def test_layers_with_inputs_of_their_own_are_not_joined(tmp_path):
    tensors = {key: x for name in "qkv" for key, x in nvfp4_layer("modelopt", name, 8, 1.0)[0].items()}
    factors = {
        f"{name}.pre_quant_scale": torch.full((64,), x)
        for name, x in zip("qkv", (2.0, 2.0, 3.0), strict=True)
    }
    checkpoint = saved(tmp_path, tensors | factors)
    assert checkpoint.weight("q", "k", handled="pre_quant_scale").shape == (16, 64)
    with pytest.raises(ValueError, match=r"k and v differ in pre_quant_scale.*read each alone"):
        checkpoint.weight("k", "v", handled="pre_quant_scale")
    assert checkpoint.weight("v", handled="pre_quant_scale").shape == (8, 64)


def test_a_shard_with_a_part_of_a_layer_asks_for_the_folder(tmp_path):
    tensors, values = nvfp4_layer("modelopt", "up", 8, 1.0)
    save_file(tensors, tmp_path / "1.safetensors")
    save_file({"up.weight_zero_point": torch.zeros(8, 4)}, tmp_path / "2.safetensors")
    homes = dict.fromkeys(tensors, "1.safetensors") | {"up.weight_zero_point": "2.safetensors"}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    with pytest.raises(ValueError, match=r"up\.weight_zero_point' is in another shard") as refusal:
        cb.Checkpoint(tmp_path / "1.safetensors").weight("up")
    folder = str(refusal.value).split("open the folder, ")[1]
    assert torch.equal(cb.Checkpoint(folder).weight("up").dequantize(), values)


def test_a_tensor_is_the_callers_own(tmp_path):
    tensors, values = nvfp4_layer("modelopt", "up", 8, 1.0)
    checkpoint = saved(tmp_path, tensors)
    checkpoint.tensor("up.weight").zero_()
    checkpoint.weight("up").data.zero_()
    for each in (checkpoint, pickle.loads(pickle.dumps(checkpoint))):
        assert torch.equal(each.weight("up").dequantize(), values)


def test_a_file_that_changes_asks_for_a_new_checkpoint(tmp_path):
    checkpoint = saved(tmp_path, nvfp4_layer("modelopt", "up", 80, 1.0)[0])
    tensors, values = nvfp4_layer("modelopt", "up", 8, 1.0)
    again = saved(tmp_path, tensors)
    with pytest.raises(ValueError, match="has changed since it was opened: make a new Checkpoint"):
        checkpoint.weight("up")
    assert torch.equal(again.weight("up").dequantize(), values)


def test_a_thousand_layers_take_linear_work(tmp_path, monkeypatch):
    """Opening a file reads every tensor's entry, and so may a search for a misspelt name."""
    names = [f"model.layers.{i}.up" for i in range(1000)]
    layers = {name: {"quant_algo": "NVFP4", "group_size": 16} for name in names}
    config = {"quantization": {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(config))
    tensors = {key: x for name in names for key, x in nvfp4_layer("modelopt", name, 1, 1.0)[0].items()}
    save_file(tensors, tmp_path / "model.safetensors")
    counted = {}
    for module, name in ((safetensors, "safe_open"), (json, "loads"), (spelling, "get_close_matches")):
        counted[name] = mock.Mock(wraps=getattr(module, name))
        monkeypatch.setattr(module, name, counted[name])
    checkpoint = cb.Checkpoint(tmp_path)
    for name in names:
        assert checkpoint.weight(name).shape == (1, 64) and checkpoint.input_scale(name) == 4
    for name in names[::50]:
        with pytest.raises(ValueError, match=rf"the nearest is '{name}\.weight'"):
            checkpoint.tensor(f"{name}.weigt")
    assert counted["safe_open"].call_count == counted["loads"].call_count == 1
    assert max(len(call.args[1]) for call in counted["get_close_matches"].call_args_list) <= 16
