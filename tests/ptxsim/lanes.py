"""A register across a warp.

A value is a Python int while all lanes agree, and else 32 of uint32 (uint64 in a 64-bit register). Arrays
are never changed in place. A predicate, like any set of lanes, is an int with one bit a lane.
"""

from functools import lru_cache

import numpy as np

Value = int | np.ndarray
FULL = 0xFFFFFFFF
LANES = np.arange(32, dtype=np.uint32)
U8, U16, U32, U64 = map(np.dtype, (np.uint8, np.uint16, np.uint32, np.uint64))
UNSIGNED = {1: U8, 2: U16, 4: U32, 8: U64}


def ones(bits: int) -> int:
    return (1 << bits) - 1


def field(word: int, low: int, width: int) -> int:
    return word >> low & (1 << width) - 1


def storage(bits: int) -> np.dtype:
    return U64 if bits > 32 else U32


@lru_cache(4096)
def _splat(value: int, dtype: np.dtype) -> np.ndarray:
    return np.full(32, value, dtype)


def spread(value: Value, dtype: np.dtype = U32) -> np.ndarray:
    return _splat(value, dtype) if type(value) is int else value


def resized(value: Value, bits: int) -> Value:
    """The low bits of a value, signed or not, as a register of that width holds them."""
    if type(value) is int:
        return value & (1 << bits) - 1
    value = value.astype(storage(bits), copy=False)
    return value if bits in (32, 64) else value & (1 << bits) - 1


def signed(value: Value, bits: int) -> Value:
    """The low bits as a two's complement number."""
    if type(value) is int:
        return (value & (1 << bits) - 1) - ((value >> bits - 1 & 1) << bits)
    return value.astype(f"i{bits // 8}")


@lru_cache(4096)
def flags(mask: int) -> np.ndarray:
    return (mask >> LANES & 1).astype(bool)


@lru_cache(4096)
def members(mask: int) -> tuple[int, ...]:
    return tuple(i for i in range(32) if mask >> i & 1)


def to_mask(truth: bool | np.ndarray) -> int | list[int]:
    """A mask, or a list of them for an array of [instruction, lane]."""
    if type(truth) is bool:
        return FULL * truth
    masks = np.packbits(truth, bitorder="little").view(U32).tolist()
    return masks if truth.ndim > 1 else masks[0]


def in_lane(value: Value, lane: int) -> int:
    return value if type(value) is int else value.item(lane)
