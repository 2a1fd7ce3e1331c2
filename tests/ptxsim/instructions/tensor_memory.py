"""Tensor memory: allocation, loads, stores and copies, and tcgen05's fences, waits and commits.

An address there is lane << 16 | column.
"""

from __future__ import annotations

import numpy as np

from ptxsim import numbers, ordering
from ptxsim.barriers import MBarrier, Signal
from ptxsim.cluster import Cta
from ptxsim.errors import BadAddress, Forbidden, require
from ptxsim.instructions import mbarriers, operands, places
from ptxsim.instructions.barriers import meet
from ptxsim.instructions.operands import Layout
from ptxsim.instructions.table import CTA, DATACENTRE, Execute, any_of, instruction
from ptxsim.lanes import U32, in_lane, members
from ptxsim.onchip import TMEM_COLUMNS, TMEM_LANES, Region
from ptxsim.ordering import Stamp
from ptxsim.parser import Address, Instruction, slots
from ptxsim.warp import Warp

GROUP = r"cta_group::([12])"
ALL_LANES = tuple(range(TMEM_LANES))


def cta_group(w: Warp, group: str) -> list[Cta]:
    """The CTAs that one tcgen05 instruction acts on."""
    require(
        w.cta.cta_group in (None, group), "all of a kernel's tcgen05 instructions have the same .cta_group"
    )
    w.cta.cta_group = group
    return [w.cta.cluster.cta(w.cta.rank & ~1 | i) for i in (0, 1)] if group == "2" else [w.cta]


def block(w: Warp, column: int, count: int, lanes: tuple[int, ...] = ALL_LANES) -> Region:
    key = "tmem", column, count, lanes
    if (region := w.program.cache.get(key)) is None:
        if column + count > TMEM_COLUMNS or max(lanes) >= TMEM_LANES:
            raise BadAddress(f"tensor memory has no lane {max(lanes)}, column {column + count - 1}")
        cells = np.arange(column, column + count)[:, None] * TMEM_LANES + lanes
        region = w.program.cache[key] = w.program.tensor.pieces(cells, 1)
    return region


def touch(w: Warp, cta: Cta, region: Region, verb: str, stamp: Stamp) -> None:
    if cta is not w.cta:
        cta.visit(stamp)
    (cta.tensor.read if verb == "read" else cta.tensor.write)(region, stamp, w.tensor_clock)


