"""A way to tile a product: as a builder lists it for any request, and as it is tried for one."""

from __future__ import annotations

from typing import NamedTuple

FEW_ROWS = (16, 32, 64)  # the columns of a swapped tile


class Candidate(NamedTuple):
    rows: int
    columns: int
    members: int = 1  # consumer warp groups, or for tcgen05 CTAs to an MMA
    cluster: tuple[int, int] = (1, 1)  # of MMAs
    split_k: int = 1  # in the cluster, where the MMA's kernels have clusters
    swap_ab: bool = False
    mma: str | None = None  # another family of the same chip
    is_deep: bool = False  # with one more stage, in the place of most of the epilogue's buffers

    @property
    def values(self) -> int:
        """The accumulators that its members hold between them."""
        return self.members * self.rows * self.columns


class Tiling(NamedTuple):
    tile: tuple[int, int, int]
    cluster: tuple[int, int, int]
    ctas: int  # per MMA
    consumer_groups: int
    # None keeps what the request, or its default, says. The tile and the cluster are the kernel's own.
    swap_ab: bool | None = None
    mma: str | None = None
    split_k: int | None = None
    reduction: str | None = None
    scheduler: str | None = None
    stages: int | None = None  # the most that are worth having
    is_deep: bool = False  # then it is not worth having with fewer
