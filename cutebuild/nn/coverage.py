"""How much of a model runs on our kernels, for the log."""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping

from torch import nn

from cutebuild.nn import layers
from cutebuild.nn.linear import Linear, log
from cutebuild.nn.quantized import QuantizedModule
from cutebuild.spec.formats import PREPARED

_NO_PRODUCTS = (nn.Embedding, nn.EmbeddingBag, nn.modules.conv._ConvNd)


def _weights(layer: nn.Module) -> Iterator[tuple[str | None, int]]:
    """The format and the size of each of its own matrices. The format is None if it is not run by us."""
    if isinstance(layer, QuantizedModule):
        inputs = f" × {layer.activations}" if layer.activations else ""
        yield from (
            (x.format.removesuffix(PREPARED) + inputs, math.prod(x.shape)) for x in layer.headers.values()
        )
    elif not isinstance(layer, _NO_PRODUCTS):
        is_ours = isinstance(layer, Linear) or any(
            x.__module__ == "cutebuild.nn.conv1d" for x in type(layer).__mro__
        )
        is_ours = is_ours or (layers.is_experts(layer) and layers.experts().is_swapped(layer))
        stored = getattr(layer, "parametrizations", nn.Module()).named_parameters()
        for name, x in (*layer.named_parameters(recurse=False), *stored):
            if (
                x.ndim > 1
                and "bias" not in name
                and not isinstance(layer, nn.utils.parametrize.ParametrizationList)
            ):
                yield "unquantised" if is_ours else None, x.numel()


def sizes(model: nn.Module) -> Counter[str | None]:
    """How many matrix weights it has in each format. Embeddings and convolutions do not count."""
    found: Counter[str | None] = Counter()
    for layer in model.modules():
        for format, size in _weights(layer):
            found[format] += size
    return found


def report(model: nn.Module, unquantized: Mapping[nn.Module, str], arch: str) -> None:
    """What was to be expected is information, and the rest are warnings."""
    notes, warnings = defaultdict[str, list[str]](list), defaultdict[str, list[str]](list)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedModule):
            if (wanted := next(iter(layer.headers.values())).activations) != layer.activations:
                warnings[f"weight-only, since {arch} cannot multiply {wanted} inputs by them"].append(name)
        elif layers.is_layer(layer):
            if reason := unquantized.get(layer):
                notes[f"not quantised, as {reason}"].append(name)
        elif own := [size for _, size in _weights(layer)]:
            is_stack = any(x.ndim > 2 and min(x.shape) > 1 for x in layer.parameters(recurse=False))
            reason = f"left to torch, as {type(layer).__name__} is no layer that is known here"
            (warnings if is_stack and own else notes)[reason].append(name or "the model")
    found = sizes(model)
    total = found.total() or 1
    shares = ", ".join(f"{count / total:.1%} {format}" for format, count in found.most_common() if format)
    log.info(
        "%.1f%% of the matrix weights run on cutebuild: %s",
        100 * (found.total() - found[None]) / total,
        shares,
    )
    for say, reasons in ((log.info, notes), (log.warning, warnings)):
        for reason, names in reasons.items():
            say("%s%s: %s", ", ".join(names[:3]), f" and {len(names) - 3} more" * (len(names) > 3), reason)
