"""Let each producer quantise and save a whole tiny model, in a folder beside this file: see README.md."""

import copy
import importlib.util
import json
import shutil
import sys
import tempfile
import types
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE.parent))
from tiny import TOKENS, logits, tiny  # noqa: E402

KEPT = ("config.json", "hf_quant_config.json", "model.safetensors")
CALIBRATION = torch.cat([TOKENS, TOKENS.flip(1), 15 - TOKENS])


def in_the_blocks(model):
    return {name: x for name, x in model.named_modules() if type(x) is torch.nn.Linear and name != "lm_head"}


def inputs_of(model):
    seen = {}
    hooks = [
        x.register_forward_pre_hook(lambda _, given, name=name: seen.update({name: given[0].detach()}))
        for name, x in in_the_blocks(model).items()
    ]
    model(CALIBRATION)
    for hook in hooks:
        hook.remove()
    return seen


def with_weights(folder, model, values):
    """The logits of the model with these tensors, named as in its files, in place of its own."""
    model.save_pretrained(plain := folder / "plain")
    tensors = load_file(plain / "model.safetensors")
    assert values.keys() <= tensors.keys()
    tensors |= {name: x.float().contiguous() for name, x in values.items()}
    save_file(tensors, plain / "model.safetensors")
    return logits(type(model).from_pretrained(plain, dtype=torch.float32, experts_implementation="eager"))


def by_compressed_tensors(folder, preset, weights=None):
    from compressed_tensors import ModelCompressor
    from compressed_tensors import quantization as q
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, scheme = tiny("llama"), q.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = q.QuantizationArgs(**scheme.weights.model_dump() | (weights or {}))
    seen, layers = inputs_of(model), in_the_blocks(model)
    q.apply_quantization_config(
        model, q.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    )
    for name, layer in layers.items():
        args, w, overall = scheme.weights, layer.weight.data, None
        rows = len(w) if args.strategy == "tensor" else 1
        block = args.block_structure or (rows, args.group_size or w.shape[1])
        low, high = (
            x * torch.max_pool2d(x * w[None].float(), block, ceil_mode=True)[0].bfloat16() for x in (-1, 1)
        )
        if hasattr(layer, "weight_global_scale"):
            overall = layer.weight_global_scale.data = generate_gparam(w.min(), w.max())
        found, span = {"weight": calculate_qparams(low, high, args, overall)}, seen[name].aminmax()
        if hasattr(layer, "input_global_scale"):
            layer.input_global_scale.data = generate_gparam(*span)
        if hasattr(layer, "input_scale"):
            found["input"] = calculate_qparams(*span, scheme.input_activations)
        for stem, pair in found.items():
            for part, value in zip((f"{stem}_scale", f"{stem}_zero_point"), pair, strict=True):
                getattr(layer, part).data.copy_(value.view_as(getattr(layer, part)))
    own = logits(model)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    compressor.decompress_model(model)
    values = {f"{name}.weight": layer.weight.data for name, layer in layers.items()}
    return {"weights": with_weights(folder, tiny("llama"), values), "own": own}


def by_modelopt(folder, recipe, kind="llama", smoothed=False):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization import qtensor

    model, config = tiny(kind), dict(getattr(mtq, recipe))
    mtq.quantize(model, config, lambda model: model(CALIBRATION))
    for name, layer in model.named_modules() if smoothed else ():  # AWQ's search needs a GPU
        if name.endswith(("down_proj", "o_proj")):
            layer.input_quantizer._amax_for_smoothing = torch.ones(128) * (layer.input_quantizer.amax or 1)
            mtq.model_calib.apply_pre_quant_scale_and_smooth(layer, torch.linspace(0.5, 2, 128))
    found = {"own": logits(model)} if "FP8" in recipe else {}  # its other kernels need a GPU
    before = {name: x.data.clone() for name, x in model.named_parameters()}
    export_hf_checkpoint(model, export_dir=folder)
    stored, values = load_file(folder / "model.safetensors"), {}
    for name in (x.removesuffix("weight_scale") for x in stored if x.endswith("weight_scale")):
        is_fused, scale = name.endswith("_"), stored[f"{name}weight_scale"]
        data = stored[key := name[:-1] if is_fused else f"{name}weight"]
        if "NVFP4" in recipe:
            data, scale = (x.mT.contiguous() if is_fused else x for x in (data, scale))
            shape = (*data.shape[:-1], 2 * data.shape[-1])
            values[key] = qtensor.NVFP4QTensor(shape, torch.float32, data).dequantize(
                scale=scale, double_scale=stored[f"{name}weight_scale_2"], block_sizes={-1: 16}
            )
            values[key] = values[key].mT if is_fused else values[key]
        elif "INT4" in recipe:  # it has no reader of its own: these are what its packer was given
            values[key] = (before[key] / scale).round().clamp(-8, 7) * scale
        else:
            values[key] = data.float() * (scale[:, None] if scale.ndim == 1 else scale)
        values[key] = values[key] * stored.get(f"{name}pre_quant_scale", 1)
    return found | {"weights": with_weights(folder, tiny(kind), values)}


