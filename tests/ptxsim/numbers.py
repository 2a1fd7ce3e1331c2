"""The element formats: from bit patterns to float64, and back with every rounding."""

from dataclasses import dataclass
from functools import cache, cached_property

import numpy as np

from ptxsim.lanes import U8, U16, U32, UNSIGNED


@dataclass(frozen=True)
class SmallFloat:
    """A format of at most 16 bits, handled through the table of all its values."""

    exponent: int
    mantissa: int
    specials: str  # "ieee", "nan" (all ones is NaN, and there is no infinity) or "none"
    sign: int = 1

    @property
    def bits(self) -> int:
        return self.sign + self.exponent + self.mantissa

    @cached_property
    def values(self) -> np.ndarray:
        exponent, fraction = np.divmod(np.arange(1 << self.exponent + self.mantissa), 1 << self.mantissa)
        normal = (exponent > 0) | (self.mantissa == 0)
        power = exponent + ~normal - (1 << self.exponent - 1) + 1
        values = np.ldexp(normal + fraction / (1 << self.mantissa), power)
        if self.specials == "ieee":
            values[-(1 << self.mantissa) :] = np.nan
            values[-(1 << self.mantissa)] = np.inf
        elif self.specials == "nan":
            values[-1] = np.nan
        return np.concatenate([values, -values]) if self.sign else values

    @cached_property
    def _ladder(self) -> np.ndarray:
        """The finite magnitudes, and the one that would come next."""
        positive = self.values[: 1 << self.exponent + self.mantissa]
        finite = positive[np.isfinite(positive)]
        return np.append(finite, 2 * finite[-1] - finite[-2] if self.mantissa else 2 * finite[-1])

    def encode(self, x: np.ndarray, rounding: str = "rn", saturate: bool = False) -> np.ndarray:
        ladder, size, negative = self._ladder, np.abs(x), np.signbit(x)
        largest, width = len(ladder) - 2, self.exponent + self.mantissa
        code = np.maximum(ladder[:-1].searchsorted(size, "right") - 1, 0)
        below, above = size - ladder[code], ladder[code + 1] - size
        if rounding == "rn":
            code += (below > above) | (below == above) & (code & 1 == 1)
        elif rounding == "rna":
            code += below >= above
        elif rounding != "rz":
            code += (below > 0) & (negative == (rounding == "rm"))
        code = np.minimum(code, largest) if saturate else np.where(np.isinf(size), largest + 1, code)
        if self.sign:
            code |= negative.astype(int) << width
        return np.where(np.isnan(size), (1 << width) - 1, code).astype(U32)


SMALL = {
    "f16": SmallFloat(5, 10, "ieee"),
    "bf16": SmallFloat(8, 7, "ieee"),
    "e5m2": SmallFloat(5, 2, "ieee"),
    "e4m3": SmallFloat(4, 3, "nan"),
    "e3m2": SmallFloat(3, 2, "none"),
    "e2m3": SmallFloat(2, 3, "none"),
    "e2m1": SmallFloat(2, 1, "none"),
    "ue4m3": SmallFloat(4, 3, "nan", sign=0),
    "ue8m0": SmallFloat(8, 0, "nan", sign=0),
}
BITS = {name: kind.bits for name, kind in SMALL.items()}
BITS |= {"ue4m3": 8, "tf32": 32, "f32": 32, "f64": 64, "s8": 8, "u8": 8, "s32": 32}


def decode(codes: np.ndarray, element: str) -> np.ndarray:
    """float64 of the element in the low bits of each code."""
    if element in SMALL:
        table = SMALL[element].values
        return table.take(codes if len(table) == 256**codes.itemsize else codes & len(table) - 1)
    if element == "tf32":
        codes, element = codes & 0xFFFFE000, "f32"
    size = BITS[element] // 8
    return (
        codes.astype(UNSIGNED[size], copy=False).view(f"{element[0].replace('s', 'i')}{size}").astype(float)
    )


def encode(x: np.ndarray, element: str, rounding: str = "rn", saturate: bool = False) -> np.ndarray:
    """The bit patterns of floats, as uint32 (or uint64, for f64)."""
    if element in SMALL:
        return SMALL[element].encode(x, rounding, saturate)
    if element == "f64":
        return x.astype(float).view(np.uint64)
    near = x.astype(np.float32)
    if rounding != "rn":
        toward = {"rz": 0, "rm": -np.inf, "rp": np.inf}[rounding]
        past = np.abs(near) > np.abs(x) if rounding == "rz" else near > x if rounding == "rm" else near < x
        near = np.where(past, np.nextafter(near, np.float32(toward)), near)
    return near.view(U32)


def round_to_tf32(words: np.ndarray, rounding: str = "rn") -> np.ndarray:
    bias = {"rz": 0, "rna": 0x1000, "rn": 0xFFF + (words >> 13 & 1)}[rounding]
    return np.where(np.isnan(words.view(np.float32)), 0x7FFFFFFF, words + bias) & 0xFFFFE000


def unpack_groups(raw: np.ndarray, bits: int) -> np.ndarray:
    """Each 16 bytes hold 16 packed elements of 4 or 6 bits and then padding: give each element a byte."""
    groups = raw.reshape(-1, 16)[:, : 2 * bits]
    if bits == 4:
        return np.stack([groups & 15, groups >> 4], -1).reshape(raw.shape)
    x, y, z = groups[:, 0::3], groups[:, 1::3], groups[:, 2::3]
    return (np.stack([x, x >> 6 | y << 2, y >> 4 | z << 4, z >> 2], -1) & 63).reshape(raw.shape)


@cache
def _nibble_pairs() -> np.ndarray:
    codes = np.arange(256)
    return SMALL["e2m1"].values[np.stack([codes & 15, codes >> 4], 1)]


def elements(raw: np.ndarray, element: str, packing: str = "dense") -> np.ndarray:
    """uint8[..., bytes] as float64[..., elements].

    Elements under 8 bits are "dense", in padded "groups" (shared memory), or in "bytes" (registers and
    tensor memory), where e2m1 takes bits 2 to 5.
    """
    bits = BITS[element]
    if bits >= 8:
        return decode(np.ascontiguousarray(raw).view({8: U8, 16: U16, 32: U32}[bits]), element)
    if packing == "dense":
        return _nibble_pairs().take(raw, 0).reshape(*raw.shape[:-1], -1)
    return decode(unpack_groups(raw, bits) if packing == "groups" else raw >> 2 * (bits == 4), element)
