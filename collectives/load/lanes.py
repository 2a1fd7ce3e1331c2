"""A box that lanes copy by cp.async as TMA would load it: swizzled, with zeros past the tensor's ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import and_

from cutlass import Boolean, Int32, Int64, Uint32

from cutebuild.collectives import flow, ptx
from cutebuild.collectives.tensor_maps import Tiled
from cutebuild.spec.geometry import ceil_div

_SWIZZLE_PERIOD = 1024
_PAUSE = 20  # nanoseconds, after every second round of a paced copy


@dataclass(frozen=True)
class BoxCopy:
    """In each round the threads copy `unit` bytes each, which follow each other in the box."""

    tensor: Tiled
    unit: int
    thread: Int32
    threads: int
    is_paced: bool = False

    @property
    def round_bytes(self) -> int:
        return self.threads * self.unit

    @property
    def box_bytes(self) -> int:
        return prod(self.tensor.box) * self.tensor.unit_bytes

    @property
    def opcode(self) -> str:
        return f"cp.async.{'cg' if self.unit == 16 else 'ca'}.shared.global"

    def swizzled(self, offset: Int32) -> Int32:
        if self.tensor.wide_atoms:
            return offset ^ (offset >> 7 & 3) << 5
        return offset ^ (offset >> 7 & max(self.tensor.swizzle_bytes // 16 - 1, 0)) << 4

    def __call__(self, to: Int32, at: Sequence[ptx.Int]) -> None:
        tensor, own = self.tensor, self.thread * self.unit
        (width, *box), (length, *extents), (first, *corner, batch) = tensor.box, tensor.extents, at
        line, byte = ptx.divide(own, width * tensor.unit_bytes)
        # The rounds step along the box's last axis of any length, and leave the others as they are.
        axis = max((i for i, size in enumerate(box) if size > 1), default=0)
        lines = [Int32(x) for x in corner]
        for i in range(axis):
            line, within = ptx.divide(line, box[i])
            lines[i] += within
        lines[axis] += line
        step = self.round_bytes // (width * tensor.unit_bytes * prod(box[:axis]))
        source = (
            tensor.address + Int64(batch) * tensor.batches[1] + Int64(first) * tensor.unit_bytes + Int64(byte)
        )
        for index, pitch in zip(lines, tensor.pitches, strict=True):
            source += Int64(index) * Int64(pitch)
        stride = Int64(tensor.pitches[axis]) * step

        def at_an_edge() -> None:
            left = ptx.minimum(length - first, width)
            size = ptx.maximum(ptx.minimum(ptx.maximum(left, 0) * tensor.unit_bytes - byte, self.unit), 0)

            def copy(state: tuple[Int32, Int32, Int64]) -> tuple[Int32, Int32, Int64]:
                offset, line, source = state
                places = zip([*lines[:axis], line, *lines[axis + 1 :]], extents, strict=True)
                inside = reduce(and_, (Uint32(index) < Uint32(extent) for index, extent in places))
                text = f"{self.opcode} [$0], [$1], {self.unit}, $2;"
                ptx.asm(text, to + self.swizzled(offset), source, ptx.select(inside, size, 0))
                return offset + self.round_bytes, line + step, source + stride

            flow.repeat_while(lambda state: state[0] < self.box_bytes, (own, lines[axis], source), copy)

        spans = zip((first, *corner), tensor.box, tensor.extents, strict=True)
        is_inside = reduce(and_, ((Int32(x) >= 0) & (Int32(extent) - x >= size) for x, size, extent in spans))
        flow.when(Boolean(is_inside), lambda: self.whole(to, source, stride), at_an_edge)

    def whole(self, to: Int32, source: Int64, stride: Int64) -> None:
        """One block of text, so that no round's address is kept from one stage to the next."""
        own, period = self.thread * self.unit, max(1, _SWIZZLE_PERIOD // self.round_bytes)
        targets = [to + self.swizzled(own + i * self.round_bytes) for i in range(period)]
        rest, text = self.box_bytes % self.round_bytes, "{\n.reg .b64 from;\nmov.b64 from, $0;\n"
        for round in range(ceil_div(self.box_bytes, self.round_bytes)):
            text += "add.s64 from, from, $1;\n" if round else ""
            text += f"@${2 + period} " if round == self.box_bytes // self.round_bytes else ""
            offset = (round - round % period) * self.round_bytes
            text += f"{self.opcode} [${2 + round % period}+{offset}], [from], {self.unit};\n"
            text += f"nanosleep.u32 {_PAUSE};\n" if self.is_paced and self.unit == 16 and round % 2 else ""
        ptx.asm(text + "}", source, stride, *targets, *([own < rest] if rest else []))
