"""The weights of our own quantised layers, in a saved state. A stem such as "mlp.up.weight" names one."""

from __future__ import annotations

from collections.abc import Collection

import torch

from cutebuild.quantization.checkpoints.files import Files
from cutebuild.quantization.frozen import PARTS, Frozen, Header
from cutebuild.quantization.quantized import Quantized


def _is_stem(files: Files, name: str) -> bool:
    return name in files.homes and f"{name}_data" in files.homes


def names_in(files: Files) -> list[str]:
    return [name.removesuffix(".weight") for name in files.homes if _is_stem(files, name)]


def stem_of(files: Files, layer: str) -> str | None:
    return next((name for name in (layer, f"{layer}.weight") if _is_stem(files, name)), None)


def keys(files: Files, stem: str) -> list[str]:
    return [stem, *(key for part in PARTS if (key := f"{stem}_{part}") in files.homes)]


def read(files: Files, stem: str, device: torch.device, is_blank: bool = False) -> Frozen:
    header, tensors = Header.read(files.read(stem, torch.device("cpu")), stem), {}
    for key in keys(files, stem)[1:]:
        (dtype, shape), part = files.form(key), key.removeprefix(f"{stem}_")
        is_left = is_blank and part == "data"
        tensors[part] = torch.zeros(shape, dtype=dtype, device=device) if is_left else files.read(key, device)
    try:
        return Frozen.checked(header, tensors)
    except (ValueError, TypeError) as error:
        raise ValueError(f"{stem} in {files.path} is damaged: {error}") from None


def weight(files: Files, stem: str, device: torch.device, handled: Collection[str]) -> Quantized:
    frozen = read(files, stem, device)
    needs = {"input_factors": "be multiplied by", "input_order": "take its columns in the order of"}
    for part, need in needs.items():
        if getattr(frozen, part) is not None and part not in handled:
            raise ValueError(
                f"{stem} in {files.path}: its input must {need} tensor('{stem}_{part}'). If you apply that "
                f"yourself, pass handled={[*handled, part]}"
            )
    return frozen.weight.unprepared()
