"""Narrow floats as codes: rounding to them, their values, and packing them into bytes."""

import math

import torch
import torch.nn.functional as F

from cutebuild.spec.formats import ELEMENT_BITS, LARGEST
from cutebuild.spec.geometry import ceil_div

# The dtype that holds each element, and each scale. FP4 and FP6 are packed in plain bytes.
STORAGE = {
    "c64": torch.complex64,
    "f32": torch.float32,
    "tf32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
    "s8": torch.int8,
    "u8": torch.uint8,
    "s32": torch.int32,
    "e3m2": torch.uint8,
    "e2m3": torch.uint8,
    "e2m1": torch.uint8,
    "s4": torch.uint8,
    "ue4m3": torch.float8_e4m3fn,
    "ue8m0": torch.float8_e8m0fnu,
}


def as_integers(x: torch.Tensor) -> torch.Tensor:
    return x.view({1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[x.itemsize])


def packed_bytes(count: int, bits: int) -> int:
    return ceil_div(count * bits, 8)


def _fields(element: str) -> tuple[int, int]:
    """The mantissa's bits, and the exponent of the smallest normal number."""
    exponent_bits, mantissa_bits = int(element[1]), int(element[3])
    return mantissa_bits, 2 - 2 ** (exponent_bits - 1)


def encode(x: torch.Tensor, element: str) -> torch.Tensor:
    """f32 -> one code a byte. Ties go to even and large values saturate; so does NaN in FP4 and FP6."""
    if element == "s4":
        return (x.nan_to_num(0.0).round().clamp(-8, 7) + 8).to(torch.uint8)
    if element == "s8":
        return x.nan_to_num(0.0).round().clamp(-128, 127).to(torch.int8).view(torch.uint8)
    largest = LARGEST[element]
    if ELEMENT_BITS[element] == 8:
        return x.clamp(-largest, largest).to(STORAGE[element]).view(torch.uint8).masked_fill(x.isnan(), 0x7F)
    mantissa_bits, least = _fields(element)
    x = x.nan_to_num(largest)
    size = x.abs().clamp(max=largest)
    exponent = ((size.view(torch.int32) >> 23) - 127).clamp(min=least)
    steps = (size * torch.exp2((mantissa_bits - exponent).float())).round().int()
    sign = x.signbit().int() << (ELEMENT_BITS[element] - 1)
    return (((exponent - least) << mantissa_bits) + steps + sign).to(torch.uint8)


def decode(codes: torch.Tensor, element: str) -> torch.Tensor:
    """One code a byte -> f32. Takes the scales' types too."""
    if element == "ue8m0":
        values = [*(2.0 ** (code - 127) for code in range(255)), math.nan]
    elif element == "s4":
        values = [code - 8.0 for code in range(16)]
    elif STORAGE[element] != torch.uint8:
        return codes.view(STORAGE[element]).float()
    else:
        mantissa_bits, least = _fields(element)
        one = 1 << mantissa_bits
        values = [
            (code if code < one else (one + code % one) << (code // one - 1)) * 2.0 ** (least - mantissa_bits)
            for code in range(1 << (ELEMENT_BITS[element] - 1))
        ]
        values += [-value for value in values]
    return torch.tensor(values, dtype=torch.float32, device=codes.device)[codes.view(torch.uint8).int()]


def pack(codes: torch.Tensor, bits: int) -> torch.Tensor:
    """Element i of the last axis goes to bits `i * bits` and up, little-endian."""
    return _regroup(codes, bits, 8, packed_bytes(codes.shape[-1], bits))


def unpack(data: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    return _regroup(data.view(torch.uint8), 8, bits, count)


def _regroup(x: torch.Tensor, old_bits: int, new_bits: int, count: int) -> torch.Tensor:
    if old_bits == new_bits:
        return x
    word_bits = math.lcm(old_bits, new_bits)
    group = word_bits // old_bits
    x = F.pad(x, (0, -x.shape[-1] % group))
    x = x.unflatten(-1, (x.shape[-1] // group, group)).to(torch.uint8 if word_bits == 8 else torch.int32)
    words = sum((x[..., i] << (i * old_bits) for i in range(1, group)), x[..., 0])
    parts = [(words >> shift) & ((1 << new_bits) - 1) for shift in range(0, word_bits, new_bits)]
    return torch.stack(parts, -1).flatten(-2)[..., :count].to(torch.uint8)
