"""Quantised weights from the safetensors of ModelOpt, compressed-tensors, gpt-oss and DeepSeek."""

from __future__ import annotations

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import safetensors
import torch

from cutebuild.quantization.quantized import Quantized
from cutebuild.spec.spelling import nearest

_INDEX = "model.safetensors.index.json"
_DATA = (".weight_packed", "_blocks", ".blocks", ".weight")
_MX_BY_BLOCK_BYTES = {16: "mxfp4", 24: "mxfp6_e2m3", 32: "mxfp8"}


class Checkpoint:
    """A safetensors file, or a folder of them. Tensors are read when they are asked for, onto `device`."""

    def __init__(self, path: str | os.PathLike[str], device: torch.device | str = "cpu") -> None:
        self.path, self.device = Path(path).expanduser(), torch.device(device)
        self._files = _files_by_tensor(self.path)

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, {len(self._files)} tensors)"

    def __contains__(self, name: str) -> bool:
        return name in self._files

    def tensor(self, name: str) -> torch.Tensor:
        """Any tensor, as it is stored."""
        if name not in self:
            match = nearest(name, self._files)
            raise ValueError(
                f"{self.path} has no tensor {name!r}" + f"; the nearest is {match!r}" * bool(match)
            )
        with _opened(self._files[name]) as file:
            return file.get_tensor(name).to(self.device)

    def weight(self, layer: str, *fused: str) -> Quantized:
        """A layer's weight, [N, K] or [experts, N, K]. Several layers' are joined along N, as they are."""
        weights = [self._weight(_layer(name)) for name in (layer, *fused)]
        return Quantized.cat(weights) if fused else weights[0]

    def input_scale(self, layer: str, *fused: str) -> torch.Tensor:
        """The calibrated `global_scale` with which to quantise a layer's input. For several, the largest."""

        def of(name: str) -> torch.Tensor:
            if f"{name}.weight_packed" in self:
                return 1 / self._global_scale(f"{name}.input_global_scale")
            return self._global_scale(f"{name}.input_scale")

        return torch.stack([of(_layer(name)).max() for name in (layer, *fused)]).max()

    def _weight(self, layer: str) -> Quantized:
        suffix = next((each for each in _DATA if layer + each in self), ".weight")
        data = self.tensor(layer + suffix)
        if suffix.endswith("blocks"):
            data, scales, overall = data.flatten(-2), self.tensor(f"{layer}{suffix[0]}scales"), None
        elif data.itemsize > 1 and data.is_floating_point():
            raise ValueError(f"{layer}{suffix} is {data.dtype}, not quantised: read it with tensor()")
        else:
            inverse = f"{layer}.weight_scale_inv"  # despite its name, it multiplies
            scales, overall = self.tensor(inverse if inverse in self else f"{layer}.weight_scale"), None
        if scales.dtype == torch.float8_e4m3fn and suffix == ".weight_packed":
            overall = 1 / self._global_scale(f"{layer}.weight_global_scale")
        elif scales.dtype == torch.float8_e4m3fn:
            overall = self._global_scale(f"{layer}.weight_scale_2")
        self._check_symmetric(layer)
        if data.dtype == torch.int32:
            depth, words = self.tensor(f"{layer}.weight_shape")[-1], data.shape[-1]
            if depth != 8 * words:
                raise ValueError(f"{layer} has K = {depth} in {words} words, so its integers are not int4")
        try:
            return _wrapped(data, scales, overall)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{layer} in {self.path}: {error}") from None

    def _check_symmetric(self, layer: str) -> None:
        """Zero points that are all zero, and groups that are in order, change nothing."""
        if (name := f"{layer}.weight_zero_point") in self:
            points = self.tensor(name)
            if points.dtype == torch.int32 or points.float().any():  # packed ones are stored plus 8
                raise ValueError(f"{layer} has zero points, and only symmetric formats load")
        if (name := f"{layer}.weight_g_idx") in self and (self.tensor(name).diff() < 0).any():
            raise ValueError(f"{layer} has reordered groups, and only groups of neighbouring elements load")

    def _global_scale(self, name: str) -> torch.Tensor:
        scale = self.tensor(name).float()
        if not ((scale > 0) & scale.isfinite()).all():
            raise ValueError(f"{name} in {self.path} holds {scale.tolist()}: it must be positive and finite")
        return scale


