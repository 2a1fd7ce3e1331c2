"""The instruction descriptor of tcgen05.mma, and the ISA's rules for it."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, cached_property

from ptxsim.errors import Unsupported, require
from ptxsim.instructions.operands import Layout
from ptxsim.instructions.tensor_memory import ALL_LANES
from ptxsim.lanes import field
from ptxsim.numbers import BITS

_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
ELEMENTS = {
    "f16": {0: "f16", 1: "bf16"},
    "tf32": {2: "tf32"},
    "i8": {0: "u8", 1: "s8"},
    "f8f6f4": _NARROW,
    "mxf8f6f4": _NARROW,
    "mxf4": {1: "e2m1"},
    "mxf4nvf4": {1: "e2m1"},
}
_EITHER = {0: "f16", 1: "f32"}
_ACCUMULATORS = {"f16": _EITHER, "tf32": {1: "f32"}, "f8f6f4": _EITHER, "i8": {2: "s32"}}
_FIRST_SCALE_STEP = {1: 1, 2: 2, 3: 1, 4: 4, 6: 2, 8: 4}  # by the scales to a row


@dataclass(frozen=True)
class Shape:
    ctas: int
    rows: int  # of one CTA
    n: int
    a: str
    b: str
    d: str
    a_layout: Layout
    b_layout: Layout
    packing: str
    sparse: bool
    metadata_columns: int  # for elements of 8 bits or fewer
    selector: int
    negate: bool
    saturate: bool
    scale: str | None
    blocks: int  # scales to a row
    scale_bytes: tuple[int, int]

    @property
    def folded(self) -> bool:
        """Whether the upper half of N lies in the upper half of the lanes."""
        return (self.rows, self.ctas, self.sparse) == (64, 2, False)

    def lanes(self, first: int) -> tuple[int, ...]:
        """The lanes of the accumulator's rows. 64 rows may take 16 lanes of each warp's 32."""
        halved = self.rows == 64 and not self.folded
        require(first == 0 or (halved and first == 16), f"this MMA's matrices cannot start at lane {first}")
        return _half_lanes(first) if halved else ALL_LANES

    @cached_property
    def forms(self) -> list[str]:
        sides = (self.a, self.a_layout), (self.b, self.b_layout)
        padded = [
            (BITS[x], layout.mn_major) for x, layout in sides if BITS[x] < 8 and self.packing == "groups"
        ]
        has = {
            f"M = {self.rows * self.ctas} on {self.ctas} CTA{'s' * (self.ctas - 1)}": True,
            "K = 96": self.a_layout.depth == 48,
            "doubled K": self.a_layout.depth == 64 and not self.sparse,
            "sparse with doubled K": self.a_layout.depth == 64 and self.sparse,
            "packed FP4 as 2:4": self.sparse and self.packing == "dense" and self.metadata_columns == 4,
            "f16 accumulator": self.d == "f16",
            "MN-major 4-bit or 6-bit operand": any(mn_major for _, mn_major in padded),
            "block scales with 64 rows a CTA": self.rows == 64 and self.scale,
            "sparse with 64 rows a CTA": self.rows == 64 and self.sparse,
            **{f"{bits}-bit operand": True for bits, _ in padded},
        }
        return [f"tcgen05.mma: {form}" for form, present in has.items() if present]


@cache
def _half_lanes(first: int) -> tuple[int, ...]:
    return tuple(row // 16 * 32 + row % 16 + first for row in range(64))


def _blocks(kind: str, vector: str, depth: int) -> int:
    """`vector` is the opcode's "scale_vec::2X" or "block16", or empty."""
    if vector.startswith("scale_vec"):
        return int(vector[-2])
    return depth // 32 if kind == "mxf8f6f4" else 2 * depth // int(vector.removeprefix("block") or 32)


