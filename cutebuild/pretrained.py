"""`from_pretrained`. It imports transformers only when it is called."""

from __future__ import annotations

import copy
import os
from typing import Any

import torch

from cutebuild.nn.quantize import Formats
from cutebuild.nn.swap import Only

_OF_THE_HUB = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token"),
    "trust_remote_code",
)


def from_pretrained(
    name_or_folder: str | os.PathLike[str],
    *,
    weights: Any = None,
    activations: Any = None,
    only: Only = None,
    arch: Any = None,
    device: torch.device | str | int | None = None,
    model_class: Any = None,
    **keywords: Any,
) -> Any:
    """A transformers model, from a folder or from the hub, that runs on our kernels.

    Quantised weights stay quantised. `weights` quantises the others as they are read, and `activations`
    replaces the checkpoint's own format for inputs: "bf16" leaves them as they are. `only` and `arch` are
    `swap_linear_layers`'s. `device` is by default the current GPU, and `model_class` `AutoModelForCausalLM`.
    Other keywords, such as `dtype` and `device_map`, go to its `from_pretrained`.
    """
    try:
        import transformers
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{error}: pip install 'cutebuild[transformers]'") from None
    from cutebuild.transformers import CutebuildConfig

    if refused := keywords.keys() & {"quantization_config", "gguf_file", "state_dict", "distributed_config"}:
        raise TypeError(
            f"from_pretrained does not take {min(refused)}: load with transformers, and then swap"
        )
    if device is not None and "device_map" in keywords:
        raise TypeError("device and device_map were both given: leave one out")
    formats = Formats.of(weights, activations, arch)
    if formats.weights:
        formats.check()
    name, hub = os.path.expanduser(name_or_folder), {x: keywords[x] for x in _OF_THE_HUB if x in keywords}
    if (config := keywords.pop("config", None)) is None:
        own = {x: keywords.pop(x) for x in ("dtype", "torch_dtype") if x in keywords}
        config, keywords = transformers.AutoConfig.from_pretrained(
            name, return_unused_kwargs=True, **keywords
        )
        keywords.pop("name_or_path", None)
        keywords |= own | hub
    config = _without_quantization(config)
    if not os.path.isdir(name):  # ModelOpt's description may be in a file that transformers would not fetch
        hub.pop("trust_remote_code", None)
        for file in ("hf_quant_config.json", "quantize_config.json"):
            transformers.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False, **hub)
    if device is None:
        device = torch.cuda.current_device() if torch.cuda.is_available() else "cpu"
    settings = CutebuildConfig(weights=weights, activations=activations, only=only, arch=formats.arch)
    load = (model_class or transformers.AutoModelForCausalLM).from_pretrained
    return load(name, config=config, quantization_config=settings, **{"device_map": {"": device}, **keywords})


def _without_quantization(config: Any) -> Any:
    """transformers would hand the checkpoint to its producer's library. We read the folder's own files."""

    config = copy.deepcopy(config)
    for each in (config, config.get_text_config(decoder=True)):
        vars(each).pop("quantization_config", None)
    return config
