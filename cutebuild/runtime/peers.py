"""One rank's view of the buffers through which a kernel's all-reduce runs."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from typing import Any

import torch

from cutebuild.spec import exchange
from cutebuild.spec.plan import Plan

TIMEOUT_S = 60.0


class Peers:
    """What a kernel built with `all_reduce` takes as `peers`.

    `buffers` has every rank's, as this rank addresses it: bytes of one size, zeroed before any rank's first
    call. `multicast` is their multimem address. All ranks make the same calls in the same order, each on one
    stream at a time. A kernel waits `timeout` seconds for another rank, and then writes NaN; `check` and
    every later call raise.
    """

    def __init__(
        self, rank: int, buffers: Sequence[torch.Tensor], *, multicast: int = 0, timeout: float = TIMEOUT_S
    ) -> None:
        if not 0 <= rank < len(buffers):
            raise ValueError(f"rank is {rank}, and there are {len(buffers)} buffers")
        if not 0 < timeout < 1e9:
            raise ValueError(f"timeout is {timeout}: it must be a positive number of seconds")
        sizes = {buffer.nbytes for buffer in buffers}
        if len(sizes) > 1 or not all(x.is_contiguous() and x.data_ptr() % 16 == 0 for x in buffers):
            raise ValueError(
                f"the buffers have {sorted(sizes)} bytes: they must be contiguous, aligned and of one size"
            )
        self.rank, self.buffers, self.multicast, self.timeout = rank, list(buffers), multicast, timeout
        self.half_bytes = (sizes.pop() - exchange.HEADER_BYTES) // 2048 * 1024
        self._status = torch.zeros(1, dtype=torch.int32, device="cpu", pin_memory=buffers[rank].is_cuda)
        self._failure = self._status.numpy()
        self.tensors = [*buffers, self._status]
        self._arguments = {f"peer_{i}": buffer.data_ptr() for i, buffer in enumerate(buffers)}
        self._arguments |= {"rank": rank, "half_bytes": self.half_bytes, "timeout": int(timeout * 1e9)}
        self._arguments |= {"status": self._status.data_ptr(), "multicast": multicast}

    @staticmethod
    def buffer_bytes(plan: Plan, m: int, n: int, batches: int = 1) -> int:
        """The size of the buffer that each rank needs for products up to that size."""
        return exchange.HEADER_BYTES + 2 * exchange.half_bytes(plan, m, n, batches)

    def check(self) -> None:
        """Raise if a kernel has given up on another rank. It does not wait for those still running."""
        if code := int(self._failure[0]):
            rank = code & 0xFF
            cause = f"waited {self.timeout:g} s in vain for rank {rank}"
            if code & exchange.DISAGREED:
                cause = f"found rank {rank} in a call of another size or with another kernel"
            raise RuntimeError(
                f"an all-reduce on rank {self.rank} {cause}. Its result and all later ones hold NaN: "
                "every rank must make the same calls in the same order"
            )

    def arguments(self, plan: Plan, half_bytes: int) -> dict[str, Any]:
        self.check()
        if len(self.buffers) != plan.ranks:
            raise ValueError(
                f"this kernel was built with ranks={plan.ranks}, and peers has {len(self.buffers)}"
            )
        if plan.multimem and not self.multicast:
            raise ValueError("this kernel was built with multimem=True, and peers has no multicast address")
        if half_bytes > self.half_bytes:
            needed = exchange.HEADER_BYTES + 2 * half_bytes
            raise ValueError(
                f"the peers' buffers have {self.buffers[0].nbytes:,} bytes, and this call needs {needed:,}"
            )
        return self._arguments


def signature(plan: Plan, m: int, n: int, batches: int) -> int:
    """What ranks must agree on for their slots to match. K and the operands' layouts are each one's own."""
    shared = (
        plan.all_reduce,
        plan.multimem,
        plan.d,
        plan.tile[:2],
        plan.cluster,
        plan.warp_grid,
        plan.subtile,
        plan.mma,
    )
    order = plan.swap_ab, plan.raster, plan.swizzle, plan.cta_group
    return zlib.crc32(repr((shared, order, m, n, batches)).encode()) >> 1
