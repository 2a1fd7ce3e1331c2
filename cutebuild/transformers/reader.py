"""Reading a layer's weights from their sources, onto its device and a matrix at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from cutebuild.nn import layers, quantize
from cutebuild.nn.quantize import Formats
from cutebuild.quantization.checkpoints import Checkpoint
from cutebuild.quantization.checkpoints.layers import Layer
from cutebuild.quantization.frozen import Frozen, stack
from cutebuild.quantization.quantized import Quantized
from cutebuild.spec.expression import GATED_ACTIVATIONS
from cutebuild.spec.formats import FORMATS
from cutebuild.transformers.sources import Source

_CPU = torch.device("cpu")


class Reader:
    def __init__(self, checkpoint: Checkpoint, formats: Formats, replaces_inputs: bool) -> None:
        self.checkpoint, self.formats, self.replaces_inputs = checkpoint, formats, replaces_inputs
        self._blanks: dict[Any, Frozen] = {}

    def check(self, name: str, layer: Any, sources: Sequence[Source]) -> int:
        """Refuse what cannot run, without reading a weight. It gives the bytes that the layer will take."""
        shapes = [x.shape for x in layers.matrices(layer)]
        if not sources[0].is_quantised:
            return sum(shape.numel() for shape in shapes) * FORMATS[str(self.formats.weights)].bits // 8
        firsts, size = [], 0
        for source, shape in zip(sources, shapes, strict=True):
            blanks = [self._blank(names) for names in source.matrices]
            found = {
                (x.weight.format, (len(blanks),) * source.is_stacked + tuple(x.weight.shape)) for x in blanks
            }
            if len(found) > 1 or next(iter(found))[1] != shape:
                held = " and ".join(f"{format} {list(each)}" for format, each in sorted(found))
                raise self._refusal(name, f"it holds {held}, and the model has one weight of {list(shape)}")
            if len(shape) == 3 and any(x.input_order is not None for x in blanks):
                raise self._refusal(name, "its experts have reordered groups, so they share no input")
            firsts.append(self._for_its_inputs(blanks[0]))
            size += len(blanks) * sum(x.nbytes for x in blanks[0].weight._parts().values())
        if firsts[1:] and firsts[1].input_factors is not None and not _scales_up(layer):
            raise self._refusal(
                name, "its second product has a pre_quant_scale, which its activation cannot take"
            )
        try:
            runs_with = quantize.activations_for(layer, firsts, self.formats.arch)
        except ValueError as error:
            raise self._refusal(name, str(error)) from None
        if self.replaces_inputs and runs_with != self.formats.activations:
            self.formats._replace(weights=firsts[0].weight.format).check()
        return size

    def check_matrix(self, name: str, matrix: Tensor, source: Source) -> None:
        if (shape := self._blank(source.matrices[0]).weight.shape) != matrix.shape:
            raise self._refusal(name, f"it is {list(shape)}, and the model's is {list(matrix.shape)}")

    def _blank(self, names: list[str]) -> Frozen:
        """The matrix with no values. Those that are stored and described alike are tried only once."""
        files, found = self.checkpoint._files, [Layer(self.checkpoint._files, x, _CPU) for x in names]
        form = tuple(
            (
                *((part, str(files.form(key))) for part, key in x.keys.items()),
                *(repr(config.describe(x.name)) for config in self.checkpoint._configs_of(x)),
                x.name if not x.keys or "weight_data" in x.keys else x.order() is None,
            )
            for x in found
        )
        if form not in self._blanks:
            self._blanks[form] = self.checkpoint._frozen(names, _CPU, is_blank=True).to(torch.device("meta"))
        return self._blanks[form]

    def _for_its_inputs(self, w: Frozen) -> Frozen:
        """A calibrated scale is for the format that it was calibrated in."""
        if not self.replaces_inputs or w.activations == self.formats.activations:
            return w
        return w._replace(activations=self.formats.activations, input_scale=None)

    def read(self, name: str, layer: Any, sources: Sequence[Source], device: torch.device) -> list[Frozen]:
        found = []
        for source in sources:
            matrices = (self._matrix(layer, names, source, device) for names in source.matrices)
            found.append(
                self._stacked(name, matrices, len(source.matrices)) if source.is_stacked else next(matrices)
            )
        for x, wanted in zip(found, layers.matrices(layer), strict=True):
            if x.weight.shape != wanted.shape:
                raise self._refusal(
                    name, f"it is {list(x.weight.shape)}, and the model's is {list(wanted.shape)}"
                )
        if found[1:]:
            found = self._as_experts(name, layer, *found)
        return found

    def _matrix(self, layer: Any, names: list[str], source: Source, device: torch.device) -> Frozen:
        if source.is_quantised:
            return self._for_its_inputs(self.checkpoint._frozen(names, device))
        parts = [self.checkpoint._files.read(name, device) for name in names]
        whole = parts[0].mT if layers.is_transposed(layer) else torch.cat(parts) if parts[1:] else parts[0]
        return Frozen(quantize.quantized(whole, str(self.formats.weights)), self.formats.activations)

    def _stacked(self, name: str, experts: Iterator[Frozen], count: int) -> Frozen:
        """The scales and the factors of its input have one row for each expert."""
        inputs: list[Frozen] = []

        def weights() -> Iterator[Quantized]:
            for each in experts:
                inputs.append(each._replace(weight=None))  # type: ignore[arg-type]
                is_wide = each.activations is None
                yield each.weight.prepared(self.formats.arch) if is_wide else each.weight

        weight = stack(weights(), count)
        scales, factors = [x.input_scale for x in inputs], [x.input_factors for x in inputs]
        if len({x is None for x in factors}) > 1:
            raise self._refusal(name, "only some of its experts have a pre_quant_scale")
        return Frozen(weight, inputs[0].activations, _together(scales), _together(factors))

    def _as_experts(self, name: str, layer: Any, first: Frozen, second: Frozen) -> list[Frozen]:
        """All experts share the first product's input. The second's factors go into the up rows' scales."""
        if (factors := first.input_factors) is not None and factors.ndim > 1:
            if (factors != factors[0]).any():
                raise self._refusal(name, "its experts differ in pre_quant_scale, so they share no input")
            first = first._replace(input_factors=factors[0])
        if first.input_scale is not None:
            first = first._replace(input_scale=first.input_scale.max())
        if (factors := second.input_factors) is not None:
            weight, overall = first.weight, first.weight.global_scale
            pair = [torch.ones_like(factors, dtype=torch.float32), factors.float()]
            rows = torch.stack(pair, -1 if GATED_ACTIVATIONS[_scales_up(layer)][1] else -2).flatten(-2)
            rows = (rows if overall is None else rows * overall).expand(weight.shape[:-1])
            first, second = (
                first._replace(weight=weight._with(global_scale=rows)),
                second._replace(input_factors=None),
            )
        return [first, second]

    def _refusal(self, name: str, reason: str) -> ValueError:
        return ValueError(f"{name} in {self.checkpoint.path} cannot run: {reason}")


def _scales_up(layer: Any) -> str:
    """The experts' activation, if a factor on its up side is one on its result."""
    activation = layers.experts().activation_of(layer)
    return (
        activation
        if isinstance(activation, str) and activation in GATED_ACTIVATIONS and not layer.has_bias
        else ""
    )


def _together(parts: list[Tensor | None]) -> Tensor | None:
    return None if any(x is None for x in parts) else torch.stack(parts)  # type: ignore[arg-type]
