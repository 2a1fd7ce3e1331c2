"""TMA: bulk copies and reductions, of tensors' boxes and of plain runs of bytes.

Data moves when a copy is issued, and only its completion is early or late. A kernel that could tell the
difference has a race, and that is reported.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ptxsim import numbers, ordering
from ptxsim.cluster import Cta
from ptxsim.errors import BadAddress, Unsupported, require
from ptxsim.instructions import mbarriers, places, tensor_maps
from ptxsim.instructions.atomics import OPERATIONS, reduction
from ptxsim.instructions.table import Execute, any_of, instruction
from ptxsim.lanes import U32, UNSIGNED, in_lane, members, signed
from ptxsim.onchip import OFFSET_MASK, RANK_SHIFT, Region
from ptxsim.ordering import Stamp
from ptxsim.parser import Address, Instruction, Scalar
from ptxsim.tensor_map import TensorMap, swizzled
from ptxsim.warp import Warp

_HINT = r"L2::cache_hint"
_COMPLETE = r"mbarrier::complete_tx::bytes"
_LOAD = any_of("tile", _COMPLETE, r"multicast::cluster", r"cta_group::[12]", _HINT)
_REDUCTIONS = "|".join(name for name in OPERATIONS if name not in ("cas", "exch"))


@dataclass(frozen=True)
class Box:
    """A box of a tensor, outermost dimension first and with the innermost in bytes."""

    map: TensorMap
    shape: tuple[int, ...]
    inside: tuple[slice, ...]  # the part that lies in the tensor
    first: int  # that part's address

    @staticmethod
    def at(w: Warp, ins: Instruction, operand: Address, lane: int, storing: bool) -> Box:
        map = tensor_maps.find(w, ins, w.address(operand, lane))
        w.world.forms.add(map.form)
        if not w.world.memory.holder(
            map.address, map.address + 1
        ):  # seen on an H100, with a box out of bounds
            raise BadAddress(
                f"a tensor map starts at {map.address:#x}, outside every tensor, which can fault"
            )
        start = [signed(in_lane(w.regs[x.slot()], lane), 32) for x in operand.coordinates]
        require(len(start) == len(map.shape), f"{len(start)} coordinates for {map}")
        require(
            not map.padded or start[0] % 128 == 0, "a padded type's first coordinate is a multiple of 128"
        )
        require(not storing or min(start) >= 0, "a store's coordinates are not negative")
        if start[0] * map.bits % 128:
            raise BadAddress(
                f"a box starts at element {start[0]} of its lines, which is not a multiple of 16 bytes"
            )
        start, shape, extents = ([x[0] * map.bits // 8, *x[1:]] for x in (start, map.box, map.shape))
        inside, first = [], map.address
        for at, size, extent, stride in zip(start, shape, extents, (1, *map.strides), strict=True):
            low = max(-at, 0)
            inside.append(slice(low, max(low, min(size, extent - at))))
            first += max(at, 0) * stride
        box = Box(map, tuple(shape[::-1]), tuple(inside[::-1]), first)
        if storing and inside[0].stop % 16 and not box.empty:
            raise BadAddress(
                f"a store writes whole units of 16 bytes, so it passes the end of lines of {extents[0]} bytes"
            )
        return box

    @property
    def empty(self) -> bool:
        return any(part.start == part.stop for part in self.inside)

    def in_global(self, w: Warp, verb: str, stamp: Stamp) -> np.ndarray:
        """The bytes that lie in the tensor, checked."""
        w.check_previous_grid()
        shape, strides = [part.stop - part.start for part in self.inside], (*self.map.strides[::-1], 1)
        if self.empty:
            return np.empty(shape, np.uint8)
        size = 1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))
        buffer = w.world.memory.find(self.first, self.first + size)
        if verb == "write" and buffer.gapped:
            ends = np.ix_(
                *(np.arange(n) * stride for n, stride in zip(shape[:-1], strides, strict=False)),
                [0, shape[-1] - 1],
            )
            buffer.check_write(self.first + sum(ends))

        def view(array: np.ndarray) -> tuple[np.ndarray, object]:
            unit = array.itemsize
            return np.ndarray(
                shape, array.dtype, array, (self.first - buffer.start) * unit, [s * unit for s in strides]
            ), ...

        w.world.memory.access(buffer, view, verb, stamp, w.clock, w.global_proxy)
        return view(buffer.bytes)[0]

    def in_shared(self, w: Warp, offset: int) -> tuple[Region, np.ndarray]:
        """Its bytes, and the chunk of 16 that each 16 bytes of the box go to."""
        size, map = math.prod(self.shape[:-1]) * self.map.line_bytes, self.map
        key = "box", offset, size, map.span, map.atom
        if key not in w.program.cache:
            if offset % 128:
                raise BadAddress(f"a box's shared address, {offset:#x}, is not a multiple of 128")
            starts = swizzled(np.arange(offset, offset + size, 16), map.span, map.atom)
            w.program.cache[key] = w.program.shared.pieces(starts, 16), starts // 16
        return w.program.cache[key]


def _destinations(w: Warp, address: int, remote: bool, mask: Scalar | None, lane: int) -> list[Cta]:
    if not mask:
        return [mbarriers.target(w, address, remote)]
    return [w.cta.cluster.cta(rank) for rank in members(in_lane(w.regs[mask.slot(16)], lane))]


def _signalled(w: Warp, destination: Cta, barrier: int, pair: bool, multicast: bool) -> Cta:
    """Whose mbarrier counts the bytes. In a pair it is the CTA with the parity of the barrier's address."""
    rank = barrier >> RANK_SHIFT & 255
    if pair:
        require(
            multicast or rank >> 1 == destination.rank >> 1, "the mbarrier is not in the destination's pair"
        )
        return w.cta.cluster.cta(destination.rank & ~1 | rank & 1)
    own = rank == destination.rank or (rank == 0 and destination is w.cta)
    require(multicast or own, "the mbarrier is not in the destination's CTA")
    return destination