@cache
def decode(word: int, kind: str, ctas: int, sparse: bool, vector: str, target: str) -> Shape:
    m, n = field(word, 24, 5) * 16, field(word, 17, 6) * 8

    def rule(holds: object, text: str) -> None:
        require(holds, f"the instruction descriptor {word:#010x} ({m} x {n}) breaks the rule that {text}")

    scaled, packed = kind.startswith("mx"), kind.startswith("mxf4")
    reserved = 0x0700004B | (not packed) << 31 if scaled else 0xE0800040 | (kind != "i8") << 3
    is_rubin = target.startswith("sm_107")
    doubling = {"f8f6f4": 1 << 29, "mxf8f6f4": 1 << 31}.get(kind, packed << 3) * is_rubin
    rule(not word & reserved & ~doubling, "its reserved bits are 0")
    rule(
        not packed or field(word, 12, 1) == (is_rubin and sparse), "sparse FP4 has version 1 on sm_107 alone"
    )
    a, b = (ELEMENTS[kind].get(field(word, low, 2 if packed else 3)) for low in (7, 10))
    d = "f32" if scaled else _ACCUMULATORS[kind].get(field(word, 4, 2))
    rule(a and b and d, "its types are those of the kind")
    rule(kind != "f16" or (a == b and d in ("f32", a)), "16-bit operands and sums do not mix f16 and bf16")
    rule(kind != "i8" or not field(word, 13, 2), "integers are not negated")
    rule(field(word, 2, 1) == sparse, "its sparsity bit agrees with the opcode")
    rule(BITS[a] > 8 or not word & 3, "operands of 8 bits or fewer have the sparsity selector 0")

    a_major, b_major = (bool(field(word, bit, 1)) for bit in (15, 16))
    coarse = (kind == "i8" and n * ctas > 32) or (b_major and BITS[b] <= 8)
    step, depth = 8 * ctas * (2 if coarse else 1), 64 if word & doubling else 48 if word >> 31 else 32
    rule(m in (64 * ctas, 128 * ctas), f"M is {64 * ctas} or {128 * ctas}")
    rule(0 < n <= 256 and n % step == 0, f"N is a multiple of {step} up to 256")
    rule(not packed or not (a_major or b_major), "packed FP4 is K-major")
    full = m == 128 * ctas
    rule(
        depth != 48 or (target == "sm_103a" and full and not sparse),
        "K = 96 is dense, of 128 rows a CTA, on sm_103a",
    )
    rule(depth != 64 or full, "a doubled K has 128 rows a CTA")
    if depth == 64 and (sparse if packed else min(BITS[a], BITS[b]) < 8):
        raise Unsupported("a doubled K for sparse packed FP4, or for unpacked FP4 or FP6")

    scale, blocks, scale_bytes = None, 0, (field(word, 29, 2), field(word, 4, 2))
    if scaled:
        scale, blocks = "ue8m0" if field(word, 23, 1) else "ue4m3", _blocks(kind, vector, depth)
        rule(
            full or (ctas == 2 and not sparse), "block scales need 128 rows a CTA, unless dense and in a pair"
        )
        rule(
            scale == "ue8m0" or (kind == "mxf4nvf4" and blocks == depth // 8),
            "ue4m3 scales have blocks of 16",
        )
        rule(not any(x % _FIRST_SCALE_STEP[blocks] for x in scale_bytes), "the first scale suits their count")

    unit = max(1, BITS[a] // 8)
    return Shape(
        ctas=ctas,
        rows=m // ctas,
        n=n,
        a=a,
        b=b,
        d=d,
        a_layout=Layout(m // ctas, depth, unit, a_major),
        b_layout=Layout(n // ctas, depth << sparse, unit, b_major),
        packing="dense" if packed else "groups",
        sparse=sparse,
        metadata_columns=4 if depth == 64 or (packed and is_rubin) else 2,
        selector=word & 3,
        negate=field(word, 13, 1) != field(word, 14, 1),
        saturate=bool(field(word, 3, 1)),
        scale=scale,
        blocks=blocks,
        scale_bytes=scale_bytes,
    )
