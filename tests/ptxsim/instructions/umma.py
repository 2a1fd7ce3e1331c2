"""tcgen05.mma: every kind, dense and sparse, for one CTA or a pair, with A in shared or tensor memory."""

from __future__ import annotations

import re

import numpy as np

from ptxsim import numbers, ordering
from ptxsim.cluster import Cta
from ptxsim.errors import Race, Unsupported, require
from ptxsim.instructions import operands, tensor_memory
from ptxsim.instructions.operands import Layout
from ptxsim.instructions.table import DATACENTRE, Execute, any_of, instruction
from ptxsim.instructions.tensor_memory import ALL_LANES, GROUP, block
from ptxsim.instructions.umma_shape import ELEMENTS, Shape, decode
from ptxsim.lanes import U8, U16, in_lane
from ptxsim.ordering import Stamp
from ptxsim.parser import Address, Instruction, slots
from ptxsim.warp import Warp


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
            return operands.nibbles(self.rows(address, self.shape.metadata_columns))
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

    def follow(self, address: int, form: tuple) -> None:
        """The ISA orders an accumulator's MMAs only if they have one shape and kind."""
        before, earlier = self.cta.last_mmas.get(address, (form, self.stamp))
        if self.w.strict and before != form and not earlier.known(self.w.tensor_clock):
            raise Race(
                f"an MMA meets one of another shape that nothing orders before it\n  that MMA: {earlier}"
            )
        self.cta.last_mmas[address] = form, self.stamp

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


@instruction(rf"tcgen05\.mma(\.sp)?\.{GROUP}\.kind::({'|'.join(ELEMENTS)}){_MODIFIERS}", targets=DATACENTRE)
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
        w.world.forms.update(shape.forms)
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
            part.follow(at, (kind, shape.rows, *right.shape))
            part.accumulate(
                at & 0xFFFF, right @ (-left if shape.negate else left).T, w.regs[keep] >> lane & 1, shift
            )
        w.group(("tcgen05", lane)).add(stamp.time)

    def execute(w: Warp) -> None:
        for lane in w.lanes:
            issue(w, lane)

    return execute
