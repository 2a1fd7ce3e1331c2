"""tcgen05.mma: every kind, dense and sparse, for one CTA or a pair, with A in shared or tensor memory."""

from __future__ import annotations

import re
from dataclasses import dataclass
from functools import cache

import numpy as np

from ptxsim import numbers, ordering
from ptxsim.cluster import Cta
from ptxsim.errors import Forbidden, Unsupported, require
from ptxsim.instructions import operands, tensor_memory
from ptxsim.instructions.operands import Layout
from ptxsim.instructions.table import DATACENTRE, Execute, any_of, instruction
from ptxsim.instructions.tensor_memory import ALL_LANES, GROUP, block
from ptxsim.lanes import U8, U16, field, in_lane
from ptxsim.ordering import Stamp
from ptxsim.parser import Address, Instruction, slots
from ptxsim.warp import Warp

_NARROW = {0: "e4m3", 1: "e5m2", 3: "e2m3", 4: "e3m2", 5: "e2m1"}
_ELEMENTS = {
    **{"f16": {0: "f16", 1: "bf16"}, "tf32": {2: "tf32"}, "i8": {0: "u8", 1: "s8"}},
    **{"f8f6f4": _NARROW, "mxf8f6f4": _NARROW, "mxf4": {1: "e2m1"}, "mxf4nvf4": {1: "e2m1"}},
}
_ACCUMULATORS = {
    "f16": {0: "f16", 1: "f32"},
    "tf32": {1: "f32"},
    "f8f6f4": {0: "f16", 1: "f32"},
    "i8": {2: "s32"},
}


@dataclass(frozen=True)
class Shape:
    """A checked instruction descriptor."""

    rows: int  # of one CTA
    n: int
    a: str
    b: str
    d: str
    a_layout: Layout
    b_layout: Layout
    packing: str
    sparse: bool
    selector: int
    negate: bool
    saturate: bool
    folded: bool  # the upper half of N lies in the upper half of the lanes
    scale: str | None
    blocks: int  # scales to a row
    scale_bytes: tuple[int, int]
    form: str

    def lanes(self, first: int) -> tuple[int, ...]:
        """The lanes of the accumulator's rows. 64 rows may take 16 lanes of each warp's 32."""
        halved = self.rows == 64 and not self.folded
        require(first == 0 or (halved and first == 16), f"this MMA's matrices cannot start at lane {first}")
        return _half_lanes(first) if halved else ALL_LANES


