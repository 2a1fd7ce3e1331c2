"""Quantised weights from the safetensors of ModelOpt, compressed-tensors, Quark, gpt-oss and DeepSeek."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from cutebuild.quantization import scales as layouts
from cutebuild.quantization.checkpoints import configs, reading
from cutebuild.quantization.checkpoints.files import Files
from cutebuild.quantization.checkpoints.layers import Layer
from cutebuild.quantization.names import narrow_format
from cutebuild.quantization.quantized import Quantized


class Checkpoint:
    """A safetensors file, or a folder of them. Tensors are read when they are asked for, onto `device`."""

    def __init__(self, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> None:
        self.path, self.device = Path(path).expanduser(), torch.device(device)
        self._files = Files(self.path.absolute())
        self._configs: dict[Path | None, list[configs.Config]] = {}  # each file's own, and the folder's

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, {len(self._files.homes)} tensors)"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_configs": {}}

    def __contains__(self, name: str) -> bool:
        return name in self._files.homes

    def tensor(self, name: str) -> torch.Tensor:
        """Any tensor, as it is stored."""
        return self._files.read(name, self.device)

    def weight(
        self,
        layer: str,
        *fused: str,
        format: Any = None,
        scale_layout: str | None = None,
        handled: str | Iterable[str] = (),
    ) -> Quantized:
        """A layer's weight, [N, K] or [experts, N, K]. Several layers' are joined along N, as they are.

        `format` and `scale_layout` say how it is stored, where the checkpoint does not. `handled` names
        tensors and settings of the layer that the caller applies, such as "pre_quant_scale".
        """
        if scale_layout is not None:
            layouts.check_layout(scale_layout)
        names = [handled] if isinstance(handled, str) else list(handled)
        given = reading.Given(None if format is None else narrow_format(format), scale_layout, names)
        layers = [Layer(self._files, name, self.device) for name in (layer, *fused)]
        if fused:
            _check_one_input(layers)
        weights = [self._weight(each, given) for each in layers]
        return _joined(layers, weights) if fused else weights[0]

    def input_scale(self, layer: str, *fused: str) -> torch.Tensor:
        """The calibrated `global_scale` with which to quantise a layer's input. For several, the largest."""
        scales = [Layer(self._files, name, self.device).input_scale() for name in (layer, *fused)]
        return torch.stack(scales).max()

    def _weight(self, layer: Layer, given: reading.Given) -> Quantized:
        if None not in self._configs:
            self._configs[None] = configs.beside(self._files.folder)
        name, own = layer.prefix + layer.data_name, []
        if home := self._files.homes.get(name):
            if home not in self._configs:
                self._configs[home] = configs.in_header(home, self._files.header(name))
            own = self._configs[home]
        return reading.read(layer, self._configs[None] + own, given, may_be_swizzled=bool(own))


def _check_one_input(layers: list[Layer]) -> None:
    first, *rest = (
        x.read("pre_quant_scale").tolist() if "pre_quant_scale" in x.names else None for x in layers
    )
    if any(each != first for each in rest) and all(x.names for x in layers):
        raise ValueError(
            f"{' and '.join(x.name for x in layers)} differ in pre_quant_scale, so they share no input: read "
            "each alone"
        )


def _joined(layers: list[Layer], weights: list[Quantized]) -> Quantized:
    if len({(x.format, x.shape[:-2], x.shape[-1]) for x in weights}) > 1:
        held = ", ".join(
            f"{x.name} is {w.format} {list(w.shape)}" for x, w in zip(layers, weights, strict=True)
        )
        raise ValueError(f"layers that are joined may differ only in N, and {held}: read each alone")
    if weights[0].format == "fp8_128x128" and any(x.shape[-2] % 128 for x in weights[:-1]):
        weights = [_by_rows(x) for x in weights]
    return Quantized.cat(weights)


def _by_rows(weight: Quantized) -> Quantized:
    """Blocks of 128 rows cannot span a joint, so each row takes its block's scales."""
    scales = weight.scales_as("linear").repeat_interleave(128, -2)[..., : weight.shape[-2], :]
    return Quantized(weight.data, scales, "fp8_1x128", scale_layout="linear")
