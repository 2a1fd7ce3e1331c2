"""Global memory: the tensors themselves, with a record of the last write and read of each byte."""

from __future__ import annotations

import bisect
import ctypes
import mmap
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np

from ptxsim.errors import BadAddress
from ptxsim.ordering import Clock, Stamp, conflict, report

Pick = Callable[[np.ndarray], tuple[np.ndarray, object]]  # from an array with an entry a byte: (view, index)
_NO_RESERVE = 0x4000  # a record is as sparse as the accesses, so it needs no backing until it is touched


class Span(NamedTuple):
    """The bytes from a tensor's first to its last, and the (size, stride) of its dimensions in bytes."""

    start: int
    end: int
    dimensions: tuple[tuple[int, int], ...] = ()  # by falling stride, and none if there are no gaps

    def holds(self, addresses: np.ndarray) -> np.ndarray:
        rest = addresses - self.start
        inside = (rest >= 0) & (addresses < self.end)
        for size, stride in self.dimensions:
            index, rest = np.divmod(rest, stride)
            inside &= index < size
        return inside


class Buffer:
    """A range of this process's memory that kernels may touch."""

    def __init__(self, start: int, end: int) -> None:
        self.start, self.end = start, end
        self.bytes = np.frombuffer((ctypes.c_uint8 * (end - start)).from_address(start), np.uint8)
        self.gapped: list[Span] = []  # its tensors, unless one of them covers it
        self.records: dict[str, np.ndarray] = {}  # for "read" and "write", an index into the stamps

    def check_write(self, addresses: np.ndarray) -> None:
        """Reading a view's padding is harmless, but what lies there may be another tensor's."""
        inside = np.logical_or.reduce([span.holds(addresses) for span in self.gapped])
        if not inside.all():
            stray = int(addresses[~inside][0])
            raise BadAddress(
                f"a write to {stray:#x}, byte {stray - self.start} of a tensor, is between the rows"
            )

    def record(self, verb: str) -> np.ndarray:
        if verb not in self.records:
            flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _NO_RESERVE
            self.records[verb] = np.frombuffer(mmap.mmap(-1, 4 * len(self.bytes), flags), np.uint32)
        return self.records[verb]


class GlobalMemory:
    def __init__(self) -> None:
        self._spans: set[Span] = set()
        self._buffers: list[Buffer] = []
        self._starts: list[int] = []
        self._stamps: list[Stamp | None] = [None]
        self.multicast: dict[tuple[int, int], list[int]] = {}  # a range of addresses: where each copy starts

    def expose(self, spans: Iterable[Span]) -> None:
        """Let kernels touch these tensors too. Those that overlap become one buffer."""
        self._spans.update(span for span in spans if span.end > span.start)
        groups: list[list[Span]] = []
        for span in sorted(self._spans):
            if groups and span.start < max(x.end for x in groups[-1]):
                groups[-1].append(span)
            else:
                groups.append([span])
        old, self._buffers = {(buffer.start, buffer.end): buffer for buffer in self._buffers}, []
        for group in groups:
            whole = group[0].start, max(span.end for span in group)
            self._buffers.append(old.get(whole) or Buffer(*whole))
            self._buffers[-1].gapped = [] if Span(*whole) in group else group
        self._starts = [buffer.start for buffer in self._buffers]

    def holder(self, start: int, end: int) -> Buffer | None:
        at = bisect.bisect_right(self._starts, start) - 1
        return self._buffers[at] if at >= 0 and end <= self._buffers[at].end else None

    def find(self, start: int, end: int) -> Buffer:
        if buffer := self.holder(start, end):
            return buffer
        message = f"global memory [{start:#x}, {end:#x}) is outside every tensor"
        if self._buffers:
            near = min(self._buffers, key=lambda b: max(b.start - end, start - b.end))
            size = near.end - near.start
            message += f": it is bytes [{start - near.start}, {end - near.start}) of one that has {size}"
        raise BadAddress(message)

    def last_write(self, address: int) -> Stamp | None:
        buffer = self.find(address, address + 1)
        return (
            self._stamps[buffer.records["write"][address - buffer.start]]
            if "write" in buffer.records
            else None
        )

    def access(
        self, buffer: Buffer, pick: Pick, verb: str, stamp: Stamp, clock: Clock, proxy: int = 0
    ) -> None:
        """Check a "read" or a "write" against those before it, and record it.

        Most traffic is reads of what no kernel writes, so reads count only from a buffer's first write on.
        """
        if verb == "read" and not buffer.records:
            return
        for other in ("write", "read") if verb == "write" else ("write",):
            if other not in buffer.records:
                continue
            view, index = pick(buffer.records[other])
            if not (found := view[index]).any():
                continue
            for number in np.unique(found).tolist():
                if number and (kind := conflict(self._stamps[number], stamp, clock, proxy)):
                    where = buffer.start + int((buffer.records[other] == number).argmax())
                    what = f"a {verb} near global {where:#x} (its tensor's byte {where - buffer.start})"
                    raise report(kind, what, self._stamps[number], other, stamp)
        view, index = pick(buffer.record(verb))
        view[index] = len(self._stamps)
        self._stamps.append(stamp)
