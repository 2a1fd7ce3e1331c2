"""Checkpoints that the producers' own code wrote, as they are and with their configurations changed."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from abi_machine import following_the_abi
from safetensors.torch import load_file, save_file

import cutebuild as cb

PRODUCED = Path(__file__).parent / "produced"
GATE, UP, DOWN = (f"model.layers.0.mlp.{x}_proj" for x in ("gate", "up", "down"))
FORMATS = {
    "compressed_tensors": {
        **{"nvfp4": "nvfp4", "mxfp4": "mxfp4", "mxfp6a16": "mxfp6_e2m3", "mxfp8": "mxfp8"},
        **{"fp8": "e4m3", "fp8_dynamic": "e4m3", "fp8_block": "fp8_128x128", "mixed": "mxfp6_e2m3"},
        **{"w4a16": "int4", "w4a16_32": "int4_32", "w4a16_channel": "s4", "w4afp8": "int4"},
        **dict.fromkeys(("w8a8", "w8a8_static", "w8a8_asym", "w8a16_channel"), "s8"),
        **{"w4a16_asym": "int4_zp", "w4a16_asym_48": "int4_zp_48", "w4a16_asym_channel": "int4_zp_row"},
        **{"w8a16": "int8_128", "w8a16_asym_16": "int8_zp_16"},
    },
    "modelopt": {
        **dict.fromkeys(("nvfp4", "nvfp4_awq", "nvfp4_fp8"), "nvfp4"),
        **{"mxfp4": "mxfp4", "mxfp8": "mxfp8", "fp8": "e4m3", "fp8_channel": "e4m3"},
        **{"fp8_block": "fp8_128x128", "int8": "s8", "int4": "int4_f16"},
    },
    "quark": {
        **{x: x for x in ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2")},
        **{"fp8": "e4m3", "ptpc_fp8": "e4m3", "int8": "s8"},
    },
    "transformers": {"ue8m0": "fp8_128x128", "ue8m0_32x32": "mxfp8"},
}
LOADED = {f"{producer}-{case}": x for producer, cases in FORMATS.items() for case, x in cases.items()}
REFUSED = {
    "compressed_tensors-w3a16": "num_bits=3",
}
ASKED = {
    "compressed_tensors-rotated": ("transform_config", "R_input.weight"),
    "modelopt-int8_smoothed": ("pre_quant_scale",),
    "modelopt-swizzled": ("enable_swizzle_layout",),
}


def has_its_values(weight, case):
    """As the producer's own code dequantises it, which may round to bf16."""
    sums = torch.tensor(json.loads((PRODUCED / case / "sums.json").read_text()), dtype=torch.float64)
    if weight.shape[0] != len(sums):
        return False
    ours = weight.dequantize(torch.float64) @ torch.arange(weight.shape[1]).double().cos()
    return (ours - sums).norm() < 0.004 * sums.norm()


def remedies(checkpoint, layer, *names):
    """Each set of keywords that the refusal offers."""
    with pytest.raises(ValueError) as refusal:
        checkpoint.weight(layer)
    message, found = str(refusal.value), [{}]
    assert all(name in message for name in names), message
    if ", pass " not in message:
        return []
    for choice in message.split(", pass ")[1].split(", and "):
        pairs = [option.split("=") for option in choice.split(" or ")]
        found = [each | {key: ast.literal_eval(value)} for each in found for key, value in pairs]
    return found


def changed(folder, case, path=None, value=None):
    """A copy with one setting of its quantization_config changed; with no path, one with no configuration."""
    shutil.copy(PRODUCED / case / "model.safetensors", folder)
    if path:
        config = json.loads((PRODUCED / case / "config.json").read_text())
        *parents, key = path.replace("GROUP", "config_groups/group_0").split("/")
        part = config["quantization_config"]
        for parent in parents:
            part = part[parent]
        part[key] = value
        (folder / "config.json").write_text(json.dumps(config))
    return cb.Checkpoint(folder)


def test_every_folder_is_tested():
    assert {x.name for x in PRODUCED.glob("*-*")} == {*LOADED, *REFUSED, *ASKED}


@pytest.mark.parametrize("case", LOADED)
def test_a_weight_has_its_producers_values(case):
    for path in (PRODUCED / case, PRODUCED / case / "model.safetensors"):
        weight = cb.Checkpoint(path).weight(GATE)
        assert weight.format == LOADED[case]
        assert has_its_values(weight, case)


