"""What a checkpoint's configuration says of each layer, in the words of the library that wrote it.

Lists of layers that were left out are not consulted: such a layer's own dtype says so.
"""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from cutebuild.quantization.schemes import MXFP4, NVFP4, WHOLE, Scheme

Settings = dict[str, Any]


@dataclass
class Description:
    schemes: list[Scheme] = field(default_factory=list)  # the layer has one of these, if any is given
    refused: list[str] = field(default_factory=list)  # settings under which no format has its values
    unknown: dict[str, Any] = field(default_factory=dict)  # settings that may change its product
    method: str | None = None  # a quant_method that has no reader here
    reordered_by: str | None = None  # the setting under which it must have each column's group
    activations: str | None = None  # the format that the layer's input was meant to have

    def check(self, settings: Settings, known: str) -> None:
        names = known.split()
        self.unknown |= {
            key: x for key, x in settings.items() if key not in names and x not in (None, [], {})
        }

    def require(self, settings: Settings, key: str, allowed: Collection[Any], meaning: str = "") -> None:
        if settings.get(key) not in tuple(allowed):
            self.refused.append(f"{key}={settings.get(key)!r}" + (f" ({meaning})" if meaning else ""))


class Config:
    def __init__(self, source: str, settings: Any, model: Settings) -> None:
        self.source = source
        with _reading(source):
            method = settings.get("quant_method") or (settings.get("producer") or {}).get("name")
            reader, unread = _READERS.get(str(method)), Description(method=repr(settings.get("quant_method")))
            self._describe = reader(settings, model) if reader else lambda layer: unread

    def describe(self, layer: str) -> Description:
        with _reading(self.source):
            return self._describe(layer)


def beside(folder: Path) -> list[Config]:
    found = []
    if (path := folder / "config.json").is_file():
        with _reading(str(path)):
            model = json.loads(path.read_bytes())
            held = [
                (part[key], part)
                for part in (model, model.get("text_config") or {})
                for key in ("quantization_config", "compression_config")
                if part.get(key)
            ]
        found += [Config(str(path), *each) for each in held[:1]]
    if (path := folder / "hf_quant_config.json").is_file():
        with _reading(str(path)):
            settings = json.loads(path.read_bytes()) | {"quant_method": "modelopt"}
        found.append(Config(str(path), settings, {}))
    if not found and (path := folder / "quantize_config.json").is_file():
        with _reading(str(path)):
            settings = {"quant_method": "gptq"} | json.loads(path.read_bytes())
        found.append(Config(str(path), settings, {}))
    return found


def in_header(path: Path, header: dict[str, str]) -> list[Config]:
    """ModelOpt writes one there when it rearranges a diffusion model's file."""
    if "quantization_config" not in header:
        return []
    source = f"the header of {path}"
    with _reading(source):
        settings = json.loads(header["quantization_config"])
    return [Config(source, settings, {})]


@contextmanager
def _reading(source: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, re.error) as error:
        raise ValueError(f"{source} is damaged, or has a setting of an unknown form ({error!r})") from None


Reader = Callable[[str], Description]
_ZERO_POINTS = "zero points"


class _Targets:
    """compressed-tensors' matching: a name comes before a pattern, and a pattern before a class."""

    def __init__(self, targets: Iterable[str]) -> None:
        self._names = set(targets)
        self._patterns = [(x, re.compile(x[3:])) for x in sorted(self._names) if x.startswith("re:")]
        self._classes = [x for x in sorted(self._names) if x.isidentifier() and x[0].isupper()]

    def naming(self, layer: str) -> list[str]:
        if layer in self._names:
            return [layer]
        return next(([target] for target, pattern in self._patterns if pattern.match(layer)), [])

    def matching(self, layer: str) -> list[str]:
        """A file does not record a layer's class, so it may be any."""
        return self.naming(layer) or self._classes


_PACKINGS = (
    *(None, "dense", "fakequant", "mixed-precision"),
    *(f"{x}-quantized" for x in ("naive", "int", "float", "pack", "mxfp8")),
    *(f"{x}-pack-quantized" for x in ("nvfp4", "mxfp4", "mxfp6")),
)


