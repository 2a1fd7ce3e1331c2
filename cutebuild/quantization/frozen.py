"""A layer's quantised weight with what its input needs, and that as the plain tensors of a state dict."""

from __future__ import annotations

import json
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from cutebuild.quantization import scales as layouts
from cutebuild.quantization.elements import as_integers, packed_bytes
from cutebuild.quantization.names import narrow_format
from cutebuild.quantization.quantized import Quantized
from cutebuild.spec.formats import FORMATS
from cutebuild.spec.geometry import round_up

VERSION = 1
OF_THE_INPUT = ("input_scale", "input_factors", "input_order")
PARTS = ("data", "scales", "global_scale", *OF_THE_INPUT)


class Header(NamedTuple):
    """All but the tensors. A state dict has it as JSON, in bytes, where an ordinary layer has its weight."""

    format: str
    shape: tuple[int, ...]
    activations: str | None

    def as_tensor(self) -> Tensor:
        text = json.dumps({"cutebuild": VERSION, **self._asdict()})
        return torch.tensor([*text.encode()], dtype=torch.uint8, device="cpu")

    @classmethod
    def read(cls, x: Tensor, name: str) -> Header:
        try:
            fields = json.loads(bytes(x.tolist()) if x.dtype == torch.uint8 and x.ndim == 1 else b"")
            if (version := fields["cutebuild"]) <= VERSION:
                activations = fields["activations"] and narrow_format(fields["activations"]).name
                return cls(
                    narrow_format(fields["format"]).name, tuple(map(int, fields["shape"])), activations
                )
        except (ValueError, KeyError, TypeError):
            raise ValueError(
                f"{name} is a tensor of {x.dtype} {list(x.shape)}, and not a quantised layer's description: "
                "load an unquantised state before swap_linear_layers quantises the model"
            ) from None
        raise ValueError(
            f"{name} was saved in format version {version}, and this release reads up to {VERSION}: "
            "upgrade cutebuild"
        )


class Frozen(NamedTuple):
    """The input is multiplied by its factors, put in its order, and quantised as `activations`."""

    weight: Quantized
    activations: str | None = None
    input_scale: Tensor | None = None  # a calibrated global scale: one value, or one for each expert
    input_factors: Tensor | None = None  # for each column, as AWQ and SmoothQuant have
    input_order: Tensor | None = None  # the input's column for each of the weight's

    @property
    def header(self) -> Header:
        return Header(self.weight.format, tuple(self.weight.shape), self.activations)

    def tensors(self) -> dict[str, Tensor]:
        """Each is contiguous and has all of its memory, as safetensors asks. Rows are padded to 16 bytes."""
        parts = self.weight.detach()._parts() | {name: getattr(self, name) for name in OF_THE_INPUT}
        if spare := -(data := parts["data"]).shape[-1] % 16:
            parts["data"] = torch.nn.functional.pad(as_integers(data), (0, spare)).view(data.dtype)
        return {name: _alone(x) for name, x in parts.items() if x is not None}

    @classmethod
    def of(cls, header: Header, tensors: Mapping[str, Any]) -> Frozen:
        """The inverse of `tensors`."""
        data, length = tensors["data"], packed_bytes(header.shape[-1], FORMATS[header.format].bits)
        weight = Quantized._along_rows(
            data[..., :length] if length % 16 else data,
            tensors.get("scales"),
            tensors.get("global_scale"),
            header.format,
            torch.Size(header.shape),
        )
        return cls(weight, header.activations, *[tensors.get(name) for name in OF_THE_INPUT])

    @classmethod
    def checked(cls, header: Header, tensors: Mapping[str, Tensor]) -> Frozen:
        """`of`, for tensors from a file."""
        kind, (*rows, depth) = FORMATS[header.format], header.shape
        shapes = {"data": (*rows, round_up(packed_bytes(depth, kind.bits), 16))}
        shapes |= {name: (depth,) for name in ("input_factors", "input_order") if name in tensors}
        for name, shape in shapes.items():
            if name not in tensors or tensors[name].shape != shape:
                raise ValueError(f"its {name} must have shape {shape}, as {header.format} {header.shape} has")
        if "input_order" in tensors and tensors["input_order"].sort()[0].tolist() != [*range(depth)]:
            raise ValueError("its input_order does not name each column once")
        own = (frozen := cls.of(header, tensors)).weight
        layout = layouts.native(kind)
        weight = Quantized(
            own.data, own.scales, kind.name, scale_layout=layout, global_scale=own.global_scale
        )
        return frozen._replace(weight=weight._with(shape=own.shape))

    def to(self, device: torch.device) -> Frozen:
        return Frozen(*(x if x is None or isinstance(x, str) else x.to(device) for x in self))  # type: ignore


def _alone(x: Tensor) -> Tensor:
    is_whole = x.is_contiguous() and x.untyped_storage().nbytes() == x.nbytes
    return x if is_whole else x.clone(memory_format=torch.contiguous_format)


def stack(weights: Iterable[Quantized], count: int) -> Quantized:
    """`Quantized.stack`, which takes the matrices one at a time and so never holds them twice."""
    parts: dict[str, Tensor] = {}
    overall, first = [], None
    for i, weight in enumerate(weights):
        first = first or Frozen(weight).header
        if (weight.format, weight.shape) != first[:2]:
            raise ValueError(
                f"expert 0 is {first.format} {list(first.shape)}, and expert {i} is {weight.format} "
                f"{list(weight.shape)}: one kernel multiplies by them all"
            )
        own = Frozen(weight).tensors()
        overall.append(own.pop("global_scale", None))
        for name, x in own.items():
            if not i:
                parts[name] = x.new_empty((count, *x.shape))
            as_integers(parts[name])[i] = as_integers(x)
    assert first
    if any(x is not None for x in overall):
        one = torch.ones(1, device=parts["data"].device)
        parts["global_scale"] = torch.stack(
            torch.broadcast_tensors(one, *(one if x is None else x for x in overall))[1:]
        )
    return Frozen.of(first._replace(shape=(count, *first.shape)), parts).weight
