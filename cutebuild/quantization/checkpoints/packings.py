"""Integers in groups, as AWQ, GPTQ and ModelOpt pack them: along other axes than a `Quantized` does."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from cutebuild.quantization import elements
from cutebuild.quantization.schemes import Misfit, Scheme
from cutebuild.spec.formats import ELEMENT_BITS

Read = Callable[[str], Tensor]
Parts = tuple[Tensor, Tensor, Tensor | None]  # [N, K] packed, and the scales and signed zero points by row

_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]  # of eight neighbouring columns, in their word


def _words(read: Read, name: str) -> Tensor:
    if (x := read(name)).dtype != torch.int32 or x.ndim != 2 or not x.numel():
        raise Misfit(f"its {name} is {x.dtype} {list(x.shape)}, and must be a matrix of int32")
    return x


def _codes(words: Tensor, bits: int) -> Tensor:
    return elements.unpack(words.view(torch.uint8), bits, words.shape[-1] * 32 // bits)


def _awq(read: Read, scheme: Scheme) -> Parts:
    """Both tensors are [K or groups, N / 8]."""
    codes, points = (
        _codes(_words(read, name), 4).unflatten(1, (-1, 8))[..., _AWQ_PLACES].flatten(1).T
        for name in ("qweight", "qzeros")
    )
    return elements.pack(codes, 4).contiguous(), read("scales").T, points.int() - 8


def _gptq(read: Read, scheme: Scheme) -> Parts:
    """A word has neighbours along K. The first version stores each zero point less one."""
    bits = ELEMENT_BITS[scheme.element]
    data = _words(read, "qweight").T.clone(memory_format=torch.contiguous_format).view(torch.uint8)
    points = _codes(_words(read, "qzeros"), bits).T.int() + (scheme.packing == "gptq") & (1 << bits) - 1
    points -= 1 << bits - 1
    if not scheme.zero_points and points.any():
        raise Misfit("its qzeros are not the middle of the range, as sym=true has them")
    data = data if bits == 4 else (data ^ 0x80).view(torch.int8)
    return data, read("scales").T, points if scheme.zero_points else None


def _modelopt(read: Read, scheme: Scheme) -> Parts:
    """A byte has two neighbours along N, in two's complement. The f32 scales are rounded to f16."""
    data, scales = read("weight"), read("weight_scale")
    if data.dtype != torch.uint8 or data.ndim < 2 or not data.numel() or not scales.is_floating_point():
        raise Misfit(f"its weight is {data.dtype} {list(data.shape)}, and its scales are {scales.dtype}")
    codes, rounded = torch.stack([data & 15, data >> 4], -2).flatten(-3, -2) ^ 8, scales.half()
    if not ((rounded - scales).abs() <= 2**-10 * scales.abs().max()).all():
        raise Misfit("its scales are beyond the range of f16")
    return elements.pack(codes, 4), rounded, None


PACKINGS = {"awq": _awq, "gptq": _gptq, "gptq_v2": _gptq, "modelopt": _modelopt}
