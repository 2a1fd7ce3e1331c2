"""Loading through transformers' quantiser interface.

transformers loads all but the weights that end up quantised. Those are hidden from it, and are read
afterwards, a layer at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import WeightRenaming
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.logging import tqdm
from transformers.utils.quantization_config import QuantizationConfigMixin

from cutebuild.nn import layers, quantize
from cutebuild.nn.linear import log
from cutebuild.nn.quantized import QuantizedModule
from cutebuild.nn.swap import Only, swap_linear_layers
from cutebuild.ops.frozen import as_matrix
from cutebuild.quantization.checkpoints import Checkpoint
from cutebuild.transformers.reader import Reader
from cutebuild.transformers.sources import Source, Sources

NAME = "cutebuild"
_HIDDEN = "read_by_cutebuild"
_ROOM = "room_for_"


@register_quantization_config(NAME)
class CutebuildConfig(QuantizationConfigMixin):
    """`from_pretrained`'s keywords. None is saved, since each saved layer describes itself."""

    def __init__(
        self, weights: Any = None, activations: Any = None, only: Only = None, arch: Any = None, **_: Any
    ) -> None:
        self.quant_method: Any = NAME
        self.weights, self.activations, self.only, self.arch = weights, activations, only, arch

    def __deepcopy__(self, memo: Any) -> CutebuildConfig:
        return CutebuildConfig(**vars(self))

    def to_dict(self) -> dict[str, Any]:
        return {"quant_method": NAME}


class _Hide(WeightRenaming):
    """One lookup for each name, where a pattern of them all would take quadratic time."""

    def __init__(self, keys: set[str]) -> None:
        super().__init__(_HIDDEN, _HIDDEN)
        self.keys = keys

    def rename_source_key(self, source_key: str) -> tuple[str, str | None]:
        return (_HIDDEN, _HIDDEN) if source_key in self.keys else (source_key, None)


@register_quantizer(NAME)
class CutebuildQuantizer(HfQuantizer):
    is_trainable = is_compileable = True  # type: ignore[assignment]
    quantization_config: CutebuildConfig

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def validate_environment(self, *_: Any, device_map: Any = None, **__: Any) -> None:
        if isinstance(device_map, dict) and "disk" in device_map.values():
            raise ValueError(
                "device_map offloads to disk, and quantised layers stay in memory: leave that out"
            )

    def update_dtype(self, dtype: Any) -> Any:
        return dtype if dtype in (torch.float32, torch.float16) else torch.bfloat16

    def _process_model_before_weight_loading(
        self, model: Any, checkpoint_files: Any = None, **_: Any
    ) -> None:
        self._model, self._files = model, [Path(x).absolute() for x in checkpoint_files or ()]

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:  # type: ignore[override]
        """Only now is it known which tensors make which weight. The model is still on the meta device."""
        model, settings = vars(self).pop("_model"), self.quantization_config
        self._steps: list[Callable[[], None]] = []
        if not self._files or self._files[0].suffix != ".safetensors":
            return weight_conversions
        checkpoint = Checkpoint(self._files[0] if len(self._files) == 1 else self._files[0].parent)
        formats = quantize.Formats.of(settings.weights, settings.activations, settings.arch)
        reader = Reader(checkpoint, formats, replaces_inputs=settings.activations is not None)
        found = Sources(model, checkpoint, weight_conversions, settings.only, bool(formats.weights))
        if found.keys and not {*checkpoint._files.homes.values()} <= {*self._files}:
            raise ValueError(f"{checkpoint.path} has more than one set of shards: move one to its own folder")
        if not found.of_layers:
            formats.check()
        for name, sources in found.of_layers.items():
            layer = model.get_submodule(name)
            _stand_in(layer, layers.weight_names(layer), reader.check(name, layer, sources))
            self._steps.append(partial(_install, reader, name, layer, sources))
        for target, source in found.of_matrices.items():
            path, _dot, name = target.rpartition(".")
            reader.check_matrix(target, matrix := model.get_parameter(target), source)
            _stand_in(model.get_submodule(path), [name], matrix.nbytes)
            self._steps.append(partial(_dequantize, reader, model.get_submodule(path), name, source))
        if found.of_matrices:
            log.warning(
                "from_pretrained dequantises %s: they are in no layer of ours", ", ".join(found.of_matrices)
            )
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, _HIDDEN}
        return [_Hide(found.keys), *weight_conversions]

    def postprocess_model(self, model: Any, **keywords: Any) -> Any:
        steps, settings = vars(self).pop("_steps"), self.quantization_config
        for step in tqdm(steps, desc="Reading quantised weights") if steps else ():
            step()
        activations = settings.activations if settings.weights else None
        swap_linear_layers(
            model, settings.only, weights=settings.weights, activations=activations, arch=settings.arch
        )
        if any(isinstance(layer, QuantizedModule) for layer in model.modules()):
            self.quantization_config = CutebuildConfig()
            model._weight_conversions = []  # so it is saved under its own names
            return super().postprocess_model(model, **keywords)
        conversions = model._weight_conversions
        self.remove_quantization_config(model)
        model._weight_conversions = conversions
        return model


def _stand_in(layer: Any, names: Sequence[str], size: int) -> None:
    """Weights that are no parameters are neither loaded nor missed. A buffer claims their room and device."""
    for name in names:
        setattr(layer, name, layer._parameters.pop(name).detach())
    room = torch.empty(size, dtype=torch.uint8, device="meta")
    layer.register_buffer(_ROOM + names[0], room, persistent=False)


def _place_of(layer: Any, name: str) -> tuple[torch.device, torch.dtype]:
    device = getattr(layer, _ROOM + name).device
    delattr(layer, _ROOM + name)
    if device.type == "meta":
        raise ValueError(
            "device_map offloads a quantised layer, and those stay on their GPU: give it more room"
        )
    return device, getattr(layer, name).dtype


def _install(reader: Reader, name: str, layer: Any, sources: list[Source]) -> None:
    device, dtype = _place_of(layer, layers.weight_names(layer)[0])
    quantize.install(layer, reader.read(name, layer, sources, device), reader.formats.arch, dtype)


def _dequantize(reader: Reader, layer: Any, name: str, source: Source) -> None:
    device, dtype = _place_of(layer, name)
    matrix = as_matrix(reader.checkpoint._frozen(source.matrices[0], device), dtype)
    setattr(layer, name, torch.nn.Parameter(matrix))
