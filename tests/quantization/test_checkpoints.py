"""Checkpoints as their producers write them."""

import json

import pytest
import torch
from abi_machine import following_the_abi
from safetensors.torch import save_file

import cutebuild as cb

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
        ({"up.weight": torch.ones(8, 64, dtype=torch.int8), "up.weight_scale": torch.ones(8, 1)}, "scale_b"),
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
