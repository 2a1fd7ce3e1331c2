"""Let each producer quantise and save a tiny Llama, in a folder beside this file: see README.md."""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
GATE = "model.layers.0.mlp.gate_proj"
KEPT = ("config.json", "hf_quant_config.json", "model.safetensors")


def llama(hidden=128, intermediate=32):
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden, "intermediate_size": intermediate, "head_dim": 32, "vocab_size": 8}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=1, num_attention_heads=1)
    config.architectures = ["LlamaForCausalLM"]
    model = transformers.LlamaForCausalLM(config).eval()
    weight = model.get_submodule(GATE).weight.data  # so that no two blocks have one scale
    weight *= torch.linspace(1, 4, hidden) * torch.linspace(1, 4, intermediate)[:, None]
    return model.bfloat16()


def by_compressed_tensors(folder, preset, weights=None, inputs=None, mixed=None, rotated=None, **sizes):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors import transform as t
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = llama(**sizes)
    if rotated:
        places = [
            t.TransformArgs(targets=[GATE], location=place, inverse=place == "weight_input")
            for place in rotated
        ]
        scheme = t.TransformScheme(type="hadamard", apply=places, head_dim=16)
        t.apply_transform_config(model, t.TransformConfig(config_groups={"R": scheme}))
    groups = {"gate": q.preset_name_to_scheme(preset, ["re:.*gate_proj" if mixed else "Linear"])}
    for part, changes in (("weights", weights), ("input_activations", inputs)):
        if changes:
            args = getattr(groups["gate"], part).model_dump() | changes
            setattr(groups["gate"], part, q.QuantizationArgs(**args))
    if mixed:
        groups["rest"] = q.preset_name_to_scheme(mixed, ["Linear"])
    ignore = ["lm_head", "re:.*self_attn", "re:.*down_proj"]
    q.apply_quantization_config(model, q.QuantizationConfig(config_groups=groups, ignore=ignore))
    for layer in filter(lambda x: hasattr(x, "quantization_scheme"), model.modules()):
        args, w, overall = layer.quantization_scheme.weights, layer.weight.data, None
        rows, columns = args.block_structure or (
            len(w) if args.strategy == "tensor" else 1,
            args.group_size or w.shape[1],
        )
        low, high = (
            sign * torch.max_pool2d(sign * w[None].float(), (rows, columns), ceil_mode=True)[0].bfloat16()
            for sign in (-1, 1)
        )
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.data = generate_gparam(w.min(), w.max())
        found = {"weight": calculate_qparams(low, high, args, overall)}
        low, high = torch.tensor(-1.0), torch.tensor(3.0)
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data = generate_gparam(low, high)
        if hasattr(layer, "input_scale"):
            found["input"] = calculate_qparams(low, high, layer.quantization_scheme.input_activations)
        for stem, pair in found.items():
            for name, value in zip((f"{stem}_scale", f"{stem}_zero_point"), pair, strict=True):
                getattr(layer, name).data.copy_(value.view_as(getattr(layer, name)))
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    return model.get_submodule(GATE).weight