@pytest.mark.parametrize("case", REFUSED)
def test_what_no_format_holds_is_refused_by_its_setting(case):
    for format in (None, "int4", "s4"):
        with pytest.raises(ValueError, match=None if format else REFUSED[case]):
            cb.Checkpoint(PRODUCED / case).weight(GATE, format=format)


@pytest.mark.parametrize("case", ASKED)
def test_the_remedy_gives_the_producers_values(case):
    checkpoint = cb.Checkpoint(PRODUCED / case)
    weights = [checkpoint.weight(GATE, **keywords) for keywords in remedies(checkpoint, GATE, *ASKED[case])]
    assert sum(bool(has_its_values(weight, case)) for weight in weights) == 1


@pytest.mark.parametrize("case", [*LOADED, *REFUSED])
def test_without_its_configuration_it_is_right_or_refused(tmp_path, case):
    checkpoint = changed(tmp_path, case)
    if case in (*REFUSED, "modelopt-int4"):
        assert remedies(checkpoint, GATE) == []
    elif case.startswith("quark-mxfp6") or case.endswith(("w4afp8", "32x32", "nvfp4_fp8")):
        offered = [checkpoint.weight(GATE, **keywords) for keywords in remedies(checkpoint, GATE)]
        right = [weight.format for weight in offered if has_its_values(weight, case)]
        assert right[:1] == ([] if case.endswith(("32x32", "nvfp4_fp8")) else [LOADED[case]])
    else:
        assert has_its_values(checkpoint.weight(GATE), case)


def test_awq_scales_the_input_as_the_message_says(chip):
    checkpoint = cb.Checkpoint(PRODUCED / "modelopt-nvfp4_awq")
    with pytest.raises(ValueError, match="its input must be multiplied by") as refusal:
        checkpoint.weight(DOWN)
    factors = checkpoint.tensor(re.search(r"tensor\('(.*?)'\)", str(refusal.value))[1])
    (keywords,) = remedies(checkpoint, DOWN)
    with chip("sm90") as device:
        x, weight = torch.eye(32).bfloat16() * factors, checkpoint.weight(DOWN, **keywords)
        y = cb.linear(x.to(device), weight.to(device)).cpu()
    original = load_file(PRODUCED / "modelopt-int8_smoothed" / "model.safetensors")
    answer = original[f"{DOWN}.weight"]
    assert chip.build_only or (y.T - answer).norm() < 0.12 * answer.norm()


@pytest.mark.parametrize(
    "case",
    [
        "w4a16_asym",
        "w4a16_asym_48",
        "w4a16_asym_channel",
        "w8a16",
        "w8a16_asym_16",
        "w8a16_channel",
        "fp8_block",
    ],
)
def test_a_weight_multiplies_bf16(case):
    weight = cb.Checkpoint(PRODUCED / f"compressed_tensors-{case}").weight(GATE)
    x = torch.arange(weight.shape[1]).cos().bfloat16()
    with following_the_abi("sm90"):
        y = cb.linear(x, weight)
    sums = torch.tensor(json.loads((PRODUCED / f"compressed_tensors-{case}" / "sums.json").read_text()))
    assert y.dtype == torch.bfloat16 and (y - sums).norm() < 0.01 * sums.norm()


def test_zero_points_are_neither_dropped_nor_assumed(tmp_path):
    case = "compressed_tensors-w4a16_asym"
    with pytest.raises(ValueError, match="it has zero points in weight_zero_point"):
        cb.Checkpoint(PRODUCED / case).weight(GATE, format="int4")
    with pytest.raises(ValueError, match="it has zero points in weight_zero_point"):
        changed(tmp_path, case, "GROUP/weights/symmetric", True).weight(GATE)
    with pytest.raises(ValueError, match="it has no weight_zero_point"):
        changed(tmp_path, "compressed_tensors-w4a16", "GROUP/weights/symmetric", False).weight(GATE)


def test_each_layer_has_its_own_format():
    checkpoint = cb.Checkpoint(PRODUCED / "compressed_tensors-mixed")
    with pytest.raises(ValueError, match=r"gate_proj is mxfp6_e2m3.*up_proj is e4m3.*read each alone"):
        checkpoint.weight(GATE, UP)
    assert [checkpoint.weight(x).format for x in (GATE, UP)] == ["mxfp6_e2m3", "e4m3"]