def _compressed_tensors(settings: Settings, model: Settings) -> Reader:
    groups = {x: group for group in (settings.get("config_groups") or {}).values() for x in group["targets"]}
    targets = _Targets(groups)
    transforms = [
        (f"{name}, at its {place['location']}", _Targets(place["targets"]), _Targets(place.get("ignore", ())))
        for name, transform in (settings.get("transform_config") or {}).get("config_groups", {}).items()
        for place in transform["apply"]
        # Those are in the weights already, or act inside attention.
        if place["location"] not in ("weight_input", "weight_output", "k_cache", "q_attn")
    ]

    def describe(layer: str) -> Description:
        found = Description()
        found.check(
            settings,
            "quant_method version config_groups format ignore quantization_status global_compression_ratio "
            "kv_cache_scheme sparsity_config moe_sparsity_config transform_config",
        )
        found.require(settings, "format", _PACKINGS)
        found.require(settings.get("sparsity_config") or {}, "format", (None, "dense"), "in sparsity_config")
        for name, applied, ignored in transforms:
            if applied.matching(layer) and not ignored.naming(layer):
                found.unknown["transform_config"] = name
        for group in (groups[target] for target in targets.matching(layer)):
            if group.get("weights"):
                found.check(group, "targets weights input_activations output_activations format")
                found.require(group, "format", _PACKINGS)
                _add_weights(found, group["weights"])
                if inputs := group.get("input_activations"):
                    element = _ELEMENTS.get(inputs.get("type", "int").lower(), {}).get(
                        inputs.get("num_bits", 8)
                    )
                    found.activations = _for_inputs(element, inputs.get("group_size"))
        return found

    return describe


_ELEMENTS = {"int": {4: "s4", 8: "s8"}, "float": {4: "e2m1", 6: "e2m3", 8: "e4m3"}}
_IN_BLOCKS = {
    **{("e2m1", 16): "nvfp4", ("e2m1", 32): "mxfp4", ("e2m3", 32): "mxfp6_e2m3", ("e3m2", 32): "mxfp6_e3m2"},
    **{("e4m3", 32): "mxfp8", ("e5m2", 32): "mxfp8_e5m2", ("e4m3", 128): "fp8_1x128"},
}


def _for_inputs(element: str | None, size: Any) -> str | None:
    """An input that no format here rounds alike is not rounded at all."""
    if size in (None, -1):
        return element if element in ("e4m3", "e5m2", "s8") else None
    return _IN_BLOCKS.get((str(element), size))


def _add_weights(found: Description, args: Settings) -> None:
    found.check(
        args,
        "num_bits type symmetric strategy group_size block_structure dynamic actorder scale_dtype zp_dtype "
        "observer observer_kwargs",
    )
    found.require(args, "actorder", (None, False, True, "weight", "static", "group", "dynamic"))
    if args.get("actorder") in (True, "group", "dynamic"):
        found.reordered_by = f"actorder={args['actorder']!r}"
    kind, bits, size = args.get("type", "int").lower(), args.get("num_bits", 8), args.get("group_size")
    element = _ELEMENTS.get(kind, {}).get(bits)
    found.require(args, "symmetric", (None, True, False) if kind == "int" else (None, True), _ZERO_POINTS)
    strategy = (args.get("strategy") or {None: "tensor", -1: "channel"}.get(size, "group")).lower()
    block = args.get("block_structure")
    blocks: Settings = {
        **{"tensor": (WHOLE, WHOLE), "channel": (1, WHOLE), "group": (1, size), "tensor_group": (1, size)},
        "block": tuple(map(int, block.split("x"))) if isinstance(block, str) else block,
    }
    if element is None:
        found.refused.append(f"type={kind!r} with num_bits={bits!r}")
    elif strategy not in blocks:
        found.refused.append(f"strategy={strategy!r}")
    else:
        is_mx = args.get("scale_dtype") == "torch.uint8" or (element in ("e2m1", "e2m3") and size == 32)
        scale = "ue4m3" if strategy == "tensor_group" else "ue8m0" if is_mx else "float"
        rows, columns = blocks[strategy]
        found.schemes.append(Scheme(element, rows, columns, scale, args.get("symmetric") is False))