def by_modelopt(folder, recipe, swizzled=False, smoothed=False, **sizes):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint, unified_export_hf
    from modelopt.torch.quantization import qtensor

    model = llama(**sizes)
    shape, config = model.get_submodule(GATE).weight.shape, dict(getattr(mtq, recipe))
    others = [{"quantizer_name": name, "enable": False} for name in ("*self_attn*", "*down_proj*")]
    config["quant_cfg"] = [*config["quant_cfg"], *others[: 1 if smoothed else 2]]
    mtq.quantize(model, config, lambda model: model(torch.arange(8)[None]))
    if smoothed:  # AWQ's search needs a GPU, so its result is given
        layer = model.get_submodule(GATE.replace("gate", "down"))
        layer.input_quantizer._amax_for_smoothing = torch.ones(32)
        mtq.model_calib.apply_pre_quant_scale_and_smooth(layer, torch.linspace(0.5, 2, 32))
    before = model.get_submodule(GATE).weight.data.clone()
    export_hf_checkpoint(model, export_dir=folder)
    stored = load_file(folder / "model.safetensors")
    data, scale, overall = (stored.get(f"{GATE}.weight{x}") for x in ("", "_scale", "_scale_2"))
    if "INT4" in recipe:  # it has no reader of its own: these are what its packer was given
        return (before / scale).round().clamp(-8, 7) * scale
    if "NVFP4" in recipe:
        blocks = {-1: shape[1] // scale.shape[1]}
        values = qtensor.NVFP4QTensor(shape, torch.float32, data).dequantize(
            scale=scale, double_scale=overall, block_sizes=blocks
        )
    elif "MXFP4" in recipe:
        values = qtensor.MXFP4QTensor(shape, torch.float32, data).dequantize(
            scale=scale.view(-1, 1), block_sizes={-1: 32}
        )
    elif "MXFP8" in recipe:
        values = qtensor.MXFP8QTensor(shape, torch.float32, data).dequantize(scale=scale)
    elif "BLOCKWISE" in recipe:
        values = qtensor.FP8QTensor(shape, torch.float32, data).dequantize(
            scale=scale[:, 0, :, 0], block_sizes={-1: 128, -2: 128}
        )
    else:
        values = data.float() * scale.view(-1, 1)
    if swizzled:  # the last step of its export of a diffusion model
        described = json.loads((folder / "config.json").read_text())["quantization_config"]
        unified_export_hf._postprocess_safetensors(
            folder, hf_quant_config=described, enable_swizzle_layout=True
        )
    return values


def by_quark(folder, scheme):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors

    config = LLMTemplate.get("llama").get_config(
        scheme, exclude_layers=["lm_head", "*self_attn*", "*down_proj"]
    )
    quantizer = ModelQuantizer(config)
    data = torch.utils.data.DataLoader(torch.arange(8)[None])
    model = quantizer.freeze(quantizer.quantize_model(llama(), data))
    values = model.get_submodule(GATE).weight.data.clone()
    export_safetensors(model, folder)
    return values


def by_transformers(folder, **settings):
    from types import SimpleNamespace

    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model = llama(256, 128)
    model.config.quantization_config = transformers.FineGrainedFP8Config(**settings)
    stored = Fp8Quantize(SimpleNamespace(quantization_config=model.config.quantization_config)).convert(
        {f"{GATE}.weight": model.get_submodule(GATE).weight.data}
    )
    model.config.save_pretrained(folder)
    save_file(stored, folder / "model.safetensors")
    return Fp8Dequantize(None)._dequantize_one(*stored.values(), torch.float32)


BY_CHANNEL = {"strategy": "channel", "group_size": None}
STATIC = {"strategy": "tensor", "dynamic": False}
CASES = {
    by_compressed_tensors: {
        **{x.lower(): {"preset": x} for x in ("NVFP4", "MXFP4", "MXFP6A16", "MXFP8", "FP8", "FP8_DYNAMIC")},
        **{x.lower(): {"preset": x} for x in ("W8A8", "W4A16_ASYM", "W3A16")},
        **{x.lower(): {"preset": x, "hidden": 256} for x in ("W4A16", "W4AFP8", "W8A16")},
        "fp8_block": {"preset": "FP8_BLOCK", "hidden": 256, "intermediate": 176},
        "w8a16_channel": {"preset": "W8A16", "weights": BY_CHANNEL},
        "w4a16_channel": {"preset": "W4A16", "weights": BY_CHANNEL},
        "w4a16_32": {"preset": "W4A16", "weights": {"group_size": 32}},
        "w4a16_asym_48": {
            "preset": "W4A16_ASYM",
            "weights": {"group_size": 48},
            "hidden": 144,
            "intermediate": 20,
        },
        "w4a16_asym_channel": {"preset": "W4A16_ASYM", "weights": BY_CHANNEL, "hidden": 100},
        "w8a16_asym_16": {
            "preset": "W8A16",
            "weights": {"group_size": 16, "symmetric": False},
            "intermediate": 18,
        },
        "w8a8_static": {"preset": "W8A8", "inputs": STATIC},
        "w8a8_asym": {"preset": "W8A8", "inputs": STATIC | {"symmetric": False}},
        "mixed": {"preset": "MXFP6A16", "mixed": "FP8_DYNAMIC"},
        "rotated": {"preset": "NVFP4A16", "rotated": ("input", "weight_input")},
    },
    by_modelopt: {
        "nvfp4": {"recipe": "NVFP4_DEFAULT_CFG"},
        "nvfp4_awq": {"recipe": "NVFP4_DEFAULT_CFG", "smoothed": True},
        "nvfp4_fp8": {"recipe": "W4A8_NVFP4_FP8_CFG"},
        "swizzled": {"recipe": "NVFP4_DEFAULT_CFG", "swizzled": True, "intermediate": 128},
        "mxfp4": {"recipe": "MXFP4_DEFAULT_CFG"},
        "mxfp8": {"recipe": "MXFP8_DEFAULT_CFG"},
        "fp8": {"recipe": "FP8_DEFAULT_CFG"},
        "fp8_channel": {"recipe": "FP8_PER_CHANNEL_PER_TOKEN_CFG"},
        "fp8_block": {"recipe": "FP8_2D_BLOCKWISE_WEIGHT_ONLY_CFG", "hidden": 256, "intermediate": 128},
        "int8": {"recipe": "INT8_WEIGHT_ONLY_CFG"},
        "int8_smoothed": {"recipe": "INT8_SMOOTHQUANT_CFG"},
        "int4": {"recipe": "INT4_BLOCKWISE_WEIGHT_ONLY_CFG"},
    },
    by_quark: {x: {"scheme": x} for x in ("mxfp4", "mxfp6_e3m2", "mxfp6_e2m3", "fp8", "ptpc_fp8", "int8")},
    by_transformers: {
        "ue8m0": {"scale_fmt": "ue8m0"},
        "ue8m0_32x32": {"scale_fmt": "ue8m0", "weight_block_size": (32, 32)},
    },
}


def keep(source, folder, values):
    """Only the configuration and the quantised layers, with each tensor as it was written."""
    from safetensors import safe_open

    folder.mkdir(exist_ok=True)
    for name in KEPT:
        if (source / name).exists():
            shutil.copy(source / name, folder)
    with safe_open(source / "model.safetensors", "pt") as file:
        names = [name for name in file.keys() if ".mlp." in name]  # noqa: SIM118 - it is not a dict
        smoothed = folder.name.endswith(("awq", "smoothed"))
        both = folder.name.endswith(("-nvfp4", "-mixed"))
        names = [x for x in names if GATE in x or (both and "up_proj" in x) or (smoothed and "down" in x)]
        save_file({x: file.get_tensor(x) for x in names}, folder / "model.safetensors", file.metadata())
    if values is not None:
        sums = values.detach().double() @ torch.arange(values.shape[1]).double().cos()
        (folder / "sums.json").write_text(json.dumps([float(f"{x:.6g}") for x in sums]) + "\n")


if __name__ == "__main__":
    for write, cases in CASES.items():
        for case, keywords in cases.items():
            name = f"{write.__name__.removeprefix('by_')}-{case}"
            if name.startswith(tuple(sys.argv[1:]) or ""):
                with tempfile.TemporaryDirectory() as scratch:
                    keep(Path(scratch), HERE / name, write(Path(scratch), **keywords))