def _layer(name: str) -> str:
    """The layer, which may be named by its weight."""
    return next((name.removesuffix(suffix) for suffix in _DATA if name.endswith(suffix)), name)


def _wrapped(data: torch.Tensor, scales: torch.Tensor, overall: torch.Tensor | None) -> Quantized:
    if data.ndim < 2:
        raise ValueError(f"its weight has shape {tuple(data.shape)}, and must be [..., N, K]")
    if overall is not None:
        if overall.shape == data.shape[:-2]:
            overall = overall[..., None]  # one for each expert
        return Quantized(data, scales, "nvfp4", scale_layout="linear", global_scale=overall)
    if data.dtype == torch.int32:
        return _int4(data.view(torch.uint8), scales)
    if scales.itemsize == 1:
        blocks = scales.shape[-1] if scales.ndim else 0
        format = _MX_BY_BLOCK_BYTES.get(data.shape[-1] // max(blocks, 1), "mxfp4")
        if data.is_floating_point() and data.dtype != torch.float4_e2m1fn_x2:
            format = "mxfp8_e5m2" if data.dtype == torch.float8_e5m2 else "mxfp8"
        return Quantized(data, scales, format, scale_layout="linear")
    if data.dtype == torch.int8:
        raise ValueError(
            "an int8 weight is no Quantized: read it and its weight_scale with tensor(), and pass the scale "
            "to linear as scale_b"
        )
    if not data.is_floating_point():
        raise ValueError(f"no format has {data.dtype} elements with {scales.dtype} scales")
    if scales.numel() == 1 or scales.shape in (data.shape[:-1], (*data.shape[:-1], 1)):
        return Quantized(data, None, data.dtype, global_scale=scales)
    return Quantized(data, scales, "fp8_128x128", scale_layout="linear")


def _int4(data: torch.Tensor, scales: torch.Tensor) -> Quantized:
    if scales.shape[-1:] == (1,):
        return Quantized(data, None, "s4", global_scale=scales)
    block = 2 * data.shape[-1] // max(scales.shape[-1], 1)
    stem = "int4_f16" if scales.dtype == torch.float16 else "int4"
    return Quantized(data, scales, f"{stem}_{block}".removesuffix("_128"), scale_layout="linear")


def _files_by_tensor(path: Path) -> dict[str, Path]:
    index = path / _INDEX if path.is_dir() else path
    if index.suffix == ".json" and index.exists():
        try:
            return {
                name: index.parent / file
                for name, file in json.loads(index.read_bytes())["weight_map"].items()
            }
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            raise ValueError(
                f"{index} is damaged, or is not an index of safetensors files ({error!r})"
            ) from None
    files = sorted(path.glob("*.safetensors")) if path.is_dir() else [path]
    if not files:
        raise FileNotFoundError(f"{path} has no .safetensors files")
    found: dict[str, Path] = {}
    for each in files:
        with _opened(each) as file:
            for name in file.keys():  # noqa: SIM118 - it is not a dict
                if found.setdefault(name, each) != each:
                    raise ValueError(
                        f"{found[name]} and {each} both hold {name!r}: name the one file to read"
                    )
    return found


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    if not path.is_file():
        raise FileNotFoundError(f"there is no file {path}")
    try:
        with safetensors.safe_open(path, "pt") as file:
            yield file
    except safetensors.SafetensorError as error:
        with path.open("rb") as raw:
            pointer = raw.read(23) == b"version https://git-lfs"
        cause = "is a Git LFS pointer: run git lfs pull" if pointer else f"is cut short or damaged ({error})"
        raise ValueError(f"{path} {cause}") from None