def without_its_models(package, *folders):
    """Only their layers still import with today's transformers."""
    root = Path(importlib.util.find_spec(package).origin).parent
    for folder in ("", *folders):
        name = f"{package}.{folder}".strip(".")
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(root / folder.replace(".", "/"))]


def saved(folder, model, settings):
    """As both libraries do: the model's state, and their settings in its configuration."""
    own = logits(model)
    model.config.quantization_config = settings
    model.config.dtype = "float16"
    model.config.save_pretrained(folder)
    save_file({name: x.contiguous() for name, x in model.state_dict().items()}, folder / "model.safetensors")
    return {"weights": own}


def by_awq(folder):
    from awq.modules.linear import gemm

    def product(x, qweight, qzeros, scales, bits, size, *_):  # its own fails on a CPU, in a warning
        return x @ gemm.dequantize_gemm(qweight, qzeros, scales, bits, size)

    gemm.WQLinearMMFunction.apply = product
    model = tiny("llama", torch.float16)
    for name, layer in in_the_blocks(model).items():
        low, high = layer.weight.data.unflatten(1, (-1, 64)).aminmax(dim=-1)
        scales = (high - low) / 15
        zeros = (-low / scales).round().clamp(0, 15)
        steps, points = (x.repeat_interleave(64, 1) for x in (scales, zeros))
        layer.weight.data = (((layer.weight.data / steps).round() + points).clamp(0, 15) - points) * steps
        packed = gemm.WQLinear_GEMM.from_linear(
            layer, 4, 64, False, scales.T.contiguous(), zeros.T.contiguous()
        )
        model.set_submodule(name, packed)
    return saved(folder, model, transformers.AwqConfig(bits=4, group_size=64, version="gemm").to_dict())


def by_gptq(folder, bits=4, group_size=32, sym=True, desc_act=False):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
    from auto_gptq.quantization.gptq import GPTQ

    model = tiny("llama", torch.float16)
    seen = inputs_of(model)
    for name, layer in in_the_blocks(model).items():
        search = GPTQ(layer)
        search.quantizer.configure(bits, perchannel=True, sym=sym, mse=False)
        search.add_batch(torch.cat([seen[name].flatten(0, 1), torch.randn(512, 128).half()]), None)
        with mock.patch("torch.cuda.synchronize"):
            scales, zeros, groups = search.fasterquant(group_size=group_size, actorder=desc_act)
        packed = QuantLinear(bits, group_size, layer.in_features, layer.out_features, True)
        packed.pack(layer, scales, zeros, groups)
        model.set_submodule(name, packed)
    settings = transformers.GPTQConfig(bits, group_size=group_size, sym=sym, desc_act=desc_act)
    return saved(folder, model, settings.to_dict())