@instruction(rf"cp\.async\.bulk\.tensor\.[1-5]d(\.cta_group::[12])?\.shared::(cta|cluster)\.global{_LOAD}")
def _(ins: Instruction, group: str | None, space: str, modifiers: str) -> Execute:
    to, tensor, barrier, *rest = ins.operands
    mask, pair = rest[0] if "multicast" in modifiers else None, "cta_group::2" in f"{group}{modifiers}"

    def execute(w: Warp) -> None:
        for lane in w.lanes:
            box, address, signal = (
                Box.at(w, ins, tensor, lane, False),
                w.address(to, lane),
                w.address(barrier, lane),
            )
            if box.map.bits < 8 and space == "cluster" and w.program.target.startswith("sm_12"):
                require(not w.strict, "SM120 loads sub-byte types only with .shared::cta")
            region, chunks = box.in_shared(w, address & OFFSET_MASK)
            data = None
            for cta in _destinations(w, address, space == "cluster", mask, lane):
                owner = _signalled(w, cta, signal, pair, bool(mask))
                stamp = mbarriers.transfer(w, ins, owner, signal, math.prod(box.shape))
                if data is None:
                    data = _fetched(box, box.in_global(w, "read", stamp))
                cta.visit(stamp)
                places.touch(w, cta, region, "write", stamp, w.shared_proxy)
                cta.lines[chunks] = data

    return execute


def _fetched(box: Box, part: np.ndarray) -> np.ndarray:
    """The box as chunks of 16 bytes. What is out of bounds reads as zeros, and still counts as moved."""
    tile = np.zeros(box.shape, np.uint8)
    tile[box.inside] = part
    if "tf32" in box.map.element:
        tile = numbers.round_to_tf32(tile.view(U32))
    if box.map.padded:
        groups = tile.reshape(-1, 2 * box.map.bits)
        tile = np.full((len(groups), 16), 0xFF, np.uint8)
        tile[:, : groups.shape[1]] = groups
    return tile.ravel().view("V16")


def _store(w: Warp, ins: Instruction, lane: int, region: Region, reduces: bool) -> Stamp:
    """Check a bulk store's read of shared memory, and give the stamp for its write."""
    read, write = w.stamp(ins, ordering.BULK_READ), w.stamp(ins, ordering.BULK_WRITE, strong=reduces)
    w.cta.shared.read(region, read, w.clock, w.shared_proxy)
    w.cta.visit(read)
    w.group(("bulk", lane)).add(write.time)
    return write