@pytest.mark.parametrize(("case", "largest"), [("nvfp4", 2688), ("fp8", 448), ("w8a8_static", 127.5)])
def test_an_input_scale_is_the_calibrated_one(case, largest):
    scale = cb.Checkpoint(PRODUCED / f"compressed_tensors-{case}").input_scale(GATE)
    assert float(scale) == pytest.approx(3 / largest, rel=0.005)


@pytest.mark.parametrize("case", ["compressed_tensors-w8a8_static", "quark-int8", "compressed_tensors-fp8"])
def test_a_calibrated_layer_computes(chip, case):
    with chip("sm90") as device:
        checkpoint = cb.Checkpoint(PRODUCED / case, device)
        weight, x = checkpoint.weight(GATE), torch.randn(5, 128).clamp(-2, 2).to(device)
        narrow = cb.quantize(x, weight.format, global_scale=checkpoint.input_scale(GATE))
        y = cb.linear(narrow, weight, out_dtype=torch.float32)
        answer = x @ weight.dequantize().T
    assert chip.build_only or (y - answer).norm() < 0.04 * answer.norm()


@pytest.mark.parametrize(("case", "cause"), [("w8a8_asym", "input_zero_point"), ("w8a8", "not calibrated")])
def test_an_input_with_no_symmetric_scale_is_quantised_without_one(case, cause):
    checkpoint = cb.Checkpoint(PRODUCED / f"compressed_tensors-{case}")
    with pytest.raises(ValueError, match=f"{cause}.*without a global_scale"):
        checkpoint.input_scale(GATE)
    x, weight = cb.quantize(torch.randn(4, 128), "s8"), checkpoint.weight(GATE)
    with following_the_abi("sm90"):
        y = cb.linear(x, weight, out_dtype=torch.float32)
    torch.testing.assert_close(y, x.dequantize() @ weight.dequantize().T)


@pytest.mark.parametrize(
    ("case", "path", "value"),
    [
        ("compressed_tensors-nvfp4", "format", "marlin-24"),
        ("compressed_tensors-nvfp4", "sparsity_config/format", "sparse-24-bitmask"),
        ("compressed_tensors-w4a16", "GROUP/weights/actorder", "group"),
        ("compressed_tensors-w4a16", "GROUP/weights/type", "codebook"),
        ("compressed_tensors-w4a16", "GROUP/weights/strategy", "attn_head"),
        ("compressed_tensors-fp8", "GROUP/weights/symmetric", False),
        ("modelopt-nvfp4", "has_zero_point", True),
        ("modelopt-nvfp4", "quant_algo", "IQ2_XS"),
        ("quark-ptpc_fp8", "global_quant_config/weight/ch_axis", 1),
        ("quark-mxfp4", "global_quant_config/weight/ch_axis", 0),
        ("quark-mxfp4", "global_quant_config/weight/dtype", "uint4"),
        ("quark-mxfp4", "global_quant_config/weight/scale_format", "e5m3"),
        ("transformers-ue8m0", "fmt", "e5m2"),
        ("transformers-ue8m0", "scale_fmt", "ue5m3"),
    ],
)
def test_a_setting_that_changes_the_values_is_named(tmp_path, case, path, value):
    assert remedies(changed(tmp_path, case, path, value), GATE, f"{path.split('/')[-1]}={value!r}") == []


@pytest.mark.parametrize(
    ("case", "path", "value"),
    [
        ("compressed_tensors-nvfp4", "novelty", False),
        ("compressed_tensors-nvfp4", "GROUP/novelty", 1),
        ("compressed_tensors-nvfp4", "GROUP/weights/novelty", "on"),
        ("modelopt-nvfp4", "novelty", 1),
        ("quark-mxfp4", "algo_config", [{"name": "rotation", "online_r1_rotation": True}]),
        ("quark-mxfp4", "global_quant_config/bias", {"dtype": "int32"}),
        ("transformers-ue8m0", "novelty", 1),
        ("quark-mxfp6_e3m2", "quant_method", "another"),
    ],
)
def test_an_unknown_setting_is_named_and_its_remedy_works(tmp_path, case, path, value):
    checkpoint = changed(tmp_path, case, path, value)
    weights = [checkpoint.weight(GATE, **x) for x in remedies(checkpoint, GATE, f"{path.split('/')[-1]}=")]
    assert sum(bool(has_its_values(weight, case)) for weight in weights) == 1


