"""Turning a layer into a quantised one, in formats that its chip multiplies."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from cutebuild.nn import layers
from cutebuild.nn.quantized import QuantizedExperts, QuantizedLinear
from cutebuild.ops.experts import has_global_scale
from cutebuild.ops.functional import quantize
from cutebuild.ops.request import is_legal
from cutebuild.quantization.frozen import Frozen, stack
from cutebuild.quantization.names import narrow_format
from cutebuild.quantization.quantized import Quantized
from cutebuild.runtime import machine
from cutebuild.schedules.select import explain, select
from cutebuild.schedules.type_names import format_name
from cutebuild.spec.arch import CHIPS
from cutebuild.spec.errors import IllegalConfig, Violation
from cutebuild.spec.formats import FORMATS, PREPARED

_WIDEST = "sm100"  # where there is no GPU. It multiplies every pair that any chip does
_USUAL = (None, "e4m3", "fp8_1x128", "s8", "nvfp4", "mxfp8", "mxfp4")  # for activations


class Formats(NamedTuple):
    """What a caller asks for."""

    weights: str | None
    activations: str | None
    arch: str

    @classmethod
    def of(cls, weights: Any, activations: Any, arch: Any, needs_a_chip: bool = True) -> Formats:
        """`arch` is by default the local GPU's. A 16-bit format is the same as none."""
        first, second = (
            None
            if x is None or format_name(x) in ("bf16", "f16")
            else narrow_format(x).name.removesuffix(PREPARED)
            for x in (weights, activations)
        )
        if arch is None:
            gpu = machine.current().local_gpu() if needs_a_chip else None
            return cls(first, second, gpu.arch if gpu and gpu.arch in CHIPS else _WIDEST)
        return cls(first, second, select(arch=arch).arch)

    def check(self) -> None:
        if self.weights is None and self.activations is not None:
            raise ValueError(f"activations={self.activations!r} needs narrow weights: give weights too")
        if self.weights is not None and not self.multiplies():
            request = {"arch": self.arch, "a": self.activations or "bf16", "b": self.weights, "d": "bf16"}
            violations = explain(**request).violations or [_only_for_weights(str(self.activations))]  # type: ignore
            fixes = [{"activations": x} for x in _USUAL if self._replace(activations=x).multiplies()]
            raise IllegalConfig(violations, fixes or [{"weights": "e4m3", "activations": None}])

    def multiplies(self, **more: Any) -> bool:
        kind = FORMATS[self.activations or "bf16"]
        is_for_tokens = not kind.is_weight_only and kind.block_rows == 1
        return is_for_tokens and is_legal(arch=self.arch, a=kind.name, b=self.weights, d="bf16", **more)


def _only_for_weights(format: str) -> Violation:
    return Violation("types", f"{format} is a format for weights, and a layer's input has one for each token")


def left_in_16_bits(model: nn.Module, is_chosen: bool) -> dict[nn.Module, str]:
    """The layers that are not quantised, and why. A caller who chooses layers may have heads and routers."""
    modules = [*model.modules()]
    owners = Counter(id(x) for each in modules for x in each.parameters(recurse=False))
    found: dict[nn.Module, str] = {}
    for each in () if is_chosen else modules:
        if type(each).__name__.endswith("Router") or any(map(layers.is_experts, each.children())):
            found |= {x: "it is a router" for x in each.children() if isinstance(x, nn.Linear)}
        if hasattr(each, "get_output_embeddings") and (head := each.get_output_embeddings()) is not None:  # type: ignore
            found[head] = "it is the output head"
    for each in modules:
        if any(owners[id(x)] > 1 for x in each.parameters(recurse=False) if x.ndim > 1):
            found[each] = "its weight is tied to another module's"
    return found


def quantized(matrix: Tensor, format: str) -> Quantized:
    """A format with no block scales has a global scale for each row, and NVFP4 one for each matrix."""
    if matrix.ndim > 2:
        return stack((quantized(each, format) for each in matrix), len(matrix))
    return quantize(matrix.detach(), format, per="row" if FORMATS[format].is_unscaled_narrow else "tensor")


def activations_for(layer: nn.Module, weights: Sequence[Frozen], arch: str) -> str | None:
    """Those that the weights ask for if the chip can multiply them, and otherwise 16-bit ones."""
    products: list[dict[str, Any]] = [{}]
    if layers.is_experts(layer):
        first = {"gather_a": True, "epilogue": layers.experts().activation_of(layer)}
        products = [{"group_by": "m", **first}, {"group_by": "m"}]
    formats = [w.weight.format.removesuffix(PREPARED) for w in weights]
    for activations in (weights[0].activations, None):
        pairs = zip(formats, products, strict=True)
        if all(Formats(x, activations, arch).multiplies(**product) for x, product in pairs):
            return activations
    inputs = f"{weights[0].activations} or " * bool(weights[0].activations)
    raise ValueError(f"{arch} cannot multiply its {'/'.join(set(formats))} weights by {inputs}16-bit inputs")


def in_order(weight: Quantized, activations: str | None, arch: str) -> Quantized:
    """The order of elements that the chip reads fastest."""
    return weight.unprepared() if activations else weight.prepared(arch)


def install(layer: Any, weights: Sequence[Frozen], arch: str, dtype: torch.dtype) -> None:
    """The layer takes these in place of its own."""
    activations, names = activations_for(layer, weights, arch), layers.weight_names(layer)
    weights = [w._replace(weight=in_order(w.weight, activations, arch)) for w in weights]
    if not (weights[0].activations and has_global_scale(weights[0].activations)):
        weights = [w._replace(input_scale=None) for w in weights]
    if is_experts := layers.is_experts(layer):
        layer.activation = layers.experts().activation_of(layer)
        layer.biases = tuple(f"{name}_bias" for name in names)
        del layer.cutebuild_form
    else:
        layer.out_features, layer.in_features = weights[0].weight.shape
    for name in names:
        delattr(layer, name)
    kind = QuantizedExperts if is_experts else QuantizedLinear
    kind.take_over(
        layer, dict(zip(("w1", "w2") if is_experts else names, weights, strict=True)), activations, dtype
    )
    for name in ("_old_forward",) if "_hf_hook" in vars(layer) else vars(layer).keys() & {"forward"}:
        setattr(layer, name, MethodType(kind.forward, layer))
