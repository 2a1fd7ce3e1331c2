"""From the lanes' addresses to checked places in memory, for every instruction that loads or stores."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ptxsim.cluster import Cta
from ptxsim.errors import BadAddress
from ptxsim.lanes import FULL, LANES, UNSIGNED, Value, flags, members, to_mask
from ptxsim.onchip import OFFSET_MASK, RANK_SHIFT, Region
from ptxsim.ordering import Stamp
from ptxsim.parser import Address
from ptxsim.warp import Warp

# Where the other state spaces appear among generic addresses, far above any address of the process.
WINDOW_SHIFT = 60
WINDOWS = {"global": 0, "shared": 1 << WINDOW_SHIFT, "param": 2 << WINDOW_SHIFT, "local": 3 << WINDOW_SHIFT}


class Place(NamedTuple):
    """`data[index]` is [element, lane], for the lanes of `mask`."""

    data: np.ndarray
    index: np.ndarray
    mask: int
    cta: Cta | None  # for shared memory, whose it is


def addresses(w: Warp, operand: Address) -> Value:
    base = operand.base
    value = base.number if base.index is None else w.regs[base.index]
    if not operand.offset:
        return value
    mask = 2**64 - 1 if base.index is None or base.bits == 64 else FULL
    return value + (operand.offset & mask) & mask


def from_generic(address: int) -> tuple[str, int]:
    if address >> WINDOW_SHIFT >= len(WINDOWS):
        raise BadAddress(f"the generic address {address:#x} is in no state space")
    return list(WINDOWS)[address >> WINDOW_SHIFT], address & (1 << WINDOW_SHIFT) - 1


def own_offset(w: Warp, address: int, alignment: int = 1) -> int:
    """A shared::cta address as an offset. Its rank may be left out."""
    address &= FULL
    if address >> RANK_SHIFT not in (0, w.cta.rank):
        raise BadAddress(f"the shared::cta address {address:#x} is not in this CTA")
    if address % alignment:
        raise BadAddress(f"the shared address {address:#x} is not a multiple of {alignment}")
    return address & OFFSET_MASK


def touch(w: Warp, cta: Cta, region: Region, verb: str, stamp: Stamp, proxy: int = 0) -> None:
    """Check and record an access to shared memory, this CTA's or a peer's."""
    if cta is not w.cta:
        cta.visit(stamp)
    (cta.shared.read if verb == "read" else cta.shared.write)(region, stamp, w.clock, proxy)


def locate(
    w: Warp,
    space: str | None,
    where: Value,
    mask: int,
    unit: int,
    count: int,
    verb: str,
    stamp: Stamp,
    alignment: int = 0,
) -> list[Place]:
    """Check the access of `count` elements of `unit` bytes by each lane of the mask."""
    if space is None:
        space = from_generic(where if type(where) is int else where.item(members(mask)[0]))[0]
        where, space = where & (1 << WINDOW_SHIFT) - 1, space.replace("shared", "shared::cluster")
    if space.startswith("shared"):
        return _shared(w, space, where, mask, unit, count, verb, stamp)
    starts = _starts(where, mask, alignment or unit * count, space)
    low, high = int(starts.min()), int(starts.max()) + unit * count
    elements = np.arange(count)[:, None]
    if space == "global":
        return _global(w, starts, (low, high), mask, unit, count, verb, stamp)
    size = w.program.parameter_bytes if space == "param" else w.program.local_bytes
    if low < 0 or high > size or (space == "param" and verb == "write"):
        raise BadAddress(f"a {verb} of {space} memory [{low}, {high}), of which there are {size} bytes")
    if space == "param":
        return [Place(w.grid.parameters.view(UNSIGNED[unit]), starts // unit + elements, mask, None)]
    return [
        Place(
            w.local.view(UNSIGNED[unit]), (starts + LANES[flags(mask)] * size) // unit + elements, mask, None
        )
    ]


def _starts(where: Value, mask: int, size: int, space: str) -> np.ndarray:
    if type(where) is int:
        starts = np.full(mask.bit_count(), where, np.uint64).view(np.int64)
    else:
        starts = (where if mask == FULL else where[flags(mask)]).astype(np.int64)
    if int(np.bitwise_or.reduce(starts)) % size:
        raise BadAddress(
            f"the {space} address {int(starts[starts % size != 0][0]):#x} is not a multiple of {size}"
        )
    return starts


def _shared(
    w: Warp, space: str, where: Value, mask: int, unit: int, count: int, verb: str, stamp: Stamp
) -> list[Place]:
    key = where if type(where) is int else where.tobytes(), mask, unit, count
    if (parts := w.program.cache.get(key)) is None:
        parts = w.program.cache[key] = _shared_parts(w, where, mask, unit, count)
    places = []
    for rank, region, index, lanes in parts:
        if space == "shared::cluster":
            cta = w.cta.cluster.cta(rank)
        else:
            cta = w.cta
            own_offset(w, rank << RANK_SHIFT)
        touch(w, cta, region, verb, stamp)
        places.append(Place(cta.views[unit], index, lanes, cta))
    return places


def _shared_parts(w: Warp, where: Value, mask: int, unit: int, count: int) -> list[tuple]:
    starts, parts = _starts(where, mask, unit * count, "shared") & FULL, []
    for rank in np.unique(starts >> RANK_SHIFT).tolist():
        chosen = starts >> RANK_SHIFT == rank
        offsets, lanes = starts[chosen] & OFFSET_MASK, np.zeros(32, bool)
        lanes[LANES[flags(mask)][chosen]] = True
        region = w.program.shared.pieces(offsets, unit * count)
        parts.append((rank, region, offsets // unit + np.arange(count)[:, None], to_mask(lanes)))
    return parts


def _global(
    w: Warp,
    starts: np.ndarray,
    span: tuple[int, int],
    mask: int,
    unit: int,
    count: int,
    verb: str,
    stamp: Stamp,
) -> list[Place]:
    w.check_previous_grid()
    memory, size = w.world.memory, unit * count
    if len(starts) > 1 and not memory.holder(*span):  # each lane may be in a tensor of its own
        return [
            _global(w, starts[i : i + 1], (start, start + size), 1 << lane, unit, count, verb, stamp)[0]
            for i, (lane, start) in enumerate(zip(members(mask), starts.tolist(), strict=True))
        ]
    buffer = memory.find(*span)
    offsets = starts - buffer.start
    if verb == "write" and buffer.gapped:
        buffer.check_write(starts[:, None] + (0, size - 1))
    memory.access(buffer, lambda record: (record, offsets[:, None] + np.arange(size)), verb, stamp, w.clock)
    skipped = -buffer.start % unit
    data = buffer.bytes[skipped : len(buffer.bytes) - buffer.end % unit].view(UNSIGNED[unit])
    return [Place(data, (offsets - skipped) // unit + np.arange(count)[:, None], mask, None)]


def global_bytes(w: Warp, start: int, size: int, verb: str, stamp: Stamp, proxy: int) -> np.ndarray:
    """A checked run of global memory."""
    w.check_previous_grid()
    buffer = w.world.memory.find(start, start + size)
    if verb == "write" and buffer.gapped:
        buffer.check_write(np.arange(start, start + size))
    run = slice(start - buffer.start, start - buffer.start + size)
    w.world.memory.access(buffer, lambda record: (record, run), verb, stamp, w.clock, proxy)
    return buffer.bytes[run]


def load(places: list[Place]) -> np.ndarray:
    """[element, lane] for all 32 lanes. The idle ones get zeros."""
    data, index, mask, _ = places[0]
    if mask == FULL:
        return data[index]
    rows = np.zeros((len(index), 32), data.dtype)
    for data, index, mask, _ in places:
        rows[:, flags(mask)] = data[index]
    return rows


def store(places: list[Place], rows: np.ndarray) -> None:
    for data, index, mask, _ in places:
        data[index] = rows if mask == FULL else rows[:, flags(mask)]