@pytest.mark.parametrize(
    ("case", "path", "value"),
    [
        ("compressed_tensors-w4a16", "GROUP/weights/group_size", 64),
        ("compressed_tensors-fp8_block", "GROUP/weights/block_structure", [64, 128]),
        ("compressed_tensors-mxfp6a16", "GROUP/weights/num_bits", 4),
        ("modelopt-nvfp4", "quant_algo", "FP8"),
        ("transformers-ue8m0", "weight_block_size", [256, 64]),
    ],
)
def test_tensors_do_not_overrule_the_configuration(tmp_path, case, path, value):
    checkpoint = changed(tmp_path, case, path, value)
    offered = [checkpoint.weight(GATE, **keywords) for keywords in remedies(checkpoint, GATE, "config.json")]
    assert LOADED[case] in [weight.format for weight in offered if has_its_values(weight, case)]


@pytest.mark.parametrize("pattern", [GATE, "*gate_proj", "*up_proj"])
def test_quark_names_a_layers_own_type(tmp_path, pattern):
    own = {"weight": {"dtype": "fp6_e2m3", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0"}}
    weight = changed(tmp_path, "quark-mxfp6_e3m2", "layer_quant_config", {pattern: own}).weight(GATE)
    assert weight.format == ("mxfp6_e3m2" if "up" in pattern else "mxfp6_e2m3")


@pytest.mark.parametrize(
    ("place", "applies"),
    [
        ({"location": "output", "targets": ["Linear"]}, True),
        ({"location": "input", "targets": ["re:.*gate_proj$"]}, True),
        ({"location": "input", "targets": ["re:.*down_proj$"]}, False),
        ({"location": "input", "targets": ["Linear"], "ignore": [GATE]}, False),
        ({"location": "weight_input", "targets": ["Linear"]}, False),
    ],
)
def test_a_transform_needs_no_tensor_to_be_refused(tmp_path, place, applies):
    """Layers share a transform's matrix, and only one of them saves it."""
    case, transforms = "compressed_tensors-nvfp4", {"config_groups": {"R": {"apply": [place]}}}
    checkpoint = changed(tmp_path, case, "transform_config", transforms)
    (keywords,) = remedies(checkpoint, GATE, "transform_config") if applies else [{}]
    assert has_its_values(checkpoint.weight(GATE, **keywords), case)


def test_a_layout_that_the_scales_cannot_have_is_refused():
    with pytest.raises(ValueError, match="only bytes are stored in 128x4"):
        cb.Checkpoint(PRODUCED / "compressed_tensors-w4a16").weight(GATE, scale_layout="128x4")


def test_one_message_has_every_remedy(tmp_path):
    tensors = load_file(PRODUCED / "quark-mxfp6_e3m2" / "model.safetensors")
    save_file(tensors | {f"{GATE}.{x}": torch.ones(1) for x in "ab"}, tmp_path / "model.safetensors")
    checkpoint = cb.Checkpoint(tmp_path)
    formats = [checkpoint.weight(GATE, **x).format for x in remedies(checkpoint, GATE, "'a'", "'b'")]
    assert sorted(formats) == ["mxfp6_e2m3", "mxfp6_e3m2"]


def test_the_configuration_is_found_where_it_is_kept(tmp_path):
    case = "modelopt-nvfp4_fp8"  # its blocks of 32 are not NVFP4's usual ones
    changed(tmp_path, case)
    config = json.loads((PRODUCED / case / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps({"text_config": config}), "utf-16")
    assert has_its_values(cb.Checkpoint(tmp_path).weight(GATE), case)
    (tmp_path / "config.json").write_text('{"hidden_size": 128}')
    shutil.copy(PRODUCED / case / "hf_quant_config.json", tmp_path)
    assert has_its_values(cb.Checkpoint(tmp_path).weight(GATE), case)


@pytest.mark.parametrize(
    "text",
    [
        '{"quantization_config": {"quant_me',
        '{"quantization_config": "fp8"}',
        '{"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, -1]}}',
        '{"quantization_config": {"quant_method": "compressed-tensors", "config_groups": {"FP8": []}}}',
    ],
)
def test_a_damaged_configuration_is_named_and_tensors_still_read(tmp_path, text):
    (tmp_path / "config.json").write_text(text)
    checkpoint = changed(tmp_path, "modelopt-fp8")
    with pytest.raises(ValueError, match=r"config\.json is damaged"):
        checkpoint.weight(GATE)
    assert checkpoint.tensor(f"{GATE}.weight").shape == (32, 128)