def _reduced(name: str | None, element: str) -> Callable[[np.ndarray, np.ndarray], np.ndarray]:
    if not name:
        return lambda _, new: new
    element = element.removesuffix(".ftz").removeprefix("t")
    require("x16" not in element, "sub-byte types cannot be reduced")
    function, dtype = reduction(name, element), UNSIGNED[int(re.search(r"\d+", element)[0]) // 8]
    return lambda *both: function(*(np.ascontiguousarray(x).view(dtype) for x in both)).view(np.uint8)


@instruction(rf"cp\.async\.bulk\.tensor\.[1-5]d\.global\.shared::cta()(?:\.tile)?\.bulk_group(?:\.{_HINT})?")
@instruction(
    rf"cp\.reduce\.async\.bulk\.tensor\.[1-5]d\.global\.shared::cta\.({_REDUCTIONS})(?:\.tile)?\.bulk_group(?:\.{_HINT})?"
)
def _(ins: Instruction, operation: str) -> Execute:
    tensor, source = ins.operands[:2]
    inputs = [x.slot() for x in (tensor.base, source.base, *tensor.coordinates)]

    def execute(w: Warp) -> None:
        # Published kernels issue one store from every lane of a warp, which the hardware does once.
        for lane in {
            tuple(in_lane(w.regs[x], lane) for x in inputs): lane for lane in w.lanes[::-1]
        }.values():
            box = Box.at(w, ins, tensor, lane, True)
            if box.map.padded:
                raise Unsupported("a store of a padded type")
            region, chunks = box.in_shared(w, places.own_offset(w, w.address(source, lane)))
            part = box.in_global(w, "write", _store(w, ins, lane, region, bool(operation)))
            new = w.cta.lines[chunks].view(np.uint8).reshape(box.shape)[box.inside]
            part[...] = _reduced(operation, box.map.element)(part, new) if part.size else new

    return execute


def _run(w: Warp, ins: Instruction, lane: int) -> tuple[int, int, int]:
    """The destination, source and size of a plain copy."""
    to, source = (w.address(x, lane) for x in ins.operands[:2])
    size = in_lane(w.regs[ins.operands[2].slot()], lane)
    if (to | source | size) % 16:
        raise BadAddress(
            f"a bulk copy of {size} bytes from {source:#x} to {to:#x}: all must be multiples of 16"
        )
    return to, source, size


@instruction(rf"cp\.async\.bulk\.shared::(cta|cluster)\.(global|shared::cta){_LOAD}")
def _(ins: Instruction, space: str, origin: str, modifiers: str) -> Execute:
    mask = ins.operands[4] if "multicast" in modifiers else None

    def execute(w: Warp) -> None:
        for lane in w.lanes:
            (to, source, size), signal = _run(w, ins, lane), w.address(ins.operands[3], lane)
            for cta in _destinations(w, to, space == "cluster", mask, lane) if size else ():
                stamp = mbarriers.transfer(
                    w, ins, _signalled(w, cta, signal, False, bool(mask)), signal, size
                )
                if origin == "global":
                    data = places.global_bytes(w, source, size, "read", stamp, w.global_proxy)
                else:
                    start = places.own_offset(w, source)
                    w.cta.shared.read(w.program.shared.span(start, size), stamp, w.clock, w.shared_proxy)
                    w.cta.visit(stamp)
                    data = w.cta.bytes[start : start + size]
                offset = to & OFFSET_MASK
                places.touch(w, cta, w.program.shared.span(offset, size), "write", stamp, w.shared_proxy)
                cta.bytes[offset : offset + size] = data

    return execute


@instruction(rf"cp\.async\.bulk\.global\.shared::cta\.bulk_group(?:\.{_HINT})?()()")
@instruction(
    rf"cp\.reduce\.async\.bulk\.global\.shared::cta\.bulk_group(?:\.{_HINT})?\.({_REDUCTIONS})(?:\.noftz)?\.(b?[bsuf]\d\d)"
)
def _(ins: Instruction, operation: str, element: str) -> Execute:
    combine = _reduced(operation, element)

    def execute(w: Warp) -> None:
        for lane in w.lanes:
            to, source, size = _run(w, ins, lane)
            start = places.own_offset(w, source)
            stamp = _store(w, ins, lane, w.program.shared.span(start, size), bool(operation))
            data = places.global_bytes(w, to, size, "write", stamp, w.global_proxy)
            data[:] = combine(data, w.cta.bytes[start : start + size])

    return execute


@instruction(r"cp\.async\.bulk\.commit_group")
def _(ins: Instruction) -> Execute:
    def execute(w: Warp) -> None:
        for lane in w.lanes:
            w.group(("bulk", lane)).commit()

    return execute


@instruction(r"cp\.async\.bulk\.wait_group(\.read)?")
def _(ins: Instruction, only_reads: str | None) -> Execute:
    def execute(w: Warp) -> None:
        """Groups belong to a thread: a wait in another lane than the store's waits for nothing."""
        done = max(w.group(("bulk", lane)).all_but(ins.operands[0].number) for lane in w.lanes)
        w.learn(w.agent + ordering.BULK_READ, done)
        if not only_reads:
            w.learn(w.agent + ordering.BULK_WRITE, done)

    return execute


@instruction(rf"cp\.async\.bulk\.prefetch(?:\.tensor\.[1-5]d)?\.L2(?:\.global)?(?:\.tile)?(?:\.{_HINT})?")
def _(ins: Instruction) -> Execute:
    """A hint, and no read."""
    return lambda w: None
