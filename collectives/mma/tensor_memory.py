"""An accumulator in tensor memory. An address there is lane << 16 | column."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass, field
from typing import Any

from cutlass import Int32

from cutebuild.collectives import convert, ptx
from cutebuild.spec import geometry, tmem_layout
from cutebuild.spec.plan import Plan


def fence_after_sync() -> None:
    ptx.asm("tcgen05.fence::after_thread_sync;")


def fence_before_sync() -> None:
    ptx.asm("tcgen05.fence::before_thread_sync;")


def store_rows(address: Int32, words: Sequence[Int32]) -> None:
    """Each lane's words, to as many columns of its own lane there. They arrive by `wait_for_stores`."""
    ptx.asm(
        f"tcgen05.st.sync.aligned.32x32b.x{len(words)}.b32 [$0], {ptx.vector('$', len(words), 1)};",
        address,
        *words,
    )


def load_row(address: Int32) -> Int32:
    """One column, of which each lane gets the word of its own lane there."""
    text = "tcgen05.ld.sync.aligned.32x32b.x1.b32 { #0 }, [$0];\ntcgen05.wait::ld.sync.aligned;"
    return ptx.asm(text, address, out=[Int32])[0]


def wait_for_stores() -> None:
    ptx.asm("tcgen05.wait::st.sync.aligned;")


@dataclass
class TmemTile:
    """A warp's 32 lanes of one accumulator. It calls `release` as soon as the next MMAs may start."""

    plan: Plan
    address: Int32
    release: Callable[[], None]
    blocks: dict[tuple[int, int], tuple[Int32, ...]] = field(default_factory=dict)

    def __post_init__(self) -> None:
        """Overlapping accumulators share one's first and the other's last columns: save both ends."""
        tile, tmem = geometry.warp_tile(self.plan), tmem_layout.tmem_map(self.plan)
        if tmem.overlap:
            for mma_row in range(tile.mma_rows):
                self.load(mma_row, 0, min(tmem.overlap, tile.columns))
                self.load(mma_row, tmem.second, tile.columns - tmem.second)
            self.let_go()

    def fork(self) -> TmemTile:
        twin = copy(self)
        twin.blocks = dict(self.blocks)
        return twin

    def read(self, mma_row: int, column: int, width: int) -> list[Any]:
        tile = geometry.warp_tile(self.plan)
        self.load(mma_row, column, width)
        if (
            len(self.blocks) == tile.mma_rows * tile.columns // 8
            and not tmem_layout.tmem_map(self.plan).overlap
        ):
            self.let_go()
        words = (word for at in range(column, column + width, 8) for word in self.blocks[mma_row, at])
        return [convert.decode(word, self.plan.acc) for word in words]

    def load(self, mma_row: int, column: int, width: int) -> None:
        missing = [at for at in range(column, column + width, 8) if (mma_row, at) not in self.blocks]
        while missing:
            count = max(
                n for n in (1, 2, 4, 8) if missing[:n] == list(range(missing[0], missing[0] + 8 * n, 8))
            )
            words = ptx.asm(
                f"tcgen05.ld.sync.aligned.16x256b.x{count}.b32 {ptx.vector('#', 4 * count)}, [$0];\n"
                "tcgen05.wait::ld.sync.aligned;",
                self.address + (16 * mma_row << 16 | missing[0]),
                out=[Int32] * (4 * count),
            )
            self.blocks.update(
                {(mma_row, at): words[4 * i : 4 * i + 4] for i, at in enumerate(missing[:count])}
            )
            missing = missing[count:]

    def let_go(self) -> None:
        fence_before_sync()
        self.release()