@instruction(
    rf"tcgen05\.alloc(\.exclusive)?\.{GROUP}\.sync\.aligned(?:\.{CTA})?\.b32",
    collective=True,
    targets=DATACENTRE,
)
def _(ins: Instruction, exclusive: str | None, group: str) -> Execute:
    def execute(w: Warp) -> Signal | None:
        count, cta = w.uniform(ins.operands[1].slot()), w.cta
        capacity = TMEM_COLUMNS if exclusive and w.program.target.startswith("sm_107") else 512
        if w.ticket is None:
            require(
                count in (range(32, capacity + 1, 32) if exclusive else (32, 64, 128, 256, 512)),
                f"an allocation is a power of two from 32 to 512 columns, or exclusive, not {count}",
            )
            require(cta.may_allocate, "the CTA has given up its permit to allocate")
            require(count <= cta.last_allocation[1], "an allocation may not be larger than the one before it")
            taken = sum(cta.allocations.values())
            require(
                taken + count <= capacity or len(cta.allocators - {w}) > 0,
                f"{count} more columns beside {taken} pass {capacity}",
            )
            starts = range(0, capacity - count + 1, count)[:: -1 if w.world.seed & 1 else 1]
            free = [at for at in starts if not block(w, at, count).bits & cta.tensor.valid]
            if not free or (exclusive and taken):
                return cta.resources
            cta.allocations[free[0]], cta.last_allocation = count, (free[0], count)
            cta.allocators.add(w)
            cta.tensor.valid |= block(w, free[0], count).bits
        if group == "2":  # one warp of each CTA must come
            barrier = w.cta.cluster.ctas[cta.rank & ~1].barrier(
                "tcgen05.alloc", "the peer CTA's tcgen05.alloc"
            )
            barrier.expected = len(cta_group(w, group))
            if wait := meet(w, barrier, 2, orders=False):
                return wait
        offset = places.own_offset(w, w.address(ins.operands[0], 0), 4)
        places.touch(w, cta, w.program.shared.span(offset, 4), "write", w.stamp(ins))
        cta.views[4][offset // 4] = cta.last_allocation[0]

    return execute


@instruction(
    rf"tcgen05\.dealloc(\.exclusive)?\.{GROUP}\.sync\.aligned\.b32", collective=True, targets=DATACENTRE
)
def _(ins: Instruction, exclusive: str | None, group: str) -> Execute:
    def execute(w: Warp) -> None:
        cta, (first, count) = w.cta, (w.uniform(x.slot()) for x in ins.operands)
        require(
            cta.cta_group in (None, group), "all of a kernel's tcgen05 instructions have the same .cta_group"
        )
        require(exclusive or count <= 512, "an exclusive allocation is freed as one")
        if cta.allocations.pop(first, None) != count:
            raise Forbidden(f"{count} columns at {first:#x} are not an allocation")
        region = block(w, first, count)
        cta.tensor.write(region, w.stamp(ins), np.maximum(w.clock, w.tensor_clock))
        cta.tensor.forget(region)
        cta.resources.fire()

    return execute


@instruction(
    rf"tcgen05\.relinquish_alloc_permit\.{GROUP}\.sync\.aligned", collective=True, targets=DATACENTRE
)
def _(ins: Instruction, _group: str) -> Execute:
    return lambda w: setattr(w.cta, "may_allocate", False)


def _fragment(shape: str, count: int, second_half: int) -> tuple[np.ndarray, np.ndarray]:
    """(lane, column) of each [register, thread]."""
    r, t = np.arange(count)[:, None], np.arange(32)
    lane, column = {
        "32x32b": (t, r),
        "16x32bx2": (t % 16, r + t // 16 * second_half),
        "16x64b": (t // 4 + t % 2 * 8, t // 2 % 2 + 2 * r),
        "16x128b": (t // 4 + r % 2 * 8, t % 4 + r // 2 * 4),
        "16x256b": (t // 4 + r // 2 % 2 * 8, t % 4 * 2 + r % 2 + r // 4 * 8),
    }[shape]
    return np.broadcast_arrays(lane, column)


@instruction(
    r"tcgen05\.(ld|st)\.sync\.aligned\.(32x32b|16x32bx2|16x64b|16x128b|16x256b)\.x(\d+)(\.(?:un)?pack::16b)?\.b32",
    collective=True,
    targets=DATACENTRE,
)
def _(ins: Instruction, name: str, shape: str, repeats: str, packed: str | None) -> Execute:
    address = next(x for x in ins.operands if isinstance(x, Address))
    registers = slots(ins.operands[0 if name == "ld" else -1])
    count = int(repeats) * {"16x128b": 2, "16x256b": 4}.get(shape, 1)
    require(
        len(registers) == count <= 128 and count.bit_count() == 1,
        f"{shape}.x{repeats} is not {len(registers)} registers",
    )
    split = ins.operands[2 if name == "ld" else 1].number if shape == "16x32bx2" else 0
    lane, column = _fragment(shape, count, split // 2 if packed else split)
    columns = np.stack([2 * column, 2 * column + 1]) if packed else column
    row, verb = (ordering.TMEM_LOAD, "read") if name == "ld" else (ordering.TMEM_STORE, "write")

    def cells(w: Warp) -> tuple[Region, np.ndarray]:
        at = w.uniform(address.base.slot()) + address.offset
        key = shape, count, split, packed, at, w.index % 4
        if key not in w.program.cache:
            first = at >> 16
            if first // 32 != w.index % 4 or first % (int(lane.max()) + 1):
                raise BadAddress(
                    f"warp {w.index} has the 32 lanes from {w.index % 4 * 32}, not those from {first}"
                )
            index = (columns + (at & 0xFFFF)) * TMEM_LANES + lane + first
            w.program.cache[key] = w.program.tensor.pieces(index, 1), index
        return w.program.cache[key]

    def execute(w: Warp) -> None:
        region, index = cells(w)
        touch(w, w.cta, region, verb, w.stamp(ins, row * w.strict))
        if name == "st":
            words = w.gather(registers)
            w.cta.tmem.put(index, np.stack([words & 0xFFFF, words >> 16]) if packed else words)
        else:
            words = w.cta.tmem.take(index)
            w.scatter(registers, words[0] & 0xFFFF | words[1] << 16 if packed else words)

    return execute


@instruction(r"tcgen05\.wait::(ld|st)\.sync\.aligned", collective=True, targets=DATACENTRE)
def _(ins: Instruction, name: str) -> Execute:
    row = ordering.TMEM_LOAD if name == "ld" else ordering.TMEM_STORE

    def execute(w: Warp) -> None:
        w.tensor_clock[w.agent + row] = w.tensor_waits[w.agent + row] = w.world.time

    return execute


@instruction(r"tcgen05\.fence::(before|after)_thread_sync", targets=DATACENTRE)
def _(ins: Instruction, side: str) -> Execute:
    def before(w: Warp) -> None:
        for agent, time in w.tensor_waits.items():
            w.learn(agent, time)
        w.fenced["cta"] = w.now().copy()

    def after(w: Warp) -> None:
        np.maximum(w.tensor_clock, w.now(), out=w.tensor_clock)

    return before if side == "before" else after


# For each shape and multicast, the row of the source that each lane gets.
_LANES = np.arange(TMEM_LANES)
_COPIES = {
    "128x256b": _LANES,
    "128x128b": _LANES,
    "64x128b.warpx2::02_13": _LANES % 64,
    "64x128b.warpx2::01_23": _LANES // 64 * 32 + _LANES % 32,
    "32x128b.warpx4": _LANES % 32,
}


@instruction(
    rf"tcgen05\.cp\.{GROUP}\.({'|'.join(_COPIES)})(?:\.b8x16\.b([46])x16_p(?:64|32))?", targets=DATACENTRE
)
def _(ins: Instruction, group: str, shape: str, bits: str | None) -> Execute:
    rows, source = _COPIES[shape], ins.operands[1].slot(64)
    layout = Layout(int(rows.max()) + 1, 32 if "256b" in shape else 16, 1, False)

    def execute(w: Warp) -> None:
        for lane in w.lanes:
            column, stamp = w.address(ins.operands[0], lane), w.stamp(ins, ordering.TENSOR_CORE)
            require(column < 1 << 16, "a copy starts at lane 0")
            for cta in cta_group(w, group):
                raw = operands.shared_lines(w, cta, in_lane(w.regs[source], lane), layout, stamp, w.clock)
                if bits:
                    raw = numbers.unpack_groups(raw, int(bits)) << 2 * (bits == "4")
                touch(w, cta, block(w, column, layout.depth // 4), "write", stamp)
                cta.tmem[column : column + layout.depth // 4] = raw.view(U32)[rows].T
            w.group(("tcgen05", lane)).add(stamp.time)

    return execute


@instruction(
    rf"tcgen05\.commit\.{GROUP}\.mbarrier::arrive::one{any_of('shared::cluster', 'multicast::cluster')}\.b64",
    targets=DATACENTRE,
)
def _(ins: Instruction, group: str, modifiers: str) -> Execute:
    def execute(w: Warp) -> None:
        """It covers what the same thread has issued, so one from another lane covers nothing."""
        cta_group(w, group)
        for lane in w.lanes:
            address, stamp = w.address(ins.operands[0], lane), w.stamp(ins)
            if "multicast" in modifiers:
                ctas = [
                    w.cta.cluster.cta(rank)
                    for rank in members(in_lane(w.regs[ins.operands[1].slot(16)], lane))
                ]
            else:
                ctas = [mbarriers.target(w, address, True)]
            clock = w.now().copy()
            clock[w.agent + ordering.TENSOR_CORE] = w.group(("tcgen05", lane)).latest
            for cta in ctas:
                if cta is not w.cta:
                    cta.visit(stamp)
                w.commits.append((cta, cta.mbarrier(address, w), clock))
                w.world.later(stamp, lambda: _arrive(w, *w.commits.popleft()))

    return execute


def _arrive(w: Warp, cta: Cta, barrier: MBarrier, clock: ordering.Clock) -> None:
    if cta is not w.cta:
        w.cta.cluster.cta(cta.rank)
    barrier.update(1, 0, clock)