_MODELOPT = {
    "FP8": Scheme("e4m3"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("e4m3", 1),
    **dict.fromkeys(("FP8_PB_WO", "FP8_PB_REAL"), Scheme("e4m3", 128, 128)),
    **dict.fromkeys(("W8A16", "W8A8_SQ_PER_CHANNEL"), Scheme("s8", 1)),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "NVFP4_SVD", "W4A16_NVFP4", "W4A8_NVFP4_FP8"), NVFP4),
    **dict.fromkeys(("MXFP4", "W4A16_MXFP4", "W4A8_MXFP4_FP8"), MXFP4),
    "MXFP8": Scheme("e4m3", 1, 32, "ue8m0"),
    "W4A16_AWQ": Scheme("s4", 1, 128, packing="modelopt"),
}
_MODELOPT_INPUTS = {
    **dict.fromkeys(("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "W4A8_NVFP4_FP8", "W4A8_MXFP4_FP8"), "e4m3"),
    **dict.fromkeys(("NVFP4", "NVFP4_AWQ", "NVFP4_SVD"), "nvfp4"),
    **{"FP8_PB_REAL": "fp8_1x128", "W8A8_SQ_PER_CHANNEL": "s8", "MXFP4": "mxfp4", "MXFP8": "mxfp8"},
}
_MODELOPT_KEYS = (
    "quant_method producer quant_algo group_size has_zero_point pre_quant_scale lora_rank quantized_layers "
    "exclude_modules ignore config_groups kv_cache_scheme kv_cache_quant_algo kv_cache_quantized_layers "
    "kv_cache_schema_version kv_cache_deployment_supported"
)


def _modelopt(settings: Settings, model: Settings) -> Reader:
    """Its config_groups repeat what quant_algo says, with less detail."""
    settings = dict(settings)
    settings |= settings.pop("quantization", {})

    def describe(layer: str) -> Description:
        found, own = Description(), settings
        found.check(settings, _MODELOPT_KEYS)
        if settings.get("quant_algo") == "MIXED_PRECISION":
            parts, layers = layer.split("."), settings["quantized_layers"]
            holders = (".".join(parts[:end]) for end in range(len(parts), 0, -1))  # experts share one entry
            own = next((layers[name] for name in holders if name in layers), {})
            found.check(own, _MODELOPT_KEYS)
        found.require(own, "has_zero_point", (None, False), _ZERO_POINTS)
        if algorithm := own.get("quant_algo"):
            if (usual := _MODELOPT.get(algorithm.upper())) is None:
                found.refused.append(f"quant_algo={algorithm!r}")
            else:
                size = usual.columns and (own.get("group_size") or usual.columns)
                found.schemes.append(
                    replace(usual, rows=size if usual.rows > 1 else usual.rows, columns=size)
                )
                found.activations = _MODELOPT_INPUTS.get(algorithm.upper())
        return found

    return describe


_QUARK_ELEMENTS = {
    **{"fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2", "fp6_e2m3": "e2m3", "fp6_e3m2": "e3m2"},
    **{"fp4": "e2m1", "int8": "s8"},
}
_IN_THE_WEIGHTS = ("smooth", "autosmoothquant", "awq", "gptq", "gptaq", "autoround", "qronos")


def _quark(settings: Settings, model: Settings) -> Reader:
    by_name = settings.get("layer_quant_config") or {}
    order = {name: place for place, name in enumerate(by_name)}
    patterns = [name for name in by_name if set(name) & set("*?[")]
    others = (settings.get("layer_type_quant_config") or {}).get("Linear") or settings["global_quant_config"]
    algorithms = settings.get("algo_config") or []

    def describe(layer: str) -> Description:
        found = Description()
        found.check(
            settings,
            "quant_method version quant_mode global_quant_config layer_quant_config layer_type_quant_config "
            "exclude algo_config export kv_cache_quant_config kv_cache_post_rope softmax_quant_spec",
        )
        found.require(settings.get("export") or {}, "weight_merge_groups", (None, []))
        for algorithm in algorithms if isinstance(algorithms, list) else [algorithms]:
            if algorithm["name"] not in _IN_THE_WEIGHTS:
                found.unknown["algo_config"] = algorithm["name"]
        names = ([layer] if layer in by_name else []) + [x for x in patterns if fnmatchcase(layer, x)]
        own = by_name[min(names, key=order.__getitem__)] if names else others
        found.check(own, "weight input_tensors output_tensors target_device")
        if isinstance(own.get("weight"), list):
            found.refused.append("a weight that is quantised in several steps")
        elif own.get("weight"):
            _add_quark_weight(found, own["weight"])
            if isinstance(inputs := own.get("input_tensors"), dict):
                found.activations = _for_inputs(
                    _QUARK_ELEMENTS.get(inputs["dtype"]), inputs.get("group_size")
                )
        return found

    return describe


def _add_quark_weight(found: Description, spec: Settings) -> None:
    found.check(
        spec,
        "dtype qscheme ch_axis group_size block_size symmetric scale_format scale_type zero_point_type "
        "is_dynamic is_scale_quant round_method scale_calculation_mode observer_cls enable_buffer_reuse "
        "max_input_numel",
    )
    axes = {"per_tensor": [spec.get("ch_axis")], "per_channel": (0, -2), "per_group": (None, 1, -1)}
    axes["per_block"] = axes["per_tensor"]
    found.require(spec, "dtype", _QUARK_ELEMENTS)
    found.require(spec, "qscheme", axes)
    found.require(spec, "scale_format", (None, "e8m0", "float32"))
    if not found.refused:
        found.require(spec, "ch_axis", axes[spec["qscheme"]])
        blocks: Settings = {
            **{"per_tensor": (WHOLE, WHOLE), "per_channel": (1, WHOLE)},
            **{"per_group": (1, spec.get("group_size")), "per_block": spec.get("block_size")},
        }
        rows, columns = blocks[spec["qscheme"]]
        scale = "ue8m0" if spec.get("scale_format") == "e8m0" else "float"
        found.schemes.append(Scheme(_QUARK_ELEMENTS[spec["dtype"]], rows, columns, scale))


def _fp8(settings: Settings, model: Settings) -> Reader:
    """DeepSeek's, and that of transformers. Powers of two may be stored as bytes or as floats."""
    found = Description()
    found.check(
        settings,
        "quant_method fmt scale_fmt weight_block_size expert_dtype activation_scheme activation_scale_ub "
        "dequantize modules_to_convert modules_to_not_convert ignored_layers",
    )
    found.require(settings, "fmt", (None, "e4m3"))
    found.require(settings, "scale_fmt", (None, "float", "ue8m0"))
    block = settings.get("weight_block_size") or ((1, 32) if settings["quant_method"] == "mxfp8" else ())
    if block:
        rows, columns = block
        found.schemes += [Scheme("e4m3", rows, columns, scale) for scale in ("float", "ue8m0")]
    else:
        found.schemes += Scheme.plain("e4m3")
    found.activations = _for_inputs("e4m3", block[1] if block else None)
    for part in (model, settings):
        found.require(part, "expert_dtype", (None, "fp8", "fp4"))
    if {model.get("expert_dtype"), settings.get("expert_dtype")} - {None} != {"fp8"}:
        found.schemes.append(MXFP4)
    return lambda layer: found


def _mxfp4(settings: Settings, model: Settings) -> Reader:
    found = Description([MXFP4])
    found.check(settings, "quant_method modules_to_not_convert dequantize")
    return lambda layer: found


_OF_THE_SEARCH = (  # for GPTQ's and AWQ's weights, or of the kernels that were to run them
    "quant_method bits group_size desc_act act_group_aware static_groups sym damp_percent "
    "true_sequential model_name_or_path model_file_base_name dataset tokenizer batch_size pad_token_id "
    "model_seqlen block_name_to_quantize module_name_preceding_first_block modules_in_block_to_quantize "
    "modules_to_not_convert cache_block_outputs max_input_length lm_head meta mse backend use_cuda_fp16 "
    "use_exllama disable_exllama exllama_config do_fuse fuse_max_seq_len modules_to_fuse pack_impl "
    "damp_auto_increment pack_dtype format checkpoint_format is_marlin_format version zero_point"
)


def _in_groups(settings: Settings, model: Settings) -> Reader:
    """AWQ and GPTQ."""
    found, is_awq = Description(), settings["quant_method"] == "awq"
    found.check(settings, _OF_THE_SEARCH)
    layouts = [
        key for key in ("checkpoint_format", "format", "version") if isinstance(settings.get(key), str)
    ]
    settings = settings | {key: settings[key].lower() for key in layouts}
    for key in layouts if is_awq else {*layouts} - {"version"}:
        found.require(settings, key, ("gemm",) if is_awq else ("gptq", "gptq_v2"))
    found.require(settings, "bits", (4,) if is_awq else (4, 8))
    found.require(settings, "pack_dtype", (None, "int32"))
    found.require(settings, "is_marlin_format", (None, False))
    found.require(settings, "zero_point", (None, True))
    if settings.get("desc_act") and not (is_awq or settings.get("static_groups")):
        found.reordered_by = "desc_act=True"
    if not found.refused:
        packing = "awq" if is_awq else settings.get("checkpoint_format") or settings.get("format") or "gptq"
        size, has_points = max(settings.get("group_size", -1), WHOLE), is_awq or settings.get("sym") is False
        found.schemes.append(Scheme(f"s{settings['bits']}", 1, size, "float", has_points, packing))
    return lambda layer: found


_READERS = {
    **dict.fromkeys(("awq", "gptq"), _in_groups),
    "cutebuild": lambda settings, model: lambda layer: Description(),  # each layer describes itself
    **{"compressed-tensors": _compressed_tensors, "modelopt": _modelopt, "quark": _quark, "mxfp4": _mxfp4},
    **dict.fromkeys(("fp8", "mxfp8", "fbgemm_fp8"), _fp8),
}
