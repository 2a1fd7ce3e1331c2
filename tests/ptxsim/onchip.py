"""Shared and tensor memory, with a record of who touched what.

A kernel touches the same few sets of bytes again and again, so each set is worked out once, as a `Region`
that knows the regions it overlaps. Checking an access then takes a few look-ups, and is exact to the byte.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import numpy as np

from ptxsim.errors import BadAddress, Uninitialised
from ptxsim.ordering import Clock, Stamp, conflict, has_fenced_read, report

SHARED_BASE = 1024  # the first KiB of shared memory is the system's
RANK_SHIFT = 24  # a shared address is cluster rank << 24 | offset
OFFSET_MASK = (1 << RANK_SHIFT) - 1
TMEM_LANES, TMEM_COLUMNS = 128, 576  # the last 64 are only for an exclusive allocation on sm_107
_PAGE = 1024


class Region:
    """A set of cells: bytes of shared memory, or words of tensor memory (column * 128 + lane)."""

    __slots__ = ("bits", "end", "overlaps", "start")

    def __init__(self, start: int, bits: int) -> None:
        self.start, self.end, self.bits = start, start + bits.bit_length(), bits << start
        self.overlaps = [self]


def _lowest(bits: int) -> int:
    return (bits & -bits).bit_length() - 1


class Atlas:
    """The regions that one kernel has used in one kind of memory."""

    def __init__(self) -> None:
        self._regions: dict[tuple[int, int], Region] = {}
        self._pages: dict[int, list[tuple[Region, int]]] = defaultdict(list)

    def span(self, start: int, size: int) -> Region:
        return self._intern(start, (1 << size) - 1)

    def pieces(self, starts: np.ndarray, size: int) -> Region:
        """`size` cells from each of `starts`, which are multiples of it."""
        low = int(starts.min())
        present = np.zeros(((int(starts.max()) - low) // size + 1, size), bool)
        present[(starts - low) // size] = True
        return self._intern(low, int.from_bytes(np.packbits(present, bitorder="little").tobytes(), "little"))

    def _intern(self, start: int, bits: int) -> Region:
        if region := self._regions.get((start, bits)):
            return region
        region = self._regions[start, bits] = Region(start, bits)
        rest, met = bits << start % _PAGE, {}
        for page in range(start // _PAGE, (region.end - 1) // _PAGE + 1):
            if part := rest & (1 << _PAGE) - 1:
                met.update((other, None) for other, theirs in self._pages[page] if part & theirs)
                self._pages[page].append((region, part))
            rest >>= _PAGE
        for other in met:
            other.overlaps.append(region)
            region.overlaps.append(other)
        return region


class Memory:
    """One CTA's shared or tensor memory. Call `read` or `write` before touching the data."""

    def __init__(self, valid: int, describe: Callable[[int], str], limits: str) -> None:
        self.valid, self.describe, self.limits = valid, describe, limits
        self._written = 0
        self._readable: set[Region] = set()
        self._writes: dict[Region, Stamp] = {}
        self._reads: dict[Region, dict[int, Stamp]] = defaultdict(dict)

    def read(self, region: Region, stamp: Stamp, clock: Clock, proxy: int = 0) -> None:
        if region not in self._readable:
            if region.bits & self._written != region.bits:
                self._check_bounds(region)
                missing = _lowest(region.bits & ~self._written)
                raise Uninitialised(f"a read of {self.describe(missing)}, which nothing wrote")
            self._readable.add(region)
        writes = self._writes
        for other in region.overlaps:
            if (earlier := writes.get(other)) and (kind := conflict(earlier, stamp, clock, proxy)):
                raise report(kind, f"a read of {self._meeting(region, other)}", earlier, "write", stamp)
        self._reads[region][stamp.agent] = stamp

    def write(self, region: Region, stamp: Stamp, clock: Clock, proxy: int = 0) -> None:
        writes, reads = self._writes, self._reads
        if region not in writes:
            self._check_bounds(region)
            self._written |= region.bits
        for other in region.overlaps:
            if other in reads:
                for earlier in reads[other].values():
                    needed = 0 if proxy and has_fenced_read(earlier, clock) else proxy
                    if kind := conflict(earlier, stamp, clock, needed):
                        raise report(
                            kind, f"a write to {self._meeting(region, other)}", earlier, "read", stamp
                        )
            if (earlier := writes.get(other)) and (kind := conflict(earlier, stamp, clock, proxy)):
                raise report(kind, f"a write to {self._meeting(region, other)}", earlier, "write", stamp)
        writes[region] = stamp

    def hold(self, region: Region, stamp: Stamp | None) -> None:
        """Keep writes away from a region, as a read in flight does, or with None stop doing so."""
        self._reads[region] = {-1: stamp} if stamp else {}

    def forget(self, region: Region) -> None:
        """The region is no longer the CTA's."""
        self.valid &= ~region.bits
        self._written &= ~region.bits
        for other in region.overlaps:
            self._readable.discard(other)
            self._writes.pop(other, None)
            self._reads.pop(other, None)

    def _check_bounds(self, region: Region) -> None:
        if region.bits & self.valid != region.bits:
            raise BadAddress(f"{self.describe(_lowest(region.bits & ~self.valid))} is outside {self.limits}")

    def _meeting(self, region: Region, other: Region) -> str:
        return self.describe(_lowest(region.bits & other.bits))