@cache
def _half_lanes(first: int) -> tuple[int, ...]:
    return tuple(row // 16 * 32 + row % 16 + first for row in range(64))


@cache
def decode(word: int, kind: str, ctas: int, sparse: bool, vector: str, target: str) -> Shape:
    scaled, packed = kind.startswith("mx"), kind.startswith("mxf4")
    m, n, long = field(word, 24, 5) * 16, field(word, 17, 6) * 8, packed and word >> 31
    a, b = (_ELEMENTS[kind].get(field(word, low, 3)) for low in (7, 10))
    d = "f32" if scaled else _ACCUMULATORS[kind].get(field(word, 4, 2))
    a_major, b_major = field(word, 15, 1), field(word, 16, 1)
    reserved = (0x0700004B | (not packed) << 31) if scaled else 0xE0800040 | (kind != "i8") << 3
    scale = scaled and ("ue8m0" if field(word, 23, 1) else "ue4m3")
    depth = 48 if long else 32
    blocks = scaled and (
        int(vector[-2]) if "X" in vector else 1 if not packed else 2 * depth // int(vector[5:] or 32)
    )
    scale_bytes = field(word, 29, 2), field(word, 4, 2)
    steps = (
        8 * ctas * (2 if (kind == "i8" and n * ctas > 32) or (b_major and kind not in ("f16", "tf32")) else 1)
    )
    rules = {
        "its reserved bits are 0": not word & reserved,
        "its types are those of the kind": a
        and b
        and d
        and (kind != "f16" or (a == b and (d, a) != ("f16", "bf16"))),
        "its sparsity bit agrees with the opcode": field(word, 2, 1) == sparse,
        f"M is {64 * ctas} or {128 * ctas}": m in (64 * ctas, 128 * ctas),
        "a block-scaled MMA has 128 rows a CTA, unless dense and of a pair": not scaled
        or m == 128 * ctas
        or (ctas == 2 and not sparse),
        f"N is a multiple of {steps} up to 256": 0 < n <= 256 and n % steps == 0,
        "packed FP4 is K-major": not (packed and (a_major or b_major)),
        "integers are not negated": kind != "i8" or not field(word, 13, 2),
        "K = 96 is dense, has 128 rows a CTA, and needs sm_103a": not long
        or (target == "sm_103a" and not sparse and m == 128 * ctas),
        "ue4m3 scales come in blocks of 16": scale != "ue4m3" or (kind == "mxf4nvf4" and blocks in (4, 6)),
        "the scales' first byte suits their count": not scaled
        or all(byte % {1: 1, 2: 2, 3: 1, 4: 4, 6: 2}[blocks] == 0 for byte in scale_bytes),
        "8-bit sparse operands have selector 0": scaled or kind in ("f16", "tf32") or not word & 3,
    }
    for rule, holds in rules.items():
        if not holds:
            raise Forbidden(
                f"the instruction descriptor {word:#010x} ({m} x {n}) breaks the rule that {rule}"
            )
    unit, folded = max(1, numbers.BITS[a] // 8), (m, ctas, sparse) == (128, 2, False)
    notes = [
        f"M = {m} on {ctas} CTA{'s' * (ctas - 1)}",
        *["K = 96"] * long,
        *["f16 accumulator"] * (d == "f16"),
    ]
    notes += [f"{bits}-bit operand" for bits in {numbers.BITS[a], numbers.BITS[b]} if bits < 8 and not packed]
    if any(major and numbers.BITS[x] < 8 for major, x in ((a_major, a), (b_major, b))):
        notes.append("MN-major 4-bit or 6-bit operand")
    if m == 64 * ctas and (scaled or sparse):
        notes.append(f"{'block scales' if scaled else 'sparse'} with 64 rows a CTA")
    return Shape(
        *(m // ctas, n, a, b, d),
        Layout(m // ctas, depth, unit, bool(a_major)),
        Layout(n // ctas, depth << sparse, unit, bool(b_major)),
        "dense" if packed else "groups",
        *(sparse, word & 3, field(word, 13, 2) in (1, 2), bool(word & 8), folded),
        *(scale or None, blocks, scale_bytes),
        "\n".join(f"tcgen05.mma: {note}" for note in notes),
    )


class _Issue:
    """One MMA's reads of one CTA's tensor memory."""

    def __init__(self, w: Warp, cta: Cta, shape: Shape, stamp: Stamp, first_lane: int) -> None:
        self.w, self.cta, self.shape, self.stamp, self.first_lane = w, cta, shape, stamp, first_lane

    def words(self, column: int, count: int, lanes: tuple[int, ...] = ALL_LANES) -> np.ndarray:
        """uint32[lane, column]."""
        tensor_memory.touch(self.w, self.cta, block(self.w, column, count, lanes), "read", self.stamp)
        words = self.cta.tmem[column : column + count].T
        return np.ascontiguousarray(words if lanes is ALL_LANES else words[list(lanes)])

    def rows(self, address: int, count: int) -> np.ndarray:
        require(address >> 16 == self.first_lane, "A, D and the metadata start at the same lane")
        words = self.words(address & 0xFFFF, count, self.shape.lanes(self.first_lane))
        if self.shape.folded:
            require((words[:64] == words[64:]).all(), "both halves of the lanes hold the same A")
        return words[: self.shape.rows]

    def a(self, address: int) -> np.ndarray:
        shape = self.shape
        require(not shape.a_layout.mn_major, "A in tensor memory is K-major")
        self.w.world.forms.add("tcgen05.mma: A in tensor memory")
        raw = self.rows(address, shape.a_layout.depth // 4).view(U8)
        return numbers.elements(raw, shape.a, shape.packing.replace("groups", "bytes"))

    def metadata(self, address: int) -> np.ndarray:
        """Nibbles [row, group]. For 16 and 32 bits, rows 8 apart share words: one has each half of K."""
        require(address % 2 == 0, "the metadata starts at an even column")
        if self.shape.a_layout.unit == 1:
            return operands.nibbles(self.rows(address, 2))
        halves = self.rows(address + self.shape.selector, 1).view(U16).reshape(-1, 2, 8, 2)
        return operands.nibbles(halves.transpose(0, 3, 2, 1).reshape(-1, 2))

    def scales(self, address: int, count: int, first_byte: int, folded: bool) -> np.ndarray:
        """float64[row, block]. Row i is in lane i % 32 of every warp's lanes and in column i // 32.

        Scales past a word's fourth byte are in the next set of columns, a set being 4 for each 128 rows.
        """
        shape, column = self.shape, address & 0xFFFF
        require(address >> 16 & 0x3FFF == 0, "scales start at lane 0")
        if column % 2:
            self.w.world.forms.add("tcgen05.mma: scales at an odd column")
        each = count // 2 if folded else count
        sets = range(0, first_byte + shape.blocks, 4)
        words = np.stack([self.words(column + i * -(-count // 128), -(-each // 32)) for i in sets], -1)
        copies = words.reshape(4, 32, -1, len(sets)).swapaxes(1, 2).reshape(4, -1, len(sets))[:, :each]
        copies = np.ascontiguousarray(copies).view(U8)[..., first_byte : first_byte + shape.blocks]
        copies = copies.reshape(1 + folded, -1, each, shape.blocks)
        require((copies == copies[:, :1]).all(), "each warp's lanes hold a copy of the scales")
        return numbers.decode(copies[:, 0].reshape(count, -1), shape.scale)

    def accumulate(self, column: int, product: np.ndarray, keep: bool, shift: int) -> None:
        """`product` is [n, row]."""
        shape, lanes = self.shape, self.shape.lanes(self.first_lane)
        if shape.folded:
            product = np.hstack([product[: shape.n // 2], product[shape.n // 2 :]])
        region = block(self.w, column, len(product), lanes)
        if keep:
            tensor_memory.touch(self.w, self.cta, region, "read", self.stamp)
        tensor_memory.touch(self.w, self.cta, region, "write", self.stamp)
        cells = slice(column, column + len(product)), slice(None) if lanes is ALL_LANES else list(lanes)
        old = self.cta.tmem[cells] if keep else None
        if keep and shift:
            product, old = product + numbers.decode(old, shape.d) / 2**shift, None
        self.cta.tmem[cells] = operands.accumulated(product, old, shape.d, shape.saturate)


_MODIFIERS = any_of("block_scale", "block16", "block32", "scale_vec::[124]X", r"collector::a::\w+")


@instruction(rf"tcgen05\.mma(\.sp)?\.{GROUP}\.kind::({'|'.join(_ELEMENTS)}){_MODIFIERS}", targets=DATACENTRE)
def _(ins: Instruction, sparse: str | None, group: str, kind: str, modifiers: str) -> Execute:
    d, a, b, *rest = ins.operands
    metadata = rest.pop(0) if sparse else None
    descriptor = rest.pop(0).slot()
    scales = [rest.pop(0) for _ in "ab"] if "block_scale" in modifiers else None
    disabled = slots(rest.pop(0)) if isinstance(rest[0], tuple) else []
    keep, shift = rest[0].slot(1), rest[1].number if len(rest) > 1 else 0
    vector = (re.findall(r"block\d\d|scale_vec::\dX", modifiers) or [""])[0]
    require(bool(scales) == kind.startswith("mx"), "the mx kinds, and only they, are block-scaled")

    def issue(w: Warp, lane: int) -> None:
        def value(slot: int) -> int:
            return in_lane(w.regs[slot], lane)

        if any(map(value, disabled)):
            raise Unsupported("disable-output-lane")
        shape = decode(value(descriptor), kind, int(group), bool(sparse), vector, w.program.target)
        w.world.forms.update(shape.form.split("\n"))
        stamp, ctas, at = (
            w.stamp(ins, ordering.TENSOR_CORE),
            tensor_memory.cta_group(w, group),
            w.address(d, lane),
        )

        def from_shared(cta: Cta, slot: int, layout: Layout, element: str) -> np.ndarray:
            return operands.shared_matrix(w, cta, value(slot), layout, element, shape.packing, stamp, w.clock)

        both = np.concatenate([from_shared(cta, b.slot(64), shape.b_layout, shape.b) for cta in ctas])
        for cta in ctas:
            part, right = _Issue(w, cta, shape, stamp, at >> 16), both
            left = (
                part.a(w.address(a, lane))
                if isinstance(a, Address)
                else from_shared(cta, a.slot(64), shape.a_layout, shape.a)
            )
            if sparse:
                left = operands.expanded(left, part.metadata(w.address(metadata, lane)), shape.a)
            if scales:
                (a_at, b_at), (a_byte, b_byte) = (w.address(x, lane) for x in scales), shape.scale_bytes
                left = operands.scaled(left, part.scales(a_at, shape.rows, a_byte, False))
                right = operands.scaled(right, part.scales(b_at, shape.n, b_byte, shape.folded))
            part.accumulate(
                at & 0xFFFF, right @ (-left if shape.negate else left).T, w.regs[keep] >> lane & 1, shift
            )
        w.group(("tcgen05", lane)).add(stamp.time)

    def execute(w: Warp) -> None:
        for lane in w.lanes:
            issue(w, lane)

    return execute