def by_transformers(folder, kind, fp4=False):
    """DeepSeek's forms. Its FP4 quantiser is not public, so those experts are random bytes."""
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    model = tiny(kind)
    model.save_pretrained(folder)
    settings = transformers.FineGrainedFP8Config(scale_fmt="ue8m0" if fp4 else "float")
    tensors, values = load_file(folder / "model.safetensors"), {}
    for name, x in [*tensors.items()]:
        if (
            x.ndim != 2
            or not name.endswith(".weight")
            or "layers" not in name
            or name.endswith("gate.weight")
        ):
            continue
        if fp4 and ".experts." in name:
            data = torch.randint(-128, 128, (len(x), x.shape[1] // 2), dtype=torch.int8)
            scales = torch.randint(121, 124, (len(x), x.shape[1] // 32), dtype=torch.uint8)
            scales = scales.view(torch.float8_e8m0fnu)
        else:
            x = torch.nn.functional.pad(x, (0, 0, 0, -len(x) % 128))  # it takes only whole blocks
            data, scales = (
                Fp8Quantize(types.SimpleNamespace(quantization_config=settings)).convert({name: x}).values()
            )
        rows = len(tensors[name])
        values[name] = Fp8Dequantize(None)._dequantize_one(data, scales, torch.float32)[:rows]
        stem = name.removesuffix("weight")
        tensors |= {name: data[:rows].clone(), stem + ("scale" if fp4 else "weight_scale_inv"): scales}
    config = copy.deepcopy(model.config)
    config.update({"quantization_config": settings} | ({"expert_dtype": "fp4"} if fp4 else {}))
    config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    return {"weights": with_weights(folder, model, values)}


def by_gpt_oss(folder):
    """Its quantiser needs a GPU, so the experts are random bytes, which transformers then dequantises."""
    model = tiny("gpt_oss")
    tensors = dict(model.state_dict())
    for name in [x for x in tensors if x.endswith("_proj")]:
        count, depth, rows = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (count, rows, depth // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(121, 124, (count, rows, depth // 32), dtype=torch.uint8)
    model.config.quantization_config = transformers.Mxfp4Config().to_dict()
    model.config.save_pretrained(folder)
    save_file(tensors, folder / "model.safetensors")
    settings = transformers.Mxfp4Config(dequantize=True)
    loaded = type(model).from_pretrained(folder, quantization_config=settings, experts_implementation="eager")
    return {"weights": logits(loaded.to(torch.float32))}


PRESETS = ("FP8", "FP8_DYNAMIC", "FP8_BLOCK", "W8A8", "W8A16", "W4A16", "W4AFP8", "NVFP4", "MXFP4", "MXFP8")
CASES = {
    by_compressed_tensors: {
        **{x.lower(): {"preset": x} for x in PRESETS},
        "w4a16_asym": {"preset": "W4A16_ASYM", "weights": {"group_size": 32}},
    },
    by_modelopt: {
        "fp8": {"recipe": "FP8_DEFAULT_CFG"},
        "fp8_awq": {"recipe": "FP8_DEFAULT_CFG", "smoothed": True},
        "nvfp4": {"recipe": "NVFP4_DEFAULT_CFG"},
        "nvfp4_awq": {"recipe": "NVFP4_DEFAULT_CFG", "smoothed": True},
        "int4_awq": {"recipe": "INT4_BLOCKWISE_WEIGHT_ONLY_CFG", "smoothed": True},
        "nvfp4_experts": {"recipe": "NVFP4_DEFAULT_CFG", "kind": "qwen3_moe"},
        "fp8_experts": {"recipe": "FP8_DEFAULT_CFG", "kind": "mixtral"},
        "nvfp4_fused_experts": {"recipe": "NVFP4_DEFAULT_CFG", "kind": "gpt_oss"},
        "fp8_fused_experts": {"recipe": "FP8_DEFAULT_CFG", "kind": "gpt_oss"},
    },
    by_awq: {"gemm": {}},
    by_gptq: {
        "int4": {},
        "int4_reordered": {"desc_act": True, "sym": False},
        "int8": {"bits": 8, "group_size": -1},
    },
    by_transformers: {
        "deepseek_fp8": {"kind": "deepseek_v3"},
        "deepseek_fp4": {"kind": "deepseek_v4", "fp4": True},
    },
    by_gpt_oss: {"mxfp4": {}},
}

if __name__ == "__main__":
    without_its_models("awq", "modules", "modules.linear", "utils")
    without_its_models("auto_gptq", "nn_modules", "nn_modules.qlinear", "quantization")
    for write, cases in CASES.items():
        for case, keywords in cases.items():
            if (name := f"{write.__name__.removeprefix('by_')}-{case}").startswith(tuple(sys.argv[1:]) or ""):
                with tempfile.TemporaryDirectory() as scratch:
                    found = write(Path(scratch), **keywords)
                    (HERE / name).mkdir(exist_ok=True)
                    for path in filter(Path.exists, (Path(scratch) / x for x in KEPT)):
                        shutil.copy(path, HERE / name)
                rounded = {key: [float(f"{x:.4g}") for x in each.flatten()] for key, each in found.items()}
                (HERE / name / "logits.json").write_text(json.dumps(rounded) + "\n")
