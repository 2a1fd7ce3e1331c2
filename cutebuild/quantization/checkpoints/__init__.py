"""Quantised weights from the safetensors that other libraries, or our own layers, have saved."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch

from cutebuild.quantization import scales as layouts
from cutebuild.quantization.checkpoints import configs, own, reading
from cutebuild.quantization.checkpoints.files import Files
from cutebuild.quantization.checkpoints.layers import GROUPS, Layer, names_in
from cutebuild.quantization.frozen import Frozen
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

    def layers(self) -> list[str]:
        """The names that `weight` takes: those of the quantised layers, in order. It reads no tensor."""
        names = {*names_in(self._files), *own.names_in(self._files)}
        return sorted(names, key=lambda name: re.sub("[0-9]+", lambda number: number[0].zfill(20), name))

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
        return self._weights(layers, given)

    def _weights(self, layers: list[Layer], given: reading.Given) -> Quantized:
        if fused := layers[1:]:
            _check_one_input(layers)
        weights = [self._weight(each, given) for each in layers]
        return _joined(layers, weights) if fused else weights[0]

    def input_scale(self, layer: str, *fused: str) -> torch.Tensor:
        """The calibrated `global_scale` with which to quantise a layer's input. For several, the largest."""
        scales = [self._input(name, "input_scale", Layer.input_scale) for name in (layer, *fused)]
        return torch.stack([x.max() for x in scales]).max()

    def input_order(self, layer: str) -> torch.Tensor:
        """For a layer with reordered groups: `x[..., order]` is the input that its `weight` multiplies."""
        return self._input(layer, "input_order", Layer.order)

    def _input(self, layer: str, part: str, read: Callable[[Layer], torch.Tensor | None]) -> torch.Tensor:
        stem = own.stem_of(self._files, layer)
        found = self.tensor(f"{stem}_{part}") if stem else read(Layer(self._files, layer, self.device))
        if found is None:
            raise ValueError(f"{layer} in {self.path} has no reordered groups: pass its input as it is")
        return found

    def _frozen(self, names: Sequence[str], device: torch.device, is_blank: bool = False) -> Frozen:
        """Those layers joined, with all that their input needs."""
        if stem := own.stem_of(self._files, names[0]):
            return own.read(self._files, stem, device, is_blank)
        layers = [Layer(self._files, name, device, is_blank) for name in names]
        weight = self._weights(layers, reading.Given(None, None, ("pre_quant_scale", *GROUPS)))
        said = (x.describe(layers[0].name).activations for x in self._configs_of(layers[0]))
        activations = next(filter(None, said), None)
        if activations == "fp8_1x128" and weight.format.startswith("mx"):  # as in DeepSeek's FP4 experts
            activations = "mxfp8"
        scales = [x for each in layers if activations and (x := each.calibrated()) is not None]
        factors = (
            layers[0].read("pre_quant_scale").flatten() if "pre_quant_scale" in layers[0].names else None
        )
        if factors is not None and len(factors) != weight.shape[-1]:
            raise ValueError(
                f"{names[0]} has {weight.shape[-1]} columns, and {len(factors)} in pre_quant_scale"
            )
        scale = torch.stack(scales).max() if len(scales) == len(layers) else None
        return Frozen(weight, activations, scale, factors, layers[0].order())

    def _configs_of(self, layer: Layer) -> list[configs.Config]:
        """The folder's, and then its file's own."""
        if None not in self._configs:
            self._configs[None] = configs.beside(self._files.folder)
        home = self._files.homes.get(name := layer.key(layer.data_name))
        if home not in self._configs:
            assert home
            self._configs[home] = configs.in_header(home, self._files.header(name))
        return self._configs[None] + (self._configs[home] if home else [])

    def _weight(self, layer: Layer, given: reading.Given) -> Quantized:
        if stem := own.stem_of(self._files, layer.name):
            return own.weight(self._files, stem, self.device, given.handled)
        found = self._configs_of(layer)
        return reading.read(layer, found, given, may_be_swizzled=len(found) > len(self._configs[None]))


def _check_one_input(layers: list[Layer]) -> None:
    for part in ("pre_quant_scale", *GROUPS):
        first, *rest = (x.read(part).tolist() if part in x.names else None for x in layers)
        if any(each != first for each in rest) and all(x.names for x in layers):
            names = " and ".join(x.name for x in layers)
            raise ValueError(f"{names} differ in {part}, so they share no input: read each alone")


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
