"""The tensors of a safetensors file, or of a folder of them, by name."""

from __future__ import annotations

import json
from bisect import bisect_left
from functools import cached_property
from pathlib import Path
from typing import Any

import safetensors
import torch

from cutebuild.spec.spelling import Vocabulary

_INDEX = "model.safetensors.index.json"
_TYPES = {
    **{"F64": torch.float64, "F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16},
    **{"I64": torch.int64, "I32": torch.int32, "I8": torch.int8, "U8": torch.uint8, "BOOL": torch.bool},
    **{"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2},
}


class Files:
    """Each file is opened once, since its header lists every tensor."""

    def __init__(self, path: Path) -> None:
        self.path, self.folder = path, path if path.is_dir() else path.parent
        self._open: dict[Path, tuple[Any, tuple[int, ...]]] = {}
        index = path if path.suffix == ".json" else self.folder / _INDEX
        listed = _listed(index) if index.is_file() else {}
        self.homes = listed if listed and (path.is_dir() or path == index) else self._searched()
        # One shard may hold only a part of a layer, and its index knows of the rest.
        self._names = sorted(self.homes.keys() | (listed if path in listed.values() else ()))

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}

    def starting(self, prefix: str) -> list[str]:
        return self._names[bisect_left(self._names, prefix) : bisect_left(self._names, prefix + "\U0010ffff")]

    def read(self, name: str, device: torch.device) -> torch.Tensor:
        if name not in self.homes:
            raise ValueError(self.lacks(name))
        try:
            if (file := self._opened(self.homes[name])).get_slice(name).get_dtype() == "F4":
                # In safetensors 0.8 only a map gives this type its shape.
                return safetensors.safe_open(self.homes[name], "pt").get_tensor(name).to(device, copy=True)
            return file.get_tensor(name).to(device)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{self.homes[name]} cannot give {name!r} ({error})") from None

    def form(self, name: str) -> tuple[torch.dtype | None, list[int]]:
        """A tensor's type, if it is a usual one, and its shape. Neither takes a read."""
        if name not in self.homes:
            raise ValueError(self.lacks(name))
        stored = self._opened(self.homes[name]).get_slice(name)
        return _TYPES.get(stored.get_dtype()), stored.get_shape()

    def header(self, name: str) -> dict[str, str]:
        """The metadata of the file that holds a tensor."""
        return self._opened(self.homes[name]).metadata() or {}

    def lacks(self, name: str) -> str:
        if name in self.starting(name)[:1]:
            return f"{name!r} is in another shard than {self.path}: open the folder, {self.folder}"
        match = self._vocabulary.nearest(name)
        return f"{self.path} has no tensor {name!r}" + (f"; the nearest is {match!r}" if match else "")

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return Vocabulary(self.homes)

    def _searched(self) -> dict[str, Path]:
        files = sorted(self.path.glob("*.safetensors")) if self.path.is_dir() else [self.path]
        if not files:
            raise FileNotFoundError(f"{self.path} has no .safetensors files")
        found: dict[str, Path] = {}
        for each in files:
            for name in self._opened(each).keys():  # noqa: SIM118 - it is not a dict
                if found.setdefault(name, each) != each:
                    raise ValueError(
                        f"{found[name]} and {each} both hold {name!r}: name the one file to read"
                    )
        return found

    def _opened(self, path: Path) -> Any:
        if not path.is_file():
            raise FileNotFoundError(f"there is no file {path}")
        status = path.stat()
        version = status.st_ino, status.st_size, status.st_mtime_ns
        if path not in self._open:
            self._open[path] = _safe_open(path), version
        file, first = self._open[path]
        if version != first:  # its header would describe other bytes
            raise ValueError(f"{path} has changed since it was opened: make a new Checkpoint")
        return file


def _listed(index: Path) -> dict[str, Path]:
    try:
        homes = json.loads(index.read_bytes())["weight_map"]
        paths = {file: index.parent / file for file in set(homes.values())}
        return {name: paths[file] for name, file in homes.items()}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is damaged, or is not an index of safetensors files ({error!r})") from None


def _safe_open(path: Path) -> Any:
    try:
        return safetensors.safe_open(
            path, "pt", backend="pread"
        )  # a map would keep all that was read resident
    except safetensors.SafetensorError as error:
        with path.open("rb") as raw:
            pointer = raw.read(23) == b"version https://git-lfs"
        cause = "is a Git LFS pointer: run git lfs pull" if pointer else f"is cut short or damaged ({error})"
        raise ValueError(f"{path} {cause}") from None
