"""A tensor map as the documented arguments of cuTensorMapEncodeTiled.

Kernels copy maps and edit them, so a map also needs 128 bytes to live in. That encoding is the
simulator's own: it has nothing to do with the hardware's, which is opaque and is never built or read.
"""

from __future__ import annotations

import math
import struct
from dataclasses import dataclass
from functools import cached_property, lru_cache

from ptxsim.errors import BadAddress, Forbidden, Unsupported

MAP_BYTES = 128
TOUCHED_BYTES = 128 << 10
# In the order of CUtensorMapDataType and of CUtensorMapSwizzle, with each swizzle as (span, atom) in bytes.
ELEMENTS = (
    *("u8", "u16", "u32", "s32", "u64", "s64", "f16", "f32", "f64", "bf16", "f32.ftz", "tf32", "tf32.ftz"),
    *("b4x16", "b4x16_p64", "b6x16_p32"),
)
SWIZZLES = ((0, 16), (32, 16), (64, 16), (128, 16), (128, 32))
_BITS = (8, 16, 32, 32, 64, 64, 16, 32, 64, 16, 32, 32, 32, 4, 4, 6)
_LAYOUT = struct.Struct("<8sQ5Q4Q5I4B16x")
_MARK = b"ptxsimTM"


def swizzled(offsets, span: int, atom: int = 16):
    """The XOR acts on the address in shared memory, not on the offset within a tile."""
    return offsets ^ (offsets >> 7 & span // atom - 1) * atom if span else offsets


@dataclass(frozen=True)
class TensorMap:
    """Dimensions are listed innermost first. `strides` are in bytes, and leave the innermost out."""

    address: int
    element: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    span: int = 0
    atom: int = 16

    @cached_property
    def bits(self) -> int:
        return _BITS[ELEMENTS.index(self.element)]

    @property
    def padded(self) -> bool:
        """Whether every 16 elements get 16 bytes of shared memory."""
        return "_p" in self.element

    @property
    def line_bytes(self) -> int:
        """The shared memory that one line of the box takes."""
        return self.box[0] * (8 if self.padded else self.bits) // 8

    @cached_property
    def form(self) -> str:
        swizzle = f"{self.span}B swizzle{', 32B atoms' * (self.atom == 32)}" if self.span else "no swizzle"
        return (
            f"tensor map: {self.element + ', ' if self.bits < 8 or 'tf32' in self.element else ''}{swizzle}"
        )

    @property
    def apparent_bytes(self) -> int:
        """The largest size that a driver could read from the extents and strides."""
        axes = [(-(-self.shape[0] * self.bits // 8), 1), *zip(self.shape[1:], self.strides, strict=True)]
        last = sum((extent - 1) * stride for extent, stride in axes)
        return max(last + 1, math.prod(n for n, _ in axes), *(extent * stride for extent, stride in axes))

    def check_backing(self, allocations: list[range]) -> None:
        """Blackwell may touch the first 128 KiB of a tensor that looks so large, whatever the boxes are.

        See the known issues of NVIDIA's driver 595.71.05, and flashinfer-ai/flashinfer#3427.
        """
        backing = max((each.stop - self.address for each in allocations if self.address in each), default=0)
        if backing < TOUCHED_BYTES <= self.apparent_bytes:
            raise BadAddress(
                f"a tensor map looks like {self.apparent_bytes:,} bytes and has {backing:,} behind it, where "
                f"Blackwell may touch {TOUCHED_BYTES:,}: {self}"
            )

    def check(self) -> TensorMap:
        alignment = 32 if self.padded else 16
        rules = {
            "the rank is 1 to 5": 1 <= len(self.shape) <= 5,
            f"the address is a multiple of {alignment}": self.address % alignment == 0,
            "extents are 1 to 2^32": all(1 <= n <= 2**32 for n in self.shape),
            f"strides are multiples of {alignment} under 2^40": all(
                s % alignment == 0 and 0 <= s < 2**40 for s in self.strides
            ),
            "box extents are 1 to 256": all(1 <= n <= 256 for n in self.box),
            "a box's line is a multiple of 16 bytes": self.line_bytes % 16 == 0,
            "a box's line fits the swizzle's span": not self.span or self.line_bytes <= self.span,
            "packed 4-bit lines have an even length": self.bits != 4 or self.shape[0] % 2 == 0,
            "padded types have lines of 128n, boxes of 128, and no narrow swizzle": not self.padded
            or (self.shape[0] % 128 == 0 and self.box[0] == 128 and self.span in (0, 128)),
        }
        for rule, holds in rules.items():
            if not holds:
                raise Forbidden(f"a tensor map breaks the rule that {rule}: {self}")
        if self.line_bytes < self.span:
            raise Unsupported(f"a box whose lines are shorter than the swizzle's span: {self}")
        return self

    def to_bytes(self) -> bytes:
        def padded(values: tuple[int, ...], count: int) -> tuple[int, ...]:
            return (*values, *[0] * (count - len(values)))

        sizes = *padded(self.shape, 5), *padded(self.strides, 4), *padded(self.box, 5)
        kinds = len(self.shape), ELEMENTS.index(self.element), self.span, self.atom
        return _LAYOUT.pack(_MARK, self.address, *sizes, *kinds)


def among(parameters: tuple[bytes, ...]) -> list[TensorMap]:
    return [from_bytes(each) for each in parameters if len(each) == MAP_BYTES and each.startswith(_MARK)]


@lru_cache(1024)
def from_bytes(data: bytes, check: bool = True) -> TensorMap:
    mark, address, *sizes, rank, element, span, atom = _LAYOUT.unpack(data)
    if mark != _MARK:
        raise Forbidden("the operand does not point to a tensor map")
    shape, strides, box = sizes[:rank], sizes[5 : 4 + rank], sizes[9 : 9 + rank]
    found = TensorMap(address, ELEMENTS[element], tuple(shape), tuple(strides), tuple(box), span, atom)
    return found.check() if check else found
