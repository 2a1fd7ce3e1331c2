"""Layers whose weights are quantised. They keep them in buffers, so they are ordinary modules."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Self

import torch
from torch import Tensor, nn

from cutebuild.nn.dequantized import Dequantized
from cutebuild.nn.layers import routed
from cutebuild.ops import frozen as products
from cutebuild.ops.experts import has_global_scale
from cutebuild.quantization.elements import as_integers
from cutebuild.quantization.frozen import OF_THE_INPUT, PARTS, Frozen, Header
from cutebuild.spec.expression import Expr
from cutebuild.spec.formats import FORMATS, PREPARED


class QuantizedModule(nn.Module):
    """A weight called w has the buffers w_data, w_scales and so on. The state's w is its `Header`.

    So a loader that does not know of these layers finds a weight of the wrong shape, and stops.
    """

    headers: dict[str, Header]
    activations: str | None  # a header's, unless this chip cannot multiply those
    compute_dtype: torch.dtype  # that of the model around it, under the name that PEFT reads

    @classmethod
    def take_over(
        cls, layer: nn.Module, weights: Mapping[str, Frozen], activations: str | None, dtype: torch.dtype
    ) -> Self:
        """The same object, with its hooks and its biases. Its own weights must be gone."""
        layer.__class__ = cls
        assert isinstance(layer, cls)
        layer.headers, layer.activations, layer.compute_dtype = {}, activations, dtype
        for name, weight in weights.items():
            layer.headers[name] = weight.header
            for part, x in weight.tensors().items():
                layer.register_buffer(f"{name}_{part}", x)
        return layer

    def frozen(self, name: str) -> Frozen:
        """A weight, as the layer multiplies by it."""
        tensors, header = {part: self._buffers.get(f"{name}_{part}") for part in PARTS}, self.headers[name]
        if not (
            self.activations == header.activations and self.activations and has_global_scale(self.activations)
        ):
            tensors["input_scale"] = None
        return Frozen.of(Header(header.format, header.shape, self.activations), tensors)

    def _held(self) -> dict[str, Tensor]:
        names = (f"{name}_{part}" for name in self.headers for part in PARTS)
        return {name: x for name in names if (x := self._buffers.get(name)) is not None}

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A cast of the module would destroy FP8 and the scales, so they only move, as integers."""
        held = self._held()
        self._buffers.update(dict.fromkeys(held))
        try:
            super()._apply(fn, recurse)
            for name, x in held.items():
                probe = fn(x.new_empty(0, dtype=torch.uint8))
                moved = fn(as_integers(x)) if probe.dtype == torch.uint8 else as_integers(x).to(probe.device)
                held[name] = moved.view(x.dtype)
            self.compute_dtype = fn(x.new_empty(0, dtype=self.compute_dtype)).dtype
        finally:
            self._buffers.update(held)
        return self

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: header.as_tensor() for name, header in self.headers.items()})

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:  # type: ignore[override]
        """Nothing of a layer is loaded from a state of another format, whose bytes would be misread."""
        *_, missing, _, errors = rest
        try:
            for name in self.headers:
                if prefix + name in state:
                    self._convert(state, prefix + name, self.headers[name])
                elif f"{prefix}{name}_data" in state:
                    raise ValueError(f"{prefix}{name} is missing, and it says what {prefix}{name}_data holds")
                else:
                    missing.append(prefix + name)
        except ValueError as error:
            errors.append(str(error))
        else:
            super()._load_from_state_dict(state, prefix, *rest)

    def _convert(self, state: dict[str, Tensor], key: str, own: Header) -> None:
        """torch gives each module a copy of the state. Another chip's weights may be in another order."""
        saved = Header.read(state.pop(key), key)
        if (saved.format.removesuffix(PREPARED), saved.shape) != (
            own.format.removesuffix(PREPARED),
            own.shape,
        ):
            raise ValueError(
                f"{key} is {saved.format} {list(saved.shape)}, and the layer's is {own.format} "
                f"{list(own.shape)}: swap the model with weights={saved.format.removesuffix(PREPARED)!r}"
            )
        tensors = {part: state[f"{key}_{part}"] for part in PARTS if f"{key}_{part}" in state}
        name = key.rpartition(".")[2]
        for part in OF_THE_INPUT:
            if (part in tensors) != (f"{name}_{part}" in self._buffers):
                raise ValueError(f"only one of the state and the layer has {key}_{part}: use from_pretrained")
        if saved.format != own.format:
            weight = Frozen.checked(saved, tensors).weight
            weight = weight.prepared("sm90") if FORMATS[own.format].is_prepared else weight.unprepared()
            state[f"{key}_data"] = Frozen(weight).tensors()["data"]

    def _formats(self) -> str:
        formats = "/".join(dict.fromkeys(header.format for header in self.headers.values()))
        return f"weights={formats}, activations={self.activations}"

    def _get_name(self) -> str:
        return f"cutebuild.{type(self).__name__}"


class QuantizedLinear(QuantizedModule, nn.Linear):
    """An `nn.Linear` with a quantised weight. `swap_linear_layers` and `from_pretrained` make them."""

    def forward(self, input: Tensor) -> Tensor:
        return products.linear(input, self.frozen("weight"), self.bias)

    @property
    def quantized(self) -> Any:
        """The weight, as a `Quantized`."""
        return self.frozen("weight").weight

    @property
    def weight(self) -> Tensor:  # type: ignore[override]
        """For code that reads a layer's weight. It is dequantised when it is used, and cannot be changed."""
        if torch.compiler.is_compiling():
            return products.as_matrix(self.frozen("weight"), self.compute_dtype)
        return Dequantized(self.frozen("weight"), self.compute_dtype)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, {self._formats()}"


class QuantizedExperts(QuantizedModule):
    """One of transformers' expert modules, with the weights w1 and w2 of `moe`."""

    activation: Expr | str
    biases: tuple[str, str]  # the names that transformers gives them

    def forward(self, *arguments: Tensor, **keywords: Tensor) -> Tensor:
        x, ids, weights = routed(arguments, keywords)
        biases = [getattr(self, name, None) for name in self.biases]
        return products.moe(x, self.frozen("w1"), self.frozen("w2"), ids, weights, self.activation, *biases)

    def extra_repr(self) -> str:
        return f"w1={list(self.headers['w1'].shape)}, w2={list(self.headers['w2'].shape)}, {self._formats()}"
